"""What is patched on a Trainer for one call of `fit`, `validate`, `test` or `predict`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_snapshot.base.atomic import atomically
from lightning_snapshot.base.intercept import intercept
from lightning_snapshot.base.modes import unmerged
from lightning_snapshot.ema.average import Average
from lightning_snapshot.ema.evaluation import Evaluation
from lightning_snapshot.ema.load_hooks import Checkpoint
from lightning_snapshot.ema.restoring import Restoration
from lightning_snapshot.ema.second_validation import SecondValidation
from lightning_snapshot.ema.weights import WeightSet
from lightning_snapshot.training.sharded_saves import read_own_parts


class TrainerPatches:
    """Wraps the Trainer's evaluation loops and its loading, for which no hook comes early or late enough.

    Args:
        trainer: The Trainer.
        averages: Gives its averages, the scored one first. The Tuner takes them away for its trials.
        validating_both: Those of them with `validate_both`.

    Attributes:
        is_fit: Whether the call is `fit`.
    """

    def __init__(self, trainer: Trainer, averages: Callable[[], list[Average]], validating_both: list[Average]) -> None:
        self._trainer, self._averages, self.is_fit = trainer, averages, trainer.state.fn == "fit"
        self._second = [SecondValidation(trainer, average) for average in validating_both]
        self._restoration: Restoration | None = None
        self._rounded = WeightSet()
        self._patches = ExitStack()
        in_fit = trainer.fit_loop.epoch_loop.val_loop
        for loop in (in_fit, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            self._patches.callback(intercept(loop, "run", partial(self._evaluate, loop is in_fit)))
        self._patches.callback(intercept(trainer.strategy, "load_checkpoint", self._read))
        self._patches.callback(intercept(trainer.strategy, "load_model_state_dict", self._load))

    def restore(self, checkpoint: Checkpoint) -> None:
        """Restore the averages from the checkpoint that the model has just loaded, and free that checkpoint."""
        restoration, self._restoration = self._restoration, None
        if restoration:
            self._rounded = restoration.restore(checkpoint)

    def restore_precision(self) -> None:
        """Load the raw weights again, if they were rounded because the model did not have its final dtype yet."""
        rounded, self._rounded = self._rounded, WeightSet()
        if rounded:
            atomically(rounded.write_calls(self._averages()[0].switch.index()))

    def end(self) -> None:
        """Remove the patches from the Trainer."""
        self._patches.close()

    def _evaluate(self, is_in_fit: bool, run: Callable[[], Any]) -> Any:
        trainer, averages = self._trainer, self._averages()
        for average in averages:
            average.attach_if_it_fits(trainer.lightning_module, trainer.strategy)
        if not averages or averages[0].model is not trainer.lightning_module:
            return run()
        if is_in_fit and not trainer.sanity_checking:
            for second in self._second:
                second.run(run, averages)
        return Evaluation(trainer, averages[0], averages).run(run)

    def _read(self, read: Callable[..., Checkpoint], path: Any, **kwargs: Any) -> Checkpoint:
        checkpoint = read(path, **kwargs)
        read_own_parts(self._trainer, checkpoint, path)
        averages = self._averages()
        self._restoration = Restoration(self._trainer, averages, checkpoint) if averages else None
        return checkpoint

    def _load(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with unmerged(self._trainer.lightning_module):
            load(*args, **kwargs)
