"""The ensemble as a plain `nn.Module`."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import NotCopied
from lightning_snapshot.base.names import listed
from lightning_snapshot.base.replica import Layers
from lightning_snapshot.base.tensors import is_recording_python, is_tracing
from lightning_snapshot.base.undo import pause_garbage_collection, until_undone
from lightning_snapshot.ensemble.address import Address
from lightning_snapshot.ensemble.calls import Calls, ensemble_applied_to
from lightning_snapshot.ensemble.carried import as_means
from lightning_snapshot.ensemble.entries import StateEntries, StateEntry, modules_but_metrics
from lightning_snapshot.ensemble.generation import find_generator
from lightning_snapshot.ensemble.group import MemberGroup
from lightning_snapshot.ensemble.inputs import Inputs
from lightning_snapshot.ensemble.layout import ModuleLayout
from lightning_snapshot.ensemble.member import Member, template_of
from lightning_snapshot.ensemble.merging import Merger
from lightning_snapshot.ensemble.runner import DeviceAndDtype, Runner
from lightning_snapshot.ensemble.stores import Conversion, stack_in_place, staying_on
from lightning_snapshot.ensemble.submodules import SubmoduleRecord
from lightning_snapshot.ensemble.targets import called_module
from lightning_snapshot.ensemble.tensors import MemberTensors
from lightning_snapshot.ensemble.tracing import Tracing
from lightning_snapshot.ensemble.vectorized import Vectorized
from lightning_snapshot.storage.sources import Source

_EXTRA = "extra"  # The key of the members' extra state in the state dict.


class Ensemble(nn.Module, NotCopied):
    """Holds the members' tensors, and averages the outputs of replicas that read them.

    Neither the model nor the replicas are its children: `.to` and the Trainer's precision must leave the user's own
    weights alone, and must convert a tensor that members share only once.
    """

    def __init__(
        self,
        model: nn.Module,
        sources: Sequence[Source],
        merger: Merger,
        *,
        targets: dict[str, nn.Module],
        devices: Sequence[torch.device],
        offload: bool,
        early_exit: float | None,
        guards: bool,
        vectorize: bool,
    ) -> None:
        super().__init__()
        if ensemble_applied_to(model) is not None:
            raise RuntimeError("The model is inside another ensemble's `applied()` block. Build this one after it.")
        self.merger, self.targets, self._model = merger, targets, (model,)
        self._early_exit, self._guards, self._vectorize = early_exit, guards, vectorize
        # Autograd refuses tensors that were made in inference mode.
        with torch.inference_mode(False), until_undone(pause_garbage_collection()):
            template = template_of(model)
            entries = StateEntries(model, template)
            tensors = MemberTensors(entries, sources, devices, offload=offload)
            self._tensors, self._extra_layers = tensors, entries.extra
            self.shared, self.own = nn.ModuleList(tensors.shared.values()), nn.ModuleList(tensors.own)
            self._build(template, (tensors.like.device, vars(model).get(private.DTYPE, tensors.like.dtype)))
        self.register_state_dict_post_hook(_add_extra_state)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_take_extra_state)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(_reload_members)  # type: ignore[no-untyped-call]
        self.eval()

    @property
    def model(self) -> nn.Module:
        """The user's model."""
        return self._model[0]

    @property
    def device_and_dtype(self) -> DeviceAndDtype:
        """The device that the members run on, and their dtype."""
        return self._runner.device_and_dtype

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's output, with that of its targets averaged over the members."""
        inputs = Inputs(args, kwargs)
        if not is_tracing():
            return self._runner.direct(partial(self._output, inputs, self.calls), with_a_caller=self._with_a_caller)
        return (
            self._tracing.exported(inputs, self._sources()) if is_recording_python() else self._tracing.compiled(inputs)
        )

    def stacked(self, *args: Any, **kwargs: Any) -> Any:
        """The members' outputs from the whole model."""
        action = partial(self.calls.stacked, self._called, Inputs(args, kwargs))
        return self._runner.direct(lambda _: action(), with_a_caller=False)

    def target_output(self, name: str, inputs: Inputs, attributes: dict[Address, Any], merger: Merger) -> Any:
        """The output of the target of this name, averaged by `merger`, with `attributes` set for this one call."""

        def action(_: Layers) -> Any:
            if attributes:
                self._group.assign(attributes)
            return self.calls.with_merger(merger).averaged(id(self.targets[name]), inputs)

        return self._runner.direct(action, with_a_caller=False)

    def ignoring_the_model(self) -> AbstractContextManager[None]:
        """A block in which changes to the model do not reach the members, so that the model can be trained."""
        return self._runner.ignoring_the_model()

    def refuse_to_train(self, student: nn.Module) -> None:
        """Raise if training `student` would change the ensemble."""
        own = {id(layer) for member in self._group.members for layer in member.layers.values()}
        if self._runner.is_applied or not own.isdisjoint(map(id, student.modules())):
            raise ValueError(
                "The student is part of the ensemble, which would change as it trains. Outside `applied()`, train the "
                "model itself, after `model.load_state_dict(ensemble.members[-1].state_dict())`."
            )

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The result of the model's `generate`, or that of its one part that has one."""
        key = find_generator(self._layout, self.calls.targets)
        generate = methodcaller("generate", *args, **kwargs)
        return self._runner.direct(lambda caller: generate(caller[key]), with_a_caller=True)

    def applied(self, convert: Callable[[Conversion], object]) -> AbstractContextManager[None]:
        """A block in which the model behaves as the ensemble. `convert` is called in place of a conversion of it."""
        return self._runner.applied(convert)

    def members(self) -> tuple[nn.Module, ...]:
        """The members' modules. From now on each call checks them for the user's edits."""
        if not self._runner.is_applied:
            self._runner.catch_up()
        self._group.is_unexposed = False
        for member in self._group.members:
            member.prepare()
        return tuple(member.module for member in self._group.members)

    def member_states(self) -> list[dict[str, Any]]:
        """Each member's snapshot. A tensor that they share is one object."""
        self._refuse_edits()
        return self._tensors.state_dicts()

    def restore_submodules(self) -> None:
        """Put back the submodules with weights that the model has replaced since the ensemble was built."""
        self._submodules.restore()

    def _output(self, inputs: Inputs, calls: Calls, caller: Layers) -> Any:
        if not self._with_a_caller:
            return calls.averaged(self._called, inputs)
        call = partial(caller[self._called], *inputs.args, **inputs.kwargs)
        if is_tracing():
            return call()
        first = calls.audit(None, inputs)
        output = first.audit.run(None, call) if first else call()
        if first:
            calls.group.mark_audited(first)
        return as_means(output, keeping_state=True)

    def _sources(self) -> list[dict[StateEntry, Tensor]]:
        return self._tensors.sources(self._layout)

    @torch.inference_mode(False)
    def _build(self, template: Layers, device_and_dtype: DeviceAndDtype) -> None:
        model, targets = self.model, list(map(id, self.targets.values()))
        self._layout = ModuleLayout(model, frozenset(self._tensors.own[0].entries), self._extra_layers)
        self._submodules = SubmoduleRecord(model, modules_but_metrics(model))
        stacks = stack_in_place(self._tensors.own, {}) if self._vectorize else {}
        members = list(
            map(partial(Member.built, self._layout, template), self._sources(), self._tensors.extras, strict=True)
        )
        self._group = MemberGroup(self._layout, members, self._tensors.fixed_devices)
        vectorized = Vectorized(self._layout, self._group, stacks) if stacks else None
        self.calls = Calls(self._layout, self._group, self.merger, targets, self._early_exit, vectorized)
        self._runner = Runner(self._layout, self.calls, self._submodules, device_and_dtype, guards=self._guards)
        self._convert_members(None)
        self._called = id(called_module(model, list(self.targets.values())))
        self._with_a_caller = targets != [self._called]
        self._tracing = Tracing(self._runner, self.calls, self._output, with_a_caller=self._with_a_caller)
        # torch.export takes the names of the arguments from here.
        forward: Any = partial(type(self).forward, self)
        forward.__signature__ = inspect.signature(self._layout.layers[self._called].forward)
        vars(self)["forward"] = forward

    def _convert_members(self, convert: Conversion | None) -> None:
        device, dtype = self.device_and_dtype
        self._group.offload_device = device if self._tensors.offload else None
        self._group.audited.clear()  # New audits must find which of the new tensors `forward` writes.
        for member, fixed_device in zip(self._group.members, self._tensors.fixed_devices, strict=True):
            own = staying_on(fixed_device, convert or (lambda tensor: tensor)) if fixed_device else convert
            member.convert_other_tensors(own, fixed_device or device, dtype)

    def _refuse_edits(self) -> None:
        group = self._group
        if not self._runner.is_applied and (group.fatal_error or not group.is_unexposed):
            group.keep_changes()
            if names := [entry.name for member in group.members for entry in member.edited()]:
                raise RuntimeError(
                    f"A member's {listed(dict.fromkeys(names))} has been changed, and the ensemble would store the "
                    "snapshot's. Store `SnapshotEnsembleModule(model, [m.state_dict() for m in ensemble.members])`."
                )

    @torch.inference_mode(False)
    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        device, dtype = self.device_and_dtype
        like, before = fn(torch.empty(0, device=device, dtype=dtype)), self._tensors.addresses()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._restack()
        if (like.device, like.dtype) != self.device_and_dtype or self._tensors.addresses() != before:
            with self._runner.changing():
                self._runner.device_and_dtype = like.device, like.dtype
                for member, sources, store in zip(self._group.members, self._sources(), self._tensors.own, strict=True):
                    member.read(sources, {}, staying_on(store.fixed_device, fn))
                self._convert_members(fn)
        return self

    @torch.inference_mode(False)
    def _reload(self) -> None:
        self._group.fatal_error = None
        self._restack()
        with self._runner.changing():
            for member, sources, extra in zip(self._group.members, self._sources(), self._tensors.extras, strict=True):
                member.read(sources, extra, None)
            self._convert_members(None)

    def _restack(self) -> None:
        if vectorized := self.calls.vectorized:
            vectorized.stacks = stack_in_place(self._tensors.own, vectorized.stacks)

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_edits()
        self._submodules.check()
        rebuilt = ("_layout", "_submodules", "_group", "calls", "_runner", "_called", "_tracing", "forward")
        return {name: value for name, value in vars(self).items() if name not in rebuilt} | {
            "device_and_dtype": self.device_and_dtype
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        device_and_dtype = state.pop("device_and_dtype")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._build(template_of(self.model), device_and_dtype)


def _add_extra_state(ensemble: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    ensemble._refuse_edits()
    if ensemble._extra_layers:
        state[prefix + _EXTRA] = ensemble._tensors.extras


def _take_extra_state(ensemble: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    extras = state.pop(prefix + _EXTRA, ensemble._tensors.extras)
    if len(extras) == len(ensemble._tensors.extras):  # Otherwise torch reports the members that do not fit.
        ensemble._tensors.extras = extras


def _reload_members(ensemble: Any, _: object) -> None:
    ensemble._reload()
