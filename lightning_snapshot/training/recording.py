"""The base of the callbacks that write a series of files as training goes."""

import copy
import posixpath
from abc import ABC, abstractmethod
from typing import Any, Self

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_snapshot.base import arguments
from lightning_snapshot.base.names import listed
from lightning_snapshot.storage import files
from lightning_snapshot.storage.folder import claim_folder
from lightning_snapshot.storage.formats import FORMAT, check_format
from lightning_snapshot.storage.series import Series
from lightning_snapshot.training.callback import LeadingCallback
from lightning_snapshot.training.machines import copy_to_other_machines, on_rank_zero


class RecordingCallback(LeadingCallback, ABC):
    """Manages a run's folder and files across resumes, failures and worker processes.

    Attributes:
        _series: The run's files; ``None`` until a run has started.
        _progress: Whatever else the subclass must remember, as plain data.
    """

    def __init__(self, dirpath: files.PathLike | None, *, default_folder: str, label: str) -> None:
        super().__init__()
        if dirpath is not None and not (
            (isinstance(dirpath, str) and dirpath.strip()) or hasattr(dirpath, "__fspath__")
        ):
            raise arguments.invalid("dirpath", dirpath, "a path, a URL or None")
        self.dirpath = None if dirpath is None else files.locate(dirpath)
        self._default_folder, self._label = default_folder, label
        self._series: Series | None = None
        self._progress: dict[str, Any] = {}
        self._stage: str | None = None
        self._is_resuming = False

    @abstractmethod
    def _steps_done(self, trainer: Trainer) -> int:
        """The number of steps that the run has taken, as its files count them."""

    def _open_series(self, trainer: Trainer, *, may_lack_files: bool = False) -> Series:
        """Start or resume a run's files. The first rank reads the folder, and sends the result to the others."""
        folder, parent = self.dirpath, trainer.log_dir or trainer.default_root_dir  # Every rank must ask.
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            folder, parent = None, str(self._worker_results.folder())  # A trial must not take the real run's folder.
        state = on_rank_zero(trainer, lambda: self._opened(trainer, folder, parent, may_lack_files).state())
        self._series = Series.from_state(state)
        return self._series

    def _opened(self, trainer: Trainer, folder: str | None, parent: str, may_lack_files: bool) -> Series:
        series = self._series
        if series is None:
            series = Series.new(folder or claim_folder(parent, self._default_folder), self._label)
        elif folder is None:
            if trainer.ckpt_path:
                log_dir = posixpath.dirname(posixpath.dirname(files.locate(trainer.ckpt_path)))
                if series.is_in(beside_it := f"{log_dir}/{posixpath.basename(series.folder)}"):
                    series.look_in(beside_it)
            if series.has_finished_after(self._steps_done(trainer)):
                # This is a branch, which must leave that run's folder as it is.
                folder = claim_folder(parent, self._default_folder)
        missing = series.open(folder or series.folder)
        if series.beside:
            rank_zero_info(f"{series.folder} has files of an unfinished run. They stay, and it will read as this run.")
        if missing and not may_lack_files:
            rank_zero_warn(
                f"{type(self).__name__} goes on without {listed(snapshot.path for snapshot in missing)}, which it "
                "cannot find. If their folder was moved, stop and resume with `dirpath` set to the new place."
            )
        return series

    def _current(self) -> Series | None:
        """The run's files, including those that worker processes have written."""
        if state := self._worker_results.collect():
            self._load(state)
        return self._series

    def _load(self, state: dict[str, Any]) -> None:
        check_format(state, f"The {type(self).__name__}'s state")
        self._series, self._progress = Series.from_state(state["series"]), state["progress"]

    def _continue_from(self, predecessor: Self) -> None:
        if self._current() is None:
            self._take_run(predecessor)

    def _take_run(self, predecessor: Self) -> None:
        self._series, self._progress = predecessor._current(), predecessor._progress

    def _forget_run(self) -> None:
        self._series, self._progress = None, {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._current()
        self._stage, self._is_resuming = stage, False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The Tuner restores a checkpoint too, which may bring back an earlier run's files.
        resumes_from_the_start = self._is_resuming and self._series and not self._series.snapshots
        if not self._steps_done(trainer) and not resumes_from_the_start:
            self._forget_run()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if series := self._series:
            on_rank_zero(trainer, series.writer.close)  # No rank may go on to read a file that is still being written.

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if series := self._series:
            copy_to_other_machines(trainer, series.folder, [snapshot.path for snapshot in series.snapshots])

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stage = None
        try:
            if self._series:
                self._series.writer.close()
        except (OSError, RuntimeError) as error:
            # Raising would hide the first exception, and stop the checkpoint that follows.
            rank_zero_warn(str(error))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stage = None
        if stage == "fit" and self._series:
            self._worker_results.send(trainer, self.state_dict)

    def state_dict(self) -> dict[str, Any]:
        series = self._current()
        return {"format": FORMAT, "series": series.state(), "progress": copy.deepcopy(self._progress)} if series else {}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._stage == "fit":
            self._forget_run()  # `load_state_dict` follows only if the checkpoint has a run of ours.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # `trainer.test(ckpt_path="best")` restores callbacks too, and must not turn the run back.
        if self._current() is None or self._stage in ("fit", None):
            self._is_resuming = True
            if state_dict:
                self._load(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        if series := self._current():
            series.writer.wait()
        return dict(vars(self))
