"""`EMACallback`: when each thing happens to an average."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_snapshot.base import arguments, private
from lightning_snapshot.base.names import listed
from lightning_snapshot.ema import state
from lightning_snapshot.ema.average import Average
from lightning_snapshot.ema.census import Selection
from lightning_snapshot.ema.checkpointing import Checkpointing
from lightning_snapshot.ema.follower import Follower, Pace
from lightning_snapshot.storage.formats import AVERAGE_KEY
from lightning_snapshot.training.callback import LeadingCallback, callbacks_of
from lightning_snapshot.training.strategies import remember_buffer_sync


class EMACallback(LeadingCallback):
    """Keeps a moving average of the weights, and scores and ships it in place of the raw ones.

    After each optimizer step, ``shadow = d * shadow + (1 - d) * weight``.

    Args:
        decay: A float in [0, 1), or a function of n, the number of steps averaged so far.
        warmup: With a float `decay`, use ``d = min(decay, (1 + n) / (10 + n))``, where n counts
            averaged steps (``"step"``) or finished epochs (``"epoch"``).
        start_step: Steps to let pass first, or a share of the run as a float below 1.
        every_n_steps: Update only this often, with the product of those steps' decays.
        buffers: Whether floating-point buffers are averaged or stay live.
        exclude: Glob patterns of tensors or modules that stay live.
        use: Which weights are scored, saved as ``state_dict`` and left in the model after `fit`.
        device: Where the shadow lives; by default beside each tensor.
        optimizer_idx: Count only this optimizer's steps.
        shard: Under DDP, keep 1/N of the shadow on each rank. Every rank must then join in reading it.
        name: Tells apart several averages in one Trainer.
    """

    def __init__(
        self,
        decay: float | Callable[[int], float] = 0.999,
        *,
        warmup: Literal["step", "epoch"] | None = "step",
        start_step: int | float = 0,
        every_n_steps: int = 1,
        buffers: Literal["average", "copy"] = "average",
        exclude: str | Sequence[str] = (),
        use: Literal["ema", "raw"] = "ema",
        device: str | torch.device | None = None,
        optimizer_idx: int | None = None,
        shard: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        if isinstance(decay, type):
            raise arguments.invalid("decay", decay, "a number in [0, 1) or an instance of a schedule")
        if name is not None and not (isinstance(name, str) and name):
            raise arguments.invalid("name", name, "a non-empty string or None")
        self.decay = decay if callable(decay) else arguments.number("decay", decay, "[0, 1)")
        self.warmup = arguments.choice("warmup", warmup, ("step", "epoch", None))
        self.start_step = arguments.steps_or_share("start_step", start_step)
        self.every_n_steps = arguments.count("every_n_steps", every_n_steps)
        self.buffers = arguments.choice("buffers", buffers, ("average", "copy"))
        self.exclude = arguments.strings("exclude", exclude)
        self.use = arguments.choice("use", use, ("ema", "raw"))
        self.device = None if device is None else arguments.device("device", device)
        self.optimizer_idx = arguments.optional_count("optimizer_idx", optimizer_idx, 0)
        self.shard = arguments.flag("shard", shard)
        self.name = name
        self._average = self._new_average()
        self._follower: Follower | None = None
        self._checkpointing: Checkpointing | None = None

    # What users call

    @staticmethod
    def find(trainer: Trainer, name: str | None = None) -> EMACallback:
        """The Trainer's average of this `name`. With no name: the only one, the scored one, or the unnamed one."""
        found = _averages_of(trainer)
        named = [callback for callback in found if callback.name == name]
        scored = [callback for callback in found if callback.use == "ema"]
        for candidates in (found, scored, named) if name is None else (named,):
            if len(candidates) == 1:
                return candidates[0]
        if not found:
            raise ValueError("The Trainer has no EMACallback. Add one to its `callbacks`.")
        raise arguments.invalid("name", name, f"one of {listed(repr(callback.name) for callback in found)}")

    @property
    def num_updates(self) -> int:
        """How many times the shadow has been updated."""
        return self._current().tally.updates

    @property
    def num_averaged_steps(self) -> int:
        """How many steps have been applied since the shadow started."""
        return self._current().tally.averaged_steps

    @property
    def current_decay(self) -> float:
        """The decay for the next step."""
        return self._pace.next_decay(self._current().tally)

    def averaged_state_dict(self) -> dict[str, Any]:
        """A copy of the model's complete state dict, with the average in at least float32."""
        return state.complete_state_dict(self._with_model(), "ema")

    def raw_state_dict(self) -> dict[str, Any]:
        """A copy of the model's complete state dict, with the weights that the optimizer updates."""
        return state.complete_state_dict(self._with_model(), "raw")

    def averaged_weights(self) -> AbstractContextManager[None]:
        """A block inside which the model holds the average."""
        return self._with_model().chosen("ema")

    def raw_weights(self) -> AbstractContextManager[None]:
        """A block inside which the model holds the raw weights."""
        return self._with_model().chosen("raw")

    # Training

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        average = self._meet_peers(trainer)
        if self._checkpointing is None or self._checkpointing.trainer is not trainer:
            self._checkpointing = Checkpointing(trainer, average, self.use, self.state_key, self._current)
        self._checkpointing.is_resuming = False
        if stage == "fit" and average.model is pl_module and average.found():
            average.return_to_raw()  # Early, for a module that copies its weights while setting up.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._average.attach(pl_module, trainer.strategy)
        self._average.selection.check(pl_module)
        # A checkpoint may have been loaded before the model had its final precision.
        self._average.return_to_raw(whatever_it_holds=bool(self._checkpointing and self._checkpointing.is_resuming))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._follower = Follower(trainer, self, self._average, self._pace)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert self._follower
        self._follower.start_batch()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        assert self._follower
        self._follower.steps.end_step()
        if self._average.weights and trainer.loggers and (step := private.due_logger_step(trainer)) is not None:
            for logger in trainer.loggers:
                logger.log_metrics({f"ema_decay/{self.name}" if self.name else "ema_decay": self.current_decay}, step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(trainer)
        if not self.num_updates:
            rank_zero_warn(
                f"{self.state_key} made no update, so the model and its checkpoints hold the raw weights. It saw "
                f"{self._average.tally.steps or 0} applied optimizer steps, with `start_step={self.start_step}` and "
                f"`every_n_steps={self.every_n_steps}`."
            )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(trainer)  # A run that had already reached its limit has no `on_train_end`.

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._finish(trainer)  # And the Tuner's has no `on_fit_end`.
            self._handback.send(trainer, lambda: state.portable(self._average))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._average.stop_scoring(alone=True)
        self._stop_following()
        self._average.rest()

    # Scoring

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._current().adopt(pl_module, trainer.strategy)
        if self._average.decides_for(pl_module):
            self._average.start_scoring(self.use, then=remember_buffer_sync(trainer.strategy))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._average.stop_scoring()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    # Saving and loading

    @property
    def state_key(self) -> str:
        return f"{AVERAGE_KEY}[{self.name}]" if self.name else AVERAGE_KEY

    def state_dict(self) -> dict[str, Any]:
        if self._checkpointing and self._checkpointing.is_saving:
            return {}  # `on_save_checkpoint` stores only what the checkpoint lacks.
        return state.standalone(self._current())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state.load_standalone(self._current(), state_dict, by_hand=True)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._current().adopt(pl_module, trainer.strategy)
        if self._average.model is pl_module:
            stored = state.for_checkpoint(self._average, checkpoint["state_dict"], is_writer=trainer.is_global_zero)
            checkpoint["callbacks"][self.state_key] = stored

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        assert self._checkpointing
        self._checkpointing.restore(pl_module, checkpoint)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_average": state.portable(self._current()), "_follower": None, "_checkpointing": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._average = self._new_average()
        state.load_portable(self._average, attributes["_average"])

    # The rest

    @property
    def _place(self) -> int:
        return 0 if self.use == "ema" else 1

    @property
    def _pace(self) -> Pace:
        return Pace(self.decay, self.warmup, self.start_step, self.every_n_steps, self.optimizer_idx)

    def _new_average(self) -> Average:
        return Average(Selection(self.buffers == "average", self.exclude), self.device, self.shard)

    def _current(self) -> Average:
        """The average, with any step that has just been taken, or whatever a worker has sent back."""
        if self._follower:
            self._follower.steps.end_complete_step()
        elif portable := self._handback.collect():
            state.load_portable(self._average, portable)
        return self._average

    def _succeed(self, predecessor: EMACallback) -> None:
        if predecessor._checkpointing:
            predecessor._checkpointing.retire()
            predecessor._checkpointing = None
        if self._current().weights is None:
            self._average.continue_from(predecessor._current())

    def _meet_peers(self, trainer: Trainer) -> Average:
        averages = _averages_of(trainer)
        _check_compatible(averages)
        self._current().peers = [callback._average for callback in averages]
        return self._average

    def _with_model(self) -> Average:
        """`_current`, which after training in worker processes has yet to find the model that was sent to them."""
        for trainer in self._launching_trainers() if self._current().model is None else ():
            for callback in _averages_of(trainer) if self._average.model is None else ():
                callback._meet_peers(trainer).adopt(trainer.lightning_module)
        return self._average

    def _stop_following(self) -> None:
        if follower := self._follower:
            self._follower = None
            follower.stop()

    def _finish(self, trainer: Trainer) -> None:
        """Once every average has its copy of the raw weights, leave the scored weights in the model."""
        if self._average.decides_for(trainer.lightning_module):
            for callback in _averages_of(trainer):
                callback._stop_following()
                callback._average.adopt_rank_zero_buffers()
                callback._average.rest()
            if self.use == "ema":
                self._average.leave_in_model()


def _averages_of(trainer: Trainer) -> list[EMACallback]:
    """The Trainer's averages, the scored one first."""
    averages = [callback for callback in callbacks_of(trainer) if isinstance(callback, EMACallback)]
    return sorted(averages, key=lambda callback: callback.use != "ema")


def _check_compatible(averages: list[EMACallback]) -> None:
    if len({callback.name for callback in averages}) < len(averages):
        raise ValueError("Two EMACallbacks in this Trainer have the same `name`. Give each its own.")
    if sum(callback.use == "ema" for callback in averages) > 1:
        raise ValueError('Only one EMACallback can be scored and saved. Give the others `use="raw"`.')
