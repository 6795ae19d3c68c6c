// Every CPU operator: its symbol, its name and overload in a .pte, its kind of arguments and its function.
#pragma once

#define ARM_AOT_OPERATORS(X)                                                                       \
  X(arm_aot_quantize, "quantized_decomposed::quantize_per_tensor.out", quantize, quantize)         \
  X(arm_aot_dequantize, "quantized_decomposed::dequantize_per_tensor.out", dequantize, dequantize) \
  X(arm_aot_quantize_m, "cortex_m::quantize_per_tensor.out", quantize, quantize)                   \
  X(arm_aot_dequantize_m, "cortex_m::dequantize_per_tensor.out", dequantize, dequantize)           \
  X(arm_aot_to_dim_order_copy, "dim_order_ops::_to_dim_order_copy.out", clone, copy_elements)      \
  X(arm_aot_clone_dim_order, "dim_order_ops::_clone_dim_order.out", clone, copy_elements)          \
  X(arm_aot_to_copy, "aten::_to_copy.out", clone, copy_elements)                                   \
  X(arm_aot_clone, "aten::clone.out", clone, copy_elements)                                        \
  X(arm_aot_alias_copy, "aten::alias_copy.out", clone, copy_elements)                              \
  X(arm_aot_copy_in_place, "aten::copy_.", copy, copy_elements)                                    \
  X(arm_aot_copy, "aten::copy.out", copy, copy_elements)                                           \
  X(arm_aot_view_copy, "aten::view_copy.out", view, copy_bytes)                                    \
  X(arm_aot_embedding, "aten::embedding.out", embedding, embedding)
