"""Keeping an average up to date through one `fit`."""

from collections.abc import Callable

from lightning.pytorch import Trainer

from lightning_snapshot.base.arguments import to_steps
from lightning_snapshot.ema.average import Average
from lightning_snapshot.ema.counters import UpdateRule
from lightning_snapshot.training.clock import Clock
from lightning_snapshot.training.steps import AppliedSteps


class Updater:
    """Starts the shadow when it is due, and updates it after each applied step.

    Attributes:
        steps: The steps that it follows.
    """

    def __init__(
        self,
        trainer: Trainer,
        callback: object,
        average: Average,
        rule: Callable[[], UpdateRule],
        optimizer_idx: int | None,
    ) -> None:
        self._trainer, self._average, self._update_rule, self._clock = trainer, average, rule, Clock.of(trainer)
        self._shadow, self._has_begun = average.shadow, False
        self.steps = AppliedSteps(
            trainer,
            callback,
            optimizer_idx,
            before=average.before_step,
            applied=self._shadow.note_step,
            ended=self._take_step,
        )
        self.steps.wrapper.refresh()
        if trainer.global_step == 0:
            self._count(start_at=None)

    def start_batch(self) -> None:
        """Finish the last step, and start the shadow if it is due. No hook changes the weights after this one."""
        self.steps.end_step()
        self.steps.wrapper.refresh()
        if not self._has_begun:
            self._average.begin_training()
            self._average.update_teacher()
            self._has_begun = True
        if self._shadow.counters.steps is None:
            self._count(steps=self._trainer.global_step)
        self._count_epochs()
        self._start_if_due()

    def stop(self) -> None:
        """Count the current step, and stop intercepting the optimizers."""
        self.steps.wrapper.stop()
        self.steps.end_step()
        self._count_epochs()

    def _count(self, **changes: int | None) -> None:
        self._shadow.counters = self._shadow.counters._replace(**changes)  # type: ignore[arg-type]

    def _take_step(self) -> None:
        self._average.take_step(self._update_rule())
        self._start_if_due()

    def _count_epochs(self) -> None:
        """Count finished epochs from the Trainer's counter, since a resume can drop or repeat the epoch hooks."""
        counters, epoch = self._shadow.counters, self._trainer.current_epoch
        if epoch != counters.trainer_epoch:
            has_started = self._shadow.is_following or self._shadow.values
            finished = max(epoch - counters.trainer_epoch, 0) if has_started else 0
            self._count(epochs=counters.epochs + finished, trainer_epoch=epoch)

    def _start_if_due(self) -> None:
        if not self._shadow.is_following and (self._shadow.values or self._has_reached_the_start()):
            self._shadow.confirm_last_step()
            if self._shadow.values or self._has_reached_the_start():
                self._average.start()

    def _has_reached_the_start(self) -> bool:
        start = self._update_rule().start_step
        if isinstance(start, int):
            return (self._shadow.counters.steps or 0) >= start
        if (start_at := self._shadow.counters.start_at) is None:
            self._count(start_at=(start_at := to_steps("start_step", start, self._clock.total)))
        return self._clock.now(self._trainer) >= start_at
