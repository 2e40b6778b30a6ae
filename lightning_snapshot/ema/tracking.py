"""A replica that keeps up with a model while that trains."""

from collections.abc import Mapping
from contextlib import nullcontext
from itertools import compress, count
from operator import is_, is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import IMMUTABLE, Copier
from lightning_snapshot.base.modes import overriding_train, set_modes, unmerged
from lightning_snapshot.base.replica import blank, is_cached_property
from lightning_snapshot.base.slots import Entries, ModelWatch, Slot, slots_of
from lightning_snapshot.base.tensors import is_plain
from lightning_snapshot.ema.replica_tensors import ReplicaTensors

_DELETED = sentinel("_DELETED")


class _Layer(NamedTuple):
    """One of the model's modules, and its twin. `copied` has each attribute's contents when it was copied."""

    original: nn.Module
    twin: nn.Module
    copied: dict[str, list[Any]]


class TrackingReplica:
    """A tree of modules like a model's, with its own attributes, caches and hooks, in evaluation mode.

    Args:
        model: The model, which is only read.
        sources: By name, the tensors to use in place of the model's.

    Attributes:
        module: The replica. It stays the same object however the model changes, as do its submodules.
        ids: The `id` of each of its modules.
    """

    def __init__(self, model: nn.Module, sources: Mapping[str, Tensor]) -> None:
        self._model = model
        self._layers: dict[int, _Layer] = {}  # By `id`, since the hash of a `Metric` changes with its state.
        self._build(sources, None)
        self.module = self._layers[id(model)].twin.eval()
        self._tensors.refuse_shared_writes()

    def is_outdated(self) -> bool:
        """Whether the model's layers have changed, or its parameters have been replaced or moved."""
        return self._watch.has_changed()

    def follow(self, sources: Mapping[str, Tensor], *, has_moved: bool = False, thoroughly: bool = False) -> None:
        """Copy the present values of `sources`, and whatever else has changed on the model.

        Args:
            sources: The tensors, by name. Passing the same mapping as last time is quick.
            has_moved: Whether their values have changed. That ends the user's edits to the replica's weights, and
                makes it an error to differentiate what it has computed so far.
            thoroughly: Whether to look at every attribute, not only at layers, tensors, numbers and strings.
        """
        tensors = self._tensors
        tensors.refuse_shared_writes()
        if has_moved:
            tensors.outdate_graphs()
            if tensors.drop_edits():
                self._forget_attributes()
                thoroughly = True
        if thoroughly or sources is not self._sources or self.is_outdated() or not tensors.buffers_fit():
            old = self.ids
            with unmerged(self.module):
                self._build(sources, tensors)
            set_modes({module: self.module.training for module in self.module.modules() if id(module) not in old})
        elif self._overrides_train:
            with unmerged(self._model) if tensors.copy_from_the_model() else nullcontext(), unmerged(self.module):
                self._update()
        else:
            self._update()

    def _forget_attributes(self) -> None:
        """Make the next build copy all attributes. Merging an adapter changes flags and submodules too."""
        for layer in self._layers.values():
            for name in layer.copied.keys() - (private.MODULE_ATTRIBUTES - {private.CHILDREN}):
                del layer.copied[name]

    def _update(self) -> None:
        self._copy_plain_values()
        self._tensors.update()

    @torch.inference_mode(False)  # Autograd refuses tensors that were made in inference mode.
    def _build(self, sources: Mapping[str, Tensor], earlier: ReplicaTensors | None) -> None:
        model = self._model
        with unmerged(model):
            slots, known = slots_of(model), self._layers
            self._layers = {id(module): known.get(id(module)) or _blank(module) for module in model.modules()}
            self.ids = frozenset(id(layer.twin) for layer in self._layers.values())
            self._tensors = ReplicaTensors(slots, sources, self._holder_of, earlier)
            copier = self._copier()
            for layer in self._layers.values():
                for name in {**layer.copied, **vars(layer.original)}:
                    _copy_attribute(layer, name, copier)
            self._tensors.install()
            self._tensors.update()
            self._plain_names = [
                (layer, name)
                for layer in self._layers.values()
                for name, value in vars(layer.original).items()
                if type(value) in IMMUTABLE and name not in private.MODULE_ATTRIBUTES
            ]
            self._plain_values = Entries((vars(layer.original), name) for layer, name in self._plain_names)
            self._plain_objects = self._plain_values.read()
        watched = [slot for slot in slots if not slot.is_buffer or slot.tensor is None]
        self._watch = ModelWatch(model, watched, [slot.tensor for slot in watched if is_plain(slot.tensor)])
        self._sources, self._overrides_train = sources, bool(overriding_train(model))

    def _holder_of(self, slot: Slot) -> dict[str, Any]:
        return (private.own_buffers if slot.is_buffer else private.own_parameters)(self._layers[id(slot.module)].twin)

    def _copier(self) -> Copier:
        modules = {id(key): twin for original, twin, _ in self._layers.values() for key in (original, twin)}
        return Copier(modules | self._tensors.map.by_id, self._tensors.map, self._tensors.map.view_of)

    def _copy_plain_values(self) -> None:
        """Copy changed numbers and flags, such as a scheduled temperature. A cache that was filled is not copied."""
        now = self._plain_values.read(missing=_DELETED)
        for index in compress(count(), map(is_not, now, self._plain_objects, strict=True)):
            ((_, twin, copied), name), value = self._plain_names[index], now[index]
            if type(value) in IMMUTABLE and copied.get(name) != [value]:
                vars(twin)[name], copied[name] = value, [value]
        self._plain_objects = now


def _blank(module: nn.Module) -> _Layer:
    twin = blank(module)
    vars(twin).update(vars(nn.Module()))
    return _Layer(module, twin, {})


def _copy_attribute(layer: _Layer, name: str, copier: Copier) -> None:
    """Copy an attribute if it has changed on the model. Otherwise the replica keeps its own value."""
    original, twin, copied = layer
    if name not in vars(original) or is_cached_property(original, name):
        vars(twin).pop(name, None)
        copied.pop(name, None)
        return
    value, before = vars(original)[name], copied.get(name, [])
    contents = [value, *(value.values() if isinstance(value, dict) else value if type(value) is list else ())]
    is_unchanged = len(before) == len(contents) and all(map(is_, before, contents, strict=True))
    if not (is_unchanged or (before and name == "training")):
        vars(twin)[name] = copier(value)
        copied[name] = [] if isinstance(value, Tensor) else contents  # A tensor can change in place.
