"""Noticing what has been written to a tree of modules, and undoing it."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import IMMUTABLE
from lightning_snapshot.base.copy_on_write import Alias
from lightning_snapshot.base.replica import Layers
from lightning_snapshot.ensemble.address import ABSENT, TENSOR_DICTS, Address, put
from lightning_snapshot.ensemble.records import LONG, Check, LayerRecord

_INTERNAL = private.MODULE_ATTRIBUTES - {"training"}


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
    """Records the state of some modules, to find and undo later changes.

    Args:
        layers: The modules to watch.
        others: Modules not to look into, even if a watched module holds them.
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
        self._records: dict[int, LayerRecord] = {}
        self._record(layers)

    def has_changed(self) -> bool:
        """Whether anything has changed since the state was recorded."""
        return not self._check.holds()

    def changes(self, *, in_place: bool = True) -> list[Address]:
        """The addresses that have changed. With `in_place`, a tensor that was written in place counts too."""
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
        """The addresses of aliases whose shared memory has been written."""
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
                if path and (path[0] in self._unread or path[0] in private.HOOK_OPTIONS or len(before) > LONG):
                    continue
                if path and isinstance(holder, dict | list):
                    lengths.append((holder, len(before)))
                if isinstance(holder, dict | list) and not (path and path[0] in TENSOR_DICTS):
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
        """Undo the changes, and return the watch to use from now on. In-place writes to plain tensors remain."""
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

    def _changed_records(self) -> list[tuple[int, LayerRecord]]:
        return [] if self._check.holds() else [item for item in self._records.items() if not item[1].check.holds()]

    def _record(self, keys: Iterable[int]) -> None:
        keys = dict.fromkeys(keys)
        kept = (record for key, record in self._records.items() if key not in keys)
        seen = {*self._modules, *(id(each.holder) for record in kept for each in record.containers)}
        for key in keys:
            self._records[key] = LayerRecord(
                self._layers[key], seen, self._skipped, self._skipped_slots.get(key, ()), self._unread
            )
        self._check = Check.joined(record.check for record in self._records.values())
