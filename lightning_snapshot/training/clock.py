"""How far a run has come, in attempted steps. Cycles follow these; averages follow the applied ones."""

import math
from dataclasses import dataclass

from lightning.pytorch import Trainer

from lightning_snapshot.training.callback import callbacks_of


@dataclass(frozen=True)
class Clock:
    """Counts attempted steps toward the end of a run.

    Under automatic optimization this is `global_step`. Under manual optimization `max_steps` counts
    every optimizer while `max_epochs` counts batches, so the clock follows whichever is further along.
    """

    max_steps: int | None
    epoch_steps: int | None
    manual: bool

    @classmethod
    def of(cls, trainer: Trainer) -> Clock:
        """The clock for the Trainer's limits. The data must be set up, as it is from `on_train_start` on."""
        max_steps = trainer.max_steps if trainer.max_steps >= 0 else None
        return cls(max_steps, _steps_in_all_epochs(trainer), not trainer.lightning_module.automatic_optimization)

    @property
    def total(self) -> int | None:
        """The length of the run, if it is known."""
        return min((limit for limit in (self.max_steps, self.epoch_steps) if limit is not None), default=None)

    def now(self, trainer: Trainer) -> int:
        """The number of steps done."""
        if not self.manual:
            return trainer.global_step
        batches: int = trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]
        total = self.total
        if not total:
            return batches
        progress = ((trainer.global_step, self.max_steps), (batches, self.epoch_steps))
        return max(done * total // limit for done, limit in progress if limit)


def _steps_in_all_epochs(trainer: Trainer) -> int | None:
    """`estimated_stepping_batches` without `max_steps`, and true to a GradientAccumulationScheduler."""
    batches, epochs = trainer.num_training_batches, trainer.max_epochs
    if epochs is None or epochs < 0 or math.isinf(batches):
        return None
    for callback in callbacks_of(trainer):
        if hasattr(callback, "get_accumulate_grad_batches"):
            return sum(math.ceil(batches / callback.get_accumulate_grad_batches(epoch)) for epoch in range(epochs))
    return math.ceil(batches / trainer.accumulate_grad_batches) * epochs
