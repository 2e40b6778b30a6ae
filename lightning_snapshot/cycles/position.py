"""Where a run is in its cycles."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_snapshot.cycles.schedule import Cycles
from lightning_snapshot.training.clock import Clock


class Position:
    """Counts the steps of one `fit`, and tells when a cycle is over.

    Attributes:
        step: Steps done. It does not change during a batch, so all optimizers get the same learning rate.
        finished: Cycles done.
    """

    def __init__(self, trainer: Trainer, plan: Mapping[str, Any]) -> None:
        self._trainer, self._clock, self.cycles = trainer, Clock(**plan["clock"]), Cycles(**plan["cycles"])
        self.step = self._clock.now(trainer)
        self.finished = self.cycles.finished(self.step)
        self._end = self.cycles.end(self.finished + 1)

    def end_batch(self) -> bool:
        """Update `step`, and return whether this batch has finished a cycle."""
        self.step = self._clock.now(self._trainer)
        if self.step < self._end:
            return False
        self.finished += 1
        self._end = self.cycles.end(self.finished + 1)
        if self.step >= self._end:
            raise RuntimeError("One batch took the steps of more than a cycle. Use fewer or longer cycles.")
        return True
