"""Rewrites a model so that an observer can be put on each of its activations."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# These have activations inside them whose ranges do not follow from those of their inputs.
_COMPOSITE = {aten.scaled_dot_product_attention, aten.einsum, aten.bilinear, aten.cosine_similarity}
_COMPOSITE |= {aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu}
_COMPOSITE |= {aten.lstm_cell, aten.gru_cell, aten.rnn_tanh_cell, aten.rnn_relu_cell}


def expose_activations(model: GraphModule, is_quantized: Callable[[Node], bool]) -> None:
    graph = model.graph
    for node in list(graph.nodes):
        if getattr(node.target, "overloadpacket", None) in _COMPOSITE and is_quantized(node):
            _split(model, node)
    place = {node: i for i, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if _mutates(node) and (pure := _pure(node.target)):
            source = node.args[0]
            is_last_use = all(user is node or (place[user] < place[node] and not _base(user)) for user in source.users)
            dtypes = {getattr(operand.meta.get("val"), "dtype", None) for operand in node.all_input_nodes}
            if source.op == "call_function" and not _base(source) and is_last_use and len(dtypes) == 1:
                node.target = pure
    _isolate(model)
    model.recompile()


def changing(model: GraphModule) -> set[Node]:
    """The tensors that are changed in place, with all their views. An observer would take the change for itself."""
    roots: dict[Node, Node] = {}
    for node in model.graph.nodes:
        roots[node] = roots[base] if (base := _base(node)) else node
    changed = {roots[node] for node in roots if _mutates(node)}
    return {node for node, root in roots.items() if root in changed}


def is_float(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32


def _isolate(model: GraphModule) -> None:
    """Puts a copy, which can be observed, between each changing tensor and the operators that make and read it."""
    graph = model.graph

    def copy_of(source: Node, like: Node) -> Node:
        copy = graph.call_function(aten.clone.default, (source,))
        copy.meta = like.meta | {"val": source.meta["val"]}
        return copy

    unsafe = set(filter(is_float, changing(model)))
    for node in list(graph.nodes):
        for source in node.all_input_nodes:
            if source in unsafe and source is not _base(node):
                with graph.inserting_before(node):
                    node.replace_input_with(source, copy_of(source, source if node.op == "output" else node))
    for node in list(graph.nodes):
        if node in unsafe and node.op == "call_function" and not _base(node):
            with graph.inserting_after(node):
                copy = copy_of(node, node)
            node.replace_all_uses_with(copy)
            copy.args = (node,)


def _split(model: GraphModule, node: Any) -> None:
    operands = node.all_input_nodes
    values: list[Any] = [operand.meta.get("val") for operand in operands]
    if not all(isinstance(value, torch.Tensor) and all(isinstance(n, int) for n in value.shape) for value in values):
        return  # A trace would fix its dynamic shapes.

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(operands, tensors)).__getitem__)
        return tree_leaves(node.target(*args, **kwargs))

    examples = [torch.empty_strided(v.shape, v.stride(), dtype=v.dtype).zero_() for v in values]
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False):
        parts = make_fx(torch.func.functionalize(call))(*examples)
    copies = dict(zip(parts.graph.find_nodes(op="placeholder"), operands))
    with model.graph.inserting_before(node):
        for part in parts.graph.nodes:
            if part.op in ("call_function", "get_attr"):
                copies[part] = copy = model.graph.node_copy(part, copies.__getitem__)
                copy.meta = node.meta | {"val": part.meta.get("val")}
                if part.op == "get_attr":
                    copy.target = f"{node.name}{part.target}"
                    model.register_buffer(copy.target, getattr(parts, part.target))
    results = [copies[part] for part in tree_leaves(parts.graph.output_node().args)]
    if isinstance(node.meta["val"], torch.Tensor):
        node.replace_all_uses_with(results[0])
    for item in list(node.users):
        item.replace_all_uses_with(results[item.args[1]])
        model.graph.erase_node(item)
    model.graph.erase_node(node)


def _mutates(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and bool(_base(node)) and node.target._schema.arguments[0].is_write


def _base(node: Any) -> Node | None:
    """The node whose memory this one may share."""
    if node.target is operator.getitem:
        return node.args[0] if _base(node.args[0]) else None
    arguments = node.target._schema.arguments if isinstance(node.target, OpOverload) else []
    return node.args[0] if arguments and arguments[0].alias_info and isinstance(node.args[0], Node) else None


def _pure(target: OpOverload) -> OpOverload | None:
    if target.namespace != "aten" or torch.Tag.inplace_view in target.tags:
        return None
    return getattr(getattr(aten, target._opname.removesuffix("_"), None), target._overloadname, None)
