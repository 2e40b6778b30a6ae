"""Making every checkpoint that a Trainer writes hold the scored weights."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_snapshot.base.undo import nothing_to_undo, until_undone
from lightning_snapshot.ema.average import Average
from lightning_snapshot.ema.restore import Checkpoint, Restoration, shallow_copy
from lightning_snapshot.ema.swap import Which
from lightning_snapshot.storage.formats import FORMAT, HEADER
from lightning_snapshot.training.intercept import intercept


class Checkpointing:
    """Stands around one Trainer's saving and loading, for as long as that Trainer lives.

    No callback hook runs for a weights-only checkpoint, and the others run too late for a module whose
    `on_save_checkpoint` reads its own weights. So the model holds the scored weights for the whole save.

    Attributes:
        is_saving: Whether a checkpoint is being written.
        is_resuming: Whether this `fit` has loaded one.
    """

    def __init__(self, trainer: Trainer, average: Average, use: Which, key: str, settle: Callable[[], object]) -> None:
        self.trainer, self._average, self._use, self._key, self._settle = trainer, average, use, key, settle
        self.is_saving = self.is_resuming = self._is_retired = False
        self._as_read: Checkpoint | None = None  # As it was before the module's `on_load_checkpoint`.
        intercept(trainer, "save_checkpoint", self._save)
        intercept(trainer.strategy, "save_checkpoint", self._label)
        intercept(trainer.strategy, "load_checkpoint", self._load)

    def restore(self, model: LightningModule, checkpoint: Checkpoint) -> None:
        """Take the average from a checkpoint that `model` has just loaded, and for `fit` put the raw weights in."""
        average, is_fitting = self._average, self.trainer.state.fn == "fit"
        as_read, self._as_read = self._as_read or checkpoint, None
        if not is_fitting and self._key not in as_read["callbacks"]:
            return
        average.reset()
        average.attach(model, self.trainer.strategy)
        restoration = Restoration(average, model, as_read, checkpoint)
        restoration.restore(self._key, holds="raw" if is_fitting else None, takes_over=self._use == "ema")
        checkpoint["callbacks"].pop(self._key, None)  # Or Lightning would copy it for `load_state_dict`.
        self.is_resuming = is_fitting
        if is_fitting and average is average.peers[-1]:  # The others may have needed the weights as loaded.
            restoration.put_raw_weights()

    def retire(self) -> None:
        """Stand aside for good."""
        self._is_retired = True

    @property
    def _decides(self) -> bool:
        return not self._is_retired and self._average.decides_for(self.trainer.lightning_module)

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._settle()
        before, self.is_saving = self.is_saving, True
        try:
            with until_undone(self._average.hold_for_scoring(self._use) if self._decides else nothing_to_undo):
                save(*args, **kwargs)
        finally:
            self.is_saving = before

    def _label(self, save: Callable[..., None], checkpoint: Checkpoint, *args: Any, **kwargs: Any) -> None:
        if self.is_saving and self._decides:
            is_average = self._average.tally.updates and self._average.found() == "ema"
            checkpoint[HEADER] = {"format": FORMAT, "weights": "ema" if is_average else "raw"}
        save(checkpoint, *args, **kwargs)

    def _load(self, load: Callable[..., Checkpoint], *args: Any, **kwargs: Any) -> Checkpoint:
        checkpoint = load(*args, **kwargs)
        self._as_read = shallow_copy(checkpoint) if "callbacks" in checkpoint and not self._is_retired else None
        return checkpoint
