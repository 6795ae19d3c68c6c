import pytest
import torch
from executorch.runtime import Runtime
from torch import nn, randn

from arm.base.errors import CheckError, InputError
from arm.testing.cases.case import Case, integers
from arm.testing.cases.harness import assert_like_eager, build, check
from arm.testing.programs import kernels_of

torch.manual_seed(0)
X, U55 = randn(2, 8), "ethos-u55-128"
CUSTOM, OWN = {"all": "there is no rule"}, ("partition_test",)


@torch.library.custom_op("partition_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


def on_stock_runtime(built):
    program = Runtime.get().load_program(built.pte)
    return program.load_method("forward").execute(list(built.case.inputs))


def test_a_custom_operator_runs_between_two_delegates():
    built = check(Case("", lambda x: twice(x.tanh()).sigmoid(), X, on_cpu=CUSTOM), U55, OWN)
    assert "partition_test::twice.out" in kernels_of(built.pte) and len(built.program.delegates()) == 2
    (call,) = (node for node in built.program.default.graph.nodes if node.op == "call")
    assert "case.py" in call.origin.source


def test_parallel_branches_share_their_delegates():
    def branches(x):
        return sum(twice(x.sin() * n).relu() for n in (1, 2, 3)) + x.cos()

    assert len(check(Case("", branches, X, on_cpu=CUSTOM), U55, OWN).program.delegates()) == 2


def test_moves_between_cpu_operators_get_no_delegate():
    built = check(Case("", lambda x: twice(twice(x).T[1:].flatten()), X, on_cpu=CUSTOM), U55, OWN)
    assert not built.program.delegates() and not any("quantize" in name for name in kernels_of(built.pte))


def test_fallback_error_names_each_operator_and_its_line():
    with pytest.raises(CheckError, match=r"partition_test.twice.default at .*case.py:\d+: there is no rule"):
        build(Case("", lambda x: twice(x.tanh()), X), U55, cpu_fallback="error")
    check(Case("", lambda x: x.tanh(), X), U55, cpu_fallback="error")


def test_fallback_cortex_m_takes_what_the_npu_cannot():
    case = Case("", lambda x, i: x.tanh()[i].relu(), randn(600, 64), integers(0, 600, 64))
    assert "GATHER" in build(case, U55).reasons()[0]
    built = build(case, U55, cpu_fallback="cortex-m")
    assert not built.reasons()
    assert {delegate.backend for delegate in built.program.delegates()} == {"EthosUBackend", "ArmAotCortexM"}
    assert_like_eager(built, built.run("builtin"))


def test_an_operator_that_nothing_can_run_is_a_clear_error():
    with pytest.raises(InputError, match=r"case.py:\d+: aten.lgamma.default cannot run.*no kernel"):
        build(Case("", lambda x: x.lgamma(), X), "TOSA-1.0+FP")


def test_floats_stay_on_the_cpu_of_an_integer_target_without_quantization():
    built = build(Case("", nn.AvgPool3d(2), randn(1, 2, 4, 4, 4)), U55, quantize=False)
    assert all("add --quantize" in reason for reason in built.reasons())
    assert_like_eager(built, on_stock_runtime(built))


def small_network():
    return Case("", nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 64)), randn(1, 3, 6, 6))


def test_quantization_without_delegation_stores_int8_weights():
    case = small_network()
    built = build(case, "TOSA-1.0+INT", delegate=False)
    assert len(built.pte) < len(build(case, "TOSA-1.0+INT", delegate=False, quantize=False).pte) / 2
    assert [node.op for node in built.program.default.graph.nodes].count("quantize") == 4
    assert_like_eager(built, built.run("builtin"))
    import executorch.kernels.quantized  # noqa: F401  Registers the kernels.

    assert_like_eager(built, on_stock_runtime(built))


@pytest.mark.parametrize(
    ("target", "options", "namespace"),
    [(U55, {}, "cortex_m"), (U55, {"direct_drive": True}, "quantized_decomposed"), ("vgf", {}, "quantized_decomposed")],
)
def test_only_cortex_m_systems_get_cortex_m_operators(target, options, namespace):
    built = build(small_network(), target, delegate=False, quantize=True, **options)
    assert {name.partition("::")[0] for name in kernels_of(built.pte) if "per_tensor" in name} == {namespace}
