"""A folder of one run's files: their names, their lineage, and adding to them."""

import itertools
import re
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_snapshot.base.names import listed
from lightning_snapshot.storage import files
from lightning_snapshot.storage.formats import FORMAT, HEADER
from lightning_snapshot.storage.snapshot import Snapshot, header_of
from lightning_snapshot.storage.writer import Writer

_NAME = re.compile(r"(?:cycle|save)(\d+)-step(\d+)-([0-9a-f]{8})-(\d+)\.ckpt")


class _File(NamedTuple):
    serial: int  # Counts a run's writes across resumes, so no name is used twice.
    run: str
    snapshot: Snapshot


def _files_in(folder: str) -> list[_File]:
    matches = filter(None, map(_NAME.fullmatch, files.names_in(folder)))
    found = [_File(int(m[4]), m[3], Snapshot(int(m[1]), int(m[2]), f"{folder}/{m[0]}")) for m in matches]
    return sorted(found, key=lambda file: file.serial)


def _name(snapshot: Snapshot) -> str:
    return snapshot.path.rpartition("/")[2]


def read_folder(folder: files.PathLike) -> list[Snapshot]:
    """The files of a folder's newest lineage, oldest first: the last one written, and those that it follows from."""
    location = files.locate(folder)
    found = _files_in(location)
    if not found:
        raise FileNotFoundError(
            f"{location} holds no snapshots. Give the folder that the callback wrote to, or a list of files."
        )
    if len(runs := {file.run for file in found}) > 1:
        raise ValueError(f"{location} mixes the runs {listed(sorted(runs))}. Give a list of the files that you mean.")
    newest = found[-1].snapshot
    earlier = header_of(files.read(newest.path, verify=False), newest.path)["follows"]
    return [file.snapshot for file in found if _name(file.snapshot) in earlier] + [newest]


def claim_folder(parent: str, name: str) -> str:
    """Create a folder in `parent` that no other run has: ``name``, or else ``name-2`` and so on."""
    for number in itertools.count(1):
        folder = f"{files.locate(parent)}/{name}" + f"-{number}" * (number > 1)
        if not files.exists(folder):
            try:
                files.make_folder(folder, exist_ok=False)
            except FileExistsError:  # A run beside this one was quicker.
                continue
            break
    return folder


class Series:
    """The files that one run has written, and the writing of the next.

    Attributes:
        run: What tells this run's files from any other's.
        folder: Where new files go.
        label: What the number in a file's name counts.
    """

    def __init__(self, run: str, folder: str, label: str, snapshots: list[Snapshot], serial: int = 0) -> None:
        self.run, self.folder, self.label = run, folder, label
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

    def open(self, folder: str) -> None:
        """Write to `folder` from now on, and look for the earlier files there if it has been moved."""
        found = _files_in(folder)
        if any(file.run != self.run for file in found):
            raise FileExistsError(
                f"{folder} holds the files of another run. Choose another `dirpath`, move those files away, "
                "or continue that run with `fit(ckpt_path=...)`."
            )
        files.make_folder(folder)
        for name in files.names_in(folder):
            if name.endswith(files.PARTIAL) and f"-{self.run}-" in name:
                files.remove(f"{folder}/{name}")
        here = {_name(file.snapshot): file.snapshot for file in found}
        self._snapshots = [here.get(_name(snapshot), snapshot) for snapshot in self._snapshots]
        self.folder, self._serial = folder, max([self._serial, *(file.serial for file in found)])

    def forget_missing(self) -> list[Snapshot]:
        """Drop, and return, the files that are gone."""
        missing = [snapshot for snapshot in self._snapshots if not files.exists(snapshot.path)]
        self._snapshots = [snapshot for snapshot in self._snapshots if snapshot not in missing]
        return missing

    def add(self, number: int, step: int, contents: dict[str, Any] | None, keep_last: int | None = None) -> None:
        """Start writing the next file. Ranks that do not write give no `contents`, and only keep count."""
        self._serial += 1
        name = f"{self.label}{number:03d}-step{step}-{self.run}-{self._serial}.ckpt"
        every = [*self.snapshots, Snapshot(number, step, f"{self.folder}/{name}")]
        kept = every[-(keep_last or len(every)) :]
        if contents is None:
            self._snapshots = kept
            return

        def take_note() -> None:
            self._snapshots = kept
            for snapshot in every[: -len(kept)]:
                files.remove(snapshot.path)

        header = {"format": FORMAT, "run": self.run, self.label: number, "step": step, "serial": self._serial}
        header["follows"] = [_name(snapshot) for snapshot in kept[:-1]]
        self.writer.write(every[-1].path, {**contents, HEADER: header | contents.get(HEADER, {})}, take_note)

    def state(self) -> dict[str, Any]:
        """Plain data that names only whole files."""
        snapshots = [(snapshot.cycle, snapshot.step, snapshot.path) for snapshot in self.snapshots]
        return {"run": self.run, "folder": self.folder, "label": self.label, "files": snapshots, "serial": self._serial}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Series:
        """The inverse of `state`."""
        snapshots = [Snapshot(*fields) for fields in state["files"]]
        return cls(state["run"], state["folder"], state["label"], snapshots, state["serial"])
