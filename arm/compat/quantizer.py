"""Quantizers: they choose a config for each operator of a model."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import Quantizer

from arm.base.errors import InputError
from arm.compat.annotate import Config, annotate
from arm.compat.compile_spec import ArmCompileSpec, TosaCompileSpec, TosaSpecification
from arm.compat.expose import expose_activations

_CONFIG = "arm_quantization_config"


class TOSAQuantizer(Quantizer):  # type: ignore[misc]
    """Where several `set_` calls choose one operator, the last counts. The config None leaves it in float."""

    def __init__(
        self, compile_spec_or_tosa_spec: ArmCompileSpec | TosaSpecification, use_composable_quantizer: bool = True
    ) -> None:
        super().__init__()
        spec = compile_spec_or_tosa_spec
        self.compile_spec = spec if isinstance(spec, ArmCompileSpec) else TosaCompileSpec(spec)
        self.tosa_spec = self.compile_spec.tosa_spec
        if not self.tosa_spec.support_integer():
            raise InputError(f"{self.tosa_spec} has no integer operators. Use TOSA-1.0+INT, or do not quantize.")
        self.use_composable_quantizer = use_composable_quantizer
        self.global_config: Config = None
        self.io_config: Config = None
        self._choices: list[tuple[str, Callable[[Node], bool], Config]] = []

    def set_global(self, quantization_config: Config) -> Self:
        self.global_config = quantization_config
        return self

    def set_io(self, quantization_config: Config) -> Self:
        """For the model's own inputs and outputs."""
        self.io_config = quantization_config
        return self

    def set_module_name(self, module_name: str, quantization_config: Config) -> Self:
        """For a module and its children, by its path such as "blocks.0"."""

        def is_inside(node: Node) -> bool:
            return any(f"{path}.".startswith(f"{module_name}.") for path, _ in _modules(node))

        self._choices.append((f"module name {module_name!r}", is_inside, quantization_config))
        return self

    def set_module_type(self, module_type: Callable[..., Any], quantization_config: Config) -> Self:
        name = f"{module_type.__module__}.{module_type.__qualname__}"
        at = len(self._choices) if self.use_composable_quantizer else 0  # There, a name wins over a type.
        choice = (f"module type {name}", lambda node: name in dict(_modules(node)).values(), quantization_config)
        self._choices.insert(at, choice)
        return self

    def set_node_target(self, node_target: Any, quantization_config: Config) -> Self:
        targets = _as_list(node_target)
        self._choices.append((f"target {node_target}", lambda node: node.target in targets, quantization_config))
        return self

    def set_node_name(self, node_name: str | Sequence[str], quantization_config: Config) -> Self:
        names = _as_list(node_name)
        self._choices.append((f"node name {node_name!r}", lambda node: node.name in names, quantization_config))
        return self

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        for description, chooses, _ in self._choices:
            if not any(map(chooses, model.graph.nodes)):
                warnings.warn(f"The {description} matches nothing in the model.", stacklevel=3)
        for node in model.graph.nodes:  # Before the nodes change. Those that replace one inherit its config.
            chosen = (config for _, chooses, config in reversed(self._choices) if chooses(node))
            node.meta[_CONFIG] = next(chosen, self.global_config)
        expose_activations(model, lambda node: node.meta[_CONFIG] is not None)
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        configs = {node: node.meta.pop(_CONFIG, self.global_config) for node in model.graph.nodes}
        for node, config in configs.items():
            if config is None and node.op == "call_function":  # Between quantized neighbours, nothing else shows it.
                node.meta["custom"] = node.meta.get("custom", {}) | {"arm_float": True}
        annotate(model, configs, self.io_config)
        return model

    def validate(self, model: GraphModule) -> None:
        configs = (self.global_config, self.io_config, *(config for _, _, config in self._choices))
        specs = (spec for config in configs if config for spec in (config.input_activation, config.output_activation))
        if not self.tosa_spec.support_extension("int16") and any(getattr(s, "dtype", 0) == torch.int16 for s in specs):
            raise InputError(f"{self.tosa_spec} has no 16-bit operators. Use {self.tosa_spec}+int16.")


class EthosUQuantizer(TOSAQuantizer):
    def __init__(self, compile_spec: ArmCompileSpec, use_composable_quantizer: bool = True) -> None:
        super().__init__(compile_spec, use_composable_quantizer)


class VgfQuantizer(TOSAQuantizer):
    def __init__(self, compile_spec: ArmCompileSpec, use_composable_quantizer: bool = True) -> None:
        super().__init__(compile_spec, use_composable_quantizer)


def _modules(node: Node) -> list[tuple[str, str]]:
    """The path and the type's name of each module that the operator is in."""
    return list((node.meta.get("nn_module_stack") or {}).values())


def _as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple | set) else [items]
