"""The folders that diffusers' `save_pretrained` writes, for a model and for an `EMAModel`."""

import json
from typing import Any

import torch
from torch import Tensor

from lightning_snapshot.base.names import listed
from lightning_snapshot.base.tensors import is_float_or_complex, same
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


def with_trained_buffers(average: dict[str, Any], raw: dict[str, Any] | None) -> dict[str, Any] | str:
    """The average as `EMAModel.copy_to` leaves the trained model, or the error message if that cannot be known.

    diffusers saves the averaged parameters in a newly built model, whose buffers have never trained. The file does not
    say which tensors are buffers, so their names and values have to tell.
    """
    if raw is None:
        if statistics := [key for key, value in average.items() if _is_a_statistic(key, value)]:
            return (
                f"diffusers did not save the trained values of {listed(statistics)}; put the model's own folder "
                f"beside it, under the same name without {_SUFFIX!r}"
            )
        return average
    result = dict(average)
    for key, value in average.items():
        trained = raw.get(key)
        if trained is None or key.endswith(("weight", "bias")) or same(value, trained):
            continue
        if _is_a_statistic(key, value) or value.shape != trained.shape or _is_untouched(value):
            result[key] = trained
        elif _are_unrelated(value, trained):
            return (
                f"its {key} is nothing like the model's, so it may be a buffer, whose values diffusers does not save; "
                "load it with `EMAModel.from_pretrained`, and `copy_to` the trained model's parameters"
            )
    return result


def _is_a_statistic(key: str, value: Tensor) -> bool:
    return key.rpartition(".")[2].startswith("running_") or (key.endswith("num_batches_tracked") and not value.ndim)


def _is_untouched(value: Tensor) -> bool:
    """Whether it cannot be the average of a parameter that has trained: it holds integers, only zeros or only ones."""
    return not is_float_or_complex(value) or not value.any() or bool((value == 1).all())


def _are_unrelated(first: Tensor, second: Tensor) -> bool:
    """An average stays near its parameter, while two random draws of more than a few values have no correlation."""
    values = torch.stack([first.flatten().float(), second.flatten().float()])
    return first.numel() >= 16 and bool(values.corrcoef()[0, 1] < 0.5)


def _json(path: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.read_bytes(path)))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}). Restore it from a copy.") from error
