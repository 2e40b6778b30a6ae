"""The ensemble as a plain `nn.Module`."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.arguments import invalid
from lightning_snapshot.base.copier import NotCopied
from lightning_snapshot.base.names import clean, listed, modules_by_name
from lightning_snapshot.base.replica import Layers
from lightning_snapshot.base.tensors import is_fractional, is_plain, is_recording_python, is_tracing
from lightning_snapshot.ensemble.banks import Bank, Conversion, read_members, stack_in_place, staying_on
from lightning_snapshot.ensemble.calls import Calls, applier_of
from lightning_snapshot.ensemble.carried import as_means
from lightning_snapshot.ensemble.generation import find_generator
from lightning_snapshot.ensemble.inputs import Inputs
from lightning_snapshot.ensemble.layout import Layout
from lightning_snapshot.ensemble.member import Member, template_of
from lightning_snapshot.ensemble.merging import Merger
from lightning_snapshot.ensemble.places import Place, Places, modules_but_metrics
from lightning_snapshot.ensemble.runner import Kind, Runner
from lightning_snapshot.ensemble.skeleton import Skeleton
from lightning_snapshot.ensemble.team import Team
from lightning_snapshot.ensemble.tracing import Tracing
from lightning_snapshot.ensemble.vectorized import Vectorized
from lightning_snapshot.storage.sources import Source

type Target = str | nn.Module

_PLACEHOLDER_FORWARDS = ("_forward_unimplemented", "LightningModule.forward")
_EXTRA = "extra"  # The key of the members' extra state in the state dict.


def find_targets(model: nn.Module, target: Target | Iterable[Target] | None) -> dict[str, nn.Module]:
    """The submodules that `target` names, by their names."""
    named = modules_by_name(model)
    names = {id(module): clean(name) for name, module in modules_but_metrics(model).items()}
    wanted = [target] if target is None or isinstance(target, str | nn.Module) else list(target)
    found = [named.get(clean(item or "")) if not isinstance(item, nn.Module) else item for item in wanted]
    if not found or not all(id(module) in names for module in found):
        raise invalid("target", target, f"one or more of the model's submodules ({listed(list(named)[1:], 12)})")
    return {names[id(module)]: module for module in found if module is not None}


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
        guarding: bool,
        vectorize: bool,
    ) -> None:
        super().__init__()
        if applier_of(model) is not None:
            raise RuntimeError("The model stands for an ensemble now. Build another outside `applied()`.")
        with torch.inference_mode(False):  # Autograd refuses tensors that were made in inference mode.
            template = template_of(model)
            places = Places(model, template)
            self._homes = [devices[index % len(devices)] if devices else None for index in range(len(sources))]
            stores = [torch.device("cpu")] * len(sources) if offload else self._homes
            shared, own, self._extras = read_members(places, sources, stores)
            if offload:
                shared = {place: places.converted(place, value) for place, value in shared.items()}
            self._shared = {home: Bank(shared, home) for home in dict.fromkeys(self._homes)}
            self._own = list(map(Bank, own, stores, strict=True))
            self.shared, self.own = nn.ModuleList(self._shared.values()), nn.ModuleList(self._own)
            tensors = (item for item in (*shared.items(), *own[0].items()) if is_fractional(item[1]))
            like = next((places.converted(place, value.new_empty(0)) for place, value in tensors), torch.empty(0))
        self.merger, self.targets, self._model, self._extra_layers = merger, targets, (model,), places.extra
        self._offload, self._early_exit, self._guarding, self._vectorize = offload, early_exit, guarding, vectorize
        del own  # Stacking frees each of these tensors in turn.
        self._build(template, (like.device, vars(model).get(private.DTYPE, like.dtype)))
        self.register_state_dict_post_hook(_add_extra_state)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_take_extra_state)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(_reload_members)  # type: ignore[no-untyped-call]
        self.eval()

    @property
    def model(self) -> nn.Module:
        """The user's model."""
        return self._model[0]

    @property
    def kind(self) -> Kind:
        """The device that the members run on, and their dtype."""
        return self._runner.kind

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's output, with that of its targets averaged over the members."""
        inputs = Inputs(args, kwargs)
        if not is_tracing():
            return self._runner.direct(partial(self._output, inputs, self.calls), with_a_front=self._with_a_front)
        return (
            self._tracing.exported(inputs, self._sources()) if is_recording_python() else self._tracing.compiled(inputs)
        )

    def stacked(self, *args: Any, **kwargs: Any) -> Any:
        """The members' outputs from the whole model."""
        action = partial(self.calls.stacked, self._entry, Inputs(args, kwargs))
        return self._runner.direct(lambda _: action(), with_a_front=False)

    def target_output(self, name: str, inputs: Inputs, merger: Merger) -> Any:
        """The output of the target of this name, averaged by `merger`."""
        action = partial(self.calls.with_merger(merger).averaged, id(self.targets[name]), inputs)
        return self._runner.direct(lambda _: action(), with_a_front=False)

    def apart_from_the_model(self) -> AbstractContextManager[None]:
        """A block in which nothing that is done to the model reaches the members, so that it can be trained."""
        return self._runner.apart_from_the_model()

    def refuse_to_train(self, student: nn.Module) -> None:
        """Raise if training `student` would change the ensemble."""
        own = {id(layer) for member in self._team.members for layer in member.layers.values()}
        if self._runner.is_applied or not own.isdisjoint(map(id, student.modules())):
            raise ValueError(
                "The student is part of the ensemble, which would change as it trains. Outside `applied()`, train the "
                "model itself, after `model.load_state_dict(ensemble.members[-1].state_dict())`."
            )

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The result of the model's `generate`, or that of its one part that has one."""
        key = find_generator(self._layout, self.calls.targets)
        generate = methodcaller("generate", *args, **kwargs)
        return self._runner.direct(lambda front: generate(front[key]), with_a_front=True)

    def applied(self, convert: Callable[[Conversion], object]) -> AbstractContextManager[None]:
        """A block in which the model behaves as the ensemble. `convert` is called in place of a conversion of it."""
        return self._runner.applied(convert)

    def members(self) -> tuple[nn.Module, ...]:
        """The replicas, which the user may then change."""
        if not self._runner.is_applied:
            self._runner.catch_up()
        self._team.is_supervised = False
        for member in self._team.members:
            member.prepare()
        return tuple(member.module for member in self._team.members)

    def member_states(self) -> list[dict[str, Any]]:
        """Each member's snapshot. A tensor that they share is one object."""
        self._refuse_edits()
        first = self._shared[self._homes[0]].values()
        return [
            {key: tensor for place, tensor in (first | bank.values()).items() for key in place.keys} | extra
            for bank, extra in zip(self._own, self._extras, strict=True)
        ]

    def restore_submodules(self) -> None:
        """Undo the model's replacing of submodules whose weights the members bring."""
        self._skeleton.restore()

    def _output(self, inputs: Inputs, calls: Calls, front: Layers) -> Any:
        if not self._with_a_front:
            return calls.averaged(self._entry, inputs)
        call = partial(front[self._entry], *inputs.args, **inputs.kwargs)
        if is_tracing():
            return call()
        first = calls.audit(None, inputs)
        output = first.audit.run(None, call) if first else call()
        if first:
            calls.team.mark_audited(first)
        return as_means(output, keeping_state=True)

    def _sources(self) -> list[dict[Place, Tensor]]:
        shared = {home: bank.values() for home, bank in self._shared.items()}
        for place, tensor in shared[None].items() if self._offload else ():
            if any(id(module) in self._layout.switching for module, _ in place.slots):
                shared[None][place] = tensor.cpu()  # Its layer may merge a member's tensors into it.
        return [shared[home] | bank.values() for home, bank in zip(self._homes, self._own, strict=True)]

    @torch.inference_mode(False)
    def _build(self, template: Layers, kind: Kind) -> None:
        model, targets = self.model, list(map(id, self.targets.values()))
        self._layout = Layout(model, frozenset(self._own[0].places), self._extra_layers)
        self._skeleton = Skeleton(model, modules_but_metrics(model))
        stacks = stack_in_place(self._own, {}) if self._vectorize else {}
        members = list(map(partial(Member.built, self._layout, template), self._sources(), self._extras, strict=True))
        self._team = Team(self._layout, members, self._homes)
        vectorized = Vectorized(self._layout, self._team, stacks) if stacks else None
        self.calls = Calls(self._layout, self._team, self.merger, targets, self._early_exit, vectorized)
        self._runner = Runner(self._layout, self.calls, self._skeleton, kind, guarding=self._guarding)
        self._place_members(None)
        # A module made for a sampler may have no `forward`. Calling the ensemble then calls its target.
        has_forward = "forward" in vars(model) or type(model).forward.__qualname__ not in _PLACEHOLDER_FORWARDS
        self._entry = id(model) if has_forward or len(targets) > 1 else targets[0]
        self._with_a_front = targets != [self._entry]
        self._tracing = Tracing(self._runner, self.calls, self._output, with_a_front=self._with_a_front)
        # torch.export takes the names of the arguments from here.
        forward: Any = partial(type(self).forward, self)
        forward.__signature__ = inspect.signature(self._layout.layers[self._entry].forward)
        vars(self)["forward"] = forward

    def _place_members(self, convert: Conversion | None) -> None:
        device, dtype = self.kind
        self._team.visited = device if self._offload else None
        self._team.audited.clear()  # That finds again which of the new tensors `forward` writes.
        for member, home in zip(self._team.members, self._homes, strict=True):
            own = staying_on(home, convert or (lambda tensor: tensor)) if home else convert
            member.convert_the_rest(own, home or device, dtype)

    def _refuse_edits(self) -> None:
        team = self._team
        if not self._runner.is_applied and (team.damage or not team.is_supervised):
            team.keep_changes()
            if names := [place.name for member in team.members for place in member.edited()]:
                raise RuntimeError(
                    f"A member's {listed(dict.fromkeys(names))} has been changed, and the ensemble would store the "
                    "snapshot's. Store `SnapshotEnsembleModule(model, [m.state_dict() for m in ensemble.members])`."
                )

    @torch.inference_mode(False)
    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        def memory() -> list[Any]:
            tensors = [each for bank in (*self._shared.values(), *self._own) for each in bank.values().values()]
            return [(id(tensor), tensor.data_ptr() if is_plain(tensor) else tensor.dtype) for tensor in tensors]

        like, before = fn(torch.empty(0, device=self.kind[0], dtype=self.kind[1])), memory()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._restack()
        if (like.device, like.dtype) != self.kind or memory() != before:
            with self._runner.changing():
                self._runner.kind = like.device, like.dtype
                for member, sources, bank in zip(self._team.members, self._sources(), self._own, strict=True):
                    member.read(sources, {}, staying_on(bank.home, fn))
                self._place_members(fn)
        return self

    @torch.inference_mode(False)
    def _reload(self) -> None:
        self._team.damage = None
        self._restack()
        with self._runner.changing():
            for member, sources, extra in zip(self._team.members, self._sources(), self._extras, strict=True):
                member.read(sources, extra, None)
            self._place_members(None)

    def _restack(self) -> None:
        if vectorized := self.calls.vectorized:
            vectorized.stacks = stack_in_place(self._own, vectorized.stacks)

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_edits()
        self._skeleton.check()
        rebuilt = ("_layout", "_skeleton", "_team", "calls", "_runner", "_entry", "_tracing", "forward")
        return {name: value for name, value in vars(self).items() if name not in rebuilt} | {"kind": self.kind}

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind = state.pop("kind")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._build(template_of(self.model), kind)


def _add_extra_state(ensemble: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    ensemble._refuse_edits()
    if ensemble._extra_layers:
        state[prefix + _EXTRA] = ensemble._extras


def _take_extra_state(ensemble: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    extras = state.pop(prefix + _EXTRA, ensemble._extras)
    if len(extras) == len(ensemble._extras):  # Otherwise torch reports the members that do not fit.
        ensemble._extras = extras


def _reload_members(ensemble: Any, _: object) -> None:
    ensemble._reload()
