"""Rounds weights a column at a time, and lets the columns that remain make up for each error (GPTQ)."""

import torch
from torch import Tensor

from arm.compiler.quantization.statistics import Input

_BLOCK = 64
_DAMPING = 0.01


def feedback_matrix(read: Input) -> Tensor:
    """Upper triangular. Row i says how an error in column i is passed on, and is divided by that error's weight."""
    moments = read.moments.double()
    # With few rows, most of the correlations are chance.
    damping = _DAMPING + 0.1 * len(moments) / max(read.rows, 1)
    moments.diagonal().add_(damping * moments.diagonal().mean() + 1e-30)
    factor: Tensor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(moments)), upper=True)
    return factor.float()


def noise_gain(feedback: Tensor) -> float:
    """The variance of an output's error, if the weights are rounded in steps of 1."""
    return float(feedback.diagonal().pow(-2).sum()) / 12


def round_with_feedback(rows: Tensor, steps: Tensor, top: int, feedback: Tensor) -> Tensor:
    columns, passed = (rows / steps[:, None]).T.contiguous(), feedback / feedback.diagonal()[:, None]
    for start in range(0, len(columns), _BLOCK):
        end = min(start + _BLOCK, len(columns))
        errors = torch.empty_like(columns[start:end])
        for at in range(start, end):
            wanted = columns[at] - passed[start:at, at] @ errors[: at - start]
            columns[at] = wanted.round().clamp(-top, top)
            errors[at - start] = wanted - columns[at]
        columns[end:].addmm_(passed[start:end, end:].T, errors, alpha=-1)
    return columns.T
