"""`EMACallback`: the Trainer's hooks, each of which calls the matching part of an `Average`."""

import pickle
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_snapshot.base import arguments
from lightning_snapshot.base.names import listed
from lightning_snapshot.ema import state
from lightning_snapshot.ema.average import Average, end_training
from lightning_snapshot.ema.interface import Averaging
from lightning_snapshot.ema.run import TrainerPatches
from lightning_snapshot.ema.saving import save_checkpoint
from lightning_snapshot.ema.switch import Switch
from lightning_snapshot.ema.updater import Updater
from lightning_snapshot.storage.formats import AVERAGE_KEY
from lightning_snapshot.training.callback import LeadingCallback, callbacks_of, join_saves, log_when_due


class EMACallback(Averaging, LeadingCallback):
    """Keeps a moving average of the weights, and scores and ships it in place of the raw ones.

    After each optimizer step, ``shadow = d * shadow + (1 - d) * weight``.

    Args:
        decay: A float in [0, 1), or a function of n, the number of steps averaged so far.
        warmup: With a float `decay`, use ``d = min(decay, (1 + n) / (10 + n))``, where n counts
            averaged steps (``"step"``) or finished epochs (``"epoch"``).
        start_step: Steps to let pass first, or a share of the run as a float below 1.
        every_n_steps: Update only this often, with the product of those steps' decays.
        buffers: Whether normalization statistics are averaged or stay live.
        include: Glob patterns of further floating-point buffers to average.
        exclude: Glob patterns of tensors or modules that stay live.
        use: Which weights are scored, saved as ``state_dict`` and left in the model after `fit`.
        validate_both: Whether each validation in `fit` first runs on the other set, and logs with a suffix.
        device: Where the shadow lives; by default beside each tensor.
        optimizer_idx: Count only this optimizer's steps.
        shard: Under DDP, keep 1/N of the shadow on each rank. Every rank must then join in reading it.
        name: Tells apart several averages in one Trainer.

    Example:
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> model, ema = BoringModel(), EMACallback(decay=0.999)
        >>> Trainer(max_steps=5, callbacks=[ema], barebones=True).fit(model)
        >>> ema.num_updates, torch.equal(model.layer.bias, ema.averaged_state_dict()["layer.bias"])
        (5, True)
    """

    def __init__(
        self,
        decay: float | Callable[[int], float] = 0.999,
        *,
        warmup: Literal["step", "epoch"] | None = "step",
        start_step: int | float = 0,
        every_n_steps: int = 1,
        buffers: Literal["average", "copy"] = "average",
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        use: Literal["ema", "raw"] = "ema",
        validate_both: bool = False,
        device: str | torch.device | None = None,
        optimizer_idx: int | None = None,
        shard: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(decay, warmup, start_step, every_n_steps, buffers, include, exclude, device)
        if name is not None and not (isinstance(name, str) and name):
            raise arguments.invalid("name", name, "a non-empty string or None")
        self.use = arguments.choice("use", use, ("ema", "raw"))
        self.validate_both = arguments.flag("validate_both", validate_both)
        self.optimizer_idx = arguments.optional_count("optimizer_idx", optimizer_idx, 0)
        self.shard = arguments.flag("shard", shard)
        self.name = name
        self._average = self._new_average()
        self._updater: Updater | None = None
        self._runs: dict[Trainer, TrainerPatches] = {}  # Only the first of a Trainer's averages has one.
        self._was_sent_in_a_block = False

    @staticmethod
    def find(trainer: Trainer, name: str | None = None) -> EMACallback:
        """The Trainer's average of this `name`. With no name: the only one, the scored one, or the unnamed one."""
        found = _callbacks_in(trainer)
        named = [callback for callback in found if callback.name == name]
        scored = [callback for callback in found if callback.use == "ema"]
        for candidates in (found, scored, named) if name is None else (named,):
            if len(candidates) == 1:
                return candidates[0]
        if not found:
            raise ValueError("The Trainer has no EMACallback. Add one to its `callbacks`.")
        raise arguments.invalid("name", name, f"one of {listed(repr(callback.name) for callback in found)}")

    # Hooks

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        callbacks, average = _callbacks_in(trainer), self._current()
        _check_compatible(callbacks)
        if stage == "fit":
            self._refuse_to_fit_in_a_block(pl_module)
            was_attached = average.model is pl_module
            average.attach(pl_module, trainer.strategy)
            if was_attached:
                average.return_to_raw()  # Early, for a module that copies its weights while setting up.
        else:
            average.attach_if_it_fits(pl_module, trainer.strategy)
        self._end_run(trainer)
        if self is callbacks[0]:
            both = [callback._average for callback in callbacks if callback.validate_both]
            self._runs[trainer] = TrainerPatches(trainer, partial(averages_in_trainer, trainer), both)
        join_saves(trainer)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if run := self._runs.get(trainer):
            run.restore(checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._average.shadow.selection.check(pl_module)
        if run := self._runs.get(trainer):
            run.restore_precision()
        self._average.return_to_raw()
        self._average.update_teacher()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._updater = Updater(trainer, self, self._average, self._update_rule, self.optimizer_idx)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert self._updater
        self._updater.start_batch()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        assert self._updater
        self._updater.steps.end_step()
        if self._average.shadow.values:
            log_when_due(trainer, self._logged_name, lambda: self.current_decay)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_training(trainer)
        if not self.num_updates:
            rank_zero_warn(
                f"{self.state_key} made no update, so the model and its checkpoints hold the raw weights. It saw "
                f"{self._average.shadow.counters.steps or 0} applied optimizer steps, with "
                f"`start_step={self.start_step}` and `every_n_steps={self.every_n_steps}`."
            )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end_training(trainer)
        self._end_run(trainer)
        self._average.update_teacher()  # The model has left its device.
        if stage == "fit":
            self._worker_results.send(trainer, lambda: state.portable(self._average))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_training(trainer)  # A run that had already reached its limit has no `on_train_end`.

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end_training(trainer, has_failed=True)
        self._end_run(trainer)

    # State

    @property
    def state_key(self) -> str:
        return f"{AVERAGE_KEY}[{self.name}]" if self.name else AVERAGE_KEY

    def state_dict(self) -> dict[str, Any]:
        # During a save, `save_checkpoint` writes a smaller state, without the tensors that `state_dict` has.
        return {} if self._average.is_saving else state.standalone(self._current())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state.load_standalone(self._current(), state_dict, set_by_user=True)

    def __getstate__(self) -> dict[str, Any]:
        average = self._current()
        in_a_block = bool(get_spawning_popen() and average.model and Switch.of_user_block(average.model))
        transient: dict[str, Any] = {"_updater": None, "_runs": {}, "_was_sent_in_a_block": in_a_block}
        # Pickled here: for a worker, torch would share each tensor through a file that closes when the copy is freed.
        return {**vars(self), **transient, "_average": pickle.dumps(state.portable(average))}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._average = self._new_average()
        state.load_portable(self._average, pickle.loads(attributes["_average"]))

    # Helpers

    @property
    def _order(self) -> int:
        return 0 if self.use == "ema" else 1

    @property
    def _logged_name(self) -> str:
        """The name under which the decay is logged. MLflow allows few characters, and not both "a" and "a/b"."""
        return re.sub(r"[^\w.-]+", "_", f"ema_decay_{self.name}") if self.name else "ema_decay"

    def _around_save(self, trainer: Trainer, save: Callable[[], None]) -> None:
        if self is _callbacks_in(trainer)[0]:
            save_checkpoint(trainer, averages_in_trainer(trainer), save)
        else:
            save()

    def _new_average(self) -> Average:
        return Average(self._new_shadow(shard=self.shard), self.use, self.state_key)

    def _current(self) -> Average:
        if self._updater:
            self._updater.steps.end_complete_step()
        elif portable := self._worker_results.collect():
            state.load_portable(self._average, portable)
        return self._average

    def _with_model(self) -> Average:
        """The current average, attached to its model. After `ddp_spawn`, that is found through the Trainer."""
        if self._current().model is None:
            for trainer in self._parent_trainers():
                if self._average.model is None:
                    for average in averages_in_trainer(trainer):
                        average.attach_if_it_fits(trainer.lightning_module)
        return self._average

    def _is_in_a_step(self) -> bool:
        return self._updater is not None and self._updater.steps.is_in_a_batch

    def _continue_from(self, predecessor: EMACallback) -> None:
        if not self._current().shadow.values:
            self._average.continue_from(predecessor._current())

    def _refuse_to_fit_in_a_block(self, model: LightningModule) -> None:
        if self._was_sent_in_a_block or Switch.of_user_block(model):
            raise RuntimeError(
                "`fit` cannot run inside `raw_weights()` or `averaged_weights()`, whose end would undo it. "
                "Call it outside the block: it goes on from the raw weights by itself."
            )

    def _end_training(self, trainer: Trainer, *, has_failed: bool = False) -> None:
        """End training for all averages at once: each needs the raw weights before one is left in the model."""
        if (run := self._runs.get(trainer)) and run.is_fit:
            run.is_fit, callbacks = False, _callbacks_in(trainer)
            for callback in callbacks:
                updater, callback._updater = callback._updater, None
                with suppress(Exception) if has_failed else nullcontext():  # A second error must not hide the first.
                    if updater:
                        updater.stop()
            end_training([callback._average for callback in callbacks], has_failed=has_failed)

    def _end_run(self, trainer: Trainer) -> None:
        if run := self._runs.pop(trainer, None):
            run.end()


def _callbacks_in(trainer: Trainer) -> list[EMACallback]:
    """The Trainer's EMACallbacks, the scored one first."""
    callbacks = [callback for callback in callbacks_of(trainer) if isinstance(callback, EMACallback)]
    return sorted(callbacks, key=lambda callback: callback.use != "ema")


def averages_in_trainer(trainer: Trainer) -> list[Average]:
    """The averages of the Trainer's EMACallbacks, the scored one first."""
    return [callback._current() for callback in _callbacks_in(trainer)]


def _check_compatible(callbacks: list[EMACallback]) -> None:
    if len({callback.name for callback in callbacks}) < len(callbacks):
        raise ValueError("Two EMACallbacks in this Trainer have the same `name`. Give each its own.")
    if sum(callback.use == "ema" for callback in callbacks) > 1:
        raise ValueError('Only one EMACallback can be scored and saved. Give the others `use="raw"`.')
    if sum(callback.validate_both and callback.use == "raw" for callback in callbacks) > 1:
        raise ValueError('Two EMACallbacks would log with the suffix "_ema". Set `validate_both` on only one of them.')
