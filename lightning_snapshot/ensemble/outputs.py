"""Merging the members' outputs, whatever their structure, into one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from lightning_snapshot.base.arguments import invalid
from lightning_snapshot.base.names import listed
from lightning_snapshot.base.private import assert_async
from lightning_snapshot.base.structure import Path, children, rebuild, replaced, tensors_in
from lightning_snapshot.base.tensors import is_fractional, wide
from lightning_snapshot.ensemble import averaging

type Method = Literal["mean", "softmax", "sigmoid", "median", "gaussian"]
type Rule = Method | Callable[[Any], Any] | None
type Average = Method | Callable[[Any], Any] | Mapping[str | int, Rule]
_METHODS = get_args(Method.__value__)
_ELEMENTWISE = {"mean": averaging.mean, "sigmoid": averaging.sigmoid, "median": averaging.median}
_NAME_A_TARGET = "Set `target` to the submodule whose output can be averaged."


def _where(path: Path) -> str:
    return "output" + "".join(f"[{key!r}]" for key in path)


def _is_named(path: Path, word: str) -> bool:
    return any(word in str(key).lower().split("_") for key in path)


def prediction_path(output: Any) -> Path:
    """Where an output has its prediction: under ``logits``, or else in its first floating-point tensor but a loss."""
    tensors = tensors_in(output)
    paths = [path for path, tensor in tensors.items() if is_fractional(tensor) and not _is_named(path, "loss")]
    if not paths:
        raise ValueError("The model's output holds no floating-point prediction.")
    return min(paths, key=lambda path: (not _is_named(path, "logits"), tensors[path].ndim == 0))


def _zip(outputs: Sequence[Any], path: Path) -> dict[Any, list[Any]] | None:
    """Each item of the members' containers, or ``None`` if they are leaves."""
    items = [children(output) for output in outputs]
    if len({None if item is None else frozenset(item) for item in items}) > 1:
        raise ValueError(f"The members' {_where(path)} differ in structure. {_NAME_A_TARGET}")
    return None if items[0] is None else {key: [item[key] for item in items if item] for key in items[0]}


def _stack(tensors: Sequence[Tensor], path: Path) -> Tensor:
    try:
        return torch.stack(list(tensors))
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"The members' {_where(path)} cannot be paired ({error}). {_NAME_A_TARGET}") from error


def stack(outputs: Sequence[Any], path: Path = ()) -> Any:
    """One structure with each tensor stacked. Other leaves are kept if they are plain and equal, else ``None``."""
    first = outputs[-1]
    if isinstance(first, Tensor):
        return _stack(outputs, path)
    if (items := _zip(outputs, path)) is not None:
        return rebuild(first, {key: stack(values, (*path, key)) for key, values in items.items()})
    return first if isinstance(first, str | int | float) and all(output == first for output in outputs) else None


class Merger:
    """The user's rules for averaging, applied to whole outputs.

    Attributes:
        temperature: What the averaged prediction is divided by.
    """

    def __init__(
        self, average: Average, shares: averaging.Shares, class_dim: int | None, loss_fn: Callable[..., Any] | None
    ) -> None:
        rules = average.values() if isinstance(average, Mapping) else [average or "none"]
        if not all(rule is None or callable(rule) or rule in _METHODS for rule in rules):
            raise invalid(
                "average", average, f"one of {listed(map(repr, _METHODS))}, a callable, or a mapping to those"
            )
        if loss_fn is not None and not callable(loss_fn):
            raise invalid("loss_fn", loss_fn, "a function of the averaged output and the inputs")
        self.average, self.shares, self.class_dim, self._loss_fn = average, shares, class_dim, loss_fn
        self.temperature = 1.0

    def __call__(self, outputs: Sequence[Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """The ensemble's output. The inputs are for `loss_fn`."""
        first, average = outputs[-1], self.average
        if isinstance(first, Tensor) and isinstance(average, str) and self.temperature == 1 and average != "gaussian":
            return self._merge_tensors(outputs, (), average)
        if callable(average):
            return average(stack(outputs))
        rules = self._rules_for(first)
        loss = self._loss_to_recompute(first, rules)
        merged = self._merge(outputs, (), "mean", rules if loss is None else {**rules, loss: None})
        if self.temperature != 1:
            merged = self._tempered(merged, rules)
        if loss is not None and self._loss_fn:
            merged = replaced(merged, loss, self._loss_fn(merged, *args, **kwargs))
        return merged

    def _rules_for(self, output: Any) -> dict[Path, Rule]:
        """The rule for each part of `output` that has one. What lies inside a part inherits it."""
        paths = _paths(output)
        if not isinstance(self.average, Mapping):
            logits = [path for path in paths if _is_named(path, "logits")]
            only_logits = logits and self.average in ("softmax", "sigmoid")
            return dict.fromkeys(logits if only_logits else [()], self.average)
        rules: dict[Path, Rule] = {}
        for key, rule in self.average.items():
            exact = [path for path in paths if ".".join(map(str, path)) == str(key)]
            named = exact or [path for path in paths if path[-1] == key and isinstance(key, str)]
            if not named and not (isinstance(key, str) and (hasattr(output, key) or _is_named((key,), "loss"))):
                known = listed((".".join(map(str, path)) for path in paths), 12) or "none, as it is one tensor"
                raise ValueError(f"`average` names {key!r}, which is not in the output. Its keys are: {known}.")
            rules |= dict.fromkeys(named, rule)
        return rules

    def _loss_to_recompute(self, output: Any, rules: Mapping[Path, Rule]) -> Path | None:
        tensors = {path: tensor for path, tensor in tensors_in(output).items() if path and is_fractional(tensor)}
        has_others = any(tensor.ndim for tensor in tensors.values())
        losses = [
            path
            for path, tensor in tensors.items()
            if _is_named(path, "loss") or (has_others and tensor.ndim == 0 and isinstance(path[-1], int))
            if not (isinstance(self.average, Mapping) and any(path[:n] in rules for n in range(1, len(path) + 1)))
        ]
        if len(losses) > (1 if self._loss_fn else 0):
            raise ValueError(
                f"`forward` returns a loss at {listed(map(_where, losses))}, and the members' mean loss is not "
                "the ensemble's loss. Give `loss_fn=lambda output, *args, **kwargs: ...` to recompute one, or name "
                f'each in the mapping: `average={{{".".join(map(str, losses[0]))!r}: "mean"}}`, or None to drop it.'
            )
        return losses[0] if losses else None

    def _merge(self, outputs: Sequence[Any], path: Path, inherited: Rule, rules: Mapping[Path, Rule]) -> Any:
        rule, first = rules.get(path, inherited), outputs[-1]
        if rule is None:
            return None
        if callable(rule):
            return rule(stack(outputs, path))
        if rule == "gaussian":
            return self._merge_gaussian(outputs, path, rules)
        if isinstance(first, Tensor):
            return self._merge_tensors(outputs, path, rule)
        if (items := _zip(outputs, path)) is not None:
            return rebuild(
                first, {key: self._merge(values, (*path, key), rule, rules) for key, values in items.items()}
            )
        if isinstance(first, float | int):
            value = self._merge_tensors([torch.tensor(x, dtype=_number_type(first)) for x in outputs], path, "mean")
            return type(first)(value.item())
        return stack(outputs, path)

    def _merge_tensors(self, tensors: Sequence[Tensor], path: Path, method: str) -> Tensor:
        stacked = _stack(tensors, path)
        dtype = stacked.dtype
        if dtype is not torch.float32:
            if not is_fractional(stacked):
                return _agreed(stacked, path)
            stacked = stacked.to(wide(dtype))
        if method == "softmax":
            merged = averaging.softmax(
                stacked, self.shares, averaging.class_dimension(tensors[0].shape, self.class_dim)
            )
        else:
            merged = _ELEMENTWISE[method](stacked, self.shares)
        return merged if merged.dtype is dtype else narrowed(merged, dtype)

    def _merge_gaussian(self, outputs: Sequence[Any], path: Path, rules: Mapping[Path, Rule]) -> Any:
        merged = self._merge(outputs, path, "mean", {inner: rule for inner, rule in rules.items() if inner != path})
        stacked = tensors_in(stack(outputs, path))
        pair = gaussian_pair({key: stacked[key] for key in tensors_in(merged)})
        means, variances = (stacked[key].to(wide(stacked[key].dtype)) for key in pair)
        variance = averaging.gaussian(means, variances, self.shares)[1]
        return replaced(merged, pair[1], narrowed(variance, stacked[pair[1]].dtype))

    def _tempered(self, merged: Any, rules: Mapping[Path, Rule]) -> Any:
        path = prediction_path(merged)
        logits = tensors_in(merged)[path] / self.temperature
        if rules.get(path, rules.get(())) == "softmax":
            logits = logits.log_softmax(averaging.class_dimension(logits.shape, self.class_dim))
        return replaced(merged, path, logits)


def narrowed(merged: Tensor, dtype: torch.dtype) -> Tensor:
    """A sum, back in the dtype that the model's next layer needs. Under autocast any layer takes float32."""
    device = merged.device.type
    return merged if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device) else merged.to(dtype)


def gaussian_pair(tensors: Mapping[Path, Tensor]) -> tuple[Path, Path]:
    """Which of an output's tensors are the mean and the variance."""
    paths = [path for path, tensor in tensors.items() if is_fractional(tensor)]
    paths.sort(key=lambda path: _is_named(path, "var") or _is_named(path, "variance"))
    other_spread = any(_is_named(path, word) for path in paths for word in ("log", "logvar", "std", "sigma", "scale"))
    if len(paths) != 2 or other_spread or (not torch.compiler.is_compiling() and (tensors[paths[1]] < 0).any()):
        raise ValueError(
            '"gaussian" needs a (mean, variance) pair of tensors with no negative variance, and the model returns '
            f"{listed(map(_where, paths))}. For a log-variance or a deviation, pass a callable that converts it."
        )
    return paths[0], paths[1]


def _paths(node: Any, path: Path = ()) -> list[Path]:
    return [
        found for key, item in (children(node) or {}).items() for found in ((*path, key), *_paths(item, (*path, key)))
    ]


def _number_type(value: float) -> torch.dtype:
    return torch.float64 if isinstance(value, float) else torch.int64


def _agreed(stacked: Tensor, path: Path) -> Tensor:
    agree = (stacked == stacked[-1]).all()
    if torch.compiler.is_compiling():
        assert_async(agree, "The members disagree on an integer output.")
    elif not agree:
        raise ValueError(
            f"The members' {_where(path)} is {stacked.dtype} and they disagree on it, so it has no average. "
            f"{_NAME_A_TARGET} Or give its key a callable in `average`."
        )
    return stacked[-1]
