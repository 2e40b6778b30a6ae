"""One member: a replica of the model that reads one snapshot's tensors."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import IMMUTABLE, Copier
from lightning_snapshot.base.copy_on_write import Alias, alias_class, copy_along_with, is_edited
from lightning_snapshot.base.modes import unmerge, unmerged
from lightning_snapshot.base.names import STATISTICS
from lightning_snapshot.base.replica import (
    Layers,
    TensorMap,
    alias_of,
    clear_function_caches,
    known_copies,
    layers_of,
    replicate,
)
from lightning_snapshot.base.slots import slots_of
from lightning_snapshot.base.tensors import is_plain, same
from lightning_snapshot.ensemble.address import ABSENT, Address
from lightning_snapshot.ensemble.entries import StateEntry
from lightning_snapshot.ensemble.layout import ModuleLayout
from lightning_snapshot.ensemble.per_member import RedirectedParameter, is_per_member, members_of
from lightning_snapshot.ensemble.stores import Conversion
from lightning_snapshot.ensemble.watch import Watch


def template_of(model: nn.Module) -> Layers:
    """A replica from which to copy members. It has dropped whatever the model merged or cached for evaluation."""
    tensors = {id(slot.tensor): slot.tensor for slot in slots_of(model) if slot.tensor is not None}
    layers = replicate(layers_of(model), TensorMap(((each, alias_of(each)) for each in tensors.values()), shared_copy))
    unmerge(layers[id(model)])
    return layers


def shared_copy(tensor: Tensor) -> Tensor:
    """A copy, for all members to share, of a tensor that is not among the model's parameters and buffers."""
    return alias_of(tensor) if isinstance(tensor, nn.Parameter) else tensor.detach().clone()


def realias(tensor: Tensor) -> Tensor:
    """A new alias of the same memory if `tensor` is an alias, and otherwise `tensor` itself."""
    return alias_of(tensor) if isinstance(tensor, Alias) else tensor


class Member:
    """A replica whose tensors are aliases, so whatever it writes stays its own.

    Attributes:
        layers: Its modules.
        module: Its root module, which is of the model's class.
        sources: The tensors that it reads.
    """

    def __init__(self, layout: ModuleLayout, layers: Layers, sources: Mapping[StateEntry, Tensor]) -> None:
        self.layers, self.module, self.sources, self._layout = layers, layers[layout.root], sources, layout
        self._baseline: Watch | None = None
        self._written, self._lazy = list[Tensor](), set(layout.lazy)

    @classmethod
    def built(
        cls, layout: ModuleLayout, template: Layers, sources: Mapping[StateEntry, Tensor], extra: Mapping[str, Any]
    ) -> Member:
        """Build a member in evaluation mode. Layers that merge or cache in `eval()` use the member's weights."""
        pairs = {entry: (entry.read(template), alias_of(source)) for entry, source in sources.items()}
        found = [pair for pair in pairs.values() if pair[0] is not None]
        member = cls(layout, replicate(template, TensorMap(found, alias_of)), sources)
        for entry, (original, alias) in pairs.items():
            if original is None:
                entry.write(member.layers, alias)
            elif isinstance(alias, Alias):
                vars(alias).update(vars(original))
        member._take_extra_state(extra)
        member.module.eval()
        member._share_again()
        return member

    def copy(self, copy_tensor: Conversion) -> Member:
        """A copy of this member in its present state."""
        pairs = [(tensor, copy_tensor(tensor)) for tensor in (entry.read(self.layers) for entry in self.sources)]
        return Member(self._layout, replicate(self.layers, TensorMap(pairs, copy_tensor)), self.sources)

    def plain(
        self, sources: Mapping[StateEntry, Tensor], written: Collection[tuple[int, str]], shared: list[Tensor]
    ) -> Member:
        """A copy of this member with plain tensors in place of aliases.

        Args:
            sources: The tensors for the copy to read.
            written: The attributes that `forward` writes. Their tensors are copied.
            shared: A list to which the tensors that are not copied are added.
        """
        with private.unobserved():
            replaced = {id(entry.read(self.layers)): sources[entry] for entry in sources if not self.owns(entry)}
            tensors = list(self.baseline.tensors())
        copied = {id(each) for where, each in tensors if (where.layer, where.attribute) in written}

        def copy_tensor(tensor: Tensor) -> Tensor:
            with private.unobserved():
                result = replaced.get(id(tensor), tensor.as_plain() if isinstance(tensor, Alias) else tensor)
            if id(tensor) in copied:
                return result.clone()
            shared.append(result)
            return result

        return self.copy(copy_tensor)

    @property
    def baseline(self) -> Watch:
        """The state to which `reset` goes back."""
        if self._baseline is None:
            self._baseline = self._layout.watch(self.layers)
        return self._baseline

    def shared_writes(self) -> list[Address]:
        """The addresses at which shared memory has been written."""
        return self._baseline.shared_writes() if self._baseline else []

    def keep_changes(self) -> None:
        """Make the member's present state the one that `reset` returns to."""
        if self._baseline and (changes := self._baseline.changes()):
            if any(address.is_a_tensor_slot for address in changes):
                self._share_again()
            else:
                self._baseline = self._baseline.renewed({address.layer for address in changes})

    def reset(self) -> None:
        """Undo what has been written to the member since the baseline."""
        # A lazy layer changes its class on its first call, which cannot be undone.
        grown = [key for key in self._lazy if not isinstance(self.layers[key], LazyModuleMixin)]
        self._lazy.difference_update(grown)
        self._baseline = self.baseline.renewed(grown).restored()

    def owns(self, entry: StateEntry) -> bool:
        """Whether this member has its own copy of the tensor, because it was written to or replaced."""
        tensor, source = entry.read(self.layers), self.sources[entry]
        return is_plain(tensor) and is_plain(source) and tensor.data_ptr() != source.data_ptr()

    def edited(self) -> list[StateEntry]:
        """The tensors to which the user has given other values."""
        owned = ((entry, entry.read(self.layers)) for entry in self.sources if self.owns(entry))
        return [
            entry
            for entry, tensor in owned
            if is_edited(tensor, unless_known=True) and not same(tensor, self.sources[entry])
        ]

    def read(self, sources: Mapping[StateEntry, Tensor], extra: Mapping[str, Any], convert: Conversion | None) -> None:
        """Use `sources` from now on. If `convert` made them, the user's edits are converted too, and kept."""
        edits = {entry: convert(Tensor.detach(entry.read(self.layers))) for entry in self.edited()} if convert else {}
        with unmerged(self.module):
            for entry, source in sources.items():
                tensor, values = entry.read(self.layers), edits.get(entry, source)
                if is_plain(tensor) and is_plain(values) and private.can_take_data(tensor, values):
                    # In place, for the lists and closures that hold it.
                    alias_class(tensor).share(tensor, values, was_edited=entry in edits)
                else:
                    entry.write(self.layers, alias_of(source) if values is source else values)
            self.sources, self._written = sources, []
            self._take_extra_state(extra)
        for layer in self.layers.values():
            clear_function_caches(layer)
        self._share_again()

    def convert_other_tensors(self, convert: Conversion | None, device: torch.device, dtype: torch.dtype) -> None:
        """Convert the tensors that are in no snapshot, such as metrics', and let RNNs flatten their new weights."""
        if convert or self._layout.reacts_to_conversion:
            placed = {id(entry.read(self.layers)) for entry in self.sources}
            apply = getattr(self.module, private.CONVERT)
            apply(lambda tensor: convert(tensor) if convert and id(tensor) not in placed else tensor)
        self._layout.set_device_and_dtype(self.layers, device, dtype)
        self._share_again()

    def take(self, changes: Sequence[Address], source: Layers, index: int, copy_tensor: Conversion) -> None:
        """Repeat on this member the changes that were made to `source`, the model or a replica of it."""
        values = [address.read(source) for address in changes]
        are_plain = all(type(value) in IMMUTABLE or value is ABSENT for value in values)
        changed = {id(value) for address, value in zip(changes, values, strict=True) if address.is_a_tensor_slot}
        copier = None if are_plain else self.copier(source, index, copy_tensor, changed)
        for address, value in zip(changes, values, strict=True):
            if copier and value is not ABSENT:
                is_a_hook = address.is_structure and address.path[0] != private.CHILDREN
                value = copier.rebound(value) if is_a_hook else copier(value)
            address.write(self.layers, value)

    def copier(self, source: Layers, index: int, copy_tensor: Conversion, changed: Iterable[int] = ()) -> Copier:
        """A `Copier` whose copies refer to this member's layers and tensors in place of those of `source`."""
        pairs = [(entry.read(source), entry.read(self.layers)) for entry in self.sources]
        tensors = TensorMap((pair for pair in pairs if pair[0] is not None and id(pair[0]) not in changed), copy_tensor)
        return _MemberCopier(known_copies(source, self.layers, tensors), tensors, index)

    def expect_writes(self, address: Address) -> None:
        """Note that `forward` writes to this tensor in a way that an alias cannot intercept."""
        for where, tensor in self.baseline.tensors():
            if where == address and isinstance(tensor, Alias):
                self._written.append(tensor)
        self.prepare()

    def prepare(self) -> None:
        """Record the baseline, and copy each tensor that `forward` will write. A reset keeps a parameter's copy."""
        self._baseline = self._baseline or self.baseline
        for tensor in self._written:
            if isinstance(tensor, Alias):
                tensor.own(for_a_layer=True)
                if isinstance(tensor, nn.Parameter):
                    layers = [where.layer for where, each in self.baseline.tensors() if each is tensor]
                    self._baseline = self.baseline.renewed(layers)

    @contextmanager
    def moved_to(self, device: torch.device) -> Iterator[None]:
        """A block in which the member's tensors are on `device`. Writes to them are copied back."""
        originals = {entry: entry.read(self.layers) for entry in self.sources}
        with torch.inference_mode(False):
            moved = {entry: each.to(device) for entry, each in originals.items() if each.device != device}
        for entry, tensor in moved.items():
            entry.write(self.layers, tensor)
        try:
            yield
        finally:
            for entry, tensor in moved.items():
                if private.version(tensor):
                    originals[entry].copy_(tensor)
                if entry.read(self.layers) is tensor:
                    entry.write(self.layers, originals[entry])
            if moved:
                for key in self._layout.recurrent:  # An RNN's list of weights still has the moved tensors.
                    getattr(self.layers[key], private.CONVERT)(lambda tensor: tensor)

    def _take_extra_state(self, extra: Mapping[str, Any]) -> None:
        for key, state in extra.items():
            self.layers[id(self._layout.extra[key])].set_extra_state(copy.deepcopy(state))

    def _share_again(self) -> None:
        """Turn the tensors that were written back into aliases, so that a reset returns to their present values."""
        for entry in self.sources:
            tensor = entry.read(self.layers)
            if type(tensor) in (Tensor, nn.Parameter) and is_plain(tensor):
                alias_class(tensor).share(tensor, tensor, was_edited=is_edited(tensor, unless_known=True))
        for layer in self._layout.normalizing:
            # torch updates the statistics with no sign of a write, but it counts the batch first.
            buffers = private.own_buffers(self.layers[layer])
            copy_along_with(buffers["num_batches_tracked"], [buffers[name] for name in STATISTICS])
        self._baseline = None


class _MemberCopier(Copier):
    def __init__(self, known: dict[int, Any], tensors: TensorMap, index: int) -> None:
        super().__init__(known, tensors, tensors.view_of)
        self._index = index

    def _copy(self, value: Any) -> Any:
        if is_per_member(value):
            return members_of(value)[self._index]
        return self(value.replacement) if isinstance(value, RedirectedParameter) else super()._copy(value)
