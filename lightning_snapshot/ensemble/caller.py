"""The caller: the model, or a replica of it, that runs the code around the targets once for all members."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_snapshot.base import private
from lightning_snapshot.base.intercept import intercept
from lightning_snapshot.base.replica import Layers
from lightning_snapshot.base.tensors import same
from lightning_snapshot.ensemble.address import ABSENT, Address, put
from lightning_snapshot.ensemble.entries import StateEntry
from lightning_snapshot.ensemble.layout import ModuleLayout
from lightning_snapshot.ensemble.member import Member, realias
from lightning_snapshot.ensemble.per_member import Guard, PerMemberObject, RedirectedParameter, combined, used_outside


class Caller:
    """Gives `layers` the tensors that all members share, and a `Guard` for each other. `close` undoes this.

    Args:
        layout: The model's layout.
        layers: The modules to change.
        members: The members.
        device_and_dtype: The device on which the code runs, and the members' dtype.
        guards: Whether it is an error to use a value that differs. Otherwise the code gets the newest member's.
    """

    def __init__(
        self,
        layout: ModuleLayout,
        layers: Layers,
        members: list[Member],
        device_and_dtype: tuple[torch.device, torch.dtype],
        *,
        guards: bool,
    ) -> None:
        self.layers, self._layout, self._members, self._guards = layers, layout, members, guards
        self._undo, self._overwritten = ExitStack(), dict[tuple[int, Any], tuple[Any, Any, Any]]()
        self._device_and_dtype = device_and_dtype

    def take_tensors(self) -> None:
        """Give the modules the members' tensors, and the mode, device and dtype that go with those."""
        layout, layers, members = self._layout, self.layers, self._members
        device, dtype = self._device_and_dtype
        for entry in members[0].sources:
            self._replace(entry, self._replacement_for(entry, device))
        for key, layer in layers.items():
            self._write(vars(layer), "training", False)
            if isinstance(layer, Metric) and key not in layout.names and layer.device != device:
                self._undo.callback(layer.to, layer.device)
                layer.to(device)
        for key, name in layout.device_and_dtype_attributes:
            self._write(vars(layers[key]), name, device if name == private.DEVICE else dtype)
        # These layers now have the members' merged weights, so they need the members' flags too.
        self.copy_from_members(
            Address(key, (), name) for key in layout.overriding_train for name in layout.assigned_by_train
        )

    def intercept(self, key: int, method: str, around: Callable[..., Any]) -> None:
        """Have a method of one module call `around`, with the method as its first argument."""
        self._undo.callback(intercept(self.layers[key], method, around))

    def redirect(self, key: int, around: Callable[..., Any]) -> None:
        """Have a module call `around` in place of its own code, whether it is called itself or through `forward`."""
        self._write(vars(self.layers[key]), private.COMPILED_CALL, None)
        for method in ("forward", private.CALL):
            self.intercept(key, method, around)

    def copy_from_members(self, addresses: Iterable[Address]) -> None:
        """Copy into the caller what the members have written at these addresses."""
        for address in addresses:
            values = [address.read(member.layers) for member in self._members]
            if (holder := address.holder(self.layers)) is ABSENT:
                continue
            value = ABSENT if values[-1] is ABSENT else combined(values, self._error_for(self._layout.name_of(address)))
            if isinstance(holder, dict):
                self._write(holder, address.key, value)
            else:
                self._overwritten.setdefault((id(holder), 0), (holder, 0, list(holder)))
                put(holder, address.key, [value] if type(value) is PerMemberObject else value)

    def close(self) -> None:
        """Undo every change to the modules."""
        for holder, key, value in self._overwritten.values():
            put(holder, key, value)
        self._undo.close()

    def _write(self, holder: dict[Any, Any], key: Any, value: Any) -> None:
        self._overwritten.setdefault((id(holder), key), (holder, key, dict.get(holder, key, ABSENT)))
        put(holder, key, value)

    def _replace(self, entry: StateEntry, replacement: Tensor) -> None:
        own = entry.read(self.layers)
        for holder, key in entry.holders(self.layers):
            self._write(holder, key, replacement)
        if type(own) is nn.Parameter and self.layers is self._layout.layers:
            vars(own)["replacement"], own.__class__ = replacement, RedirectedParameter
            self._undo.callback(_release, own)

    def _replacement_for(self, entry: StateEntry, device: torch.device) -> Tensor:
        members = self._members
        values = [entry.read(member.layers) for member in members]
        is_written = any(member.owns(entry) for member in members)
        if entry not in self._layout.differing and not (
            is_written and not all(same(each, values[0]) for each in values)
        ):
            return realias(values[0].to(device))
        if self._guards:
            return Guard.of(values, self._error_for(entry.name), device)
        return realias(values[-1].to(device))

    def _error_for(self, name: str) -> str | None:
        return used_outside(name) if self._guards else None


def _release(parameter: Tensor) -> None:
    parameter.__class__ = nn.Parameter
    del vars(parameter)["replacement"]
