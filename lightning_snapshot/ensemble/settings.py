"""Passing on to the members what the user sets on the model between calls."""

from collections.abc import Collection, Iterable

from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.replica import alias_of, is_cached_property
from lightning_snapshot.base.structure import reachable_tensors
from lightning_snapshot.ensemble.address import Address
from lightning_snapshot.ensemble.entries import StateEntry
from lightning_snapshot.ensemble.layout import ModuleLayout
from lightning_snapshot.ensemble.member import Member, shared_copy
from lightning_snapshot.ensemble.watch import PlainState


class Settings:
    """Finds the settings, such as a threshold, that the user has changed on the model.

    Attributes that `forward` or `train` assign may come from the model's own weights, so they are not settings.
    Neither are the tensors at `entries`, which come from the snapshots.
    """

    def __init__(self, layout: ModuleLayout, entries: Iterable[StateEntry]) -> None:
        self._layout, self._assigned = layout, layout.assigned_by_forward | layout.assigned_by_train
        self._watch = layout.watch(layout.layers, ["training"], entries)

    def have_changed(self) -> bool:
        """Whether the model has changed in any way since the last `pass_on`."""
        return self._watch.has_changed()

    def plain_state(self) -> PlainState:
        """The model's settings at the last `pass_on`."""
        return self._watch.plain_state()

    def pass_on(self, members: Iterable[Member], written: Collection[tuple[int, str]]) -> bool:
        """Give `members` the new settings, and return whether there were any. Attributes in `written` are skipped."""
        changes = self._watch.changes(in_place=False)
        changes = [each for each in changes if (each.layer, each.attribute) not in written and self._is_a_setting(each)]
        self._watch = self._watch.renewed()
        if not changes:
            return False
        copies: dict[int, Tensor] = {}

        def copy_tensor(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                copies[id(tensor)] = shared_copy(tensor)
            return alias_of(copies[id(tensor)])

        for index, member in enumerate(members):
            member.take(changes, self._layout.layers, index, copy_tensor)
            known = set(map(id, member.layers.values()))
            for address in changes:
                if address.path == (private.CHILDREN,) and isinstance(child := address.read(member.layers), nn.Module):
                    for layer in child.modules():
                        layer.training &= id(layer) in known
            member.keep_changes()
        return True

    def _is_a_setting(self, address: Address) -> bool:
        layer = self._layout.layers[address.layer]
        if address.key in self._assigned or is_cached_property(layer, address.attribute):
            return False
        is_an_assignment = address.is_structure or address.is_a_tensor_slot or not address.path
        return is_an_assignment or next(reachable_tensors(address.read(self._layout.layers)), None) is None
