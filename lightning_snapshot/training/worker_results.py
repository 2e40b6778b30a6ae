"""Passing a callback's results from a spawned or forked worker to the process that called `fit`."""

import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer


class WorkerResults:
    """Passes results through a private folder. It is named before any worker starts, as the parent gets no hook."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.gettempdir(), f"lightning-snapshot-{uuid.uuid4().hex}")
        self._owner = os.getpid()
        self._collected_by_worker = False
        weakref.finalize(self, _remove, self._folder, self._owner)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker's copy must know the folder. Any other copy belongs to another callback.
        return (object.__new__, (WorkerResults,), vars(self)) if get_spawning_popen() else (WorkerResults, ())

    def folder(self) -> Path:
        """The folder, which lasts as long as the callback."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        return self._folder

    def send(self, trainer: Trainer, results: Callable[[], dict[str, Any]]) -> None:
        """In a worker, leave `results()` for the parent. Every rank computes them, as that may be collective."""
        if os.getpid() != self._owner:
            state = results()
            if trainer.local_rank == 0:
                torch.save(state, self.folder() / "results")

    def collect(self) -> dict[str, Any] | None:
        """A worker's results, returned only once. A later forked worker gets them too if the parent has not yet."""
        file = self._folder / "results"
        if self._collected_by_worker:
            return None
        self._collected_by_worker = os.getpid() != self._owner
        if not file.exists():
            return None
        state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
        if not self._collected_by_worker:
            file.unlink()
        return state


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
