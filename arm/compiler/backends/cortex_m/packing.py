"""Weights in the orders that gemm.h and depthwise.cc describe."""

import numpy as np
import torch

from arm.compiler.backends.cortex_m.scaling import Scaling
from arm.formats.cortex_m_payload import Isa, aligned
from arm.ir.graph import Value


def depth_step(isa: Isa, input_size: int) -> int:
    return {Isa.PORTABLE: 4, Isa.DSP: 8, Isa.HELIUM: 16 // input_size}[isa]


def pack_conv(
    isa: Isa, weights: np.ndarray, bias: np.ndarray, input_size: int, input_zp: int, scaling: Scaling
) -> tuple[Value, Value] | None:
    """`weights` has a row for each output channel. None if 32 bits are too few for the sums and their scaling."""
    lanes, step = 4 if isa is Isa.HELIUM else 2, depth_step(isa, input_size)
    if (constants := _constants(weights, bias, input_size, input_zp, scaling, lanes)) is None:
        return None
    grouped = _padded(weights, lanes, step).reshape(len(constants), lanes, -1)
    if isa is Isa.HELIUM:
        grouped = grouped.reshape(len(grouped), lanes, -1, step).transpose(0, 2, 1, 3)
    elif isa is Isa.DSP and input_size == 1:
        grouped = grouped.reshape(len(grouped), lanes, -1, 2, 2).transpose(0, 2, 4, 3, 1)
    else:
        grouped = grouped.transpose(0, 2, 1)
    return _joined(grouped), _joined(constants[..., 0].astype("<i4"), *_scales(isa, constants))


def pack_depthwise(
    isa: Isa, weights: np.ndarray, bias: np.ndarray, input_size: int, input_zp: int, scaling: Scaling
) -> Value | None:
    lanes = 8 if isa is Isa.HELIUM else 4
    if (constants := _constants(weights, bias, input_size, input_zp, scaling, lanes)) is None:
        return None
    grouped = _padded(weights, lanes, 3).reshape(len(constants), lanes, -1).transpose(0, 2, 1)
    if isa is not Isa.HELIUM:
        return _joined(constants[..., 0].astype("<i4"), grouped.astype("<i2"), *_scales(isa, constants))
    even, odd = constants[:, 0::2], constants[:, 1::2]
    biases = np.concatenate([even, odd], axis=1)[..., 0].astype("<i4")
    return _joined(biases, grouped, *_scales(isa, even), *_scales(isa, odd))


def _constants(
    weights: np.ndarray, bias: np.ndarray, input_size: int, zp: int, scaling: Scaling, lanes: int
) -> np.ndarray | None:
    """By group and lane: the bias less the zero point's share, the multiplier, and the left and right shifts."""
    bias = bias.astype(np.int64)
    gains = np.abs(weights, dtype=np.int16).sum(axis=1, dtype=np.int64)
    if (scales := scaling.in_32_bits(np.abs(bias) + gains * ((1 << 8 * input_size - 1) + abs(zp)))) is None:
        return None
    rows = np.column_stack([bias - zp * weights.sum(axis=1, dtype=np.int64), scales])
    return _padded(rows, lanes, 1).reshape(-1, lanes, 4)


def _scales(isa: Isa, constants: np.ndarray) -> list[np.ndarray]:
    _, multiplier, left, right = constants.transpose(2, 0, 1)
    return [multiplier.astype("<i4"), left.astype(np.int8), (~right if isa is Isa.HELIUM else right).astype(np.int8)]


def _padded(matrix: np.ndarray, row_step: int, column_step: int) -> np.ndarray:
    padded = np.zeros((aligned(matrix.shape[0], row_step), aligned(matrix.shape[1], column_step)), matrix.dtype)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded


def _joined(*fields: np.ndarray) -> Value:
    """For each group, its part of every field."""
    rows = [np.ascontiguousarray(field).reshape(len(field), -1).view(np.uint8) for field in fields]
    return Value.constant(torch.from_numpy(np.concatenate(rows, axis=1).reshape(-1).view("<i4")))
