"""All of an ensemble's tensors, and where each member finds its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_snapshot.base.tensors import is_float_or_complex, is_plain
from lightning_snapshot.ensemble.entries import StateEntries, StateEntry
from lightning_snapshot.ensemble.layout import ModuleLayout
from lightning_snapshot.ensemble.stores import TensorStore, read_members
from lightning_snapshot.storage.sources import Source


class MemberTensors:
    """The snapshots, read into memory.

    Args:
        entries: The model's parameters and buffers.
        sources: The snapshots, oldest first.
        devices: The devices to spread the members over, if any.
        offload: Whether the members' own tensors stay on the host.

    Attributes:
        fixed_devices: For each member, the device that it stays on, or ``None`` if it follows the ensemble.
        shared: For each fixed device, the tensors that are equal in all members.
        own: Each member's other tensors.
        extras: Each member's extra state.
        like: An empty tensor with the model's device and dtype.
    """

    def __init__(
        self, entries: StateEntries, sources: Sequence[Source], devices: Sequence[torch.device], *, offload: bool
    ) -> None:
        self.fixed_devices = [devices[index % len(devices)] if devices else None for index in range(len(sources))]
        self.offload = offload
        kept_on = [torch.device("cpu")] * len(sources) if offload else self.fixed_devices
        shared, own, self.extras = read_members(entries, sources, kept_on)
        if offload:
            shared = {entry: entries.converted(entry, value) for entry, value in shared.items()}
        self.shared = {
            fixed_device: TensorStore(shared, fixed_device) for fixed_device in dict.fromkeys(self.fixed_devices)
        }
        self.own = list(map(TensorStore, own, kept_on, strict=True))
        tensors = (item for item in (*shared.items(), *own[0].items()) if is_float_or_complex(item[1]))
        self.like = next((entries.converted(entry, value.new_empty(0)) for entry, value in tensors), torch.empty(0))

    def sources(self, layout: ModuleLayout) -> list[dict[StateEntry, Tensor]]:
        """For each member, the tensors that it reads."""
        shared = {fixed_device: store.values() for fixed_device, store in self.shared.items()}
        if self.offload:
            for entry, tensor in shared[None].items():
                if any(id(module) in layout.overriding_train for module, _ in entry.slots):
                    shared[None][entry] = tensor.cpu()  # Its layer may merge a member's tensors into it.
        return [
            shared[fixed_device] | store.values()
            for fixed_device, store in zip(self.fixed_devices, self.own, strict=True)
        ]

    def state_dicts(self) -> list[dict[str, Any]]:
        """Each member's snapshot. A tensor that they share is one object."""
        first = self.shared[self.fixed_devices[0]].values()
        return [
            {key: tensor for entry, tensor in (first | store.values()).items() for key in entry.keys} | extra
            for store, extra in zip(self.own, self.extras, strict=True)
        ]

    def addresses(self) -> list[Any]:
        """A value that changes when any tensor is moved or converted."""
        tensors = [each for store in (*self.shared.values(), *self.own) for each in store.values().values()]
        return [(id(tensor), tensor.data_ptr() if is_plain(tensor) else tensor.dtype) for tensor in tensors]
