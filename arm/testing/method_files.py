"""Files with several methods, made from tables, so that they share no code with the compiler's writer."""

import struct
from collections.abc import Sequence
from pathlib import Path

from arm.engines.embed import program_of
from arm.formats import container
from arm.formats.flatbuffer import Schema, Table

TESTDATA = Path(__file__).parent / "testdata"
INT8, INT32, FLOAT32, BOOL = 1, 3, 6, 11
FIRST_A, FIRST_B = bytes([1, 2, 3, 4]), bytes([5, 6, 7, 8])
# These two have the same FNV-1a hash.
SWAP_B, READ_B = "costarring", "liquid"
_PLANNED_BYTES = 64
_BUNDLE = Schema(
    b"BP08",
    {
        "BundledProgram": "version:I suites:[Suite] program:bytes32",
        "Suite": "method_name:str cases:[Case]",
        "Case": "inputs:[Value] outputs:[Value]",
        "Value": "val:Tensor|Int",
        "Tensor": "scalar_type:b sizes:[i] data:bytes16 dim_order:[B]",
    },
)
Suite = tuple[str, Sequence[tuple[Sequence[bytes], Sequence[bytes]]]]  # The method, and each call's inputs and outputs.
SUITES: list[Suite] = [
    ("forward", [([b"abcd"], [FIRST_A]), ([b"efgh"], [b"abcd"])]),
    ("absent", [([], [b"none"])]),
    (SWAP_B, [([b"ijkl"], [FIRST_B])]),
    ("read_both", [([], [FIRST_A, FIRST_B])]),
]


def floats(*values: float) -> bytes:
    return struct.pack(f"<{len(values)}f", *values)


def tensor(offset: int, dtype: int = INT8, length: int = 4, state: int = 0) -> tuple[str, Table]:
    layout = {"scalar_type": dtype, "sizes": [length], "dim_order": [0], "data_buffer_idx": state}
    return "Tensor", layout | {"allocation_info": {"memory_id": 1, "memory_offset_low": offset}}


def plan(name: str, values: list, inputs: list[int], outputs: list[int], steps: Sequence = ()) -> Table:
    return {
        "name": name,
        "values": [{"val": value} for value in values],
        "inputs": inputs,
        "outputs": outputs,
        "chains": [{"instructions": [{"instr_args": step} for step in steps]}],
        "non_const_buffer_sizes": [0, _PLANNED_BYTES],
    }


def constant(name: str, value: float) -> Table:
    return plan(name, [("Int" if isinstance(value, int) else "Double", {"value": value})], [], [0])


def _move(source: int, destination: int) -> tuple[str, Table]:
    return "MoveCall", {"move_from": source, "move_to": destination}


def method_tables() -> list[Table]:
    """There are two states, A and B, of four int8 each. A swap gives what a state held and stores its input there."""
    a, b = tensor(0, state=1), tensor(16, state=2)
    swap = [_move(0, 2), _move(1, 0)]
    skip_unless = "JumpFalseCall", {"cond_value_index": 1, "destination_instruction": 4}
    numbers = [("Double", {"value": 0.5}), *(("Int", {"value": value}) for value in (0, -128, 127, INT8))]
    dequantize = "KernelCall", {"args": [0, 2, 3, 4, 5, 6, 1, 1]}
    return [
        plan("forward", [a, tensor(32), tensor(48)], [1], [2], swap),
        plan(SWAP_B, [b, tensor(48), tensor(32)], [1], [2], swap),
        plan(READ_B, [b], [], [0]),
        plan("read_both", [a, b], [], [0, 1]),
        plan("a_to_b_if", [a, tensor(32, BOOL, 1), b], [1], [2], [skip_unless, *[_move(0, 2)] * 3]),
        plan("half_of_a", [a, tensor(32, FLOAT32), *numbers], [], [1], [dequantize])
        | {"operators": [{"name": "cortex_m::dequantize_per_tensor", "overload": "out"}]},
    ]


def methods(plans: list[Table] | None = None, count: float | None = None) -> bytes:
    plans = plans or method_tables()
    constants = {
        "method_count": len(plans) if count is None else count,
        "input0_scale": 0.5,
        "input0_zp": -1,
        f"{SWAP_B}.output0_scale": 0.25,
        f"{SWAP_B}.output0_zp": 2,
        f"{READ_B}.output0_scale": 0.125,
    }
    return container.pack([*plans, *map(constant, constants, constants.values())], [], [], [FIRST_A, FIRST_B])


def limited(limits: dict[str, float] | None = None, read: tuple[str, Table] | None = None) -> bytes:
    """The state `position` has the limit 3. `set` writes it, `get` has it as `read`, and `idle` does not have it."""

    def named(name: str, value: tuple[str, Table]) -> tuple[str, Table]:
        return value[0], value[1] | {"extra_tensor_info": {"fully_qualified_name": name}}

    other, position = named("other", tensor(0, INT32, 1, state=1)), tensor(16, INT32, 1, state=1)
    plans = [
        plan("idle", [other], [], [0]),
        plan("set", [named("position", position), tensor(32, INT32, 1)], [1], [], [_move(1, 0)]),
        plan("get", [other, named("position", read or position)], [], [1]),
    ]
    constants = [constant(f"{name}.limit", limit) for name, limit in (limits or {"position": 3}).items()]
    return container.pack([*plans, constant("method_count", len(plans)), *constants], [], [], [bytes(4)])


def bundle(pte: bytes, suites: Sequence[Suite]) -> bytes:
    def values(tensors: Sequence[bytes]) -> list[Table]:
        tables = ({"scalar_type": INT8, "sizes": [len(data)], "data": data, "dim_order": [0]} for data in tensors)
        return [{"val": ("Tensor", table)} for table in tables]

    tables = [
        {"method_name": name, "cases": [{"inputs": values(given), "outputs": values(made)} for given, made in cases]}
        for name, cases in suites
    ]
    return _BUNDLE.encode({"version": 2, "suites": tables, "program": pte})


def npu_in_place(name: str) -> tuple[Table, bytes]:
    """A method and its payload: the delegate of a file with two inputs, whose outputs lie at its inputs' addresses."""
    program = container.unpack(program_of((TESTDATA / name).read_bytes()))
    original = program["execution_plan"][0]
    steps = (step["instr_args"] for step in original["chains"][0]["instructions"])
    (call,) = (table for kind, table in steps if kind == "DelegateCall")
    (delegate,) = original["delegates"]
    index = delegate["processed"]["index"]
    in_segment = delegate["processed"]["location"]
    payload = program["segments"][index] if in_segment else program["backend_delegate_data"][index]["data"]
    values = [
        ("Tensor", original["values"][arg]["val"][1] | {"allocation_info": tensor(offset)[1]["allocation_info"]})
        for arg, offset in zip(call["args"], (1024, 2048, 2048, 1024), strict=True)
    ]
    method = plan("npu", values, [0, 1], [2, 3], [("DelegateCall", {"args": [0, 1, 2, 3]})])
    return method | {"delegates": [delegate | {"processed": {}}], "non_const_buffer_sizes": [0, 4096]}, payload
