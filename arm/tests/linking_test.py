"""Payloads that share one pool of constants, and the files that hold them."""

import functools
import itertools
import struct
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime, Verification
from torch import nn

import arm
from arm.compiler.backends.ethos_u import linking
from arm.engines import host_library, qemu
from arm.formats import container, cortex_m_payload
from arm.formats.ethos_u_payload import pack, unpack
from arm.formats.needs import needs
from arm.simulator.run import run_payload

U55, U65, U85, M55 = "ethos-u55-128", "ethos-u65-512", "ethos-u85-512", "cortex-m55"


class Gate(nn.Module):
    """Has constant feature maps, one of them broadcast, and a table."""

    def __init__(self):
        super().__init__()
        self.offset, self.gain = nn.Parameter(torch.randn(1, 64, 8, 8)), nn.Parameter(torch.randn(1, 1, 8, 1))

    def forward(self, x):
        return torch.tanh((x + self.offset) * self.gain)


def heads():
    layers = [nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, 1, 1, groups=32), nn.Conv2d(32, 64, 3, 2, 1)]
    trunk = nn.Sequential(*layers, Gate(), nn.Conv2d(64, 64, 3, 1, 1), nn.ReLU())
    tops = [nn.Conv2d(64, 4, 1), nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)), nn.Sigmoid()]
    return [(nn.Sequential(trunk, top), torch.randn(1, 3, 32, 32) * (1 + i)) for i, top in enumerate(tops)]


def rows():
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    return [(model, torch.randn(count, 256)) for count in (1, 8)]


def tokens():
    model = nn.Sequential(nn.Embedding(512, 64), nn.Tanh(), nn.Linear(64, 16))
    return [(model, torch.randint(512, (1, count), dtype=torch.int32)) for count in (1, 8)]


def unrelated():
    return [(nn.Linear(64, 64), torch.randn(1, 64)) for _ in range(2)]


@functools.cache
def compiled(methods, target, **options):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return [
            (arm.compile(model.eval(), (x,), target, calibration_data=[(x,)], verify=False, **options), x)
            for model, x in methods()
        ]


def payloads_of(methods, target, **options):
    files = [container.unpack(result.pte) for result, _ in compiled(methods, target, **options)]
    assert all(len(file["backend_delegate_data"]) == 1 for file in files)
    return [file["backend_delegate_data"][0]["data"] for file in files]


def share_weights(payloads):
    return (cortex_m_payload if payloads[0][:4] == b"ACMD" else linking).share_weights(payloads)


def assert_nested(linked, payloads):
    for outer, inner in itertools.pairwise(linked):
        assert outer.endswith(inner) and (len(outer) - len(inner)) % 16 == 0
    assert len(linked[0]) < (1 + 0.12 * (len(payloads) - 1)) * max(map(len, payloads))


def simulated(payload):
    random = np.random.default_rng(0)
    ports = unpack(payload).inputs  # Those of 32 bytes or fewer are tokens.
    inputs = [random.integers(512 if port.nbytes <= 32 else 1 << 32, size=port.nbytes // 4) for port in ports]
    return run_payload(payload, [each.astype("<u4").tobytes() for each in inputs])


def commands_of(payload):
    data = unpack(payload).commands
    words = (word for (word,) in struct.iter_unpack("<I", data[32 if data[:4] == b"COP1" else 64 :]))
    return [(word & 0xFFFF, (word >> 16 << 32) + next(words) if word & 0x4000 else word >> 16) for word in words]


def transfers_in(payload):
    return commands_of(payload).count((16, 0))


@pytest.mark.parametrize("direct_drive", [False, True])
@pytest.mark.parametrize("target", [U55, U65])
@pytest.mark.parametrize("methods", [heads, rows])
def test_linked_command_streams_give_the_same_bytes(methods, target, direct_drive):
    payloads = payloads_of(methods, target, direct_drive=direct_drive)
    linked = share_weights(payloads)
    assert_nested(linked, payloads)
    assert list(map(simulated, linked)) == list(map(simulated, payloads))


@pytest.mark.parametrize("target", [U55, U65])
def test_a_dma_is_split_only_where_its_scales_differ(target):
    first, second, _ = payloads_of(heads, target, direct_drive=False)
    twin = pack(replace(unpack(first), scratch_bytes=unpack(first).scratch_bytes + 16))
    linked = share_weights([first, second, twin])
    assert transfers_in(linked[0]) == transfers_in(linked[2]) == transfers_in(first)
    assert transfers_in(linked[1]) > transfers_in(second)


@pytest.mark.parametrize("options", [{}, {"memory_mode": "Shared_Sram"}, {"direct_drive": True}])
@pytest.mark.parametrize("methods", [heads, rows, tokens])
def test_linked_u85_streams_give_the_same_bytes(methods, options):
    payloads = payloads_of(methods, U85, **options)
    linked = share_weights(payloads)
    assert_nested(linked, payloads)
    assert list(map(simulated, linked)) == list(map(simulated, payloads))


@pytest.mark.parametrize("code", [0x4100, 0x0200])
def test_a_stream_with_a_branch_or_an_unknown_command_stays_as_it_is(code):
    first, second, third = payloads_of(heads, U85)
    old = unpack(second).commands
    at = 32 + 4 * next(i for i, (code, _) in enumerate(commands_of(second)) if code & 0x4000)
    odd = pack(replace(unpack(second), commands=old[:at] + struct.pack("<HHI", code, 0, 0) + old[at + 8 :]))
    linked = share_weights([first, odd, third])
    assert linked[1] == odd
    assert_nested(linked[::2], [first, third])


@pytest.mark.parametrize("target", [U55, U85, M55])
def test_payloads_with_nothing_in_common_stay_as_they_are(target):
    first, second = payloads_of(unrelated, target)
    for payloads in ([first], [first, first], [first, second]):
        assert share_weights(payloads) == payloads


@pytest.mark.parametrize("target", [U55, M55])
def test_equal_payloads_stay_equal(target):
    first, second = payloads_of(rows, target)
    assert share_weights([first, second, first]) == [*(pair := share_weights([first, second])), pair[0]]


def repacked(pte, payloads, index):
    """The same program, with `payloads` in its file and the one at `index` as its delegate."""
    file = container.unpack(pte)
    assert not file["segments"][0]  # It has no constants outside the delegate.
    forward, *others = file["execution_plan"]
    delegates = [delegate | {"processed": {"index": index}} for delegate in forward["delegates"]]
    return container.pack([forward | {"delegates": delegates}, *others], payloads, [], [])


def on_the_stock_runtime(pte, x):
    host_library.register_with_executorch(needs(pte).npu_config)
    program = Runtime.get().load_program(pte, verification=Verification.InternalConsistency)
    return [y.clone() for y in program.load_method("forward").execute([x])]


@pytest.mark.parametrize("target", [U55, M55, "cortex-m4"])
@pytest.mark.parametrize("methods", [heads, rows])
def test_every_reader_takes_a_file_of_nested_payloads(methods, target):
    linked = share_weights(payloads_of(methods, target))
    assert_nested(linked, payloads_of(methods, target))
    for index, (result, x) in enumerate(compiled(methods, target)):
        pte = repacked(result.pte, [b"another delegate", *linked], 1 + index)
        assert len(pte) < len(linked[0]) + 4096
        assert container.unpack(pte)["segments"][1:] == linked
        assert needs(pte) == needs(result.pte)
        program = deserialize_pte_binary(pte).program
        (delegate,) = program.execution_plan[0].delegates
        assert program.backend_delegate_data[delegate.processed.index].data == linked[index]
        torch.testing.assert_close(on_the_stock_runtime(pte, x), on_the_stock_runtime(result.pte, x), rtol=0, atol=0)
        old, new = (qemu.Board(replace(result.job, pte=data)).run([x], "forward") for data in (result.pte, pte))
        torch.testing.assert_close(new, old, rtol=0, atol=0)


def test_only_aligned_proper_suffixes_become_segments():
    inner, outer = b"inner" * 9, b"16 bytes of head" + b"inner" * 9
    payloads = [inner, b"", outer[3:], outer, b"other", b"other"]
    plan = {"name": "forward", "delegates": [{"processed": {"index": index}} for index in range(len(payloads))]}
    file = container.unpack(container.pack([plan], payloads, [b"constant"], [b"state"]))
    stores = [[buffer["data"] for buffer in file["backend_delegate_data"]], file["segments"]]
    references = [delegate["processed"] for delegate in file["execution_plan"][0]["delegates"]]
    assert [stores[where["location"]][where["index"]] for where in references] == payloads
    assert file["segments"] == [b"constant", b"state", outer, inner]
    assert [delegate["processed"] for delegate in plan["delegates"]] == [{"index": index} for index in range(6)]
