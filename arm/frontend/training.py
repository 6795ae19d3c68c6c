"""Refuses layers that are still in training mode, since a program would drop values or learn as it runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from arm.base.errors import InputError
from arm.frontend.origins import origin_of


def check_eval_mode(name: str, exported: ExportedProgram, was_set: bool) -> None:
    """`was_set` says that the model was exported here, after eval()."""
    graphs = (module.graph for module in exported.graph_module.modules() if isinstance(module, GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if node.users and _is_training(node)):
        origin, given = origin_of(node), _arguments(node.target, node.args, node.kwargs)
        layer = f"{origin.op.split('.')[1].strip('_')} at {origin.source or origin.module or node.name}"
        if not was_set:  # Switching these layers alone would miss whatever else the model did `if self.training`.
            fix = "Call eval() on the model, or move_exported_model_to_eval after PT2E, and export it again."
            raise InputError(f"{name} was exported in training mode, as its {layer} shows. {fix}")
        fix = "dropout_p=0 unless self.training" if "dropout_p" in given else "training=self.training"
        raise InputError(f"{name}: {layer} stays in training mode after eval(). Pass {fix} to it.")


def _arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    schema = getattr(op, "_schema", None)
    return dict(zip((formal.name for formal in schema.arguments), args)) | dict(kwargs) if schema else {}


def is_training(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    given = _arguments(op, args, kwargs)
    drops = given.get("p") or (given.get("dropout") and given.get("num_layers", 1) > 1)
    learns = (given.get("training") or given.get("use_input_stats")) and given.get("running_mean") is not None
    is_random = given.get("dropout_p") or (given.get("training") and "rrelu" in str(op))
    return bool((given.get("train") and drops) or learns or is_random)


def _is_training(node: Node) -> bool:
    is_split = "bernoulli" in str(node.target) and "Dropout" in str(node.meta.get("nn_module_stack"))
    return is_split or is_training(node.target, node.args, node.kwargs)
