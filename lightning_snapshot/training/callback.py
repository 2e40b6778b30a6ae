"""The base of the package's callbacks."""

import gc
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import pytorch_lightning

from lightning_snapshot.training.handback import Handback
from lightning_snapshot.training.strategies import check_strategy

if TYPE_CHECKING:
    _Callback = pl.Callback
else:

    class _Callback(pl.Callback, pytorch_lightning.Callback):
        """A callback to the Trainers of both of Lightning's namespaces."""


def callbacks_of(trainer: pl.Trainer) -> list[Any]:
    """The Trainer's callbacks, an attribute that Lightning does not declare."""
    return trainer.callbacks  # type: ignore[attr-defined, no-any-return]


class LeadingCallback(_Callback):
    """A callback that runs before the user's own, so that what they see never depends on the order given."""

    def __init__(self) -> None:
        self._handback = Handback()

    @property
    def _place(self) -> int:
        """The order among leading callbacks. Averages come first, since the others may read them."""
        return 2

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Refuse an unsupported strategy, and move to the front."""
        if stage == "fit":
            check_strategy(trainer.strategy, type(self).__name__)
        # A new list, because Lightning is looping over the present one.
        vars(trainer)["callbacks"] = sorted(
            callbacks_of(trainer), key=lambda other: other._place if isinstance(other, LeadingCallback) else 3
        )

    def _launching_trainers(self) -> list[pl.Trainer]:
        """The Trainers that have sent this callback to workers. Lightning never introduces them to it."""
        kinds = (pl.Trainer, pytorch_lightning.Trainer)
        trainers = [item for item in gc.get_objects() if issubclass(type(item), kinds)]
        return [trainer for trainer in trainers if self in vars(trainer).get("callbacks", ())]
