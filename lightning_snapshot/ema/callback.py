"""`EMACallback`: when each thing happens to an average."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_snapshot.base import arguments, private
from lightning_snapshot.base.names import listed
from lightning_snapshot.ema import state
from lightning_snapshot.ema.average import Average, nothing_to_undo, until_undone
from lightning_snapshot.ema.census import Selection
from lightning_snapshot.ema.checkpointing import Checkpointing
from lightning_snapshot.ema.decay import warmed_up
from lightning_snapshot.ema.resting import Resting
from lightning_snapshot.ema.restore import Restoration
from lightning_snapshot.ema.swap import Swap, Undo, Which
from lightning_snapshot.storage.formats import AVERAGE_KEY
from lightning_snapshot.training.callback import LeadingCallback, callbacks_of
from lightning_snapshot.training.steps import AppliedSteps, Clock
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
        self.use: Which = arguments.choice("use", use, ("ema", "raw"))
        self.device = None if device is None else arguments.device("device", device)
        self.optimizer_idx = arguments.optional_count("optimizer_idx", optimizer_idx, 0)
        self.shard = arguments.flag("shard", shard)
        self.name = name
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Set all that is tied to one process, and so is not pickled."""
        self._average = Average(Selection(self.buffers == "average", self.exclude), self.device, self.shard)
        self._checkpointing: Checkpointing | None = None
        self._steps: AppliedSteps | None = None
        self._clock: Clock | None = None
        self._stop_scoring: Undo = nothing_to_undo
        self._remainder: dict[str, Any] | None = None
        self._open_blocks = 0
        self._is_resuming = False

    # What users call

    @staticmethod
    def find(trainer: Trainer, name: str | None = None) -> "EMACallback":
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
        tally = self._current().tally
        if callable(self.decay):
            n = tally.averaged_steps
            return arguments.number(f"decay({n})", float(self.decay(n)), "[0, 1]")
        if self.warmup is None:
            return self.decay
        return warmed_up(self.decay, tally.averaged_steps if self.warmup == "step" else tally.epochs)

    def averaged_state_dict(self) -> dict[str, Any]:
        """A copy of the model's complete state dict, with the average in at least float32."""
        return self._complete_state_dict("ema")

    def raw_state_dict(self) -> dict[str, Any]:
        """A copy of the model's complete state dict, with the weights that the optimizer updates."""
        return self._complete_state_dict("raw")

    def averaged_weights(self) -> AbstractContextManager[None]:
        """A block inside which the model holds the average."""
        return self._holding("ema")

    def raw_weights(self) -> AbstractContextManager[None]:
        """A block inside which the model holds the raw weights."""
        return self._holding("raw")

    # Training

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        averages = _averages_of(trainer)
        _check_compatible(averages)
        average = self._current()
        average.peers = [callback._average for callback in averages]
        if self._checkpointing is None or self._checkpointing.trainer is not trainer:
            self._checkpointing = Checkpointing(trainer, average, self.use, self._settle)
        self._is_resuming = False
        if stage == "fit" and average.model is pl_module and any(peer.found() for peer in average.peers):
            average.return_to_raw()  # Early, for a module that copies its weights while setting up.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        average = self._average
        average.attach(pl_module, trainer.strategy)
        average.selection.check(pl_module)
        if self._is_resuming and isinstance(average.weights, Resting):
            average.weights.put(average.layout, "raw")  # Again, now that the model has its final precision.
        average.return_to_raw()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clock = Clock.of(trainer)
        self._steps = AppliedSteps(trainer, self, self.optimizer_idx, before=self._before_step, after=self._after_step)
        self._steps.wrapper.refresh()
        if trainer.global_step == 0:
            self._average.tally.start_at = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert self._steps
        self._steps.end_step()
        self._steps.wrapper.refresh()
        average = self._average
        if isinstance(average.weights, Resting):
            average.return_to_raw()
        if average.tally.steps is None:
            average.tally.steps = trainer.global_step
        average.tally.see_epoch(trainer.current_epoch, averaging=average.weights is not None)
        self._start_if_due()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        assert self._steps
        self._steps.end_step()
        if self._average.weights and trainer.loggers and (step := private.due_logger_step(trainer)) is not None:
            for logger in trainer.loggers:
                logger.log_metrics({f"ema_decay/{self.name}" if self.name else "ema_decay": self.current_decay}, step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_following()
        average = self._average
        average.tally.see_epoch(trainer.current_epoch, averaging=average.weights is not None)
        if isinstance(average.weights, Swap):
            average.weights.shadow.adopt_rank_zero_buffers()
        if not average.tally.updates:
            rank_zero_warn(
                f"{self.state_key} made no update, so the model and its checkpoints hold the raw weights. It saw "
                f"{average.tally.steps or 0} applied optimizer steps, with `start_step={self.start_step}` and "
                f"`every_n_steps={self.every_n_steps}`."
            )
        self._finish()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish()  # A run that had already reached its limit has no `on_train_end`.

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._finish()  # And the Tuner's has no `on_fit_end`.
            self._handback.send(trainer, self._portable_state)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        undo, self._stop_scoring = self._stop_scoring, nothing_to_undo
        # The other ranks may not have failed, and so would never join a sharded swap.
        if not (isinstance(self._average.weights, Swap) and self._average.layout.is_sharded):
            undo()
        self._stop_following()
        self._average.rest()

    # Scoring

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        average = self._current()
        self._adopt(pl_module, trainer.strategy)
        if self.use == "raw" or average.model is not pl_module or not average.tally.updates or self._open_blocks:
            return
        if isinstance(average.weights, Swap):
            average.weights.shadow.adopt_rank_zero_buffers()
        rearm, undo = remember_buffer_sync(trainer.strategy), average.hold_for_scoring("ema")
        self._stop_scoring = lambda: (undo(), rearm())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        undo, self._stop_scoring = self._stop_scoring, nothing_to_undo
        undo()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    # Saving and loading

    @property
    def state_key(self) -> str:
        return f"{AVERAGE_KEY}[{self.name}]" if self.name else AVERAGE_KEY

    def state_dict(self) -> dict[str, Any]:
        if self._checkpointing and self._checkpointing.saving:
            return {}  # `on_save_checkpoint` stores only what the checkpoint lacks.
        return state.standalone(self._current())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        average = self._current()
        state.load_standalone(average, state_dict)
        average.awaits_model = average.weights is not None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        average = self._current()
        self._adopt(pl_module, trainer.strategy)
        if average.model is pl_module:
            stored = state.for_checkpoint(average, checkpoint["state_dict"], is_writer=trainer.is_global_zero)
            checkpoint["callbacks"][self.state_key] = stored

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        assert self._checkpointing
        average, fitting = self._average, trainer.state.fn == "fit"
        as_read = self._checkpointing.take_as_read() or checkpoint
        if not fitting and self.state_key not in as_read["callbacks"]:
            return
        average.reset()
        average.attach(pl_module, trainer.strategy)
        restoration = Restoration(average, pl_module, as_read, checkpoint)
        restoration.restore(self.state_key, is_first=average is average.peers[0])
        checkpoint["callbacks"].pop(self.state_key, None)  # Or Lightning would copy it for `load_state_dict`.
        self._is_resuming = fitting
        if fitting and average is average.peers[-1]:
            restoration.put_raw_weights()
        if fitting and isinstance(average.weights, Resting):
            average.weights.holds = "raw"

    def __getstate__(self) -> dict[str, Any]:
        settings = {name: value for name, value in vars(self).items() if name[0] != "_" or name == "_handback"}
        return {**settings, "_portable": self._portable_state()}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        portable = attributes.pop("_portable")
        vars(self).update(attributes)
        self._start_afresh()
        self._load_portable_state(portable)

    # The rest

    @property
    def _place(self) -> int:
        return 0 if self.use == "ema" else 1

    def _before_step(self) -> None:
        if any(peer.weights and peer.weights.holds == "ema" for peer in self._average.peers):
            raise RuntimeError(
                "An optimizer stepped while the model held its average. Step outside `averaged_weights()`."
            )
        if isinstance(self._average.weights, Swap):
            self._average.weights.shadow.admit_new_weights()

    def _after_step(self) -> None:
        tally, weights = self._average.tally, self._average.weights
        tally.steps = (tally.steps or 0) + 1
        if not isinstance(weights, Swap):
            self._start_if_due()
        elif (decay := tally.average_step(self.current_decay, self.every_n_steps)) is not None:
            weights.shadow.update(decay)

    def _start_if_due(self) -> None:
        average, tally = self._average, self._average.tally
        if isinstance(average.weights, Swap):
            return
        if average.weights or isinstance(self.start_step, int):
            due = average.weights is not None or (tally.steps or 0) >= self.start_step
        else:
            assert self._clock
            assert self._checkpointing
            if tally.start_at is None:
                tally.start_at = arguments.to_steps("start_step", self.start_step, self._clock.total)
            due = self._clock.now(self._checkpointing.trainer) >= tally.start_at
        if due:
            average.start()

    def _stop_following(self) -> None:
        if steps := self._steps:
            self._steps = None
            steps.wrapper.stop()
            steps.end_step()

    def _finish(self) -> None:
        """Once every average has its copy of the raw weights, leave the scored weights in the model."""
        peers = self._average.peers
        if self._average is peers[0]:
            for callback in _averages_of(self._checkpointing.trainer) if self._checkpointing else ():
                callback._stop_following()
                callback._average.rest()
            if self.use == "ema" and self._average.model is not None:
                self._average.leave_in_model()

    def _settle(self) -> None:
        if self._steps:
            self._steps.end_complete_step()

    def _current(self) -> Average:
        """The average, with any step that has just been taken, or whatever a worker has sent back."""
        if self._steps:
            self._settle()
        elif portable := self._handback.collect():
            self._load_portable_state(portable)
        return self._average

    def _adopt(self, model: LightningModule, strategy: Any = None) -> None:
        """Take `model` for the averaged one, if there is none yet and its names fit."""
        average = self._average
        if average.model is None:
            average.attach(model, strategy)
            if average.weights and not average.sets()["ema"].weights_in(average.layout):
                average.attach(None)

    def _with_model(self) -> Average:
        average = self._current()
        for trainer in self._launching_trainers() if average.model is None else ():
            if trainer.lightning_module is not None and average.model is None:
                for callback in _averages_of(trainer):
                    callback._current().peers = [other._average for other in _averages_of(trainer)]
                    callback._adopt(trainer.lightning_module)
        return average

    @contextmanager
    def _holding(self, which: Which) -> Iterator[None]:
        with until_undone(self._with_model().hold(which)):
            self._open_blocks += 1
            try:
                yield
            finally:
                self._open_blocks -= 1

    def _complete_state_dict(self, which: Which) -> dict[str, Any]:
        average = self._with_model()
        if average.model is None and self._remainder is not None:
            return state.completed(self._remainder, average, which)
        return state.complete_state_dict(average, which)

    def _portable_state(self) -> dict[str, Any]:
        average = self._current()
        rest = state.remainder(average) if average.model is not None and average.weights else self._remainder
        return {**state.standalone(average), "remainder": rest, "awaits_model": average.awaits_model}

    def _load_portable_state(self, portable: dict[str, Any]) -> None:
        state.load_standalone(self._average, portable)
        self._average.awaits_model, self._remainder = portable["awaits_model"], portable["remainder"]


def _averages_of(trainer: Trainer) -> list[EMACallback]:
    """The Trainer's averages, the scored one first."""
    averages = [callback for callback in callbacks_of(trainer) if isinstance(callback, EMACallback)]
    return sorted(averages, key=lambda callback: callback.use != "ema")


def _check_compatible(averages: list[EMACallback]) -> None:
    if len({callback.name for callback in averages}) < len(averages):
        raise ValueError("Two EMACallbacks in this Trainer have the same `name`. Give each its own.")
    if sum(callback.use == "ema" for callback in averages) > 1:
        raise ValueError('Only one EMACallback can be scored and saved. Give the others `use="raw"`.')
