"""The caller: the model, or a replica of it, that runs the code around the targets once for all members."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_snapshot.base import private
from lightning_snapshot.base.replica import Layers
from lightning_snapshot.base.tensors import same
from lightning_snapshot.ensemble.address import ABSENT, Address, put
from lightning_snapshot.ensemble.entries import StateEntry
from lightning_snapshot.ensemble.layout import ModuleLayout
from lightning_snapshot.ensemble.member import Member, another_alias
from lightning_snapshot.ensemble.per_member import Guard, PerMemberObject, RedirectedParameter, combined, used_outside
from lightning_snapshot.training.intercept import intercept


class Caller:
    """Gives `layers` the members' tensors, or a `Guard` where members differ. `close` undoes every change.

    Args:
        layout: The model's.
        layers: The modules to change.
        members: The members.
        kind: The device on which the code runs, and the members' dtype.
        guarding: Whether it is an error to use a value that differs. Otherwise the code gets the newest member's.
    """

    def __init__(
        self,
        layout: ModuleLayout,
        layers: Layers,
        members: list[Member],
        kind: tuple[torch.device, torch.dtype],
        *,
        guarding: bool,
    ) -> None:
        self.layers, self._layout, self._members, self._guarding = layers, layout, members, guarding
        self._undo, self._overwritten = ExitStack(), dict[tuple[int, Any], tuple[Any, Any, Any]]()
        self._kind = kind

    def take_tensors(self) -> None:
        """Give the modules the members' tensors, and the mode, device and dtype that go with those."""
        layout, layers, members, kind = self._layout, self.layers, self._members, self._kind
        for entry in members[0].sources:
            self._replace(entry, self._stand_in(entry, kind[0]))
        for key, layer in layers.items():
            self._write(vars(layer), "training", False)
            if isinstance(layer, Metric) and key not in layout.names and layer.device != kind[0]:
                self._undo.callback(layer.to, layer.device)
                layer.to(kind[0])
        for key, name in layout.with_a_kind:
            self._write(vars(layers[key]), name, kind[name == private.DTYPE])
        # What these layers have merged is the members', so their flags must be too.
        self.show(Address(key, (), name) for key in layout.switching for name in layout.assigned_by_train)

    def intercept(self, key: int, method: str, around: Callable[..., Any]) -> None:
        """Have a method of one module call `around`, with the method as its first argument."""
        self._undo.callback(intercept(self.layers[key], method, around))

    def redirect(self, key: int, around: Callable[..., Any]) -> None:
        """`intercept` for a call of one module, with or without its hooks."""
        self._write(vars(self.layers[key]), private.COMPILED_CALL, None)
        for method in ("forward", private.CALL):
            self.intercept(key, method, around)

    def show(self, addresses: Iterable[Address]) -> None:
        """Copy into the caller what the members have written at these addresses."""
        for address in addresses:
            values = [address.read(member.layers) for member in self._members]
            if (holder := address.holder(self.layers)) is ABSENT:
                continue
            value = ABSENT if values[-1] is ABSENT else combined(values, self._problem(self._layout.name_of(address)))
            if isinstance(holder, dict):
                self._write(holder, address.key, value)
            else:
                self._overwritten.setdefault((id(holder), 0), (holder, 0, list(holder)))
                put(holder, address.key, [value] if type(value) is PerMemberObject else value)

    def close(self) -> None:
        """Give the modules back all that was changed here."""
        for holder, key, value in self._overwritten.values():
            put(holder, key, value)
        self._undo.close()

    def _write(self, holder: dict[Any, Any], key: Any, value: Any) -> None:
        self._overwritten.setdefault((id(holder), key), (holder, key, dict.get(holder, key, ABSENT)))
        put(holder, key, value)

    def _replace(self, entry: StateEntry, stand_in: Tensor) -> None:
        own = entry.read(self.layers)
        for holder, key in entry.holders(self.layers):
            self._write(holder, key, stand_in)
        if type(own) is nn.Parameter and self.layers is self._layout.layers:
            vars(own)["stand_in"], own.__class__ = stand_in, RedirectedParameter
            self._undo.callback(_release, own)

    def _stand_in(self, entry: StateEntry, device: torch.device) -> Tensor:
        members = self._members
        values = [entry.read(member.layers) for member in members]
        is_written = any(member.owns(entry) for member in members)
        if entry not in self._layout.differing and not (
            is_written and not all(same(each, values[0]) for each in values)
        ):
            return another_alias(values[0].to(device))
        if self._guarding:
            return Guard.of(values, self._problem(entry.name), device)
        return another_alias(values[-1].to(device))

    def _problem(self, name: str) -> str | None:
        return used_outside(name) if self._guarding else None


def _release(parameter: Tensor) -> None:
    parameter.__class__ = nn.Parameter
    del vars(parameter)["stand_in"]
