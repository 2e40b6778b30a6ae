"""The many ways to name a set of snapshots, and reading them one at a time."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from lightning_snapshot.base.arguments import flag, invalid, optional_count
from lightning_snapshot.storage import files
from lightning_snapshot.storage.folder import read_folder
from lightning_snapshot.storage.importers import main_weights
from lightning_snapshot.storage.snapshot import Snapshot, header_of

type Source = File | Loaded | Snapshot | files.PathLike | Mapping[str, Any]
type Sources = files.PathLike | Iterable[Source]


class File(NamedTuple):
    """A file that has not been read yet, and whether to refuse it if it could run code as it loads."""

    path: str
    weights_only: bool


class Loaded(NamedTuple):
    """One set of weights.

    Attributes:
        label: Its name in error messages.
        state: The state dict. Its tensors are the caller's, or are mapped from the file.
        frozen: The dtype and fingerprint of each parameter that the file leaves out.
        checkpoint: All that the file holds.
    """

    label: str
    state: Mapping[str, Any]
    frozen: Mapping[str, tuple[Any, int]]
    checkpoint: Mapping[str, Any]

    def title(self, index: int) -> str:
        """Its name in an error about several snapshots, numbered from 1 as in a comparison."""
        return f"snapshot {index + 1} from {self.label}"


def resolve(snapshots: Sources, last: int | None = None, *, weights_only: bool = True) -> list[Source]:
    """The `last` newest of the snapshots, oldest first, not yet read."""
    sources: list[Source]
    last, weights_only = optional_count("last", last), flag("weights_only", weights_only)
    if isinstance(snapshots, str | os.PathLike):
        if not files.exists(files.locate(snapshots)):
            raise FileNotFoundError(f"{snapshots} does not exist. If the folder was moved, use the new path.")
        sources = (
            [*read_folder(snapshots, last, weights_only=weights_only)] if files.is_folder(snapshots) else [snapshots]
        )
    elif isinstance(snapshots, Iterable) and not isinstance(snapshots, Mapping | set | frozenset):
        sources = list(snapshots)
    else:
        raise invalid(
            "snapshots", type(snapshots), "a callback's `.snapshots`, a folder, or a list of files or state dicts"
        )
    if not sources:
        raise ValueError("`snapshots` is empty. Read a callback's `.snapshots` after `fit`, once a cycle has finished.")
    if last and last > len(sources):
        raise invalid("last", last, f"at most the number of snapshots, {len(sources)}")
    paths = (each.path if isinstance(each, Snapshot) else each for each in sources[-(last or 0) :])
    return [File(str(each), weights_only) if isinstance(each, str | os.PathLike) else each for each in paths]


def load(source: Source, index: int) -> Loaded:
    """Read what `resolve` gave at position `index`."""
    if isinstance(source, Loaded):
        return source
    if isinstance(source, Mapping):
        label, contents = f"snapshots[{index}]", source
    elif isinstance(source, File):
        label, contents = source.path, files.read(source.path, weights_only=source.weights_only)
    else:
        raise invalid(f"snapshots[{index}]", type(source), "a Snapshot, a path or a state dict")
    header, state = header_of(contents, label), main_weights(contents)
    if "ensemble" in header:
        raise ValueError(f"{label} holds a whole ensemble. Read it with `SnapshotEnsembleModule.load`.")
    if state is None or "save" in header:
        raise ValueError(f"{label} holds no state dict. Read it with `load_weights` or `reconstruct_ema` first.")
    return Loaded(label, state, header.get("frozen", {}), contents)
