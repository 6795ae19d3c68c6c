"""Marks the tensors that PT2E is to observe: activations, weights and biases.

Other constants stay in float, and the compiler quantizes each as its operator needs.
"""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantizer import DerivedQuantizationSpec, QuantizationAnnotation, SharedQuantizationSpec

from arm.compat.expose import changing, is_float
from arm.compat.quantization_config import QuantizationConfig

Config = QuantizationConfig | None  # None is float.
_KEY = "quantization_annotation"
_MASK_LEVEL = -1e4  # What is this far below zero stands for minus infinity.


def _names(text: str) -> set[str]:
    return set(text.split())


_WEIGHTED = {"linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
_CLAMPS = {"relu", "relu6", "hardtanh", "clamp", "clamp_min"}
_MOVES = _names("""
    _unsafe_view alias amax amin cat channel_shuffle chunk clone concat concatenate contiguous detach dropout expand
    expand_as feature_dropout flatten flip gather index index_select max_pool1d max_pool2d max_pool3d movedim narrow
    permute pixel_shuffle pixel_unshuffle repeat reshape roll select slice split split_with_sizes squeeze stack t tile
    transpose unbind unflatten unsafe_split unsqueeze upsample_nearest1d upsample_nearest2d view
""")
_CARRIES_MASK = _MOVES | _names("""
    _to_copy add div fill full full_like lift_fresh_copy masked_fill mul new_full rsub scalar_tensor sub to tril triu
    type_as where
""")
_READS_NO_VALUES = {"_assert_tensor_metadata", "sym_size", "sym_numel", "full_like", "ones_like", "zeros_like"}


def is_annotated(node: Node) -> bool:
    return _KEY in node.meta and node.meta[_KEY]._annotated


def annotate(model: GraphModule, configs: Mapping[Node, Config], io: Config) -> None:
    unsafe = changing(model)
    static, masks = _constants_and_masks(model, unsafe)
    nodes = model.graph.nodes
    observed = {node for node in nodes if is_float(node)} - static - masks - unsafe
    observed -= {node for node in nodes if _is_fused_with_user(node, configs)}

    for node in nodes:
        config = io if node.op in ("placeholder", "output") else configs[node]
        reads_values = node.op in ("placeholder", "call_function", "output") and _name(node) not in _READS_NO_VALUES
        if config is None or node in static or is_annotated(node) or not reads_values:
            continue
        given, made = config.input_activation, config.output_activation
        if node.op != "call_function":
            given, made = made, given
        sources = [arg for arg in tree_leaves(node.args) if isinstance(arg, Node) and arg in observed]
        inputs: dict[Node, Any] = dict.fromkeys(sources, given) if given else {}
        if inputs and _name(node) in _MOVES and set(filter(is_float, node.all_input_nodes)) <= set(inputs):
            made = made and SharedQuantizationSpec((sources[0], node))
            inputs |= {source: SharedQuantizationSpec((sources[0], node)) for source in inputs if source != sources[0]}
        elif node.target is operator.getitem and _name(parent := node.args[0]) in _MOVES and is_annotated(parent):
            edges = parent.meta[_KEY].input_qspec_map
            made = SharedQuantizationSpec((next(iter(edges)), parent)) if edges else made
        elif _name(node) in _WEIGHTED and node.args[1] in static:
            inputs |= _parameters(node, config, static, node.args[0] in inputs)
        node.meta[_KEY] = QuantizationAnnotation(inputs, made if node in observed else None, _annotated=True)


def _name(node: Node) -> str:
    return getattr(node.target, "_opname", "")


def _constants_and_masks(model: GraphModule, unsafe: set[Node]) -> tuple[set[Node], set[Node]]:
    """The nodes that do not depend on the input, and those that hold a mask's huge values, which would ruin a scale."""
    static: set[Node] = set()
    masks: set[Node] = set()
    for node in model.graph.nodes:
        sources = node.all_input_nodes
        if node.op in ("get_attr", "call_function") and node not in unsafe and static.issuperset(sources):
            static.add(node)
        if node.op == "get_attr":
            data = operator.attrgetter(str(node.target))(model)
            is_mask = isinstance(data, torch.Tensor) and data.is_floating_point() and bool((data <= _MASK_LEVEL).any())
        else:
            numbers = (arg for arg in tree_leaves(node.args) if isinstance(arg, int | float))
            has_huge = _name(node) not in _MOVES and any(number <= _MASK_LEVEL for number in numbers)
            is_mask = _name(node).rstrip("_") in _CARRIES_MASK and (has_huge or not masks.isdisjoint(sources))
        if is_mask:
            masks.add(node)
    return static, masks


def _is_fused_with_user(node: Node, configs: Mapping[Node, Config]) -> bool:
    """A layer is observed after its batch norm and its ReLU, which it can apply before it rounds."""
    if len(node.users) != 1 or configs[user := next(iter(node.users))] is not configs[node]:
        return False
    if _name(user) == "batch_norm":
        return _name(node) in _WEIGHTED
    is_clamped = _name(user) in _CLAMPS and len(user.all_input_nodes) == 1
    return is_clamped and _name(node) in {*_WEIGHTED, "batch_norm", "add"}


def _parameters(node: Any, config: QuantizationConfig, static: set[Node], has_scale: bool) -> dict[Node, Any]:
    source, weight, bias = node.args[0], node.args[1], node.args[2] if len(node.args) > 2 else None
    if (spec := config.weight) is None:
        return {}
    per_channel = spec.qscheme in (torch.per_channel_symmetric, torch.per_channel_affine)
    if per_channel and "transpose" in _name(node):
        if node.args[6:7] not in ((), (1,)):
            return {}  # With groups, no axis of the weight is the output's channel.
        spec = replace(spec, ch_axis=1)
    if bias not in static:
        return {weight: spec}
    if config.bias:
        return {weight: spec, bias: config.bias(node) if callable(config.bias) else config.bias}
    activation = config.input_activation if has_scale else None
    if not activation or activation.dtype == torch.int16:  # PT2E has no type for a 48-bit bias.
        return {weight: spec}
    limit, scheme = torch.iinfo(torch.int32).max, torch.per_channel_symmetric if per_channel else spec.qscheme
    edges = [(source, node), (weight, node)]
    axis = 0 if per_channel else None
    return {weight: spec, bias: DerivedQuantizationSpec(edges, _bias_scale, torch.int32, -limit, limit, scheme, axis)}


def _bias_scale(observers: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    input_scale, weight_scale = (observer.calculate_qparams()[0] for observer in observers)
    scale = (input_scale * weight_scale).float()
    return scale, torch.zeros_like(scale, dtype=torch.int32)
