"""One average through its life: not yet started, following training, or at rest between runs."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from lightning_snapshot.base.undo import Undo, nothing_to_undo, until_undone
from lightning_snapshot.ema.census import Selection
from lightning_snapshot.ema.resting import Resting, WeightSet
from lightning_snapshot.ema.shadow import Shadow
from lightning_snapshot.ema.swap import Swap, Which
from lightning_snapshot.ema.tally import Tally
from lightning_snapshot.training.strategies import Layout


class Average:
    """A model's raw weights and their average.

    Attributes:
        weights: ``None`` until the average starts, a `Swap` while it follows training, else `Resting`.
        peers: Every average of this model, this one included. The model holds at most one of them.
        awaits_model: Whether `weights` were loaded by hand, and have yet to be paired with a model's.
        remainder: While there is no model, its state dict with ``None`` for each averaged tensor.
    """

    def __init__(self, selection: Selection, device: torch.device | None, shard: bool) -> None:
        self.selection, self._device, self._shard = selection, device, shard
        self.model: nn.Module | None = None
        self._strategy: Any = None
        self._layout: Layout | None = None
        self.peers = [self]
        self.remainder: dict[str, Any] | None = None
        self._open_blocks = 0
        self._scoring: Undo = nothing_to_undo
        self.reset()

    def reset(self, tally: Tally | None = None, weights: Resting | None = None) -> None:
        """Forget everything, or replace it."""
        self.tally = tally or Tally()
        self.weights: Swap | Resting | None = weights
        self.awaits_model = False

    def continue_from(self, other: Average) -> None:
        """Take another average's counters, resting weights and model."""
        self.reset(copy.copy(other.tally), copy.copy(other.weights) if isinstance(other.weights, Resting) else None)
        self.model, self._strategy, self._layout = other.model, other._strategy, other._layout

    def attach(self, model: nn.Module | None, strategy: Any = None) -> None:
        """Follow this model from now on."""
        self.model, self._strategy, self._layout = model, strategy, None

    def adopt(self, model: nn.Module | None, strategy: Any = None) -> None:
        """Take `model` for the averaged one, if there is none yet and its names fit."""
        if self.model is None and model is not None:
            self.attach(model, strategy)
            if self.weights and not self.sets()["ema"].weights_in(self.layout):
                self.attach(None)

    def decides_for(self, model: nn.Module) -> bool:
        """Whether this is the average that chooses which weights of `model` are scored and shipped."""
        return self is self.peers[0] and self.model is model

    @property
    def layout(self) -> Layout:
        """The model and its sharding."""
        if self.model is None:
            raise RuntimeError("This EMACallback has no model yet. Run it in a Trainer first.")
        self._layout = self._layout or Layout(self.model, self._strategy)
        return self._layout

    # Training

    def start(self) -> None:
        """Follow training: from the resting average if there is one, else from the model's weights."""
        stored = self.weights.sets["ema"] if isinstance(self.weights, Resting) else WeightSet()
        self._layout = Layout(self.layout.model, self._strategy, shard=self._shard)
        self.weights = Swap(Shadow(self._layout, self.selection, self._device, stored.values_for))

    def return_to_raw(self, *, whatever_it_holds: bool = False) -> None:
        """Put the raw weights back to train on. If the user has loaded others, those stand and the average restarts."""
        if not isinstance(self.weights, Resting):
            return
        if whatever_it_holds:
            self.weights.put(self.layout, "raw")
        elif found := self.found():
            self.weights.accept_changed_buffers(self.layout, found)
            self.weights.put(self.layout, "raw")
        else:
            rank_zero_info("The model has been given other weights, so its moving average restarts from them.")
            self.reset()

    def adopt_rank_zero_buffers(self) -> None:
        """During training, make every rank's averaged buffers the ones that get saved. Collective."""
        if isinstance(self.weights, Swap):
            self.weights.shadow.adopt_rank_zero_buffers()

    def rest(self) -> None:
        """Stop following training, and keep both sets on the host. This needs no other rank."""
        if isinstance(swap := self.weights, Swap):
            self.weights = Resting(WeightSet.of(swap.parts("ema")), WeightSet.of(swap.parts("raw")), swap.holds)

    # What the model holds

    def found(self) -> Which | None:
        """Which of this average's sets the model holds, if either."""
        if not isinstance(self.weights, Resting):
            return self.weights.holds if self.weights else None
        self._pair_with_model()
        return self.weights.found_in(self.layout)

    def hold(self, which: Which) -> Undo:
        """Make the model hold the set `which`. Before the first update, the average is the raw weights."""
        self._pair_with_model()
        undo_others, undo_own = self._others_to_raw(), self._hold_own(which if self.tally.updates else "raw")
        return lambda: (undo_own(), undo_others())

    def hold_for_scoring(self, use: Which) -> Undo:
        """`hold`, unless the user has chosen the model's present weights by loading them."""
        self._pair_with_model()
        # In this order, since looking into the model may be collective, and one rank may test alone after `fit`.
        if isinstance(self.weights, Resting) and (self.weights.holds == use or self.found() != self.weights.holds):
            return nothing_to_undo
        return self.hold(use)

    @contextmanager
    def chosen(self, which: Which) -> Iterator[None]:
        """A block in which the model holds the set `which`, even for a Trainer that scores it."""
        with until_undone(self.hold(which)):
            self._open_blocks += 1
            try:
                yield
            finally:
                self._open_blocks -= 1

    def start_scoring(self, use: Which, then: Undo) -> None:
        """Hold the set `use` until `stop_scoring`, which also calls `then`. Collective."""
        is_held_already = use == "raw" and isinstance(self.weights, Swap)
        if self.tally.updates and not is_held_already and not any(peer._open_blocks for peer in self.peers):
            self.adopt_rank_zero_buffers()
            undo = self.hold_for_scoring(use)
            self._scoring = lambda: (undo(), then())

    def stop_scoring(self, *, alone: bool = False) -> None:
        """End `start_scoring`. A rank that is `alone`, as after an exception, cannot make a sharded swap."""
        undo, self._scoring = self._scoring, nothing_to_undo
        if not (alone and self._layout and self._layout.is_sharded):
            undo()

    def leave_in_model(self) -> None:
        """Give the model the average for good, if it still holds the raw weights."""
        if isinstance(self.weights, Resting) and self.tally.updates and self.found() == "raw":
            self.weights.put(self.layout, "ema")

    def sets(self) -> dict[Which, WeightSet]:
        """Both sets as they are now, not copied."""
        if isinstance(self.weights, Swap):
            self.weights.shadow.refresh()
            return {which: WeightSet.of(self.weights.parts(which), apart=False) for which in ("ema", "raw")}
        return self.weights.sets if self.weights else {"ema": WeightSet(), "raw": WeightSet()}

    def _pair_with_model(self) -> None:
        """Unless the model holds one of the sets that were loaded by hand, its weights are the raw ones."""
        if self.awaits_model and isinstance(self.weights, Resting):
            self.awaits_model = False
            found = self.weights.found_in(self.layout)
            self.weights.holds = found or "raw"
            if found is None:
                with until_undone(self._others_to_raw()):
                    self.weights.sets["raw"] = WeightSet.of_live(self.weights.sets["ema"].weights_in(self.layout))

    def _hold_own(self, which: Which) -> Undo:
        if isinstance(self.weights, Resting):
            return self.weights.hold(self.layout, which)
        return self.weights.hold(which) if self.weights else nothing_to_undo

    def _others_to_raw(self) -> Undo:
        for peer in self.peers:
            if peer is not self and peer.model is self.model and peer.weights and peer.weights.holds == "ema":
                return peer._hold_own("raw")
        return nothing_to_undo
