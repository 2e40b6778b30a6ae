"""Which of a model's tensors are averaged, and a quick way to notice that the answer has changed."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from operator import attrgetter, getitem, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm

from lightning_snapshot.base import private
from lightning_snapshot.base.names import clean, listed
from lightning_snapshot.base.tensors import identity, is_fractional
from lightning_snapshot.training.parts import Part
from lightning_snapshot.training.strategies import Layout, is_a

_shape = attrgetter("shape")


@dataclass(frozen=True)
class Selection:
    """The user's choice of what to average."""

    buffers: bool = True
    exclude: tuple[str, ...] = ()

    def excludes(self, name: str) -> bool:
        """Whether a pattern matches this tensor or a module above it."""
        patterns = map(clean, self.exclude)
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)

    def check(self, model: nn.Module) -> None:
        """Refuse a pattern that matches nothing."""
        names = [name for name, _, _, _ in _slots(model)] if self.exclude else []
        for pattern in self.exclude:
            if not any(map(Selection(exclude=(pattern,)).excludes, names)):
                raise ValueError(f"`exclude` pattern {pattern!r} matches no parameter or buffer of: {listed(names)}.")


@dataclass(eq=False)
class Weight:
    """A parameter or buffer that can be averaged. A tied one has several names."""

    names: list[str]
    tensor: Tensor
    part: Part
    is_buffer: bool

    @property
    def trains(self) -> bool:
        """Whether training may change it."""
        return self.is_buffer or self.tensor.requires_grad or self.tensor.grad is not None


class Census:
    """The weights of a model as it is now, frozen ones included."""

    def __init__(self, layout: Layout, selection: Selection) -> None:
        layout.reshard()
        self._layout = layout
        self._holders: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._lazy: list[Tensor] = []
        self._all_holders = [
            holder(module)
            for module in layout.model.modules()
            for holder in (private.own_parameters, private.own_buffers, private.own_children)
        ]
        for module in layout.model.modules():
            for key in private.own_children(module).keys():  # noqa: SIM118 - a ScriptModule's is not iterable
                self._watch(private.own_children(module), key)
        found = self._find(selection)
        self.weights = [weight for weight in found if not any(map(selection.excludes, weight.names))]
        self._tensors = [weight.tensor for weight in self.weights]
        self._buffers = [weight.tensor for weight in self.weights if weight.is_buffer]
        self._objects = list(map(getitem, self._holders, self._keys, strict=True))
        self._signature = self._measure()

    def is_outdated(self) -> bool:
        """Whether anything was added, removed, replaced, moved or resized. This runs on every step."""
        self._layout.reshard()
        try:
            in_place = all(map(is_, map(getitem, self._holders, self._keys, strict=True), self._objects, strict=True))
        except KeyError:
            return True
        return not in_place or self._measure() != self._signature or self.has_materialized()

    def has_materialized(self) -> bool:
        """Whether a lazy layer has got its weights."""
        return not all(map(is_lazy, self._lazy))

    def _measure(self) -> tuple[Any, ...]:
        sizes = sum(map(len, self._all_holders))
        return sizes, self._layout.addresses(self._tensors), list(map(_shape, self._buffers))

    def _watch(self, holder: dict[str, Any], key: str) -> None:
        self._holders.append(holder)
        self._keys.append(key)

    def _find(self, selection: Selection) -> list[Weight]:
        weights: dict[Hashable, Weight] = {}
        for name, module, key, is_buffer in _slots(self._layout.model):
            holder = private.own_buffers(module) if is_buffer else private.own_parameters(module)
            tensor = holder[key]
            if is_buffer and not (selection.buffers and _has_a_meaningful_average(module, key)):
                continue
            if tensor is not None and not (is_fractional(tensor) and tensor.layout == torch.strided):
                continue
            self._watch(holder, key)
            if is_lazy(tensor):
                self._lazy.append(tensor)
            elif tensor is not None:
                tie = id(tensor) if self._layout.model_is_sharded else identity(tensor)
                if tie not in weights:
                    weights[tie] = Weight([], tensor, self._layout.part(tensor, is_buffer=is_buffer), is_buffer)
                weights[tie].names.append(name)
        return list(weights.values())


def _slots(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, bool]]:
    """Each place for a parameter or buffer: its full name, its module, its key there, and whether it is a buffer."""
    modules = [(clean(path), module) for path, module in model.named_modules(remove_duplicate=False)]
    for is_buffer, holder in ((False, private.own_parameters), (True, private.own_buffers)):
        for path, module in modules:
            for key in holder(module).keys():  # noqa: SIM118
                yield f"{path}.{key}" if path else key, module, key, is_buffer


def _has_a_meaningful_average(module: nn.Module, buffer: str) -> bool:
    """False for caches, which no checkpoint holds, and for torch's unit vectors, masks and quantization ranges."""
    if not private.is_persistent(module, buffer) or private.is_spectral_norm(module):
        return False
    for hook in private.forward_pre_hooks(module):
        if isinstance(hook, SpectralNorm) and buffer in (f"{hook.name}_u", f"{hook.name}_v"):
            return False
        if isinstance(hook, BasePruningMethod) and buffer.endswith("_mask"):
            return False
    return not is_a(module, "ObserverBase", "FakeQuantizeBase")
