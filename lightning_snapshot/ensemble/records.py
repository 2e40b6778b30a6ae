"""A record of what one module holds, and a quick check that it still does."""

from collections import deque
from collections.abc import Collection, Iterable
from itertools import chain
from operator import getitem, is_
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import IMMUTABLE, is_shared
from lightning_snapshot.base.copy_on_write import Alias
from lightning_snapshot.base.structure import Path
from lightning_snapshot.base.tensors import is_plain
from lightning_snapshot.ensemble.address import ABSENT, STRUCTURE_DICTS, TENSOR_DICTS, contents_of

LONG = 256  # A container of more items than this is checked in one pass.


class _Container(NamedTuple):
    path: Path
    holder: Any
    before: Any  # A copy of its contents, as a dict or a list.

    def has_its_items(self) -> bool:
        """Whether it still holds the same objects. Its length must have been checked already."""
        holder, before = self.holder, self.before
        if isinstance(holder, dict):
            return all(
                map(is_, chain(dict.keys(holder), dict.values(holder)), chain(before, before.values()), strict=True)
            )
        return all(map(is_, holder, before, strict=True))

    def changed_keys(self) -> list[Any]:
        holder, before = self.holder, self.before
        if isinstance(holder, dict):
            now = dict(dict.items(holder))
            return [key for key in now | before if now.get(key, ABSENT) is not before.get(key, ABSENT)]
        unchanged = [*map(is_, holder, before, strict=False), False].index(False)
        return [] if unchanged == len(holder) == len(before) else [unchanged if isinstance(holder, list) else 0]


class _Tensor(NamedTuple):
    path: Path
    key: Any
    tensor: Tensor
    kind: Any
    memory: Tensor | None  # For an alias, the memory that it shared.
    address: int
    version: int

    def has_moved(self) -> bool:
        return self.tensor.data_ptr() != self.address

    def was_written(self) -> bool:
        return bool(private.version(self.tensor) != self.version)


class Check:
    """Tells quickly whether nothing has changed. It runs at each call, so each loop is a `map` that stays in C."""

    def __init__(self, columns: Iterable[list[Any]]) -> None:
        self.columns = list(columns)

    @classmethod
    def joined(cls, checks: Iterable[Check]) -> Check:
        """One check that covers all of `checks`."""
        return cls(map(list, map(chain.from_iterable, zip(*(check.columns for check in checks), strict=True))))

    def holds(self) -> bool:
        holders, keys, values, containers, lengths, tensors, addresses, versions, long = self.columns
        try:
            return (
                list(map(len, containers)) == lengths
                and all(map(is_, map(getitem, holders, keys, strict=True), values, strict=True))
                and list(map(Tensor.data_ptr, tensors)) == addresses
                and list(map(private.version, tensors)) == versions
                and all(map(_Container.has_its_items, long))
            )
        except LookupError:
            return False


class LayerRecord:
    """What one module holds.

    Args:
        layer: The module.
        seen: The `id` of each module, and of each container that is recorded already. This adds to them.
        skipped: Names of attributes to leave out.
        slots: Keys of parameters and buffers to leave out.
        unread: Names of attributes that `forward` does not read, such as a list of the steps' outputs. Such a list may
            grow at each step, so once it is long, what its items hold is left out.
    """

    def __init__(
        self, layer: nn.Module, seen: set[int], skipped: frozenset[str], slots: Collection[str], unread: frozenset[str]
    ) -> None:
        self.containers: list[_Container] = []
        self.tensors: list[_Tensor] = []
        self._entries: list[tuple[Any, Any, Any]] = []
        self._seen, self._unread, self._long = seen, unread, list[_Container]()
        attributes = vars(layer)
        self._add((), attributes, [item for item in attributes.items() if item[0] not in skipped])
        for name in STRUCTURE_DICTS:
            self._add((name,), attributes[name], attributes[name].items())
        for name in TENSOR_DICTS:
            self._add((name,), attributes[name], [item for item in attributes[name].items() if item[0] not in slots])
        sized = [each.holder for each in self.containers if each.before or each.path[0] not in private.HOOK_OPTIONS]
        tensors = [each.tensor for each in self.tensors]
        self.check = Check(
            [
                *([entry[column] for entry in self._entries] for column in range(3)),
                *(sized, list(map(len, sized))),
                *(tensors, [each.address for each in self.tensors], [each.version for each in self.tensors]),
                self._long,
            ]
        )

    def _add(self, path: Path, holder: Any, items: Iterable[tuple[Any, Any]]) -> None:
        if not isinstance(holder, tuple):
            self._seen.add(id(holder))
            before = dict(dict.items(holder)) if isinstance(holder, dict) else list(holder)
            self.containers.append(_Container(path, holder, before))
        is_shallow = bool(path) and path[0] in STRUCTURE_DICTS
        for key, value in items:
            if not isinstance(holder, tuple):
                self._entries.append((holder, key, value))
            if not (type(value) in IMMUTABLE or is_shallow or id(value) in self._seen):
                self._visit(path, key, value, holder)

    def _visit(self, path: Path, key: Any, value: Any, parent: Any) -> None:
        if isinstance(value, Tensor):
            if is_plain(value) and not value.is_inference():
                index = key if isinstance(parent, dict) else 0
                memory = Tensor.detach(value) if isinstance(value, Alias) else None
                stamp = value.data_ptr(), private.version(value)
                self.tensors.append(_Tensor(path, index, value, type(value), memory, *stamp))
        elif isinstance(value, tuple) or type(value) is FunctionType or _has_contents(value):
            holder = contents_of(value)
            if type(value) is FunctionType:
                self._seen.add(id(value))  # It may refer to itself.
            if id(holder) in self._seen and not isinstance(holder, tuple):
                return
            path, items = (*path, key), dict.items(holder) if isinstance(holder, dict) else enumerate(holder)
            if isinstance(holder, set):
                self._add_whole(path, holder, ())
            elif len(holder) > LONG:
                self._add_whole(path, holder, () if path[0] in self._unread else items)
            else:
                self._add(path, holder, items)

    def _add_whole(self, path: Path, holder: Any, items: Iterable[tuple[Any, Any]]) -> None:
        """Record a container that is checked in one pass instead of key by key, and look inside `items`."""
        self._add(path, holder, ())
        if not isinstance(holder, tuple):
            self._long.append(self.containers[-1])
        for key, value in items:
            if not (type(value) in IMMUTABLE or id(value) in self._seen):
                self._visit(path, key, value, holder)


def _has_contents(value: Any) -> bool:
    """Whether `value` is a container, or an object with attributes, of which each replica has its own copy."""
    if type(value) is not value.__class__ or is_shared(value):  # The first holds for a proxy.
        return False
    return isinstance(value, dict | list | set | deque) or bool(type(value).__dictoffset__)
