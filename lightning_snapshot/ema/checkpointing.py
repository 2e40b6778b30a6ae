"""Making every checkpoint that a Trainer writes hold the scored weights."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_snapshot.ema.average import Average, until_undone
from lightning_snapshot.ema.restore import Checkpoint, shallow_copy
from lightning_snapshot.ema.swap import Which
from lightning_snapshot.storage.formats import FORMAT, HEADER
from lightning_snapshot.training.intercept import intercept


class Checkpointing:
    """Stands around one Trainer's saving and loading, for as long as that Trainer lives.

    No callback hook runs for a weights-only checkpoint, and the others run too late for a module whose
    `on_save_checkpoint` reads its own weights. So the model holds the scored weights for the whole save.

    Attributes:
        saving: Whether a checkpoint is being written.
    """

    def __init__(self, trainer: Trainer, average: Average, use: Which, settle: Callable[[], None]) -> None:
        self.trainer, self._average, self._use, self._settle = trainer, average, use, settle
        self.saving = False
        self._as_read: Checkpoint | None = None
        intercept(trainer, "save_checkpoint", self._save)
        intercept(trainer.strategy, "save_checkpoint", self._label)
        intercept(trainer.strategy, "load_checkpoint", self._load)

    def take_as_read(self) -> Checkpoint | None:
        """The checkpoint being loaded, as it was before the module's `on_load_checkpoint`."""
        checkpoint, self._as_read = self._as_read, None
        return checkpoint

    @property
    def _decides(self) -> bool:
        return self._average is self._average.peers[0] and self._average.model is self.trainer.lightning_module

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._settle()
        before, self.saving = self.saving, True
        try:
            with until_undone(self._average.hold_for_scoring(self._use) if self._decides else lambda: None):
                save(*args, **kwargs)
        finally:
            self.saving = before

    def _label(self, save: Callable[..., None], checkpoint: Checkpoint, *args: Any, **kwargs: Any) -> None:
        # The launcher and other plugins also save through the strategy, and not always checkpoints.
        if self.saving and self._decides:
            is_average = self._average.tally.updates and self._average.found() == "ema"
            checkpoint[HEADER] = {"format": FORMAT, "weights": "ema" if is_average else "raw"}
        save(checkpoint, *args, **kwargs)

    def _load(self, load: Callable[..., Checkpoint], *args: Any, **kwargs: Any) -> Checkpoint:
        checkpoint = load(*args, **kwargs)
        self._as_read = shallow_copy(checkpoint) if "callbacks" in checkpoint else None
        return checkpoint
