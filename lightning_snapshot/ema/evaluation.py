"""Scoring a set of weights, from before the module's `eval()` until after the last hook of an evaluation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from lightning.pytorch import Trainer

from lightning_snapshot.base.atomic import atomically
from lightning_snapshot.base.intercept import intercept
from lightning_snapshot.base.modes import unmerged
from lightning_snapshot.ema.average import Average
from lightning_snapshot.ema.edits import EditWatch, has_hooks
from lightning_snapshot.ema.guards import OptimizerModes
from lightning_snapshot.ema.shadow import Shadow
from lightning_snapshot.ema.switch import Held, Switch
from lightning_snapshot.ema.weights import WeightSet
from lightning_snapshot.training.strategies import remember_buffer_sync


class Evaluation:
    """One run of a Trainer's validation, test or predict loop.

    Args:
        trainer: The Trainer.
        average: The average whose raw or averaged weights are evaluated.
        peers: All the model's averages.
    """

    def __init__(self, trainer: Trainer, average: Average, peers: list[Average]) -> None:
        self._trainer, self._average, self._peers = trainer, average, peers
        self._watch: EditWatch | None = None
        self._before_first_step: list[Callable[[], None]] = [peer.update_teacher for peer in peers]

    def run(self, loop: Callable[[], Any], target: Held | None = None) -> Any:
        """Run the loop on `target`. By default that is the scored set, unless the user has chosen the weights."""
        average = self._average
        average.pair_with_model()
        switch, wanted = average.switch, target or average.target(average.use)
        with ExitStack() as stack:
            if target or switch.must_swap_to(wanted):
                stack.enter_context(self._swapped(wanted))
            elif isinstance(wanted, Shadow) and switch.holds is wanted and not Switch.of_user_block(switch.model):
                stack.enter_context(self._noting_statistics(wanted, is_swapped=False))
            trainer = self._trainer
            step = "predict_step" if trainer.predicting else "test_step" if trainer.testing else "validation_step"
            stack.callback(intercept(trainer.strategy, step, self._step))
            result = loop()
        if average.use == "ema":
            with unmerged(self._trainer.lightning_module):
                pass  # Unmerge what the evaluation has merged, or the next update would average the merged weights.
        for peer in self._peers:
            peer.update_teacher()
        return result

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        while self._before_first_step:
            self._before_first_step.pop()()
        with self._watch.step(args[2:]) if self._watch else nullcontext():  # The third is the dataloader's index.
            return step(*args, **kwargs)

    @contextmanager
    def _swapped(self, target: Held) -> Iterator[None]:
        average, switch = self._average, self._average.switch
        if isinstance(target, Shadow):
            average.repair()
            target.adopt_rank_zero_buffers()
        with ExitStack() as stack:
            stack.callback(remember_buffer_sync(self._trainer.strategy.model))
            stack.enter_context(switch.holding(target))
            if isinstance(target, Shadow) and has_hooks(self._trainer):
                stack.enter_context(self._noting_statistics(target, is_swapped=True))
                stack.enter_context(self._watching_hooks(target))
            yield

    @contextmanager
    def _watching_hooks(self, shadow: Shadow) -> Iterator[None]:
        average, switch = self._average, self._average.switch
        self._watch, average.optimizer_modes = EditWatch(switch, shadow), OptimizerModes(self._trainer.optimizers)
        try:
            with self._watch.watching_calls():
                yield
            if buffers := self._watch.edits():
                switch.raw = switch.raw.overlaid(buffers)
                shadow.overwrite(buffers)
        except BaseException:
            average.optimizer_modes.restore()
            raise
        finally:
            average.optimizer_modes = None

    @contextmanager
    def _noting_statistics(self, shadow: Shadow, *, is_swapped: bool) -> Iterator[None]:
        """Keep the normalization statistics that the first step is scored with, and drop later writes to them."""
        switch = self._average.switch
        statistics = WeightSet.copied_from((w for w in switch.index().weights if w.is_statistic), device=None)

        def note_refreshed() -> None:
            nonlocal statistics
            refreshed = WeightSet.copied_from(statistics.differing(switch.index().weights), device=None)
            statistics = statistics.overlaid(refreshed)
            if refreshed and switch.detect_held(alone=True) is shadow:
                shadow.refreshed = shadow.refreshed.overlaid(refreshed if switch.is_training else refreshed.on_host())

        self._before_first_step.append(note_refreshed)
        try:
            yield
        finally:
            if statistics and not is_swapped:
                atomically(statistics.write_calls(switch.index()))
