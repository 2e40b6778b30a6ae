"""Holding the optimizers to the cycles through one `fit`."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_snapshot.cycles.rates import Rates
from lightning_snapshot.cycles.schedule import Cycles
from lightning_snapshot.training.steps import Clock, StepWrapper, chosen_optimizers


class Driver:
    """Sets each step's learning rate, and tells when a cycle is over.

    The rate is set as a batch starts, for loggers and the module to read, and again in the optimizer's
    `step`, since the module may have run a scheduler or set it by hand in between.

    Attributes:
        step: Steps done. It stands still during a batch, so that all its optimizers get the same share.
    """

    def __init__(
        self, trainer: Trainer, callback: object, plan: Mapping[str, Any], min_lr: float, optimizer_idx: int | None
    ) -> None:
        self._trainer, self._optimizer_idx = trainer, optimizer_idx
        self._clock, self.cycles, self._rates = Clock(**plan["clock"]), Cycles(**plan["cycles"]), Rates(plan["peaks"])
        self._floor = min_lr / plan["peaks"][0][0]
        self._wrapper = StepWrapper(trainer, callback, self._around_step)
        self.step = self._clock.now(trainer)
        self._finished = self.cycles.finished(self.step)
        self._end = self.cycles.end(self._finished + 1)
        self._look_up_share()
        self.set_rates()

    def set_rates(self) -> None:
        """Give the optimizers the rate of the step under way."""
        self._optimizers = chosen_optimizers(self._trainer, self._optimizer_idx)
        self._rates.apply(self._optimizers)

    def start_batch(self) -> None:
        """Take up any new optimizer, and set the rates."""
        self._wrapper.refresh()
        self.set_rates()

    def end_batch(self) -> int | None:
        """Move on, and return the number of the cycle that this batch has finished, if it has."""
        self.step = self._clock.now(self._trainer)
        self._look_up_share()
        if self.step < self._end:
            return None
        self._finished += 1
        self._end = self.cycles.end(self._finished + 1)
        if self.step >= self._end:
            raise RuntimeError("One batch took the steps of more than a cycle. Use fewer or longer cycles.")
        return self._finished

    def stop(self) -> None:
        """Leave the optimizers alone from now on."""
        self._wrapper.stop()

    def _look_up_share(self) -> None:
        if self.step >= self.cycles.start:
            self._rates.share = self.cycles.share_of_peak(self.step, self._floor)

    def _around_step(self, _: Optimizer, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._rates.apply(self._optimizers)
        return step(*args, **kwargs)
