"""`SnapshotEnsembleCallback`: when the cycles are planned and the weights are captured."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_snapshot.base import arguments
from lightning_snapshot.cycles import messages, peaks
from lightning_snapshot.cycles.capture import capture, divergence_check, survey
from lightning_snapshot.cycles.driver import Driver
from lightning_snapshot.cycles.schedule import Cycles, plan_cycles
from lightning_snapshot.ema.callback import EMACallback
from lightning_snapshot.storage.files import PathLike
from lightning_snapshot.storage.snapshot import Snapshot
from lightning_snapshot.training.callback import callbacks_of
from lightning_snapshot.training.recording import RecordingCallback
from lightning_snapshot.training.steps import Clock, chosen_optimizers
from lightning_snapshot.training.strategies import Layout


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
        dirpath: A folder or fsspec URL; by default a new ``snapshots`` folder in the Trainer's log directory.
        keep_last: Keep only this many of the newest files.
        source: Capture the raw weights, or the average of the Trainer's `EMACallback`.
        save_frozen: Whether the files hold parameters that were never trained.
        optimizer_idx: Drive only this optimizer.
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
        self.keep_last = arguments.optional_count("keep_last", keep_last)
        self.source = arguments.choice("source", source, ("raw", "ema"))
        self.save_frozen = arguments.flag("save_frozen", save_frozen)
        self.optimizer_idx = arguments.optional_count("optimizer_idx", optimizer_idx, 0)
        self._driver: Driver | None = None
        self._layout: Layout | None = None

    @property
    def snapshots(self) -> list[Snapshot]:
        """The finished cycles' snapshots, oldest first. Every file is whole by the time that this returns."""
        series = self._current()
        return series.snapshots if series else []

    def learning_rates(self) -> list[float]:
        """The first param group's learning rate at each step of the cycles, up to the newest snapshot."""
        snapshots = self.snapshots
        if not snapshots:
            return []
        cycles, rates = Cycles(**self._progress["cycles"]), list[float]()
        ranges = self._progress.get("ranges") or [(0, self._progress["peaks"][0][0], self.min_lr)]
        for step in range(cycles.start, snapshots[-1].step):
            _, peak, floor = next(each for each in reversed(ranges) if each[0] <= step)
            rates.append(peak * cycles.share_of_peak(step, floor / peak))
        return rates

    @property
    def state_key(self) -> str:
        return "SnapshotEnsembleCallback"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if sum(isinstance(callback, SnapshotEnsembleCallback) for callback in callbacks_of(trainer)) > 1:
            raise ValueError("The learning rate can have only one owner. Use one SnapshotEnsembleCallback.")
        if stage == "fit" and self.source == "ema":
            EMACallback.find(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        clock, self._layout = Clock.of(trainer), Layout(pl_module, trainer.strategy)
        optimizers = chosen_optimizers(trainer, self.optimizer_idx)
        schedulers = [c.scheduler for c in trainer.lr_scheduler_configs if c.scheduler.optimizer in optimizers]
        self._progress = self._progress or self._first_progress(trainer, clock, optimizers)
        messages.announce_ignored(self._progress.get("planned_with", {}), self._planned_with(trainer))
        peak = self._take_range(clock.now(trainer))
        self._planned, self._check = (
            Cycles(**self._progress["cycles"]).planned(clock.total),
            divergence_check(pl_module),
        )
        series = self._open_series(trainer, may_lack_files=self.keep_last is not None)
        self._driver = driver = Driver(trainer, self, self._progress, self.min_lr, self.optimizer_idx)
        messages.announce(trainer, driver.cycles, clock.total, (peak, self.min_lr), series.folder)
        messages.announce_override(schedulers, driver.cycles)
        # A checkpoint may have been written between a cycle's last step and its capture.
        cycle = driver.cycles.finished(driver.step)
        if cycle and driver.step == driver.cycles.end(cycle) and cycle not in [s.cycle for s in series.snapshots]:
            self._capture(trainer, cycle, driver.step)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._driver
        self._driver.set_rates()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert self._driver
        self._driver.start_batch()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        assert self._driver
        assert self._series
        self._series.writer.check()
        if cycle := self._driver.end_batch():
            self._capture(trainer, cycle, self._driver.step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        driver = self._stop()
        assert driver
        super().on_train_end(trainer, pl_module)
        messages.report(driver.cycles, Clock.of(trainer).total, driver.step, len(self.snapshots))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()
        super().on_exception(trainer, pl_module, exception)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_driver": None, "_layout": None, "_check": None}

    def _steps_done(self, trainer: Trainer) -> int:
        return Clock.of(trainer).now(trainer)

    def _first_progress(self, trainer: Trainer, clock: Clock, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
        assert self._layout
        cycles, own = self._plan(trainer, clock), peaks.own_peaks(trainer, optimizers)
        return {
            "clock": asdict(clock),
            "cycles": asdict(cycles),
            "planned_with": self._planned_with(trainer),
            "peaks": own,
            "own_peak": None if peaks.hides_its_rate(trainer, optimizers[0]) else own[0][0],
            "base": survey(trainer, self._layout, save_frozen=self.save_frozen),
        }

    def _planned_with(self, trainer: Trainer) -> dict[str, Any]:
        names = ("n_cycles", "cycle_steps", "start_step", "warmup_steps", "optimizer_idx", "save_frozen")
        return {f"`{name}`": getattr(self, name) for name in names} | {
            "the batches in an epoch": trainer.num_training_batches
        }

    def _take_range(self, step: int) -> float:
        """Apply `max_lr` and `min_lr` from this step on, and return the first group's peak."""
        progress = self._progress
        before = progress["peaks"][0][0]
        peak: float | None = self.max_lr or progress.get("own_peak", before)  # 0.1.0 kept only the peak in use.
        if peak is None:
            raise ValueError(
                "The optimizer has `lr=1` and a LambdaLR gives the real learning rate, so its peak is unknown. "
                "Give SnapshotEnsembleCallback a `max_lr`."
            )
        if peak != before or not peak:
            progress["peaks"] = peaks.scaled(progress["peaks"], peak)
        arguments.number("min_lr", self.min_lr, f"[0, {peak})")
        earlier = progress.get("ranges", [(0, before, self.min_lr)] if "own_peak" not in progress else [])
        progress["ranges"] = [*earlier, (step if earlier else 0, peak, self.min_lr)]
        return peak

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

    def _capture(self, trainer: Trainer, cycle: int, step: int) -> None:
        assert self._series
        assert self._layout
        ema = EMACallback.find(trainer) if self.source == "ema" else None
        with ema.averaged_weights() if ema else nullcontext():
            source = "ema" if ema and ema.num_updates else "raw"
            contents = capture(trainer, self._layout, self._progress["base"], source)
            finished = None if self._planned is None else cycle >= self._planned
            self._series.add(cycle, step, contents, finished=finished, keep_last=self.keep_last, check=self._check)

    def _stop(self) -> Driver | None:
        driver, self._driver = self._driver, None
        if driver:
            driver.stop()
        return driver
