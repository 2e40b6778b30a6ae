"""An index of a model's tensors by name, and a check of whether it is still up to date."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_snapshot.base import private
from lightning_snapshot.base.names import STATISTICS
from lightning_snapshot.base.slots import ModelWatch, Slot, slots_of
from lightning_snapshot.base.tensors import identity, is_float_or_complex
from lightning_snapshot.ema.selection import Selection
from lightning_snapshot.training.parts import Part
from lightning_snapshot.training.strategies import RankLayout

PRUNED = "_orig"  # torch adds this to a parameter's name until its pruning is made permanent.


@dataclass(eq=False, slots=True)
class Weight:
    """A parameter or buffer.

    Attributes:
        name: The first of its `names`. A tied weight has several.
        part: This rank's part of it.
        is_statistic: Whether it is one of a normalization layer's buffers.
    """

    name: str
    names: list[str]
    tensor: Tensor
    part: Part
    is_buffer: bool
    is_statistic: bool

    @property
    def trains(self) -> bool:
        """Whether training may change it."""
        return self.is_buffer or self.tensor.requires_grad or self.tensor.grad is not None


class TensorIndex:
    """The weights that `selection` accepts, frozen or not. With no selection, all parameters and saved buffers."""

    @torch.inference_mode(False)
    def __init__(self, layout: RankLayout, selection: Selection | None = None) -> None:
        layout.reshard()
        self.layout = layout
        slots = list(filter(selection.accepts if selection else _is_saved, slots_of(layout.model)))
        self._lazy = [slot.tensor for slot in slots if is_lazy(slot.tensor)]
        self._pruned = [slot for slot in slots if slot.key.endswith(PRUNED)]
        self.weights = _weights(layout, slots)
        if selection and selection.exclude:
            self.weights = [weight for weight in self.weights if not any(map(selection.excludes, weight.names))]
        self.by_name = {name: weight for weight in self.weights for name in weight.names}
        self._watch = ModelWatch(layout.model, slots, [weight.tensor for weight in self.weights], layout.address)

    def is_outdated(self) -> bool:
        """Whether anything was added, removed, replaced, moved or resized. This runs on every step."""
        self.layout.reshard()
        return self._watch.has_changed() or self.has_new_parameters()

    def has_new_parameters(self) -> bool:
        """Whether a lazy layer has got its weights, or pruning has been made permanent."""
        return not all(map(is_lazy, self._lazy)) or any(slot.tensor is None for slot in self._pruned)


def _is_saved(slot: Slot) -> bool:
    return not slot.is_buffer or private.is_persistent(slot.module, slot.key)


def _weights(layout: RankLayout, slots: list[Slot]) -> list[Weight]:
    weights: dict[Hashable, Weight] = {}
    for slot in slots:
        tensor, is_buffer = slot.tensor, slot.is_buffer
        if tensor is None or is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            continue
        if is_buffer or is_float_or_complex(tensor):
            tie = id(tensor) if layout.model_is_sharded else identity(tensor)
            if tie not in weights:
                is_statistic = is_buffer and slot.key in (*STATISTICS, "num_batches_tracked")
                part = layout.part(tensor, is_buffer=is_buffer)
                weights[tie] = Weight(slot.name, [], tensor, part, is_buffer, is_statistic)
            weights[tie].names.append(slot.name)
    return list(weights.values())
