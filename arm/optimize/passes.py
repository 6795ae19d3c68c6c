"""The order of the passes."""

from collections.abc import Callable

from arm.graph.ir import Graph
from arm.optimize.affine import add_masks, affine_to_depthwise, fold_inputs, fold_outputs
from arm.optimize.convolutions import shrink_strides
from arm.optimize.functions import fuse_functions
from arm.optimize.layout import choose_layouts
from arm.optimize.sums import lower_sums
from arm.rewrite.builder import Builder
from arm.target import Target

Pass = Callable[[Graph, Builder], Graph]


def passes(target: Target, quantized: bool) -> list[Pass]:
    if not quantized:
        return [choose_layouts, fold_outputs, lower_sums]
    first = [shrink_strides] if target.is_ethos_u else []
    folds = [fold_outputs, fold_inputs, affine_to_depthwise, fold_outputs]
    return [*first, add_masks, choose_layouts, *folds, fuse_functions, lower_sums]


def optimize(graph: Graph, target: Target, quantized: bool) -> Graph:
    for each in passes(target, quantized):
        graph = each(graph, Builder(target, quantized))
    return graph
