"""The file that `SnapshotEnsembleModule.save` writes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_snapshot.storage import files
from lightning_snapshot.storage.formats import FORMAT, HEADER
from lightning_snapshot.storage.snapshot import header_of, plain_state_dict, split_plain


class SavedEnsemble(NamedTuple):
    """What the file holds.

    Attributes:
        members: Each member's state dict. A tensor that they share is stored once.
        settings: The arguments that are plain data, and the temperature.
        left_out: The names of the other arguments, such as functions.
    """

    members: list[dict[str, Any]]
    settings: dict[str, Any]
    left_out: list[str]


def write(path: files.PathLike, members: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> None:
    """Write a file that is whole or absent."""
    tensors = {id(value): value for state in members for value in state.values() if isinstance(value, Tensor)}
    on_host = {key: tensor.detach().cpu() for key, tensor in tensors.items()}
    states = [
        plain_state_dict({key: on_host.get(id(value), value) for key, value in state.items()}) for state in members
    ]
    kept, left_out = split_plain(settings)
    contents = {HEADER: {"format": FORMAT, "ensemble": kept, "left_out": left_out}, "members": states}
    files.write_whole(files.locate(path), partial(torch.save, contents))


def saved_in(contents: Mapping[str, Any], path: object) -> SavedEnsemble | None:
    """The ensemble in a file's contents, or ``None`` if `save` did not write the file."""
    header = header_of(contents, path)
    return SavedEnsemble(contents["members"], header["ensemble"], header["left_out"]) if "ensemble" in header else None


def read(path: files.PathLike, *, weights_only: bool) -> SavedEnsemble:
    """Read a file that `save` wrote."""
    if saved := saved_in(files.read(path, weights_only=weights_only), path):
        return saved
    raise ValueError(f"{path} was not written by `save`. Give snapshots to `SnapshotEnsembleModule(model, snapshots)`.")
