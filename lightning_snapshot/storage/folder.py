"""A folder of a run's files: their names, and which of them belong to its newest run."""

import itertools
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from lightning_snapshot.base.names import listed
from lightning_snapshot.storage import files
from lightning_snapshot.storage.snapshot import Snapshot, header_of

_NAME = re.compile(r"(cycle|save)(\d+)-step(\d+)-([0-9a-f]{8})-(\d+)\.ckpt")


class RunFile(NamedTuple):
    """What a file's name says.

    Attributes:
        serial: Counts the writes to a folder across resumes, so that no name is used twice.
        run: The run's random ID.
        label: ``"cycle"`` or ``"save"``.
    """

    serial: int
    run: str
    label: str
    snapshot: Snapshot

    @classmethod
    def at(cls, path: str) -> RunFile | None:
        """Parse the name of the file at `path`. Returns ``None`` if this package does not name files so."""
        match = _NAME.fullmatch(name_of(path))
        return cls(int(match[5]), match[4], match[1], Snapshot(int(match[2]), int(match[3]), path)) if match else None

    def header(self, *, weights_only: bool = True) -> dict[str, Any]:
        """The file's header."""
        return header_of(files.read(self.snapshot.path, verify=False, weights_only=weights_only), self.snapshot.path)

    def lineage(self, header: Mapping[str, Any]) -> list[Snapshot]:
        """The snapshots that this file's `header` says it follows, even if they are gone, and then its own."""
        folder = self.snapshot.path.rpartition("/")[0]
        return [file.snapshot for file in (*files_in(folder, header["follows"]), self)]


def name_of(path: str) -> str:
    """The last part of a path."""
    return path.rpartition("/")[2]


def files_in(folder: str, names: Iterable[str] | None = None) -> list[RunFile]:
    """The files of all runs in a folder, or those with these names, in the order in which they were written."""
    paths = (f"{folder}/{name}" for name in (files.names_in(folder) if names is None else names))
    return sorted(filter(None, map(RunFile.at, paths)), key=lambda file: file.serial)


def newest_of_each_run(found: Iterable[RunFile]) -> dict[str, RunFile]:
    """By run, the file that was written last."""
    return {file.run: file for file in found}


def is_finished(header: Mapping[str, Any]) -> bool:
    """Whether this is the last file that its run planned. 0.1.0 did not say, so its runs are taken to be finished."""
    return bool(header.get("finished", True))


def lineage(folder: files.PathLike, *, weights_only: bool = True) -> list[Snapshot]:
    """A folder's snapshots, oldest first: the last file written and those before it, even if they are gone."""
    location = files.locate(folder)
    found = files_in(location)
    if not found:
        raise FileNotFoundError(
            f"{location} holds no snapshots. Give the folder that the callback wrote to, or a list of files."
        )
    others, newest = newest_of_each_run(found), found[-1]
    header = others.pop(newest.run).header(weights_only=weights_only)
    if any(run not in header.get("beside", ()) or is_finished(file.header()) for run, file in others.items()):
        runs = listed(sorted([newest.run, *others]))
        raise ValueError(f"{location} mixes the runs {runs}. Give a list of the files that you mean.")
    if header.get("finished") is False:
        warnings.warn(
            f"The run in {location} is unfinished: its files end at {newest.label} {newest.snapshot.cycle}. It is "
            "still going, it was stopped, or the folder was copied in part.",
            stacklevel=2,
        )
    return newest.lineage(header)


def read_folder(folder: files.PathLike, last: int | None = None, *, weights_only: bool = True) -> list[Snapshot]:
    """The `last` newest files of a folder's `lineage`, by default all, which must be there."""
    return require(lineage(folder, weights_only=weights_only)[-(last or 0) :])


def require(snapshots: list[Snapshot]) -> list[Snapshot]:
    """Return `snapshots`, which are in one folder, or raise if a file is missing."""
    folder = snapshots[0].path.rpartition("/")[0]
    present = set(files.names_in(folder))
    if missing := [name for snapshot in snapshots if (name := name_of(snapshot.path)) not in present]:
        raise FileNotFoundError(
            f"{folder} lacks {listed(missing)}. Restore what is missing, or give a list of the files that you mean."
        )
    return snapshots


def claim_folder(parent: str, name: str) -> str:
    """Create a folder in `parent` that no other run has: ``name``, or else ``name-2`` and so on."""
    for number in itertools.count(1):
        folder = f"{files.locate(parent)}/{name}" + (f"-{number}" if number > 1 else "")
        if not files.exists(folder):
            try:
                files.make_folder(folder, exist_ok=False)
            except FileExistsError:  # Another run has just created it.
                continue
            break
    return folder
