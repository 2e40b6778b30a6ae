"""`SnapshotEnsembleCallback`: when the cycles are planned and the weights are captured."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, Literal, Self

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_snapshot.base import arguments
from lightning_snapshot.base.names import is_a
from lightning_snapshot.cycles import messages, peaks, rates
from lightning_snapshot.cycles.capture import capture, divergence_check, frozen_fingerprints
from lightning_snapshot.cycles.position import Position
from lightning_snapshot.cycles.rewind import Rewinder, StartingWeights
from lightning_snapshot.cycles.schedule import Cycles, plan_cycles
from lightning_snapshot.ema.callback import EMACallback
from lightning_snapshot.storage.files import PathLike
from lightning_snapshot.storage.snapshot import Snapshot
from lightning_snapshot.training.callback import callbacks_of, join_saves
from lightning_snapshot.training.clock import Clock
from lightning_snapshot.training.recording import RecordingCallback
from lightning_snapshot.training.sharded_saves import read_own_parts
from lightning_snapshot.training.steps import chosen_optimizers
from lightning_snapshot.training.strategies import RankLayout


class SnapshotEnsembleCallback(RecordingCallback):
    """Drives a cyclic cosine learning rate, and saves the weights at the end of each cycle.

    At position j of a cycle of L steps, ``lr = min_lr + (peak - min_lr) * (1 + cos(pi * j / L)) / 2``.
    See Huang et al. 2017, arXiv 1704.00109.

    Args:
        n_cycles: How many cycles to cut the run into.
        cycle_steps: A fixed cycle length instead; cycles then repeat until training stops.
        max_lr: The first param group's peak, by default that of its own schedule. Other groups keep their ratio to it.
        min_lr: The first param group's floor, likewise.
        warmup_steps: Steps of linear warm-up in the first cycle, or a share of the run as a float below 1.
        start_step: Steps to leave to the module's own scheduler first, or a share of the run.
        rewind: As each later cycle begins, move the trained parameters this share of the way back to their values
            at the start of the first. The snapshots then differ more, and make a better ensemble.
        drive_lr: With ``False``, the module's own schedule is left alone, and the snapshots come at the same steps.
        dirpath: A folder or fsspec URL; by default a new ``snapshots`` folder in the Trainer's log directory.
        keep_last: Keep only this many of the newest files.
        source: Capture the raw weights, or the average of the Trainer's `EMACallback`.
        save_frozen: Whether the files hold parameters that were never trained.
        optimizer_idx: Drive, and rewind, only this optimizer.

    Example:
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> cycles = SnapshotEnsembleCallback(n_cycles=3, rewind=0.5)
        >>> Trainer(max_steps=12, callbacks=[cycles], barebones=True).fit(BoringModel())
        >>> [snapshot.step for snapshot in cycles.snapshots]
        [4, 8, 12]
    """

    def __init__(
        self,
        n_cycles: int = 5,
        *,
        cycle_steps: int | None = None,
        max_lr: float | None = None,
        min_lr: float = 0.0,
        warmup_steps: int | float = 0,
        start_step: int | float = 0,
        rewind: float = 0.0,
        drive_lr: bool = True,
        dirpath: PathLike | None = None,
        keep_last: int | None = None,
        source: Literal["raw", "ema"] = "raw",
        save_frozen: bool = True,
        optimizer_idx: int | None = None,
    ) -> None:
        super().__init__(dirpath, default_folder="snapshots", label="cycle")
        self.n_cycles = arguments.count("n_cycles", n_cycles)
        self.cycle_steps = arguments.optional_count("cycle_steps", cycle_steps)
        self.max_lr = None if max_lr is None else arguments.number("max_lr", max_lr, "(0, inf)")
        self.min_lr = arguments.number("min_lr", min_lr, f"[0, {self.max_lr or 'inf'})")
        self.warmup_steps = arguments.steps_or_share("warmup_steps", warmup_steps)
        self.start_step = arguments.steps_or_share("start_step", start_step)
        self.rewind = arguments.number("rewind", rewind, "[0, 1]")
        self.drive_lr = arguments.flag("drive_lr", drive_lr)
        for name in ("max_lr", "min_lr", "warmup_steps"):
            if getattr(self, name) and not self.drive_lr:
                raise arguments.invalid(name, getattr(self, name), "left out with `drive_lr=False`, which sets no rate")
        self.keep_last = arguments.optional_count("keep_last", keep_last)
        self.source = arguments.choice("source", source, ("raw", "ema"))
        self.save_frozen = arguments.flag("save_frozen", save_frozen)
        self.optimizer_idx = arguments.optional_count("optimizer_idx", optimizer_idx, 0)
        self._starts: StartingWeights | None = None
        self._position: Position | None = None
        self._rates: rates.LRController | None = None
        self._rewinder: Rewinder | None = None
        self._layout: RankLayout | None = None

    @property
    def snapshots(self) -> list[Snapshot]:
        """The finished cycles' snapshots, oldest first. This waits until the last file has been written."""
        series = self._current()
        return series.snapshots if series else []

    def learning_rates(self) -> list[float]:
        """The first param group's learning rate at each step of the cycles, up to the newest snapshot."""
        snapshots = self.snapshots
        if not snapshots:
            return []
        if "peaks" not in self._progress:
            raise RuntimeError("With `drive_lr=False` the rates are the module's. Log them with a LearningRateMonitor.")
        return rates.applied_rates(self._progress, snapshots[-1].step, self.min_lr)

    @property
    def state_key(self) -> str:
        return "SnapshotEnsembleCallback"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if sum(isinstance(callback, SnapshotEnsembleCallback) for callback in callbacks_of(trainer)) > 1:
            raise ValueError("The learning rate can have only one owner. Use one SnapshotEnsembleCallback.")
        if self.rewind:
            join_saves(trainer)
        if stage == "fit" and self.source == "ema":
            EMACallback.find(trainer)
        if stage == "fit" and self.rewind and any(is_a(each, "PostHocEMACallback") for each in callbacks_of(trainer)):
            raise ValueError(
                "`rewind` restarts every average, and PostHocEMACallback needs averages of the whole run. "
                "Remove that callback, or use `rewind=0`."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        clock, self._layout = Clock.of(trainer), RankLayout(pl_module, trainer.strategy)
        optimizers = chosen_optimizers(trainer, self.optimizer_idx)
        progress = self._progress = self._progress or self._first_progress(trainer, clock, optimizers)
        messages.announce_ignored(progress.get("planned_with", {}), self._planned_with(trainer))
        position = self._position = Position(trainer, progress)
        if "peaks" in progress:
            rates.set_range(progress, position.step, self.max_lr, self.min_lr)
        self._prepare_to_rewind(trainer, position)
        self._planned, self._check = position.cycles.planned(clock.total), divergence_check(pl_module)
        series = self._open_series(trainer, may_lack_files=self.keep_last is not None)
        if "peaks" in progress:
            self._rates = rates.LRController(trainer, self, progress, position, self.optimizer_idx)
            messages.announce_override(trainer, optimizers, position.cycles)
        lrs = progress["ranges"][-1][1:] if self._rates else None
        messages.announce(trainer, position.cycles, clock.total, lrs, self.rewind, series.folder)
        # A checkpoint may have been written between a cycle's last step and its capture.
        cycle = position.finished
        if cycle and position.step == position.cycles.end(cycle) and cycle not in [s.cycle for s in series.snapshots]:
            self._capture(trainer, position)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._rates:
            self._rates.set_rates()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._rates:
            self._rates.start_batch()
        if self._rewinder:
            self._rewinder.start_batch()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        assert self._position
        assert self._series
        self._series.writer.check()
        if self._position.end_batch():
            self._capture(trainer, self._position)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        position = self._position
        assert position
        self._stop()
        super().on_train_end(trainer, pl_module)
        messages.report(position.cycles, Clock.of(trainer).total, position.step, len(self.snapshots))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()
        super().on_exception(trainer, pl_module, exception)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        read_own_parts(trainer, checkpoint, trainer.ckpt_path)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state | {"rewind": self._starts.state()} if state and self._starts else state

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(["_position", "_rates", "_rewinder", "_layout", "_check"])

    def _load(self, state: dict[str, Any]) -> None:
        super()._load(state)
        self._starts = StartingWeights(state["rewind"]) if "rewind" in state else None

    def _forget_run(self) -> None:
        super()._forget_run()
        self._starts = None

    def _take_run(self, predecessor: Self) -> None:
        super()._take_run(predecessor)
        self._starts = predecessor._starts

    def _steps_done(self, trainer: Trainer) -> int:
        return Clock.of(trainer).now(trainer)

    def _first_progress(self, trainer: Trainer, clock: Clock, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
        assert self._layout
        progress: dict[str, Any] = {
            "clock": asdict(clock),
            "cycles": asdict(self._plan(trainer, clock)),
            "planned_with": self._planned_with(trainer),
        }
        if self.drive_lr:
            own = peaks.own_peaks(trainer, optimizers)
            own_peak = None if peaks.is_rate_set_by_lambda(trainer, optimizers[0]) else own[0][0]
            progress |= {"peaks": own, "own_peak": own_peak, "ranges": []}
        return progress | {"base": frozen_fingerprints(trainer, self._layout, save_frozen=self.save_frozen)}

    def _planned_with(self, trainer: Trainer) -> dict[str, Any]:
        names = ("n_cycles", "cycle_steps", "start_step", "warmup_steps", "drive_lr", "optimizer_idx", "save_frozen")
        return {f"`{name}`": getattr(self, name) for name in names} | {
            "the batches in an epoch": trainer.num_training_batches
        }

    def _prepare_to_rewind(self, trainer: Trainer, position: Position) -> None:
        if self.rewind and not self._starts and position.step > position.cycles.start:
            raise ValueError(
                f"`rewind={self.rewind}` needs the weights from the start of the first cycle, and this run did not "
                "keep them. Resume with `rewind=0`, or load only the weights and start a new run from them."
            )
        self._starts = (self._starts or StartingWeights()) if self.rewind else None
        if self._starts:
            self._rewinder = Rewinder(trainer, self, self._starts, position, self.rewind, self.optimizer_idx)

    def _plan(self, trainer: Trainer, clock: Clock) -> Cycles:
        if trainer.fast_dev_run and clock.total:  # type: ignore[attr-defined]
            return Cycles(start=0, span=clock.total, count=min(self.n_cycles, clock.total), warmup=0)
        return plan_cycles(
            total=clock.total,
            done=clock.now(trainer),
            n_cycles=self.n_cycles,
            cycle_steps=self.cycle_steps,
            start_step=self.start_step,
            warmup_steps=self.warmup_steps,
        )

    def _capture(self, trainer: Trainer, position: Position) -> None:
        cycle, step = position.finished, position.step
        assert self._series
        assert self._layout
        ema = EMACallback.find(trainer) if self.source == "ema" else None
        with ema.averaged_weights() if ema else nullcontext():
            source = "ema" if ema and ema.num_updates else "raw"
            contents = capture(trainer, self._layout, self._progress["base"], source)
            finished = None if self._planned is None else cycle >= self._planned
            self._series.add(cycle, step, contents, finished=finished, keep_last=self.keep_last, check=self._check)

    def _stop(self) -> None:
        for part in filter(None, [self._rewinder, self._rates]):
            part.stop()
        self._position = self._rates = self._rewinder = None
