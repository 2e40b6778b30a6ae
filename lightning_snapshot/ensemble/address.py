"""Naming a place in a tree of modules, so that it can be read and written in any replica."""

from collections import deque
from types import CellType, FunctionType
from typing import Any, NamedTuple

from lightning_snapshot.base import private
from lightning_snapshot.base.replica import Layers
from lightning_snapshot.base.structure import Path

ABSENT = sentinel("ABSENT")
STRUCTURE_DICTS = (private.CHILDREN, *private.FORWARD_HOOKS, *private.HOOK_OPTIONS)
TENSOR_DICTS = (private.PARAMETERS, private.BUFFERS)


class Address(NamedTuple):
    """A place in a module's attributes, or in what those hold. It is the same in all of a model's replicas.

    Attributes:
        layer: The module's key.
        path: The keys that lead from the module to a container. An object counts as the dict of its attributes.
        key: For a dict, a key. For a list, an index that stands for all the items from there on.
    """

    layer: int
    path: Path
    key: Any

    @property
    def attribute(self) -> str:
        """The name of the module's attribute, parameter or buffer that this address is in."""
        return str(self.path[0] if self.path and not self.is_a_tensor_slot else self.key)

    @property
    def is_a_tensor_slot(self) -> bool:
        """Whether it is the place of a parameter or a buffer."""
        return len(self.path) == 1 and self.path[0] in TENSOR_DICTS

    @property
    def is_structure(self) -> bool:
        """Whether it is the place of a hook or a submodule."""
        return bool(self.path) and self.path[0] in STRUCTURE_DICTS

    def holder(self, layers: Layers) -> Any:
        """The container, or `ABSENT` if `layers` has none there."""
        holder: Any = vars(layers[self.layer])
        try:
            for key in self.path:
                holder = contents_of(holder[key])
        except LookupError, TypeError:
            return ABSENT
        return holder

    def read(self, layers: Layers) -> Any:
        """The value at this address in `layers`, or `ABSENT`."""
        holder = self.holder(layers)
        if isinstance(holder, dict):
            return dict.get(holder, self.key, ABSENT)
        return holder[self.key :] if isinstance(holder, list | tuple) else holder if holder is ABSENT else list(holder)

    def write(self, layers: Layers, value: Any) -> None:
        """Set the value at this address in `layers`. `ABSENT` deletes it."""
        put(self.holder(layers), self.key, value)


def put(holder: Any, key: Any, value: Any) -> None:
    """Set the item `key` of a container, where `key` means what it does in an `Address`."""
    if isinstance(holder, dict):
        if value is ABSENT:
            holder.pop(key, None)
        else:
            holder[key] = value
    elif value is ABSENT or holder is ABSENT or isinstance(holder, tuple):
        return
    elif isinstance(holder, list):
        holder[key:] = value
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(value)


def contents_of(value: Any) -> Any:
    """The container that `value` is or has: an object's attributes, or a function's closure."""
    if type(value) is FunctionType:
        return tuple(cell.cell_contents for cell in value.__closure__ or () if cell != CellType())
    return value if isinstance(value, dict | list | tuple | set | deque) else vars(value)
