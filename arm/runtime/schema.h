// The fields that we read of ExecuTorch's program.fbs (ET12) and bundled_program_schema.fbs (BP08), by position.
#pragma once

namespace arm_aot::schema {

struct Program {
  enum { kVersion, kPlans, kConstantBuffers, kDelegateData, kSegments, kConstantSegment, kMutableSegments };
};
struct Plan {
  enum { kName, kValues = 2, kInputs, kOutputs, kChains, kOperators, kDelegates, kBufferSizes };
};
struct Chain {
  enum { kInstructions = 2 };
};
struct Union {  // EValue, Instruction and a bundle's Value.
  enum { kType, kValue };
};
enum ValueType { kNull = 1, kInt, kBool, kDouble, kTensor, kString, kIntList, kTensorList = 10 };
enum InstructionType { kKernelCall = 1, kDelegateCall, kMoveCall, kJumpFalseCall, kFreeCall };
struct Call {
  enum { kCallee, kArguments };
};
struct Move {
  enum { kFrom, kTo };
};
struct Jump {
  enum { kCondition, kDestination };
};
struct Tensor {
  enum { kType, kStorageOffset, kSizes, kDimOrder, kDataIndex = 5, kAllocation, kExtra = 9 };
};
struct TensorExtra {
  enum { kMutableSegment, kName, kLocation };
};
struct Allocation {
  enum { kBuffer, kOffsetLow, kOffsetHigh };
};
struct Operator {
  enum { kName, kOverload };
};
struct Delegate {
  enum { kId, kData, kCompileSpecs };
};
struct DataReference {
  enum { kInSegment, kIndex };
};
struct CompileSpec {
  enum { kKey, kValue };
};
struct Segment {
  enum { kOffset, kSize };
};
struct Subsegments {
  enum { kSegment, kOffsets };
};
constexpr int kOnlyField = 0;  // Of Int, Bool, Double, String, the lists, Buffer and BackendDelegateInlineData.

struct Bundle {
  enum { kVersion, kSuites, kProgram };
};
struct Suite {
  enum { kMethod, kCases };
};
struct Case {
  enum { kInputs, kExpected };
};
struct BundledTensor {
  enum { kType, kSizes, kData, kDimOrder };
  static constexpr int kUnionType = 1;
};

}  // namespace arm_aot::schema
