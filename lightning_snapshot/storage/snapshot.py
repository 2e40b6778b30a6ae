"""The snapshot file: a weights-only Lightning checkpoint with a header of ours."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_snapshot.base.names import listed
from lightning_snapshot.base.tensors import identity
from lightning_snapshot.storage import files
from lightning_snapshot.storage.formats import HEADER, check_format

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


@dataclass(frozen=True)
class Snapshot:
    """The weights at the end of one cycle.

    Attributes:
        cycle: The cycle, from 1.
        step: The number of steps done.
        path: The file, as a local path or a URL.

    Example:
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lightning import Trainer
        >>> from lightning_snapshot import SnapshotEnsembleCallback
        >>> cycles = SnapshotEnsembleCallback(n_cycles=2)
        >>> Trainer(max_steps=8, callbacks=[cycles], barebones=True).fit(BoringModel())
        >>> newest = cycles.snapshots[-1]
        >>> newest.cycle, newest.step, list(newest.state_dict())
        (2, 8, ['layer.weight', 'layer.bias'])
    """

    cycle: int
    step: int
    path: str

    def state_dict(self, *, weights_only: bool = True) -> dict[str, Any]:
        """The weights, read from the file onto the CPU. With ``save_frozen=False``, the frozen ones are missing."""
        contents = files.read(self.path, weights_only=weights_only)
        header_of(contents, self.path)
        return copied_state(contents["state_dict"])


def copied_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a state dict, with its ties and module versions, that does not depend on a memory-mapped file."""
    keys = {key: identity(value) if isinstance(value, Tensor) else id(value) for key, value in state.items()}
    originals = {keys[key]: value for key, value in state.items()}
    copies = {
        tie: each.detach().clone() if isinstance(each, Tensor) else copy.deepcopy(each)
        for tie, each in originals.items()
    }
    result = OrderedDict((key, copies[tie]) for key, tie in keys.items())
    vars(result).update(getattr(state, "__dict__", {}))
    return result


def header_of(contents: Mapping[str, Any], path: object) -> dict[str, Any]:
    """A file's header, which is empty if another tool wrote the file."""
    header: dict[str, Any] = contents.get(HEADER, {})
    if header:
        check_format(header, path)
    return header


def plain(value: Any) -> Any:
    """`value` as data that loads with ``weights_only=True``, in plain containers.

    Raises:
        TypeError: If it is, or holds, any other object.
    """
    if isinstance(value, torch.Tensor) or type(value) in _PLAIN:
        return value
    if isinstance(value, np.generic):
        return plain(value.item())
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(plain, value))
    if type(value).__name__ == "ListConfig":  # Hydra's lists; its dicts are mappings.
        return list(map(plain, value))
    raise TypeError(type(value).__name__)


def split_plain(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The entries that are plain data, and the names of the others."""
    kept, others = {}, []
    for name, value in values.items():
        try:
            kept[name] = value if type(value) is Tensor else plain(value)
        except TypeError:
            others.append(name)
    return kept, others


def plain_state_dict(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict that loads with ``weights_only=True``, with the module versions that torch attaches to it."""
    kept, others = split_plain(state)
    if others:
        raise TypeError(
            f"The model's state holds objects at {listed(others)}, so its files could not be loaded safely. "
            "Make `get_extra_state` return only tensors, numbers, strings, lists and dicts."
        )
    result: Any = type(state)(kept)  # type: ignore[call-arg]
    if hasattr(state, "__dict__"):
        vars(result).update(vars(state))
    return result  # type: ignore[no-any-return]
