"""The order of the passes."""

from collections.abc import Callable
from functools import partial

from arm.base.target import Target
from arm.compiler.backends.ethos_u.convolutions import Measure, fill_lanes, halve_maxima, separate_pools, shrink_strides
from arm.compiler.backends.ethos_u.transposes import plan_transposes
from arm.compiler.passes.affine import add_masks, affine_to_depthwise, fold_inputs, fold_outputs
from arm.compiler.passes.functions import fuse_functions
from arm.compiler.passes.layout import choose_layouts
from arm.compiler.passes.splits import split_convolutions
from arm.compiler.passes.sums import lower_sums
from arm.ir.builder import Builder
from arm.ir.graph import Graph

Pass = Callable[[Graph, Builder], Graph]


def passes(target: Target, quantized: bool, measure: Measure) -> list[Pass]:
    if not quantized:
        return [choose_layouts, fold_outputs, lower_sums]
    folding = [add_masks, choose_layouts, fold_outputs, fold_inputs, affine_to_depthwise, fold_outputs]
    if not target.is_ethos_u:
        return [*folding, fuse_functions, split_convolutions, lower_sums]
    shaping: list[Pass] = [partial(fill_lanes, measure=measure), separate_pools, choose_layouts]
    moving = [split_convolutions, plan_transposes, split_convolutions, halve_maxima]
    return [shrink_strides, *folding, fuse_functions, *shaping, *moving, lower_sums]


def optimize(graph: Graph, target: Target, quantized: bool, measure: Measure) -> Graph:
    for loop in (node for node in graph.nodes if node.op == "while_loop"):
        loop.attrs = {name: optimize(inner, target, quantized, measure) for name, inner in loop.attrs.items()}
    for each in passes(target, quantized, measure):
        graph = each(graph, Builder(target, quantized))
    return graph
