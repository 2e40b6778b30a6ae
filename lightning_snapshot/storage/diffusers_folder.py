"""The folders that diffusers' `save_pretrained` writes, for a model and for an `EMAModel`."""

import json
from typing import Any

from lightning_snapshot.base.names import listed
from lightning_snapshot.storage import files

_CONFIG, _INDEX, _SUFFIX = "config.json", ".index.json", "_ema"


def average_in(folder: str, name: str | None) -> str | None:
    """The folder of an `EMAModel`: `folder` itself, or one in it, as in the checkpoints of diffusers' examples."""
    if updates_in(folder) is not None:
        return folder
    inside = [each for each in files.names_in(folder) if each.endswith(_SUFFIX) or each == name]
    found = [each for each in inside if updates_in(f"{folder}/{each}") is not None]
    if len(found) > 1 and name not in found:
        raise ValueError(f"{folder} holds several averages. Choose `name` from {listed(map(repr, sorted(found)))}.")
    return f"{folder}/{name if name in found else found[0]}" if found else None


def raw_beside(average: str) -> str | None:
    """The folder of the model that was averaged, which is ``unet`` for ``unet_ema``."""
    folder = average.removesuffix(_SUFFIX)
    return folder if folder != average and has_a_model(folder) else None


def has_a_model(folder: str) -> bool:
    """Whether `save_pretrained` wrote this folder."""
    names = files.names_in(folder)
    return _CONFIG in names and any(name.endswith((".safetensors", ".bin", _INDEX)) for name in names)


def updates_in(folder: str) -> int | None:
    """How many updates the `EMAModel` in this folder had made, or ``None`` if it holds none."""
    config = _json(f"{folder}/{_CONFIG}") if has_a_model(folder) else {}
    return int(config["optimization_step"]) if {"decay", "optimization_step"} <= config.keys() else None


def weights_in(folder: str, *, weights_only: bool) -> dict[str, Any]:
    """The state dict, from one file or from the parts that an index lists."""
    names = files.names_in(folder)
    if indexes := [name for name in names if name.endswith(_INDEX)]:
        parts = sorted({part for index in indexes for part in _json(f"{folder}/{index}")["weight_map"].values()})
    else:
        parts = [name for name in names if name.endswith(".safetensors")] or [n for n in names if n.endswith(".bin")]
    if len(indexes or parts) != 1:
        raise ValueError(
            f"{folder} must hold one set of weights, and has {listed(indexes or parts) or 'none'}. Give one file."
        )
    if missing := [part for part in parts if part not in names]:
        raise FileNotFoundError(f"{folder} lacks {listed(missing)}. Restore what is missing.")
    return {**files.read(f"{folder}/{part}", weights_only=weights_only) for part in parts}


def _json(path: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.read_bytes(path)))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}). Restore it from a copy.") from error
