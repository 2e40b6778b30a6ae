"""Merging the members' outputs, whatever their structure, by the user's rules."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.distributions import Distribution

from lightning_snapshot.base.arguments import invalid
from lightning_snapshot.base.names import listed
from lightning_snapshot.base.structure import Path, children, replaced, tensors_in
from lightning_snapshot.base.tensors import is_float_or_complex
from lightning_snapshot.ensemble import averaging, caches, sums
from lightning_snapshot.ensemble.carried import Carried, Origin, as_mean
from lightning_snapshot.ensemble.inputs import Inputs
from lightning_snapshot.ensemble.mixture import mixture
from lightning_snapshot.ensemble.outputs import (
    boxes_among,
    find_prediction,
    is_named,
    paths_in,
    prediction_path,
    stack,
    where,
)

type Method = Literal["mean", "softmax", "sigmoid", "median", "gaussian"]
type Rule = Method | Callable[[Any], Any] | None
type Average = Method | Callable[[Any], Any] | Mapping[str | int, Rule]
_METHODS = get_args(Method.__value__)


class Carry(NamedTuple):
    """Which outputs keep each member's own value beside the mean. All but the prediction always do.

    Attributes:
        prediction: Whether the prediction does too.
        target: The name of the target that gives the output, if there are several.
    """

    prediction: bool = False
    target: str | None = None


class _Plan(NamedTuple):
    rules: Mapping[Path, Rule]
    carried: Mapping[Path, frozenset[Origin]]


class Merger:
    """The user's rules for averaging, applied to whole outputs.

    Attributes:
        shares: Each member's share, oldest first.
        temperature: What the averaged prediction is divided by.
    """

    def __init__(
        self, average: Average, shares: Sequence[float], class_dim: int | None, loss_fn: Callable[..., Any] | None
    ) -> None:
        rules = average.values() if isinstance(average, Mapping) else [average or "none"]
        if not all(rule is None or callable(rule) or rule in _METHODS for rule in rules):
            raise invalid(
                "average", average, f"one of {listed(map(repr, _METHODS))}, a callable, or a mapping to those"
            )
        if loss_fn is not None and not callable(loss_fn):
            raise invalid("loss_fn", loss_fn, "a function of the averaged output and the inputs")
        self.average, self.shares, self.class_dim, self.loss_fn = average, shares, class_dim, loss_fn
        self.temperature, self._drops_losses, self._checks_values = 1.0, False, True

    def __call__(self, run: Callable[[int], Any], inputs: Inputs, carry: Carry | None) -> Any:
        """The ensemble's output. `run` gives a member's, and `inputs` are for `loss_fn`."""
        output = run(0)
        carry = carry if len(self.shares) > 1 else None
        is_plain = isinstance(output, Tensor) and isinstance(self.average, str) and not (carry and carry.prediction)
        if is_plain and self.temperature == 1 and self.average != "gaussian":
            total, plan, loss = self._tensor_sum(self.average, (), output), None, None
        else:
            rules = self.rules_for(output)
            losses = [] if callable(self.average) else self._losses(output, rules)
            loss = None if self._drops_losses else self._loss_to_recompute(losses)
            dropped = losses if self._drops_losses or loss is not None else []
            plan = _Plan(rules | dict.fromkeys(dropped), _carried(output, carry))
            total = self._sum(output, (), "mean", plan)
        for member, share in enumerate(self.shares):
            total.add(run(member) if member else output, share)
            output = None
        merged = total.result()
        if plan and self.temperature != 1:
            merged = self._tempered(merged, plan.rules)
        if loss is not None and self.loss_fn:
            merged = replaced(merged, loss, self.loss_fn(merged, *inputs.args, **inputs.kwargs))
        return merged

    def for_teaching(self, *, checks_values: bool) -> Merger:
        """A copy of these rules for distillation: it drops a returned loss, and may skip checks of values."""
        merger = copy.copy(self)
        merger._drops_losses, merger._checks_values = True, checks_values
        return merger

    def rules_for(self, output: Any) -> dict[Path, Rule]:
        """The rule for each part of `output` that has one. What lies inside a part inherits it."""
        paths = paths_in(output)
        if not isinstance(self.average, Mapping):
            logits = [path for path in paths if is_named(path, "logits")]
            only_logits = logits and self.average in ("softmax", "sigmoid")
            return dict.fromkeys(logits if only_logits else [()], self.average)
        rules: dict[Path, Rule] = {}
        for key, rule in self.average.items():
            exact = [path for path in paths if ".".join(map(str, path)) == str(key)]
            named = exact or [path for path in paths if path[-1] == key and isinstance(key, str)]
            if not named and not (isinstance(key, str) and (hasattr(output, key) or is_named((key,), "loss"))):
                known = listed((".".join(map(str, path)) for path in paths), 12) or "none, as it is one tensor"
                raise ValueError(
                    f"`average` names {key!r}, which is not in the output. Its keys are: {known}. Name only those."
                )
            rules |= dict.fromkeys(named, rule)
        return rules

    def _losses(self, output: Any, rules: Mapping[Path, Rule]) -> list[Path]:
        """The losses in `output` for which the user has given no rule."""
        tensors = {path: tensor for path, tensor in tensors_in(output).items() if path and is_float_or_complex(tensor)}
        has_others = any(tensor.ndim for tensor in tensors.values())
        return [
            path
            for path, tensor in tensors.items()
            if is_named(path, "loss") or (has_others and tensor.ndim == 0 and isinstance(path[-1], int))
            if not (isinstance(self.average, Mapping) and any(path[:n] in rules for n in range(1, len(path) + 1)))
        ]

    def _loss_to_recompute(self, losses: list[Path]) -> Path | None:
        is_the_members = len(self.shares) == 1 and self.temperature == 1
        if is_the_members and not self.loss_fn:
            return None
        if len(losses) > (1 if self.loss_fn else 0):
            raise ValueError(
                f"`forward` returns a loss at {listed(map(where, losses))}, and the members' mean loss is not "
                "the ensemble's loss. Give `loss_fn=lambda output, *args, **kwargs: ...` to recompute one, or name "
                f'each in the mapping: `average={{{".".join(map(str, losses[0]))!r}: "mean"}}`, or None to drop it.'
            )
        return losses[0] if losses else None

    def _sum(self, first: Any, path: Path, inherited: Rule, plan: _Plan) -> sums.Sum:
        """The sum that averages the output's part at `path`. `first` is the oldest member's value there."""
        rule = plan.rules.get(path, inherited)
        if rule is None:
            return sums.Dropped()
        if callable(rule):
            return sums.Collected(lambda values, _: _with_own_values(rule(stack(values, path)), values, path, plan))
        if rule == "gaussian" and not isinstance(first, Distribution):
            inner = {key: each for key, each in plan.rules.items() if key != path}
            rest = self._sum(first, path, "mean", plan._replace(rules=inner))
            return sums.MeanAndVariance(rest, partial(_is_kept, plan.rules, path), checks_values=self._checks_values)
        if isinstance(first, Tensor):
            make = partial(self._tensor_sum, rule, path)
            return sums.carrying(make, plan.carried[path]) if path in plan.carried else make(first)
        if (items := children(first)) is not None:
            self._refuse_detections(items, path, plan.rules)
            parts = {key: self._sum(item, (*path, key), rule, plan) for key, item in items.items()}
            return sums.Container(parts, len(self.shares), path)
        if isinstance(first, Distribution):
            return sums.Collected(mixture)
        if isinstance(first, float | int):
            return sums.Collected(partial(self._number, path))
        if len(self.shares) == 1 or caches.is_a_cache(first):
            return sums.Collected(lambda values, _: caches.joined(values))
        return sums.Collected(lambda values, _: stack(values, path))

    def _tensor_sum(self, method: Any, path: Path, first: Tensor) -> sums.Sum:
        if not is_float_or_complex(first):
            return sums.Agreed(first, path)
        if method == "softmax":
            class_dim = averaging.class_dimension(first.shape, self.class_dim)
            return sums.FloatingPoint(first, averaging.LogMean(class_dim), path)
        return sums.FloatingPoint(first, _ELEMENTWISE[method](), path)

    def _number(self, path: Path, values: list[Any], shares: list[float]) -> Any:
        tensors = torch.tensor(values, dtype=torch.float64 if isinstance(values[-1], float) else torch.int64)
        total = self._tensor_sum("mean", path, tensors[0])
        for value, share in zip(tensors, shares, strict=True):
            total.add(value, share)
        return type(values[-1])(total.result().item())

    def _refuse_detections(self, items: Mapping[Any, Any], path: Path, rules: Mapping[Path, Rule]) -> None:
        if len(self.shares) > 1 and (boxes := [key for key in boxes_among(items) if (*path, key) not in rules]):
            raise ValueError(
                f"{where((*path, boxes[0]))} holds detections. Each member finds its own, in its own order, so their "
                "mean would be boxes that none found. Pass a function that fuses them as `average`. If the members' "
                f'boxes do correspond one to one, say so with `average={{{boxes[0]!r}: "mean", ...}}`.'
            )

    def _tempered(self, merged: Any, rules: Mapping[Path, Rule]) -> Any:
        path = prediction_path(merged)
        logits = as_mean(tensors_in(merged)[path]) / self.temperature
        if rules.get(path, rules.get(())) == "softmax":
            logits = logits.log_softmax(averaging.class_dimension(logits.shape, self.class_dim))
        return replaced(merged, path, logits)


_ELEMENTWISE: dict[str, Callable[[], averaging.Running[Tensor]]] = {
    "mean": averaging.Mean,
    "sigmoid": averaging.Sigmoid,
    "median": sums.Median,
}


def _is_kept(rules: Mapping[Path, Rule], path: Path, inner: Path) -> bool:
    return all(rules.get((*path, *inner[:length]), "mean") is not None for length in range(1, len(inner) + 1))


def _carried(output: Any, carry: Carry | None) -> dict[Path, frozenset[Origin]]:
    if carry is None:
        return {}
    prediction = None if carry.prediction else find_prediction(output)
    return {
        path: frozenset() if carry.target is None else frozenset({Origin(carry.target, path)})
        for path, tensor in tensors_in(output).items()
        if path != prediction
        and not is_named(path, "loss")
        and (is_float_or_complex(tensor) or carry.target is not None)
    }


def _with_own_values(merged: Any, values: Sequence[Any], path: Path, plan: _Plan) -> Any:
    """`merged`, from the user's function, with each member's value attached wherever the shapes are equal."""
    members = [tensors_in(value) for value in values] if plan.carried else []
    for inner, mean in tensors_in(merged).items():
        if (origins := plan.carried.get((*path, *inner))) is not None:
            own = [member[inner] for member in members if inner in member and member[inner].shape == mean.shape]
            if len(own) == len(values):
                merged = replaced(merged, inner, Carried.of(mean, own, origins))
    return merged
