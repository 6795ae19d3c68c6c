"""State that a model keeps outside its buffers, which torch.export would freeze at its first value.

A few runs of the model show what each attribute that a call changes is. One that is only counted, overwritten or a
cache is harmless. Tensors of fixed shapes become buffers for the export. Anything else is refused.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_structure, tree_unflatten

from arm.base.errors import InputError
from arm.frontend.attributes import Attribute, attributes, is_same, snapshot
from arm.frontend.model import Model
from arm.frontend.signature import Inputs

Settings = Mapping[Attribute, Any]


class _Unknown:
    """Can be counted up, appended to and printed, but any use of its value fails."""

    def _unchanged(self, *_: object) -> "_Unknown":
        return self

    def _fail(self, *_: object) -> Any:
        raise LookupError("the value is used")

    __add__ = __radd__ = __sub__ = append = get = __getitem__ = __setitem__ = _unchanged
    __bool__ = __eq__ = __ne__ = __hash__ = __iter__ = _fail


class _Run(NamedTuple):
    results: list[Any]  # The outputs and the buffers.
    changed: dict[Attribute, Any]  # With their new values.


def _run(model: Model, inputs: Inputs, settings: Settings | None = None) -> _Run:
    """One call from the first state, but for `settings`."""
    with model.evaluating(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for attribute, value in (settings or {}).items():
            attribute.set(_copied(value))
        before = {each: snapshot(each.get()) for each in attributes(model.roots)}
        results = [*model(inputs), *(buffer.clone() for root in model.roots for buffer in root.buffers())]
        changed = (
            each for each in attributes(model.roots) if not is_same(before.get(each, [None]), snapshot(each.get()))
        )
        return _Run(results, {each: _copied(each.get()) for each in changed})


def _copied(value: Any) -> Any:
    try:
        return copy.deepcopy(tree_map(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, value))
    except (TypeError, RuntimeError):  # It holds something like a file, so it is neither a cache nor a tensor.
        return _Unknown()


def _equal(a: Any, b: Any) -> bool:
    return is_same(snapshot(a), snapshot(b), by_value=True)


class _Probe:
    """Calls on the example and on another input, since the example may be all zeros."""

    def __init__(self, model: Model, first: _Run) -> None:
        generator, example = torch.Generator().manual_seed(0), model.signature.examples
        other = (
            x + torch.rand(x.shape, generator=generator).to(x.dtype) if x.is_floating_point() else x for x in example
        )
        self.model, self.inputs = model, (example, tuple(x.roll(1) if x.dim() else x for x in other))
        try:
            self.runs = [first, _run(model, self.inputs[1])]
        except InputError:  # The model takes only some values.
            self.runs = [first]

    def runs_with(self, settings: Settings) -> list[_Run] | None:
        """None if the settings make any difference to the results."""
        try:
            runs = [_run(self.model, inputs, settings) for inputs, _ in zip(self.inputs, self.runs)]
        except InputError:
            return None
        return runs if all(_equal(new.results, old.results) for new, old in zip(runs, self.runs)) else None

    def ignores(self, some: Sequence[Attribute]) -> bool:
        return self.runs_with({each: _Unknown() for each in some}) is not None

    def only_caches(self, some: Sequence[Attribute]) -> bool:
        """Their values do not depend on the input, stay as they are in later calls, and change no result."""
        filled = {each: self.runs[0].changed[each] for each in some}
        later = self.runs_with(filled)
        return later is not None and all(
            _equal(run.changed.get(each, value), value)
            for run in (*self.runs, *later)
            for each, value in filled.items()
        )

    def first_value(self, attribute: Attribute) -> Any:
        """Tensors of the shapes that it has after a call, or None. Zeros may stand for a state that starts as None."""
        old, new = attribute.get(), self.runs[0].changed[attribute]
        if not tree_leaves(new) or not all(isinstance(leaf, Tensor) for leaf in tree_leaves(new)):
            return None
        if _types(old) == _types(new):
            return old
        runs = self.runs_with({attribute: (zeros := tree_map(torch.zeros_like, new))}) or []
        follows = [_equal(a.changed.get(attribute), b.changed.get(attribute)) for a, b in zip(runs, self.runs)]
        return zeros if runs and all(follows) and _types(runs[0].changed.get(attribute)) == _types(new) else None


def _types(tree: Any) -> object:
    return tree_structure(tree), [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in tree_leaves(tree)]


def find_hidden_state(model: Model, others: Sequence[Model] = ()) -> Settings:
    """The first value of each attribute to keep as state. `others` are the program's other methods."""
    if not isinstance(model.source, torch.nn.Module):
        return {}
    weights = _checksums(model)
    first = _run(model, model.signature.examples)
    if not _equal(weights, _checksums(model)):
        _check_that_weights_settle(model)
    if not first.changed:
        return {}
    own = _Probe(model, first)
    probes = [own, *(_Probe(other, _run(other, other.signature.examples)) for other in others)]

    def is_ignored(some: Sequence[Attribute]) -> bool:
        return all(probe.ignores([each for each in some if each in _held(probe, first)]) for probe in probes)

    used = [] if is_ignored([*first.changed]) else [each for each in first.changed if not is_ignored([each])]
    steady = [each for each in first.changed if _equal(own.runs[-1].changed.get(each), first.changed[each])]
    caches = (
        steady
        if steady and own.only_caches(steady)
        else [each for each in steady if each in used and own.only_caches([each])]
    )
    kept = {each: None if others else own.first_value(each) for each in used if each not in caches}
    for attribute in (each for each, value in kept.items() if value is None):
        kind = type(first.changed[attribute]).__name__
        raise InputError(
            f"{model.name}: each call changes {attribute.label} ({kind}), and the next one reads it, but export would "
            "freeze that state at its first value. Keep it in a tensor of a fixed shape with register_buffer, "
            "and choose by it with torch.where."
        )
    return kept


def _checksums(model: Model) -> dict[str, Tensor]:
    weights = (pair for root in model.roots for pair in root.named_parameters() if pair[1].is_floating_point())
    return {name: weight.detach().float().norm() for name, weight in weights if type(weight) is torch.nn.Parameter}


def _check_that_weights_settle(model: Model) -> None:
    """A constraint, such as a largest norm, changes a weight once. State goes on changing."""
    before = _checksums(model)
    _run(model, model.signature.examples)
    for name, after in _checksums(model).items():
        if not torch.isclose(before[name], after, rtol=1e-6, atol=0, equal_nan=True):
            cause = f"each call changes the parameter {name}, but a program's weights are constant"
            raise InputError(f"{model.name}: {cause}. Keep that state with register_buffer.")


def _held(probe: _Probe, first: _Run) -> set[Attribute]:
    """The changed attributes that are this method's too. A call may add one to a layer."""
    homes = {id(vars(layer)) for root in probe.model.roots for layer in root.modules()}
    return {each for each in first.changed if each.home in homes} | set(attributes(probe.model.roots))


@contextmanager
def as_buffers(module: torch.nn.Module, state: Settings) -> Iterator[None]:
    """Inside `evaluating`, which removes them again. Each call fills the attributes from buffers, and stores them."""
    flat = {attribute: tree_flatten(value) for attribute, value in state.items()}
    names = {each: [f"attribute{i}_{each.key}_{j}" for j in range(len(flat[each][0]))] for i, each in enumerate(flat)}
    for attribute, (leaves, _) in flat.items():
        for name, leaf in zip(names[attribute], leaves):
            torch.nn.Module.register_buffer(module, name, leaf.detach().clone())
        attribute.set(None)

    def load(layer: torch.nn.Module, _args: object) -> None:
        for attribute, (_, structure) in flat.items():
            attribute.set(tree_unflatten([getattr(layer, name).clone() for name in names[attribute]], structure))

    def store(layer: torch.nn.Module, _args: object, _result: object) -> None:
        for attribute in flat:
            for name, leaf in zip(names[attribute], tree_leaves(attribute.get()), strict=True):
                getattr(layer, name).copy_(leaf)
            attribute.set(None)

    with ExitStack() as hooks:
        if state:
            hooks.enter_context(module.register_forward_pre_hook(load, prepend=True))
            hooks.enter_context(module.register_forward_hook(store))
        yield
