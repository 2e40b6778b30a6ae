"""`PostHocEMACallback`: recording what is needed to choose the average's length after training."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_snapshot.base import arguments
from lightning_snapshot.ema.callback import EMACallback
from lightning_snapshot.ema.decay import PowerFunction
from lightning_snapshot.ema.reading import complete_state_dict
from lightning_snapshot.posthoc.saves import leave_out_stored
from lightning_snapshot.storage.files import PathLike
from lightning_snapshot.storage.formats import HEADER
from lightning_snapshot.storage.snapshot import plain_state_dict
from lightning_snapshot.training.callback import callbacks_of
from lightning_snapshot.training.clock import Clock
from lightning_snapshot.training.recording import RecordingCallback


class PostHocEMACallback(RecordingCallback):
    """Saves a few power-function averages at intervals, from which `reconstruct_ema` makes any other.

    It adds one ``EMACallback(use="raw")`` for each width to the Trainer, so it never changes what is
    scored or shipped. The arguments not listed here are that class's.

    Args:
        sigma_rels: The widths to track, as shares of the run.
        save_every_n_steps: The interval between files. One more is written when training ends.
        dirpath: A folder or fsspec URL; by default a new ``posthoc`` folder in the Trainer's log directory.

    Example:
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> import os
        >>> posthoc = PostHocEMACallback(save_every_n_steps=4)
        >>> Trainer(max_steps=32, callbacks=[posthoc], barebones=True).fit(BoringModel())
        >>> len(os.listdir(posthoc.folder))
        8
    """

    def __init__(
        self,
        sigma_rels: Sequence[float] = (0.05, 0.10),
        *,
        save_every_n_steps: int,
        dirpath: PathLike | None = None,
        every_n_steps: int = 1,
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        device: str | torch.device | None = None,
        optimizer_idx: int | None = None,
        shard: bool = False,
    ) -> None:
        super().__init__(dirpath, default_folder="posthoc", label="save")
        if not isinstance(sigma_rels, Sequence) or not sigma_rels or len(set(sigma_rels)) < len(sigma_rels):
            raise arguments.invalid("sigma_rels", sigma_rels, "a list of different widths, such as (0.05, 0.10)")
        self.save_every_n_steps = arguments.count("save_every_n_steps", save_every_n_steps)
        schedules = list(map(PowerFunction, sigma_rels))
        self.sigma_rels = [schedule.sigma_rel for schedule in schedules]
        self._averages = [
            EMACallback(
                schedule,
                use="raw",
                name=f"posthoc-{schedule.sigma_rel}",
                every_n_steps=every_n_steps,
                include=include,
                exclude=exclude,
                device=device,
                optimizer_idx=optimizer_idx,
                shard=shard,
            )
            for schedule in schedules
        ]

    @property
    def folder(self) -> str | None:
        """Where the files are, for `reconstruct_ema`; ``None`` before training."""
        series = self._current()
        return series.folder if series else None

    @property
    def state_key(self) -> str:
        return "PostHocEMACallback"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        present = callbacks_of(trainer)
        vars(trainer)["callbacks"] = [*present, *(average for average in self._averages if average not in present)]
        super().setup(trainer, pl_module, stage)
        for callback in callbacks_of(trainer):  # Those that were set up earlier have not seen the new ones.
            if isinstance(callback, EMACallback):
                callback.setup(trainer, pl_module, stage)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._progress = self._progress or {"sigma_rels": self.sigma_rels, "saves": 0, "step": 0}
        if self._progress["sigma_rels"] != self.sigma_rels:
            raise arguments.invalid(
                "sigma_rels", self.sigma_rels, f"{self._progress['sigma_rels']}, as before the resume"
            )
        self._open_series(trainer)
        self._clock = Clock.of(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        assert self._series
        self._series.writer.check()
        due = (self._progress["step"] // self.save_every_n_steps + 1) * self.save_every_n_steps
        # The first count needs no wait for the device but may be one too high, so the second confirms it.
        if self._averages[0]._current().shadow.counters.averaged_steps >= due and self._step() >= due:
            total = self._clock.total
            self._save(trainer, finished=total is not None and self._clock.now(trainer) >= total)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        progress = self._progress
        if self._step() > progress["step"] or progress.get("finished") is False:
            self._save(trainer, finished=True)
        super().on_train_end(trainer, pl_module)

    @property
    def _order(self) -> int:
        return -1  # The last save must have freed its memory before the averages copy the raw weights.

    def _steps_done(self, trainer: Trainer) -> int:
        return self._averages[0].num_averaged_steps

    def _step(self) -> int:
        """The step of the last update. It labels a file, since the file's profiles end there."""
        average = self._averages[0]
        return average.num_averaged_steps // average.every_n_steps * average.every_n_steps

    def _save(self, trainer: Trainer, *, finished: bool) -> None:
        assert self._series
        self._series.writer.wait()  # That frees the last save's copies.
        progress, step, contents = self._progress, self._step(), None
        states = [plain_state_dict(complete_state_dict(each._current(), "ema", "cpu")) for each in self._averages]
        number = progress["saves"] + (step > progress["step"])  # A save of the same step only marks the end.
        if trainer.is_global_zero:
            earlier = {save.cycle for save in self._series.snapshots} - {number}
            stored = {key: mark for key, mark in progress.get("stored", {}).items() if mark[0] in earlier}
            progress["stored"] = stored = leave_out_stored(states, trainer.lightning_module, stored, number)
            elsewhere = {key: mark[0] for key, mark in stored.items() if mark[0] != number}
            contents = {"averages": states, HEADER: {"sigma_rels": self.sigma_rels, "stored_in": elsewhere}}
        progress.update(saves=number, step=step, finished=finished)
        self._series.add(number, step, contents, finished=finished, is_a_copy=True)
