"""Recognising the parts of a model's output, and pairing them across members."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from lightning_snapshot.base.names import listed
from lightning_snapshot.base.structure import Path, children, rebuild, tensors_in
from lightning_snapshot.base.tensors import is_float_or_complex

NAME_A_TARGET = "Set `target` to the submodule whose output can be averaged."


def where(path: Path) -> str:
    """The name of a part of the output, such as ``output['logits']``, for an error message."""
    return "output" + "".join(f"[{key!r}]" for key in path)


def is_named(path: Path, *words: str) -> bool:
    """Whether a key on `path` contains one of these words, between underscores."""
    return bool(path) and not set(words).isdisjoint("_".join(map(str, path)).lower().split("_"))


def paths_in(node: Any, path: Path = ()) -> list[Path]:
    """The path of each container and leaf inside `node`."""
    items = (children(node) or {}).items()
    return [found for key, item in items for found in ((*path, key), *paths_in(item, (*path, key)))]


def find_prediction(output: Any) -> Path | None:
    """The path of the prediction: the tensor under ``logits``, or else the first floating-point one but a loss."""
    tensors = tensors_in(output)
    paths = [path for path, tensor in tensors.items() if is_float_or_complex(tensor) and not is_named(path, "loss")]
    if len(paths) > 1:
        return min(paths, key=lambda path: (not is_named(path, "logits"), tensors[path].ndim == 0))
    return paths[0] if paths else None


def prediction_path(output: Any) -> Path:
    """`find_prediction`, for an output that must have one."""
    if (path := find_prediction(output)) is None:
        raise ValueError(f"The model's output holds no floating-point prediction. {NAME_A_TARGET}")
    return path


def gaussian_pair(tensors: Mapping[Path, Tensor], *, checks_values: bool = True) -> tuple[Path, Path]:
    """The paths of the mean and of the variance. `checks_values` looks for a negative variance, which waits."""
    paths = [path for path, tensor in tensors.items() if is_float_or_complex(tensor)]
    paths.sort(key=lambda path: is_named(path, "var", "variance"))
    other_spread = any(is_named(path, "log", "logvar", "std", "sigma", "scale") for path in paths)
    checks_values = checks_values and not torch.compiler.is_compiling()
    if len(paths) != 2 or other_spread or (checks_values and (tensors[paths[1]] < 0).any()):
        raise ValueError(
            '"gaussian" needs a (mean, variance) pair of tensors with no negative variance, and the model returns '
            f"{listed(map(where, paths))}. For a log-variance or a deviation, pass a callable that converts it."
        )
    return paths[0], paths[1]


def boxes_among(items: Mapping[Any, Any]) -> list[Any]:
    """The keys of a container's boxes, if it holds detections: several boxes for an image, with scores or classes."""
    boxes = [key for key, item in items.items() if is_float_or_complex(item) and is_named((key,), *_BOXES)]
    others = [(key,) for key in items if key not in boxes]
    if any(is_named(key, "scores", "score", "conf", "confidence", "confidences", "labels") for key in others):
        return boxes
    return [key for key in boxes if items[key].ndim > 2 and any(is_named(other, "logits") for other in others)]


_BOXES = ("boxes", "bboxes", "box", "bbox", "xyxy", "xywh")


def items_like(output: Any, keys: Any, path: Path) -> dict[Any, Any]:
    """The items of one member's container, which must have the `keys` of the others'."""
    items = children(output)
    if items is None or len(items) != len(keys) or any(key not in keys for key in items):
        raise ValueError(f"The members' {where(path)} differ in structure. {NAME_A_TARGET}")
    return items


def stack(outputs: Sequence[Any], path: Path = ()) -> Any:
    """One structure with each tensor stacked.

    Distributions, and tensors of different shapes, come as a list. Other leaves are kept if they are plain and equal,
    and are ``None`` otherwise.
    """
    newest = outputs[-1]
    if isinstance(newest, Tensor):
        can_stack = all(isinstance(output, Tensor) and output.shape == newest.shape for output in outputs)
        return torch.stack(list(outputs)) if can_stack else list(outputs)
    if (keys := children(newest)) is not None:
        items = [items_like(output, keys, path) for output in outputs]
        return rebuild(newest, {key: stack([each[key] for each in items], (*path, key)) for key in keys})
    if isinstance(newest, Distribution):
        return list(outputs)
    return newest if isinstance(newest, str | int | float) and all(output == newest for output in outputs) else None


def cast_back(merged: Tensor, dtype: torch.dtype) -> Tensor:
    """An average, cast back to the dtype that the model's next layer needs. Under autocast any layer takes float32."""
    if merged.dtype is dtype:
        return merged
    device = merged.device.type
    return merged if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device) else merged.to(dtype)
