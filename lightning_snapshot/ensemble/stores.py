"""The members' tensors, held as modules so that `.to`, `state_dict` and the Trainer's precision reach them."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.divergence import Divergence
from lightning_snapshot.base.names import STATISTICS
from lightning_snapshot.base.tensors import identity, is_plain, same
from lightning_snapshot.ensemble.entries import StateEntries, StateEntry
from lightning_snapshot.storage.sources import Source, load

type Conversion = Callable[[Tensor], Tensor]


class TensorStore(nn.Module):
    """The parameters and buffers of one member, or those that all members have in common.

    Args:
        values: The tensors, which become the store's own.
        fixed_device: A device that the store stays on whatever `.to` says; only its dtype follows.
    """

    def __init__(self, values: dict[StateEntry, Tensor], fixed_device: torch.device | None = None) -> None:
        super().__init__()
        self.entries, self.fixed_device = list(values), fixed_device
        self._keys = list(map(_key, values))
        for key, (entry, value) in zip(self._keys, values.items(), strict=True):
            if entry.is_buffer:
                self.register_buffer(key, value.to(fixed_device), persistent=bool(entry.keys))
            else:
                private.own_parameters(self)[key] = nn.Parameter(value.to(fixed_device), requires_grad=False)

    def values(self) -> dict[StateEntry, Tensor]:
        """The store's present tensors, by entry."""
        tensors = private.own_parameters(self) | private.own_buffers(self)
        return {entry: tensors[key] for entry, key in zip(self.entries, self._keys, strict=True)}

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        return super()._apply(staying_on(self.fixed_device, fn), recurse)  # type: ignore[no-untyped-call]


def staying_on(fixed_device: torch.device | None, convert: Conversion) -> Conversion:
    """`convert`, but with a `fixed_device` it changes only the dtype."""
    return (
        convert if fixed_device is None else lambda tensor: tensor.to(fixed_device, convert(tensor.new_empty(0)).dtype)
    )


def stack_in_place(stores: Sequence[TensorStore], earlier: Mapping[StateEntry, Tensor]) -> dict[StateEntry, Tensor]:
    """Move the stores' tensors for each entry into one stack, unless they are still in the `earlier` one."""
    members, stacks = [store.values() for store in stores], {}
    for entry in members[0]:
        tensors, stack = [values[entry] for values in members], earlier.get(entry)
        if len({tensor.shape for tensor in tensors}) > 1 or not all(map(is_plain, tensors)):
            raise ValueError(
                f"`vectorize=True` cannot stack the members' {entry.name}, which is sparse, quantized or of "
                "different shapes. Use `vectorize=False`."
            )
        if stack is None or list(map(identity, tensors)) != list(map(identity, stack)):
            stack = torch.stack([tensor.detach() for tensor in tensors])
            for tensor, values in zip(tensors, stack, strict=True):
                tensor.data = values
        stacks[entry] = stack
    return stacks


def _key(entry: StateEntry) -> str:
    return "/" + entry.name.replace(
        ".", "/"
    )  # A parameter's name may have no dot, and must differ from every method's.


def read_members(
    entries: StateEntries, sources: Iterable[Source], fixed_devices: Sequence[torch.device | None]
) -> tuple[dict[StateEntry, Tensor], list[dict[StateEntry, Tensor]], list[dict[str, Any]]]:
    """Read snapshots one at a time: the tensors equal in all, each member's others, and each member's extra state."""
    members: list[dict[StateEntry, Tensor]] = []
    extras, divergence = list[dict[str, Any]](), Divergence("Leave it out.")

    def read(index: int, source: Source, fixed_device: torch.device | None) -> None:
        """Read one snapshot. This is a function so that each file is freed before the next is read."""
        values, extra = entries.match(loaded := load(source, index))
        trained = {p.name: value for p, value in values.items() if not p.is_buffer or p.name.endswith(STATISTICS)}
        divergence.add(loaded.title(index), trained, trained)
        first = members[0] if members else {}
        members.append(
            {
                entry: first[entry]
                if entry in first and same(first[entry], value)
                else value.to(fixed_device, copy=True)
                for entry, value in values.items()
            }
        )
        extras.append(copy.deepcopy(extra))

    for index, (source, fixed_device) in enumerate(zip(sources, fixed_devices, strict=True)):
        read(index, source, fixed_device)
    divergence.finish()
    first = members[0]
    if any(member.keys() != first.keys() for member in members):
        raise ValueError("Some snapshots have buffers that others lack. Leave out the early ones with `last`.")
    shared = {entry: value for entry, value in first.items() if all(member[entry] is value for member in members)}
    own = [
        {
            entry: value.clone() if index and value is first[entry] else value
            for entry, value in member.items()
            if entry not in shared
        }
        for index, member in enumerate(members)
    ]
    return shared, own, extras
