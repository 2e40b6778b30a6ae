"""One averaged call, and redirecting the caller's targets to it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import NotCopied
from lightning_snapshot.base.structure import tensors_in
from lightning_snapshot.base.tensors import is_recording_python, is_tracing, same
from lightning_snapshot.ensemble.caller import Caller
from lightning_snapshot.ensemble.carried import refuse_changed_features
from lightning_snapshot.ensemble.early_exit import run_until_sure
from lightning_snapshot.ensemble.generation import Merge, can_generate, make_generate
from lightning_snapshot.ensemble.group import FirstCall, MemberGroup
from lightning_snapshot.ensemble.inputs import Inputs
from lightning_snapshot.ensemble.layout import ModuleLayout
from lightning_snapshot.ensemble.merging import Carry, Merger
from lightning_snapshot.ensemble.outputs import stack
from lightning_snapshot.ensemble.sums import copied
from lightning_snapshot.ensemble.vectorized import MemberOutputs, Vectorized

_APPLIED: dict[int, object] = {}  # For each model inside `applied()`, by its `id`: the object that applied it.


def ensemble_applied_to(model: nn.Module) -> object | None:
    """The ensemble whose `applied()` block the model is in, or ``None``."""
    return _APPLIED.get(id(model))


def mark_applied(model: nn.Module, ensemble: object) -> Callable[[], object]:
    """Note that `model` is inside `applied()`, and return a function that removes the note."""
    _APPLIED[id(model)] = ensemble
    return partial(_APPLIED.pop, id(model))


class Calls(NotCopied):
    """Averages the outputs of the members' targets.

    Args:
        layout: The model's layout.
        group: The members.
        merger: The user's rules for averaging.
        targets: The keys of the targets.
        early_exit: The margin at which to stop.
        vectorized: Runs all members at once, if the user has asked for that.

    Attributes:
        observer: Called with the members' stacked outputs of each averaged call.
        passes_features: Whether the output of one target has been seen to go into another.
    """

    def __init__(
        self,
        layout: ModuleLayout,
        group: MemberGroup,
        merger: Merger,
        targets: Sequence[int],
        early_exit: float | None,
        vectorized: Vectorized | None = None,
    ) -> None:
        self.group, self.targets, self.vectorized = group, targets, vectorized
        self._layout, self._merger, self._early_exit = layout, merger, early_exit
        self.observer: Callable[[Any], None] | None = None
        self.passes_features = False

    def with_group(self, group: MemberGroup) -> Calls:
        """A copy of this object for other members, which run one at a time."""
        return Calls(self._layout, group, self._merger, self.targets, self._early_exit)

    def with_merger(self, merger: Merger) -> Calls:
        """A copy of this object that averages by other rules."""
        return Calls(self._layout, self.group, merger, self.targets, self._early_exit, self.vectorized)

    def averaged(self, key: int, inputs: Inputs, merge: Merge | None = None) -> Any:
        """The members' outputs from the module with this key, merged by `merge` or else by the user's rules."""
        group, is_eager = self.group, not is_tracing()
        first = self.audit(key, inputs) if is_eager else None
        is_exporting = not is_eager and is_recording_python()
        is_watched = is_eager or is_exporting
        if is_watched:
            group.before_call()
        # A compiled graph gains nothing from batching, and inside the user's `vmap` the batched tensors are invalid.
        vectorized = self.vectorized if self.vectorized and is_eager and not private.is_inside_a_transform() else None
        try:
            run = vectorized.run(key, inputs, first) if vectorized else partial(group.run, key, inputs, first)
            if merge:
                result = merge(run, inputs)
            elif self._early_exit:
                result = self._until_sure(key, inputs, first, self._early_exit)
            else:
                carry = None if is_exporting else _STATE if len(self.targets) == 1 else self._carry(key, inputs)
                result = self._merger(self._observed(run, self.observer) if self.observer else run, inputs, carry)
        except BaseException:
            group.after_failure()
            raise
        if is_watched and not vectorized:
            group.after_call()
        if first:
            group.mark_audited(first)
        return result

    def stacked(self, key: int, inputs: Inputs) -> Any:
        """The members' outputs from the module with this key, stacked."""
        return self.averaged(key, inputs, lambda run, _: stack(self._all_outputs(run)))

    def audit(self, key: int | None, inputs: Inputs) -> FirstCall | None:
        """An audit if this is one of the first calls of its kind. The key ``None`` is the code around the targets."""
        is_applied = self._layout.root in _APPLIED
        signature = (key, is_applied, len(inputs.args), *inputs.kwargs)
        shapes = self.group.audited.get(signature, ())
        if len(shapes) >= _SHAPES_TO_AUDIT or (shape := _first_shape(inputs)) in shapes:
            return None
        with private.unobserved():
            return FirstCall(signature, shape, {} if is_applied else self._models_own_tensors())

    def redirect_targets(self, caller: Caller) -> None:
        """Make the model or a replica behave as the ensemble."""
        layout, layers = self._layout, caller.layers
        caller.take_tensors()
        for key in self.targets:
            caller.redirect(key, partial(self._redirected, key, layers is layout.layers))
        for key in layout.overriding_train:
            caller.intercept(key, "train", partial(self._set_mode, key, layers[key]))
        involved = {*self.targets, *(id(module) for entry in layout.differing for module, _ in entry.slots)}
        involved.update(map(id, layout.extra.values()))
        for key, layer in layout.layers.items():
            if can_generate(layer) and not involved.isdisjoint(map(id, layer.modules())):
                make_generate(caller, key, self._merger, self.averaged)

    def _until_sure(self, key: int, inputs: Inputs, first: FirstCall | None, margin: float) -> Any:
        def run(index: int, subset: Inputs) -> Any:
            return self.group.run(key, subset, first, index)

        return run_until_sure(run, inputs, self._merger.shares, margin, self._merger.temperature)

    def _redirected(self, key: int, is_the_model: bool, _: object, /, *args: Any, **kwargs: Any) -> Any:
        if is_the_model and is_tracing():  # Its hooks may set anything, which a graph would not follow.
            return torch.compiler.disable(self.averaged)(key, Inputs(args, kwargs))
        return self.averaged(key, Inputs(args, kwargs))

    def _set_mode(self, key: int, layer: nn.Module, _: object, /, mode: bool = True) -> nn.Module:
        self.group.set_mode(key, mode)
        return layer

    def _carry(self, key: int, inputs: Inputs) -> Carry:
        """With several targets, each member keeps its own features for the next one."""
        name = self._layout.names[key]
        refuse_changed_features(inputs, name, self.group.fed_back)
        self.passes_features |= any(
            type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors_in(inputs).values()
        )
        return Carry(prediction=True, target=name)

    def _observed(self, run: MemberOutputs, observer: Callable[[Any], None]) -> MemberOutputs:
        outputs = self._all_outputs(run)
        observer(stack(outputs))
        return outputs.__getitem__

    def _all_outputs(self, run: MemberOutputs) -> list[Any]:
        return [copied(run(index)) for index in range(len(self.group.members))]

    def _models_own_tensors(self) -> Mapping[str, Tensor]:
        """The model's tensors that no member may use. A frozen base that equals the members' is allowed."""
        sources = self.group.members[0].sources.items()
        found = ((entry, entry.read(self._layout.layers), source) for entry, source in sources)
        return {
            entry.name: own
            for entry, own, source in found
            if type(own) in (Tensor, nn.Parameter) and (entry in self._layout.differing or not same(own, source))
        }


_STATE = Carry()
_SHAPES_TO_AUDIT = 4  # Other sizes may take other paths through `forward`.


def _first_shape(inputs: Inputs) -> torch.Size | None:
    for value in inputs.args or inputs.kwargs.values():
        if isinstance(value, Tensor) and not value.is_nested:
            return value.shape
    return None
