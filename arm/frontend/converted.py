"""Stand-ins for the calibration data of a model that PT2E has converted.

Its scales are kept, but the values inside a softmax or a norm need ranges too, and its example may well be all zeros.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument
from torch.fx import Node
from torch.utils._pytree import tree_unflatten

from arm.frontend.trace import example_inputs

_SPREADS = (1 / 4, 1 / 8, 1 / 8, 1 / 16)  # Standard deviations, as parts of an input's range.


def input_quantizers(exported: ExportedProgram) -> list[Node | None]:
    """For each tensor input, the call that quantizes it."""
    names, quantize = exported.graph_signature.user_inputs, torch.ops.quantized_decomposed.quantize_per_tensor.default
    inputs = (node for node in exported.graph.find_nodes(op="placeholder") if node.name in names)
    tensors = (node for node in inputs if isinstance(node.meta.get("val"), torch.Tensor))
    return [next((user for user in node.users if user.target is quantize), None) for node in tensors]


def spanning_samples(exported: ExportedProgram) -> list[tuple[torch.Tensor, ...]]:
    """The example, and seeded noise within the range of each quantized input."""
    example, generator = tuple(example_inputs(exported)), torch.Generator().manual_seed(0)

    def noise(like: torch.Tensor, quantize: Any, spread: float) -> torch.Tensor:
        scale, zero_point, least, most = quantize.args[1:5]
        steps = torch.empty_like(like).normal_((least + most) / 2, spread * (most - least), generator=generator)
        return (steps.clamp(least, most) - zero_point) * scale

    pairs = list(zip(example, input_quantizers(exported), strict=True))
    spreads = _SPREADS if any(node for _, node in pairs) else ()
    return [example, *(tuple(noise(x, node, spread) if node else x for x, node in pairs) for spread in spreads)]


def arguments(exported: ExportedProgram, tensors: Iterable[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The args and kwargs of a call with these flat tensors."""
    given = iter(tensors)
    specs: list[Any] = [spec.arg for spec in exported.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    flat = [next(given) if isinstance(spec, TensorArgument) else spec.value for spec in specs]
    return tree_unflatten(flat, exported.call_spec.in_spec)
