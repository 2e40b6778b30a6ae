"""The ensemble as a plain `nn.Module`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.arguments import invalid, shares
from lightning_snapshot.base.names import clean, listed
from lightning_snapshot.base.tensors import is_fractional, is_tracing
from lightning_snapshot.base.undo import Undo, until_undone
from lightning_snapshot.ensemble.banks import Bank, read_members
from lightning_snapshot.ensemble.early_exit import run_until_sure
from lightning_snapshot.ensemble.inputs import Inputs
from lightning_snapshot.ensemble.members import Members
from lightning_snapshot.ensemble.outputs import Merger
from lightning_snapshot.ensemble.places import Places
from lightning_snapshot.storage.sources import Source

type Target = str | nn.Module


type Override = tuple[object, str, Any]


def override(attributes: Sequence[Override]) -> Undo:
    """Give each object this instance attribute, and return the undoing."""
    is_compiling = torch.compiler.is_compiling()  # It cannot replay a deletion.
    before = [(owner, name, is_compiling or name in vars(owner), getattr(owner, name)) for owner, name, _ in attributes]
    for owner, name, value in attributes:
        object.__setattr__(owner, name, value)

    def undo() -> None:
        for owner, name, stays, value in before:
            if stays:
                object.__setattr__(owner, name, value)
            else:
                object.__delattr__(owner, name)

    return undo


def find_targets(model: nn.Module, target: Target | Sequence[Target] | None) -> list[nn.Module]:
    """The submodules that `target` names."""
    named: dict[str, nn.Module] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        named.setdefault(clean(name), module)
    wanted = [target] if target is None or isinstance(target, str | nn.Module) else list(target)
    found = [named.get(clean(item or "")) if not isinstance(item, nn.Module) else item for item in wanted]
    known = set(model.modules())
    if not found or not all(module in known for module in found):
        raise invalid("target", target, f"one or more of the model's submodules ({listed(list(named)[1:], 12)})")
    return [module for module in dict.fromkeys(found) if module is not None]


class Ensemble(nn.Module):
    """Holds the members' tensors, and averages a borrowed model's outputs over them.

    The model is not a child: `.to` and the Trainer's precision would change the user's own weights.

    Attributes:
        observer: Called with the members' outputs of each averaged call.
    """

    def __init__(
        self,
        model: nn.Module,
        sources: Sequence[Source],
        merger: Merger,
        *,
        targets: list[nn.Module],
        devices: Sequence[torch.device],
        offload: bool,
        early_exit: float | None,
        guarding: bool,
    ) -> None:
        super().__init__()
        places = Places(model)
        spread = [devices[index % len(devices)] if devices else None for index in range(len(sources))]
        homes = [torch.device("cpu")] * len(sources) if offload else spread
        shared, own, extras = read_members(places, sources, homes)
        like = next(
            (place.converted(value) for place, value in (*shared.items(), *own[0].items()) if is_fractional(value)),
            torch.empty(0),
        )
        if offload:
            shared = {place: place.converted(value) for place, value in shared.items()}
        self.shared = nn.ModuleList(Bank(shared, home) for home in dict.fromkeys(spread))
        self.own = nn.ModuleList(map(Bank, own, homes, strict=True))
        self.merger, self._offload, self._early_exit, self._guarding = merger, offload, early_exit, guarding
        self.observer: Callable[[list[Any]], None] | None = None
        self._borrowed, self.targets = (model,), targets
        self._extra = {module: [extra[key] for extra in extras] for key, module in places.extra.items()}
        dtype = vars(model).get(private.DTYPE, like.dtype)
        self._kind: dict[str, Any] = {private.DEVICE: like.device, private.DTYPE: dtype}
        # A module made for a sampler may have no `forward`. Calling the ensemble then calls its target.
        has_forward = "forward" in vars(model) or type(model).forward.__qualname__ not in _PLACEHOLDER_FORWARDS
        self._entry = (model if has_forward or len(targets) > 1 else targets[0],)
        self._is_whole = targets == [*self._entry]
        self._connect()
        self.eval()

    @property
    def model(self) -> nn.Module:
        """The borrowed model."""
        return self._borrowed[0]

    @property
    def kind(self) -> tuple[torch.device, torch.dtype]:
        """The device that the members run on, and their dtype."""
        return self._kind[private.DEVICE], self._kind[private.DTYPE]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's output, with that of its targets averaged over the members."""
        if self._is_whole:
            return self._averaged(self._entry[0], args, kwargs)
        with until_undone(self.apply_to_model()):
            return self._entry[0](*args, **kwargs)

    def each_output(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Each member's output from the whole model."""
        return self._members.run(self._entry[0], Inputs(args, kwargs), self._order)

    def apply_to_model(self, also: Sequence[Override] = (), *, afresh: bool = True) -> Undo:
        """Make the model's targets give the average, and return the undoing.

        Args:
            also: Further attributes to override meanwhile.
            afresh: Whether the members forget what they have written on the modules.
        """
        take_back = self._members.stand_in(guarding=self._guarding, afresh=afresh)
        overrides = list(also)
        for target in self.targets:
            forward: Any = partial(self._redirected, target, target.forward)
            if not torch.compiler.is_compiling():
                forward.__wrapped__ = target.forward  # Hugging Face's `generate` reads the signature.
            call = partial(self._redirected, target, private.call_with_hooks(target))
            overrides += [(target, "forward", forward), (target, private.CALL_OVERRIDE, call)]
        restore = override(overrides)

        def undo() -> None:
            restore()
            take_back()

        return undo

    def restore_submodules(self) -> None:
        """Undo the model's replacing of submodules whose weights the members bring."""
        self._members.skeleton.restore()

    def _redirected(self, target: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return own(*args, **kwargs) if self._members.loan.in_member else self._averaged(target, args, kwargs)

    def _averaged(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        members, inputs = self._members, Inputs(args, kwargs)
        if self._early_exit:
            return run_until_sure(
                lambda member, subset: members.run(module, subset, [member])[0],
                inputs,
                shares(self.merger.shares, len(members)),
                self._early_exit,
                self.merger.temperature,
            )
        outputs = members.run(module, inputs, self._order)
        if self.observer:
            self.observer(outputs)
        merged = self.merger(outputs, args, kwargs)
        if not isinstance(merged, Tensor) and not is_tracing():
            members.inputs.remember(outputs, merged)
        return merged

    def _connect(self) -> None:
        shared, own = ([bank for bank in banks if isinstance(bank, Bank)] for banks in (self.shared, self.own))
        self._members = Members(self.model, shared, own, self._extra, self._kind, offload=self._offload)
        self._order = list(range(len(own)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        like = fn(torch.empty(0, device=self.kind[0], dtype=self.kind[1]))
        self._kind.update({private.DEVICE: like.device, private.DTYPE: like.dtype})
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._members.renew_guards()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_members"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._connect()


_PLACEHOLDER_FORWARDS = ("_forward_unimplemented", "LightningModule.forward")
