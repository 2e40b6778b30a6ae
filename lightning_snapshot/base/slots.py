"""The places where a model keeps its parameters and buffers, and a quick way to notice changes to them."""

from collections.abc import Callable, Iterable
from itertools import repeat
from operator import getitem, is_
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.names import clean


class Slot(NamedTuple):
    """The place of one parameter or buffer: the entry `key` of `holder`, one of the dicts of `module`."""

    name: str
    module: nn.Module
    holder: dict[str, Any]
    key: str
    is_buffer: bool

    @property
    def tensor(self) -> Any:
        """The tensor in the slot now, or ``None``."""
        return self.holder.get(self.key)


def slots_of(model: nn.Module) -> list[Slot]:
    """Each of the model's slots under each of its clean names, parameters first."""
    modules = [(clean(path), module) for path, module in model.named_modules(remove_duplicate=False)]
    return [
        Slot(f"{path}.{key}" if path else key, module, holder, key, is_buffer)
        for is_buffer, holder_of in ((False, private.own_parameters), (True, private.own_buffers))
        for path, module in modules
        for holder in [holder_of(module)]
        for key in holder
    ]


class Entries:
    """Reads a fixed list of (dict, key) entries. It runs at every step, so each loop is a `map` that stays in C."""

    def __init__(self, entries: Iterable[tuple[dict[str, Any], str]]) -> None:
        entries = list(entries)
        self._holders, self._keys = [holder for holder, _ in entries], [key for _, key in entries]

    def read(self, missing: Any = None) -> list[Any]:
        """The present values, with `missing` for an entry that has been deleted."""
        return list(map(dict.get, self._holders, self._keys, repeat(missing), strict=False))

    def hold(self, objects: list[Any]) -> bool:
        """Whether each entry's value is the object at the same position in `objects`."""
        try:
            return all(map(is_, map(getitem, self._holders, self._keys, strict=True), objects, strict=True))
        except KeyError:
            return False


class ModelWatch:
    """Tells whether a model has gained, lost or replaced a submodule, or gained or lost a slot.

    Args:
        model: The model.
        slots: Slots to watch for being given another tensor.
        tensors: Tensors to watch for being moved or resized.
        address: Gives the address of one of `tensors`.
    """

    def __init__(
        self,
        model: nn.Module,
        slots: Iterable[Slot],
        tensors: list[Tensor],
        address: Callable[[Tensor], int] = Tensor.data_ptr,
    ) -> None:
        modules = list(model.modules())
        children = list(map(private.own_children, modules))
        self._holders = [*children, *map(private.own_parameters, modules), *map(private.own_buffers, modules)]
        submodules = [(holder, key) for holder in children for key in holder]
        self._entries = Entries(submodules + [(slot.holder, slot.key) for slot in slots])
        self._tensors, self._address = tensors, address
        self._objects, self._measures = self._entries.read(), self._measure()

    def has_changed(self) -> bool:
        """Whether the model differs from what it was when the watch was made."""
        return not self._entries.hold(self._objects) or self._measure() != self._measures

    def _measure(self) -> tuple[int, list[int], list[int]]:
        tensors = self._tensors
        return sum(map(len, self._holders)), list(map(self._address, tensors)), list(map(Tensor.numel, tensors))
