"""The hooks that a Trainer calls on the ensemble, each passed on to the user's model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import pytorch_lightning
from lightning_utilities.core.overrides import is_overridden
from torch import nn

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import NotCopied
from lightning_snapshot.ensemble.carried import as_means
from lightning_snapshot.ensemble.core import Ensemble
from lightning_snapshot.ensemble.run import TrainerRun
from lightning_snapshot.ensemble.stores import Conversion
from lightning_snapshot.ensemble.uncertainty import Task, uncertainty
from lightning_snapshot.training.strategies import check_strategy

if TYPE_CHECKING:
    _Base = pl.LightningModule
else:
    _Base = nn.Module  # `module.py` adds the LightningModule of each namespace.

LIGHTNING_MODULES = (pl.LightningModule, pytorch_lightning.LightningModule)

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_STAGES = ("validation", "test", "predict")
_STAGE_HOOKS = [
    *(f"{stage}_step" for stage in _STAGES),
    *(
        f"on_{stage}{part}_{edge}"
        for stage in _STAGES
        for part in ("", "_epoch", "_batch")
        for edge in ("start", "end")
    ),
    *("on_validation_model_train", "on_test_model_train"),
    *TRANSFER_HOOKS,
]
# These may build or inspect the model, so they see it as it is.
_DATA_HOOKS = ["prepare_data", "val_dataloader", "test_dataloader", "predict_dataloader"]


def overrides(owner: object, hook: str) -> bool:
    """Whether `owner` is a LightningModule or a datamodule that has its own version of this hook."""
    parents = (*LIGHTNING_MODULES, pl.LightningDataModule, pytorch_lightning.LightningDataModule)
    return any(
        isinstance(owner, parent) and hasattr(parent, hook) and is_overridden(hook, owner, parent) for parent in parents
    )


class ModelHooks(_Base, NotCopied):
    """The part of `SnapshotEnsembleModule` that a Trainer talks to."""

    ensemble: Ensemble
    _uncertainty_task: Task | None
    _current_run: TrainerRun | None

    def applied(self) -> AbstractContextManager[None]:
        """A block in which the model itself behaves as the ensemble, for its own `sample` or `generate`."""
        return self.ensemble.applied(self._convert)

    def configure_callbacks(self) -> Any:
        return self._run.redirect_callbacks(self._call("configure_callbacks")) if self._has_hooks else []

    def setup(self, stage: str) -> None:
        check_strategy(self.trainer.strategy, "SnapshotEnsembleModule", sharding=False)
        if self._has_hooks:
            self._run.call(partial(methodcaller("setup", stage), self.ensemble.model))
            self.ensemble.restore_submodules()  # Some modules build their layers anew for every stage.

    def teardown(self, stage: str) -> None:
        if self._has_hooks:
            self._call("teardown", stage)
            self.end_run()

    def end_run(self) -> None:
        """Undo every change that was made to the model for the Trainer's run."""
        if self._current_run:
            self._current_run.end()

    def on_validation_model_eval(self) -> None:
        self._start("on_validation_model_eval")

    def on_test_model_eval(self) -> None:
        self._start("on_test_model_eval")

    def on_predict_model_eval(self) -> None:
        self._start("on_predict_model_eval")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self._predicted(partial(self, batch))

    @property
    def _run(self) -> TrainerRun:
        """The current run of a Trainer. The first hook that asks for it begins it."""
        if self._current_run is None:
            self._current_run = TrainerRun(self, self.ensemble.model, partial(setattr, self, "_current_run", None))
        return self._current_run

    @property
    def _has_hooks(self) -> bool:
        return isinstance(self.ensemble.model, LIGHTNING_MODULES)

    def _start(self, name: str) -> None:
        self.eval()
        if self._has_hooks:
            self._run.apply(self.applied)
            if overrides(self.ensemble.model, name):
                self._run.switch_to_evaluation(partial(self._call, name))

    def _relay_hooks(self) -> None:
        """Forward the hooks that the model overrides. Lightning reads their signatures to choose their arguments."""
        self._current_run = None
        self._relayed = [name for name in _STAGE_HOOKS + _DATA_HOOKS if overrides(self.ensemble.model, name)]
        for name in self._relayed:
            hook = getattr(self.ensemble.model, name)
            # Lightning looks through one decorator only.
            relay = partial(self._call if name in _DATA_HOOKS else self._relay, name)
            vars(self)[name] = update_wrapper(relay, getattr(hook, "__wrapped__", hook), updated=())

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        hook = partial(getattr(self.ensemble.model, name), *args, **kwargs)
        return self._current_run.call(hook) if self._current_run else hook()

    def _relay(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        hook = partial(self._call, name, *args, **kwargs)
        with nullcontext() if self._current_run and self._current_run.is_applied else self.applied():
            return self._predicted(hook) if name == "predict_step" else hook()

    def _predicted(self, predict: Callable[[], Any]) -> Any:
        """The result of `predict` as plain means. The Trainer keeps it, so it must not hold each member's values."""
        if self._uncertainty_task is None:
            return as_means(predict(), keeping_state=False)
        calls, outputs = self.ensemble.calls, list[Any]()
        calls.observer = outputs.append
        try:
            prediction = as_means(predict(), keeping_state=False)
        finally:
            calls.observer = None
        if len(outputs) != 1:
            raise RuntimeError(
                f"`predict_uncertainty` needs a step with one averaged call, and this made {len(outputs)}. "
                "Use `uncertainty(ensemble.member_outputs(...))` on the call that you mean."
            )
        merger = self.ensemble.merger
        return prediction, uncertainty(
            outputs[0], task=self._uncertainty_task, class_dim=merger.class_dim, shares=merger.shares
        )

    def _convert(self, convert: Conversion) -> None:
        getattr(self, private.CONVERT)(convert)
        self._update_device_and_dtype()

    def _update_device_and_dtype(self) -> None:
        vars(self).update(zip((private.DEVICE, private.DTYPE), self.ensemble.device_and_dtype, strict=True))

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in super().__getstate__().items()
            if name not in (*self._relayed, "_current_run")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._relay_hooks()
