"""Noticing what has been written to a tree of modules, and undoing it."""

import copy
import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from operator import getitem, is_
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import IMMUTABLE, is_shared
from lightning_snapshot.base.copy_on_write import Alias
from lightning_snapshot.base.replica import Layers
from lightning_snapshot.base.structure import Path
from lightning_snapshot.base.tensors import is_plain
from lightning_snapshot.ensemble.address import ABSENT, STRUCTURE_DICTS, TENSOR_DICTS, Address, contents_of, put

_LONG = 256
_INTERNAL = private.MODULE_ATTRIBUTES - {"training"}


class _Container(NamedTuple):
    path: Path
    holder: Any
    before: Any  # A dict or a list of what it held.

    def has_its_items(self) -> bool:
        """Whether it holds the very objects that it held, given that it has as many."""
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
    memory: Tensor | None  # What an alias reads.
    address: int
    version: int

    def has_moved(self) -> bool:
        return self.tensor.data_ptr() != self.address

    def was_written(self) -> bool:
        return bool(private.version(self.tensor) != self.version)


class _Check:
    """The quick way to tell that nothing has changed. It runs at each call, so each loop is a `map` that stays in C."""

    def __init__(self, columns: Iterable[list[Any]]) -> None:
        self.columns = list(columns)

    @classmethod
    def joined(cls, checks: Iterable[_Check]) -> _Check:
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


class _LayerRecord:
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
        self.check = _Check(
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
            elif len(holder) > _LONG:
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


class PlainState(NamedTuple):
    """Entries of containers with their values, and containers with their lengths."""

    values: list[tuple[Any, Any, Any]]
    lengths: list[tuple[Any, int]]

    def holds(self) -> bool:
        """Whether nothing has changed. By tracing this, torch.compile learns to compile again after a change."""
        for holder, key, value in self.values:
            # torch.compile gives `is` the wrong result for tuples.
            if not (holder[key] == value if type(value) in IMMUTABLE else id(holder[key]) == id(value)):
                return False
        return all(len(holder) == length for holder, length in self.lengths)


class Watch:
    """The state of some modules at one time.

    Args:
        layers: The modules to watch.
        others: Modules that are not watched, even where those hold them.
        skipped: Names of attributes not to watch.
        skipped_slots: For some of the modules, the keys of parameters and buffers not to watch.
        unread: Names of attributes that `forward` does not read.
    """

    def __init__(
        self,
        layers: Layers,
        others: Iterable[nn.Module],
        skipped: Iterable[str],
        skipped_slots: Mapping[int, set[str]],
        unread: frozenset[str],
    ) -> None:
        self._unread = unread
        self._layers, self._skipped, self._skipped_slots = layers, _INTERNAL.union(skipped), skipped_slots
        self._modules = frozenset(map(id, (*layers.values(), *others)))
        self._records: dict[int, _LayerRecord] = {}
        self._record(layers)

    def has_changed(self) -> bool:
        """Whether there are `changes`."""
        return not self._check.holds()

    def changes(self, *, in_place: bool = True) -> list[Address]:
        """Where the modules now differ. `in_place` says whether a tensor that has been written counts."""
        found: dict[Address, None] = {}
        for layer, record in self._changed_records():
            for container in record.containers:
                is_of_slots = len(container.path) == 1 and container.path[0] in TENSOR_DICTS
                skipped = self._skipped_slots.get(layer, ()) if is_of_slots else () if container.path else self._skipped
                keys = [key for key in container.changed_keys() if key not in skipped]
                found |= dict.fromkeys(Address(layer, container.path, key) for key in keys)
            written = (each for each in record.tensors if in_place and (each.has_moved() or each.was_written()))
            found |= dict.fromkeys(Address(layer, each.path, each.key) for each in written)
        return list(found)

    def shared_writes(self) -> list[Address]:
        """Where an alias has been written without taking its copy."""
        return [
            Address(layer, each.path, each.key)
            for layer, record in self._changed_records()
            for each in record.tensors
            if isinstance(each.tensor, Alias) and not each.has_moved() and each.was_written()
        ]

    def tensors(self) -> Iterator[tuple[Address, Tensor]]:
        """The dense tensors that the modules held."""
        for layer, record in self._records.items():
            yield from ((Address(layer, each.path, each.key), each.tensor) for each in record.tensors)

    def entries(self) -> Iterator[tuple[Address, Any]]:
        """Each value that the modules held, or that their containers did."""
        for layer, record in self._records.items():
            for path, _, before in record.containers:
                skipped = self._skipped_slots.get(layer, ()) if path and path[0] in TENSOR_DICTS else ()
                items = before.items() if isinstance(before, dict) else enumerate(before)
                yield from ((Address(layer, path, key), value) for key, value in items if key not in skipped)

    def plain_state(self) -> PlainState:
        """The part of the state that `forward` may read, in a form that torch.compile can check."""
        values, lengths = [], []
        for record in self._records.values():
            for path, holder, before in record.containers:
                if path and (path[0] in self._unread or path[0] in private.HOOK_OPTIONS or len(before) > _LONG):
                    continue
                if path and isinstance(holder, dict | list):
                    lengths.append((holder, len(before)))
                if type(holder) in (dict, list) and not (path and path[0] in TENSOR_DICTS):
                    items = before.items() if isinstance(before, dict) else enumerate(before)
                    skipped = () if path else self._skipped | self._unread
                    values += [(holder, key, value) for key, value in items if key not in skipped]
        values = [each for each in values if type(each[2]) is not float or not math.isnan(each[2])]
        return PlainState(values, lengths)

    def renewed(self, layers: Iterable[int] | None = None) -> Watch:
        """A watch that has the present state of these layers, by default of all that have changed."""
        keys = [key for key, _ in self._changed_records()] if layers is None else list(layers)
        if not keys:
            return self
        result = copy.copy(self)
        result._records = dict(self._records)
        result._record(keys)
        return result

    def restored(self) -> Watch:
        """Undo the changes, except for writes to tensors that were no aliases. Returns the watch to go on with."""
        written = []
        for layer, record in self._changed_records():
            for container in record.containers:
                for key in container.changed_keys():
                    before = container.before
                    put(container.holder, key, before.get(key, ABSENT) if isinstance(before, dict) else before[key:])
            for each in record.tensors:
                if each.memory is not None and each.has_moved():
                    with torch.inference_mode(False):
                        each.kind.share(each.tensor, each.memory)
            if any(each.was_written() for each in record.tensors):
                written.append(layer)
        return self.renewed(written)

    def _changed_records(self) -> list[tuple[int, _LayerRecord]]:
        return [] if self._check.holds() else [item for item in self._records.items() if not item[1].check.holds()]

    def _record(self, keys: Iterable[int]) -> None:
        keys = dict.fromkeys(keys)
        kept = (record for key, record in self._records.items() if key not in keys)
        seen = {*self._modules, *(id(each.holder) for record in kept for each in record.containers)}
        for key in keys:
            self._records[key] = _LayerRecord(
                self._layers[key], seen, self._skipped, self._skipped_slots.get(key, ()), self._unread
            )
        self._check = _Check.joined(record.check for record in self._records.values())
