"""One run of a Trainer on the ensemble, in which the model's own hooks and callbacks do the work."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import lightning.pytorch as pl

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import NotCopied
from lightning_snapshot.base.intercept import intercept
from lightning_snapshot.base.modes import set_modes
from lightning_snapshot.training.callback import without_weight_callbacks

_CALLBACK_HOOKS = [name for name in vars(pl.Callback) if name.startswith("on_") or name in ("setup", "teardown")]


class TrainerRun(NotCopied):
    """Gives the model the Trainer of `ensemble` until `end`. From `apply` on, the model behaves as the ensemble.

    Args:
        ensemble: The LightningModule that the Trainer was given.
        model: The user's LightningModule.
        on_end: Called at the end, however the run ends.
    """

    def __init__(self, ensemble: Any, model: Any, on_end: Callable[[], object]) -> None:
        self._ensemble, self._model, self._logged = ensemble, model, dict[str, bool]()
        self._undo, self._block, self.is_applied = ExitStack(), ExitStack(), False
        trainer = ensemble.trainer
        self._undo.callback(on_end)
        self._undo.callback(setattr, model, private.METRIC_NAMES, None)
        self._undo.callback(setattr, model, "trainer", vars(model)[private.TRAINER])
        model.trainer = trainer
        for module in (model, ensemble):
            self._undo.callback(intercept(module, "log", partial(self._log, module is model)))
        # No hook of a module is called after an exception, or before the Trainer moves it back to the CPU.
        self._undo.callback(intercept(trainer.strategy, "on_exception", partial(self._after, self.end)))
        self._undo.callback(intercept(trainer.strategy, "teardown", partial(self._after, self._block.close)))
        self._undo.callback(self._block.close)

    def end(self) -> None:
        """Remove every patch that was made for the run."""
        self._undo.close()

    def apply(self, block: Callable[[], AbstractContextManager[None]]) -> None:
        """Enter `block` until the evaluation ends, unless it has been entered already."""
        if not self.is_applied:
            self._modes = {module: module.training for module in self._model.modules()}
            self._block.enter_context(block())
            self.is_applied = True
            self._block.callback(setattr, self, "is_applied", False)

    def switch_to_evaluation(self, hook: Callable[[], object]) -> None:
        """Run the model's own hook for switching to evaluation, starting from its earlier modes."""
        set_modes(self._modes)
        undo = intercept(self._ensemble, "train", self._train_both)  # Lightning's own version calls the ensemble's.
        try:
            hook()
        finally:
            undo()

    def call[T](self, hook: Callable[[], T]) -> T:
        """Call a hook of the model's, or of one of its callbacks, so that it can log."""
        attributes = vars(self._model)
        before = attributes[private.CURRENT_HOOK]
        attributes[private.CURRENT_HOOK] = vars(self._ensemble)[private.CURRENT_HOOK]
        try:
            return hook()
        finally:
            attributes[private.CURRENT_HOOK] = before

    def redirect_callbacks(self, callbacks: Any) -> Any:
        """Patch the model's callbacks so that they get the model wherever the Trainer passes the ensemble."""
        callbacks = without_weight_callbacks(callbacks)
        for callback in callbacks:
            for name in _CALLBACK_HOOKS:
                self._undo.callback(intercept(callback, name, partial(self._with_the_model, callback)))
        return callbacks

    def _with_the_model(self, callback: Any, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        callback.log, callback.log_dict = self._model.log, self._model.log_dict
        return self.call(partial(hook, *(self._model if each is self._ensemble else each for each in args), **kwargs))

    def _train_both(self, train: Callable[..., Any], /, mode: bool = True) -> Any:
        self._model.train(mode)
        return train(mode)

    def _log(self, is_the_models: bool, log: Callable[..., Any], /, name: str, *args: Any, **kwargs: Any) -> Any:
        if self._logged.setdefault(name, is_the_models) != is_the_models:
            raise RuntimeError(
                f"Both the model and the ensemble log {name!r}, so one value would hide the other. Rename the one that "
                "a callback of the Trainer, or a subclass of the ensemble, logs."
            )
        return log(name, *args, **kwargs)

    @staticmethod
    def _after(first: Callable[[], object], method: Callable[..., Any], /, *args: Any) -> Any:
        first()
        return method(*args)
