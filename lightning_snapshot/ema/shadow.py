"""The averaged tensors, during training."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_snapshot.base.tensors import wide
from lightning_snapshot.ema.census import Census, Selection, Weight
from lightning_snapshot.ema.kernels import Lerp, Pair
from lightning_snapshot.training.strategies import Layout


@dataclass(eq=False)
class Entry:
    """A weight and this rank's part of its shadow. It lasts when the weight is replaced, moved or renamed."""

    weight: Weight
    shadow: Tensor
    finite: bool

    @property
    def live(self) -> Tensor:
        """This rank's part of the weight."""
        return self.weight.part.live

    @property
    def pair(self) -> Pair:
        """The shadow and the live tensor."""
        return Pair(self.shadow, self.live)


class Shadow:
    """One tensor of at least float32 for each weight that has trained, following the model as it changes.

    Args:
        layout: The model, and how it is sharded.
        selection: What to average.
        device: Where to keep the shadow; by default beside each weight.
        stored: Gives a weight's earlier shadow, if it has one. The others start from the weights.
    """

    def __init__(
        self,
        layout: Layout,
        selection: Selection,
        device: torch.device | None,
        stored: Callable[[Weight], Tensor | None] = lambda _: None,
    ) -> None:
        self.layout, self.selection, self._device = layout, selection, device
        self.entries: list[Entry] = []
        self._bind(stored)

    def admit_new_weights(self) -> None:
        """Start the shadows of newly unfrozen or materialized weights. Call it before a step changes them."""
        if self._census.has_materialized() or any(weight.trains for weight in self._frozen):
            self._bind()

    def refresh(self) -> None:
        """Catch up with any change to the model's structure."""
        if self._census.is_outdated():
            self._bind()

    def update(self, decay: float) -> None:
        """``shadow = decay * shadow + (1 - decay) * weight``."""
        self.refresh()
        self._lerp(1 - decay)

    def adopt_rank_zero_buffers(self) -> None:
        """Make every rank's averaged buffers the ones that get saved. Collective."""
        self.refresh()
        buffers = [entry for entry in self.entries if entry.weight.is_buffer]
        self.layout.copy_from_rank_zero(
            [entry.shadow for entry in buffers if entry.live.shape == entry.weight.part.shape]
        )

    @torch.inference_mode(False)  # A tensor made in inference mode could not be updated outside it.
    def _bind(self, stored: Callable[[Weight], Tensor | None] = lambda _: None) -> None:
        census = Census(self.layout, self.selection)
        by_tensor = {id(entry.weight.tensor): entry for entry in self.entries}
        by_name = {name: entry for entry in self.entries for name in entry.weight.names}
        entries: dict[Entry, None] = {}
        self._frozen: list[Weight] = []
        for weight in census.weights:
            live = weight.part.live
            entry = by_tensor.get(id(weight.tensor)) or by_name.get(weight.names[0])
            if entry and entry.shadow.shape == live.shape:
                if entry in entries:  # Weights that were tied have come apart.
                    entry = Entry(weight, entry.shadow.clone(), entry.finite)
                entry.weight = weight
                entry.shadow = entry.shadow.to(self._device or live.device, wide(live.dtype))
            elif (start := stored(weight)) is not None or weight.trains:
                entry = self._new_entry(weight, live if start is None else start)
            else:
                self._frozen.append(weight)
                continue
            entries[entry] = None
        self._census, self.entries = census, list(entries)
        self._lerp = Lerp(
            [entry.pair for entry in entries if entry.finite], [entry.pair for entry in entries if not entry.finite]
        )

    def _new_entry(self, weight: Weight, start: Tensor) -> Entry:
        live = weight.part.live
        shadow = torch.empty_like(live, dtype=wide(live.dtype), device=self._device).copy_(start)
        # A buffer may overflow at any time. A parameter does so only by design, from the start, or by diverging.
        return Entry(weight, shadow, finite=not weight.is_buffer and bool(shadow.sum().isfinite()))
