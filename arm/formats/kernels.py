"""Which kernel of the runtime stands for a PyTorch operator. Kernels are out variants: they are given their outputs."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from arm.formats.operators import symbol_for
from arm.formats.tensors import DTYPE_CODES
from arm.ir.graph import Value

aten = torch.ops.aten

# The ATen kernels of ExecuTorch's portable library. A test compares them with the wheel's list.
_PORTABLE = """
    _adaptive_avg_pool2d.out _cdist_forward.out _conj_physical.out _log_softmax.out _native_batch_norm_legit.out
    _native_batch_norm_legit.no_stats_out _native_batch_norm_legit_no_training.out _pdist_forward.out _softmax.out
    _to_copy.out abs.out acos.out acosh.out add.out add.Scalar_out addmm.out alias_copy.out amax.out amin.out
    any.all_out any.dims_out any.out arange.out arange.start_out argmax.out argmin.out as_strided_copy.out asin.out
    asinh.out atan.out atan2.out atanh.out avg_pool2d.out bitwise_and.Scalar_out bitwise_and.Tensor_out
    bitwise_not.out bitwise_or.Scalar_out bitwise_or.Tensor_out bitwise_xor.Scalar_out bitwise_xor.Tensor_out
    bitwise_left_shift.Tensor_out bitwise_left_shift.Tensor_Scalar_out bitwise_right_shift.Tensor_out
    bitwise_right_shift.Tensor_Scalar_out bmm.out cat.out ceil.out clamp.out clamp.Tensor_out clone.out
    constant_pad_nd.out convolution.out copy.out cos.out cosh.out cumsum.out detach_copy.out diagonal_copy.out
    div.out div.Scalar_mode_out div.Scalar_out div.out_mode embedding.out empty.out eq.Scalar_out eq.Tensor_out
    elu.out erf.out exp.out expand_copy.out expm1.out fill.Scalar_out fill.Tensor_out flip.out floor.out
    floor_divide.out fmod.Tensor_out fmod.Scalar_out full.out full_like.out gather.out ge.Scalar_out ge.Tensor_out
    gelu.out glu.out grid_sampler_2d.out gt.Scalar_out gt.Tensor_out hardtanh.out index.Tensor_out index_put.out
    index_select.out isinf.out isnan.out le.Scalar_out le.Tensor_out leaky_relu.out lift_fresh_copy.out log.out
    log10.out log1p.out log2.out logical_and.out logical_not.out logical_or.out logical_xor.out logit.out
    lt.Scalar_out lt.Tensor_out masked_fill.Scalar_out masked_scatter.out masked_select.out max.dim_max
    max.unary_out maximum.out max_pool2d_with_indices.out mean.out mean.dtype_out min.dim_min min.unary_out
    minimum.out mm.out mul.out mul.Scalar_out narrow_copy.out native_dropout.out native_group_norm.out
    native_layer_norm.out ne.Scalar_out ne.Tensor_out neg.out nonzero.out ones.out permute_copy.out
    pixel_shuffle.out pixel_unshuffle.out pow.Scalar_out pow.Tensor_Scalar_out pow.Tensor_Tensor_out prod.int_out
    prod.out rand.out randn.out reciprocal.out relu.out remainder.Tensor_out remainder.Scalar_out repeat.out
    repeat_interleave.Tensor_out reflection_pad1d.out reflection_pad2d.out reflection_pad3d.out
    replication_pad1d.out replication_pad2d.out replication_pad3d.out roll.out round.out rsqrt.out rsub.Scalar_out
    scalar_tensor.out scatter.src_out scatter.value_out scatter_add.out select_copy.int_out select_scatter.out
    sigmoid.out sign.out sin.out sinh.out slice_copy.Tensor_out slice_scatter.out split_copy.Tensor_out
    split_with_sizes_copy.out sqrt.out squeeze_copy.dim_out squeeze_copy.dims_out stack.out sub.out sub.Scalar_out
    sum.IntList_out t_copy.out tan.out tanh.out topk.values transpose_copy.int_out tril.out trunc.out
    unbind_copy.int_out unfold_copy.out unsqueeze_copy.out upsample_bilinear2d.vec_out _upsample_bilinear2d_aa.out
    upsample_nearest2d.vec_out var.correction_out var_mean.correction_out var.out view_as_real_copy.out
    view_copy.out where.self_out zeros.out
"""
_QUANTIZED = "quantize_per_tensor dequantize_per_tensor quantize_per_channel dequantize_per_channel"
TO_DIM_ORDER = "dim_order_ops::_to_dim_order_copy.out"
CLONE_DIM_ORDER = "dim_order_ops::_clone_dim_order.out"
COPY = "aten::copy_"
# Of a counted loop. All but TAKE_PART are built in to the stock runtime.
COUNT, COMPARE = "executorch_prim::add.Scalar", "executorch_prim::eq.Scalar"
TAKE_PART, PUT_PART = "aten::narrow_copy.out", "executorch_prim::et_copy_index.tensor"
STOCK_KERNELS = frozenset(
    [f"aten::{name}" for name in _PORTABLE.split()]
    + [f"quantized_decomposed::{name}.out" for name in _QUANTIZED.split()]
    + [TO_DIM_ORDER, CLONE_DIM_ORDER, COPY]
)
_SET_BY_OUTPUT = ("dtype", "layout", "device", "pin_memory")


class Kernel(NamedTuple):
    name: str  # Such as "aten::add.out".
    arguments: tuple[Any, ...]  # The schema of each argument before the outputs.


def copying(target: OpOverload) -> OpOverload:
    """A view operator's `_copy` form, and any other as it is."""
    packet = getattr(aten, f"{target._opname}_copy", None) if target.is_view and target.namespace == "aten" else None
    return getattr(packet, target._overloadname, target)


# These keep the elements in row-major order, so they need no kernel: the output is planned on top of the input.
_SQUEEZES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default)
_VIEWS = (aten.view.default, aten.alias.default, aten.detach.default, *_SQUEEZES)
RESHAPES = frozenset([*_VIEWS, *map(copying, _VIEWS), aten._unsafe_view.default, aten.reshape.default])
COPIES = frozenset([aten.clone.default, aten._to_copy.default])


_CHOICES = "amax amin cat constant_pad_nd copy embedding flip gather index_select max min scatter topk where"


def rounds(target: OpOverload, outputs: Sequence[Value]) -> bool:
    """Whether it makes new floats, and does not only move or choose them."""
    moves = target in COPIES or target.is_view or torch.Tag.view_copy in target.tags
    return not moves and target._opname not in _CHOICES.split() and any(y.dtype.is_floating_point for y in outputs)


def has_cpu_kernel(target: OpOverload) -> bool:
    """Whether the stock ExecuTorch runtime can run this operator."""
    return target in RESHAPES or target in COPIES or kernel_of(target).name in STOCK_KERNELS


def has_own_kernel(target: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Sequence[Any]) -> bool:
    """Whether our runtime can run this call. A tensor may be a Tensor or a Value, and outputs may be left out."""

    def stored(item: Any) -> Any:
        if isinstance(item, torch.Tensor | Value):
            shape, code = list(item.shape), DTYPE_CODES.get(item.dtype)
            return {"scalar_type": code, "sizes": shape, "dim_order": range(len(shape))}
        return [*map(stored, item)] if isinstance(item, list | tuple) else item

    def argument(formal: Any) -> Any:
        item = given.get(formal.name, formal.default_value)
        if isinstance(item, int | float) and isinstance(formal.type, torch.TensorType):
            return stored(torch.tensor(item))
        return [item] if isinstance(item, int) and "List" in str(formal.type) else stored(item)

    if target in RESHAPES or target in COPIES:
        return True
    kernel, given = kernel_of(target), {**dict(zip((each.name for each in target._schema.arguments), args)), **kwargs}
    return symbol_for(kernel.name, [*map(argument, kernel.arguments), *map(stored, outputs)]) is not None


@cache
def kernel_of(target: OpOverload) -> Kernel:
    """The out variant; for an operator that declares none, the one that ExecuTorch's convention gives it."""
    target = copying(target)
    namespace, name = target._schema.name.split("::")
    packet = getattr(getattr(torch.ops, namespace), name)
    wanted = _signature(target._schema.arguments)
    without_options = [argument for argument in wanted if argument[0] not in _SET_BY_OUTPUT]
    for signature in (wanted, without_options):
        for overload in packet.overloads():
            arguments = getattr(packet, overload)._schema.arguments
            inputs = [argument for argument in arguments if not argument.is_out]
            if len(inputs) < len(arguments) and _signature(inputs) == signature:
                return Kernel(f"{namespace}::{name}.{overload}", tuple(inputs))
    # ATen declares every out variant that it has, so a name by convention could be that of another overload's.
    overload = target._overloadname if namespace == "aten" else f"{target._schema.overload_name}_out".lstrip("_")
    return Kernel(f"{namespace}::{name}.{overload}", tuple(target._schema.arguments))


@cache
def operator_of(kernel: str) -> OpOverload:
    """The reverse of `kernel_of`. Raises AttributeError if this process knows no such operator."""
    namespace, name = kernel.partition(".")[0].split("::")
    if namespace == "quantized_decomposed":
        from torch.ao.quantization.fx import _decomposed  # noqa: F401  Registers them.
    packet = getattr(getattr(torch.ops, namespace), name)
    for overload in packet.overloads():
        target: OpOverload = getattr(packet, overload)
        if not any(argument.is_out for argument in target._schema.arguments) and kernel_of(target).name == kernel:
            return target
    raise AttributeError(kernel)


def _signature(arguments: list[Any]) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in arguments]
