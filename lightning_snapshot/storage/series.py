"""The files that one run has written, and the writing of the next."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lightning_snapshot.storage import files
from lightning_snapshot.storage.folder import files_in, is_finished, name_of, newest_of_each_run
from lightning_snapshot.storage.formats import FORMAT, HEADER
from lightning_snapshot.storage.snapshot import Snapshot
from lightning_snapshot.storage.writer import Writer


class Series:
    """One run's files.

    Attributes:
        run: The run's random ID.
        folder: Where new files go.
        label: ``"cycle"`` or ``"save"``, with which each file's name starts.
        beside: The unfinished runs whose files were in the folder when this one came to it.
    """

    def __init__(self, run: str, folder: str, label: str, snapshots: list[Snapshot], serial: int = 0) -> None:
        self.run, self.folder, self.label, self.beside = run, folder, label, list[str]()
        self._snapshots, self._serial = snapshots, serial
        self.writer = Writer()

    @classmethod
    def new(cls, folder: str, label: str) -> Series:
        """A run with no files yet."""
        return cls(uuid.uuid4().hex[:8], folder, label, [])

    @property
    def snapshots(self) -> list[Snapshot]:
        """The whole files, oldest first. This waits for a write in flight."""
        self.writer.wait()
        return list(self._snapshots)

    def is_in(self, folder: str) -> bool:
        """Whether `folder` is a copy of this run's, or is where that has been moved to."""
        found = [name_of(file.snapshot.path) for file in files_in(folder) if file.run == self.run]
        newest = [name_of(snapshot.path) for snapshot in self._snapshots[-1:]]
        return bool(found) and (not files.exists(self.folder) or set(newest) <= set(found))

    def has_finished_after(self, step: int) -> bool:
        """Whether the folder has this run's last planned file, from after `step`."""
        newest = newest_of_each_run(files_in(self.folder)).get(self.run)
        return newest is not None and newest.snapshot.step > step and is_finished(newest.header())

    def look_in(self, folder: str) -> None:
        """Make `folder` the run's folder, and use its copies of the earlier files where it has them."""
        found = files_in(folder)
        here = {name_of(file.snapshot.path): file.snapshot for file in found}
        self._snapshots = [here.get(name_of(snapshot.path), snapshot) for snapshot in self._snapshots]
        self.folder = folder

    def open(self, folder: str) -> list[Snapshot]:
        """Write to `folder` from now on, with copies of the earlier files there. Returns those that are gone."""
        found = files_in(folder)
        others = [file for run, file in newest_of_each_run(found).items() if run != self.run]
        if any(file.label != self.label or is_finished(file.header()) for file in others):
            raise FileExistsError(
                f"{folder} holds the files of another run, which has finished or is another callback's. Choose another "
                "`dirpath`, move those files away, or continue that run with `fit(ckpt_path=...)`."
            )
        files.make_folder(folder)
        for name in files.names_in(folder):
            if name.endswith(files.PARTIAL) and f"-{self.run}-" in name:
                files.remove(f"{folder}/{name}")
        self.beside = [file.run for file in others]
        self._serial = max([self._serial, *(file.serial for file in (*found, *files_in(self.folder)))])
        self.look_in(folder)
        missing = [snapshot for snapshot in self._snapshots if not files.exists(snapshot.path)]
        self._snapshots = [self._copied_to_folder(snapshot) for snapshot in self._snapshots if snapshot not in missing]
        return missing

    def add(
        self,
        number: int,
        step: int,
        contents: dict[str, Any] | None,
        *,
        finished: bool | None,
        keep_last: int | None = None,
        check: Callable[[dict[str, Any]], None] = lambda _: None,
        is_a_copy: bool = False,
    ) -> None:
        """Start writing the next file.

        Args:
            number: Its number. An earlier file of the same number leaves the series, and stays in the folder.
            step: The number of steps done.
            contents: What to write. Ranks that do not write give ``None``, and only keep count.
            finished: Whether it is the last that the run plans, or ``None`` if there is no plan.
            keep_last: How many files to keep.
            check: Called in the background with a copy of `contents`. If it raises, nothing is written or deleted.
            is_a_copy: Whether `contents` is such a copy already.
        """
        self._serial += 1
        name = f"{self.label}{number:03d}-step{step}-{self.run}-{self._serial}.ckpt"
        every = [
            *(each for each in self.snapshots if each.cycle != number),
            Snapshot(number, step, f"{self.folder}/{name}"),
        ]
        kept = every[-(keep_last or len(every)) :]
        if contents is None:
            self._snapshots = kept
            return

        def take_note() -> None:
            self._snapshots = kept
            for snapshot in every[: -len(kept)]:
                files.remove(snapshot.path)

        header = {"format": FORMAT, "run": self.run, self.label: number, "step": step, "serial": self._serial}
        header |= {"follows": [name_of(each.path) for each in kept[:-1]], "beside": self.beside, "finished": finished}
        contents = {**contents, HEADER: header | contents.get(HEADER, {})}
        self.writer.write(every[-1].path, contents, check, take_note, is_a_copy=is_a_copy)

    def state(self) -> dict[str, Any]:
        """The series as plain data. This waits for a write in flight, so that it lists only whole files."""
        snapshots = [(snapshot.cycle, snapshot.step, snapshot.path) for snapshot in self.snapshots]
        state = {"run": self.run, "folder": self.folder, "label": self.label, "files": snapshots}
        return state | {"serial": self._serial, "beside": list(self.beside)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Series:
        """The series that `state` describes."""
        snapshots = [Snapshot(*fields) for fields in state["files"]]
        series = cls(state["run"], state["folder"], state["label"], snapshots, state["serial"])
        series.beside = state.get("beside", [])
        return series

    def _copied_to_folder(self, snapshot: Snapshot) -> Snapshot:
        path = f"{self.folder}/{name_of(snapshot.path)}"
        if path != snapshot.path:
            files.copy(snapshot.path, path)
        return replace(snapshot, path=path)
