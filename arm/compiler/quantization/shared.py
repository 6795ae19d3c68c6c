"""Finds the values that are one value of the model in several methods, such as `prefill` and `decode`."""

from collections import defaultdict
from collections.abc import Hashable

from arm.ir.graph import Value
from arm.ir.layers import linear_layers
from arm.ir.program import Program


def twins(program: Program) -> list[list[Value]]:
    """Groups with a value from each of several methods. What calibration sees of one holds for the others."""
    groups = {id(group): group for group in ([node.inputs[0] for node in each] for each in linear_layers(program))}
    grouped = {value for group in groups.values() for value in group}
    made = defaultdict[Hashable, defaultdict[str, list[Value]]](lambda: defaultdict(list))
    for name, method in program.methods.items():
        for node in method.graph.nodes:
            if node.outputs[0].dtype.is_floating_point and node.outputs[0] not in grouped:
                made[node.origin.module, node.origin.source, node.origin.op, node.op][name].append(node.outputs[0])
    alike = (each.values() for each in made.values() if len(each) > 1 and len(set(map(len, each.values()))) == 1)
    return [*groups.values(), *(list(group) for values in alike for group in zip(*values))]
