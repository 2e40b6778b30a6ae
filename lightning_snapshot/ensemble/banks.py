"""The members' tensors, held as modules so that `.to`, `state_dict` and the Trainer's precision reach them."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.tensors import same
from lightning_snapshot.ensemble.places import Place, Places
from lightning_snapshot.storage.sources import Source, load

# Copying `store[name]` to `holder[key]` puts one tensor into the model.
type Assignment = tuple[dict[str, Any], str, dict[str, Any], str]


class Bank(nn.Module):
    """Values for some of a model's places.

    Args:
        values: The tensors, which become the bank's own.
        home: A device that the bank stays on whatever `.to` says; only its dtype follows.
    """

    def __init__(self, values: dict[Place, Tensor], home: torch.device | None = None) -> None:
        super().__init__()
        self.places, self.home = list(values), home
        for place, value in values.items():
            if place.is_buffer:
                self.register_buffer(_key(place), value.to(home), persistent=bool(place.keys) or place.tensor is None)
            else:
                self.register_parameter(_key(place), nn.Parameter(value.to(home), requires_grad=False))

    def assignments(self) -> list[Assignment]:
        """How to put these tensors into the model."""
        return [
            (holder, key, (private.own_buffers if place.is_buffer else private.own_parameters)(self), _key(place))
            for place in self.places
            for holder, key in place.holders()
        ]

    def attribute_assignments(self) -> list[Assignment]:
        """How to make the parameters plain attributes of their modules as well, which are quicker to look up."""
        return [
            (vars(module), key, private.own_parameters(self), _key(place))
            for place in self.places
            for module, key in place.slots
            if not place.is_buffer
        ]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def only_the_dtype(tensor: Tensor) -> Tensor:
            return tensor.to(fn(tensor.new_empty(0)).dtype)

        return super()._apply(only_the_dtype if self.home else fn, recurse)  # type: ignore[no-untyped-call]


def _key(place: Place) -> str:
    return "/" + place.name.replace(".", "/")  # A module allows no dots, and no name of one of its methods.


def read_members(
    places: Places, sources: Iterable[Source], homes: Sequence[torch.device | None]
) -> tuple[dict[Place, Tensor], list[dict[Place, Tensor]], list[dict[str, Any]]]:
    """Read snapshots one at a time: the tensors equal in all, each member's others, and each member's extra state."""
    members: list[dict[Place, Tensor]] = []
    extras = []
    for index, (source, home) in enumerate(zip(sources, homes, strict=True)):
        values, extra = places.match(load(source, index))
        first = members[0] if members else {}
        members.append(
            {
                place: first[place] if place in first and same(first[place], value) else value.to(home, copy=True)
                for place, value in values.items()
            }
        )
        extras.append(copy.deepcopy(extra))
    first = members[0]
    if any(member.keys() != first.keys() for member in members):
        raise ValueError("Some snapshots have buffers that others lack. Leave out the early ones with `last`.")
    shared = {place: value for place, value in first.items() if all(member[place] is value for member in members)}
    own = [
        {
            place: value.clone() if index and value is first[place] else value
            for place, value in member.items()
            if place not in shared
        }
        for index, member in enumerate(members)
    ]
    return shared, own, extras
