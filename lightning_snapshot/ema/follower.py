"""Keeping an average up to date through one `fit`."""

from dataclasses import dataclass

from lightning.pytorch import Trainer

from lightning_snapshot.base.arguments import number, to_steps
from lightning_snapshot.ema.average import Average
from lightning_snapshot.ema.decay import Schedule, warmed_up
from lightning_snapshot.ema.swap import Swap
from lightning_snapshot.ema.tally import Tally
from lightning_snapshot.training.steps import AppliedSteps, Clock


@dataclass(frozen=True)
class Pace:
    """When, and by how much, the shadow moves. The fields are `EMACallback`'s arguments."""

    decay: float | Schedule
    warmup: str | None
    start_step: int | float
    every_n_steps: int
    optimizer_idx: int | None

    def next_decay(self, tally: Tally) -> float:
        """The decay for the next step."""
        if callable(self.decay):
            return number(f"decay({tally.averaged_steps})", float(self.decay(tally.averaged_steps)), "[0, 1]")
        if self.warmup is None:
            return self.decay
        return warmed_up(self.decay, tally.averaged_steps if self.warmup == "step" else tally.epochs)


class Follower:
    """Starts the shadow when it is due, and updates it after each applied step.

    Attributes:
        steps: The steps that it follows.
    """

    def __init__(self, trainer: Trainer, callback: object, average: Average, pace: Pace) -> None:
        self._trainer, self._average, self._pace, self._clock = trainer, average, pace, Clock.of(trainer)
        self.steps = AppliedSteps(trainer, callback, pace.optimizer_idx, before=self._before, after=self._after)
        self.steps.wrapper.refresh()
        if trainer.global_step == 0:
            average.tally.start_at = None

    def start_batch(self) -> None:
        """Catch up with whatever happened between batches. Only now are the weights surely those to be trained."""
        self.steps.end_step()
        self.steps.wrapper.refresh()
        self._average.return_to_raw()
        if self._average.tally.steps is None:
            self._average.tally.steps = self._trainer.global_step
        self._see_epoch()
        self._start_if_due()

    def stop(self) -> None:
        """Count the step under way, and no more."""
        self.steps.wrapper.stop()
        self.steps.end_step()
        self._see_epoch()

    def _before(self) -> None:
        for peer in self._average.peers:
            if peer.weights and peer.weights.holds == "ema":
                raise RuntimeError(
                    "An optimizer stepped while the model held its average. Step outside `averaged_weights()`."
                )
        if isinstance(self._average.weights, Swap):
            self._average.weights.shadow.admit_new_weights()

    def _after(self) -> None:
        tally, weights = self._average.tally, self._average.weights
        tally.steps = (tally.steps or 0) + 1
        if not isinstance(weights, Swap):
            self._start_if_due()
        elif (decay := tally.average_step(self._pace.next_decay(tally), self._pace.every_n_steps)) is not None:
            weights.shadow.update(decay)

    def _see_epoch(self) -> None:
        self._average.tally.see_epoch(self._trainer.current_epoch, averaging=self._average.weights is not None)

    def _start_if_due(self) -> None:
        weights = self._average.weights
        if not isinstance(weights, Swap) and (weights or self._has_reached_the_start()):
            self._average.start()

    def _has_reached_the_start(self) -> bool:
        tally, start = self._average.tally, self._pace.start_step
        if isinstance(start, int):
            return (tally.steps or 0) >= start
        if tally.start_at is None:
            tally.start_at = to_steps("start_step", start, self._clock.total)
        return self._clock.now(self._trainer) >= tally.start_at
