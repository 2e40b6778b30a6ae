"""The base of the package's callbacks."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import pytorch_lightning

from lightning_snapshot.base import private
from lightning_snapshot.base.intercept import intercept, is_intercepted
from lightning_snapshot.base.names import is_a
from lightning_snapshot.training.machines import check_shared_folder
from lightning_snapshot.training.sharded_saves import saving_in_parts
from lightning_snapshot.training.strategies import check_strategy
from lightning_snapshot.training.worker_results import WorkerResults

if TYPE_CHECKING:
    _Callback = pl.Callback
else:

    class _Callback(pl.Callback, pytorch_lightning.Callback):
        """A callback that the Trainers of both of Lightning's namespaces accept."""


def callbacks_of(trainer: pl.Trainer) -> list[Any]:
    """The Trainer's callbacks, an attribute that Lightning does not declare."""
    return trainer.callbacks  # type: ignore[attr-defined, no-any-return]


def without_weight_callbacks(configured: Any) -> list[Any]:
    """What `configure_callbacks` returned, except for the callbacks that would put in other weights or save them."""
    callbacks = configured if isinstance(configured, Sequence) else filter(None, [configured])
    return [each for each in callbacks if not is_a(each, "LeadingCallback", "WeightAveraging", "Checkpoint")]


def log_when_due(trainer: pl.Trainer, name: str, value: Callable[[], float]) -> None:
    """Log a value straight to the loggers, if they log this batch."""
    if trainer.loggers and (step := private.due_logger_step(trainer)) is not None:
        for logger in trainer.loggers:
            logger.log_metrics({name: value()}, step)


def join_saves(trainer: pl.Trainer) -> None:
    """Have each save go through the callbacks' `_around_save`. This wrapper stays, for saves after the run."""
    if not is_intercepted(trainer, "save_checkpoint"):
        intercept(trainer, "save_checkpoint", partial(_save, trainer))


def _save(trainer: pl.Trainer, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    action = partial(save, *args, **kwargs)
    for callback in _leading(trainer):
        action = partial(callback._around_save, trainer, action)
    with saving_in_parts(trainer):
        action()


def _leading(trainer: pl.Trainer) -> list[LeadingCallback]:
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, LeadingCallback)]


class LeadingCallback(_Callback):
    """A callback that runs before the user's own, so that what they see never depends on the order given."""

    def __init__(self) -> None:
        self._worker_results = WorkerResults()

    @property
    def _order(self) -> int:
        """The order among leading callbacks. Averages come first, since the others may read them."""
        return 2

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Refuse an unsupported strategy, take over from a callback that this one replaces, and move to the front."""
        if stage == "fit":
            check_strategy(trainer.strategy, type(self).__name__)
        # A module's `configure_callbacks` makes new callbacks for every call of `fit` or `test`.
        earlier = vars(trainer).setdefault("_lightning_snapshot_callbacks", {})
        predecessor, earlier[self.state_key] = earlier.get(self.state_key), self
        if predecessor is not None and predecessor not in callbacks_of(trainer):
            self._continue_from(predecessor)
        # A new list, because Lightning is looping over the present one.
        vars(trainer)["callbacks"] = sorted(
            callbacks_of(trainer), key=lambda other: other._order if isinstance(other, LeadingCallback) else 3
        )

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self is _leading(trainer)[0]:
            check_shared_folder(trainer, callbacks_of(trainer))

    def _around_save(self, trainer: pl.Trainer, save: Callable[[], None]) -> None:
        """Wrap one of the Trainer's saves. It is called only once `join_saves` has been."""
        save()

    def _continue_from(self, predecessor: Any) -> None:
        """Take the state of the callback that this one replaces, unless it has state already."""

    def _parent_trainers(self) -> list[pl.Trainer]:
        """The Trainers that have this callback. After `ddp_spawn`, no hook has run in the parent to tell it."""
        kinds = (pl.Trainer, pytorch_lightning.Trainer)
        trainers = [item for item in gc.get_objects() if issubclass(type(item), kinds)]
        return [trainer for trainer in trainers if self in vars(trainer).get("callbacks", ())]
