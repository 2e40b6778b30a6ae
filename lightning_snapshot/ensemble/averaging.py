"""Ways to average. All but the median take the members' values one at a time, and keep none of them."""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

type Shares = Sequence[float] | None  # They sum to 1. ``None`` means equal shares.
type Values = Tensor | Sequence[Tensor]  # A tensor has the members on its first dimension.


class Running[T](Protocol):
    """A running average. Each share that is added is above 0, and together they are 1."""

    def add(self, value: T, share: float) -> None: ...

    def result(self) -> T: ...


def unless_even(shares: Sequence[float]) -> Shares:
    """The shares, or ``None`` if they are all equal."""
    return None if min(shares) == max(shares) else shares


def over[T](running: Running[T], values: Iterable[T], shares: Shares = None) -> T:
    """The average of all `values`. One with no share is left out, as zero times a mask's -inf would be NaN."""
    values = list(values)
    for value, share in zip(values, [1 / len(values)] * len(values) if shares is None else shares, strict=True):
        if share:
            running.add(value, share)
    return running.result()


class Mean:
    """The mean.

    >>> over(Mean(), torch.tensor([1.0, 5.0]), [0.75, 0.25])
    tensor(2.)
    """

    _total: Tensor
    _is_empty = True

    def add(self, value: Tensor, share: float) -> None:
        if self._is_empty:
            self._total, self._is_empty = value * share, False
        else:
            self._total.add_(value, alpha=share)

    def result(self) -> Tensor:
        return self._total


class LogMean:
    """The log of the mean probability, without underflow. It takes log probabilities, or logits over `class_dim`.

    >>> over(LogMean(class_dim=-1), torch.tensor([[[0.0, 0.0]], [[100.0, 0.0]]])).exp()
    tensor([[0.7500, 0.2500]])
    """

    _total: Tensor
    _unit = 0.0  # The first share. The sum is kept in units of it, so equal shares cost nothing.

    def __init__(self, class_dim: int | None = None) -> None:
        self._class_dim = class_dim

    def add(self, value: Tensor, share: float) -> None:
        if self._class_dim is not None:
            value = value.log_softmax(self._class_dim)
        if not self._unit:
            self._total, self._unit = value, share
        else:
            scaled = value if share == self._unit else value + math.log(share / self._unit)
            self._total = torch.logaddexp(self._total, scaled)

    def result(self) -> Tensor:
        return self._total + math.log(self._unit)


class Sigmoid:
    """The logit of the mean sigmoid.

    >>> over(Sigmoid(), torch.tensor([0.0, 100.0])).sigmoid()
    tensor(0.7500)
    """

    def __init__(self) -> None:
        self._yes, self._no = LogMean(), LogMean()

    def add(self, value: Tensor, share: float) -> None:
        self._yes.add(logsigmoid(value), share)
        self._no.add(logsigmoid(-value), share)

    def result(self) -> Tensor:
        return self._yes.result() - self._no.result()


class Gaussian:
    """The mean and variance of a mixture: the mean variance plus the variance of the means, by Welford's method.

    >>> gaussian(torch.tensor([0.0, 2.0]), torch.tensor([1.0, 3.0]))
    (tensor(1.), tensor(3.))
    """

    _centre: Tensor
    _variance: Tensor
    _seen = 0.0

    def add(self, value: tuple[Tensor, Tensor], share: float) -> None:
        mean, variance = value
        before, self._seen = self._seen, self._seen + share
        if not before:
            self._centre, self._variance = mean.clone(), variance * share
        else:
            distance = mean - self._centre
            self._centre = self._centre + distance * (share / self._seen)
            self._variance = self._variance + share * (variance + distance.square() * (before / self._seen))

    def result(self) -> tuple[Tensor, Tensor]:
        return self._centre, self._variance


def mean(values: Values, shares: Shares = None) -> Tensor:
    """The weighted mean of the members' values."""
    return over(Mean(), values, shares)


def log_mean_exp(values: Values, shares: Shares = None) -> Tensor:
    """The log of the members' mean probability, from log probabilities."""
    return over(LogMean(), values, shares)


def gaussian(means: Values, variances: Values, shares: Shares = None) -> tuple[Tensor, Tensor]:
    """The mean and the variance of the mixture of the members' normal distributions."""
    return over(Gaussian(), zip(means, variances, strict=True), shares)


def median(stacked: Tensor, shares: Shares = None) -> Tensor:
    """The median; midway between two values where those split the shares evenly. A NaN is not hidden.

    >>> median(torch.tensor([9.0, 1.0, 2.0, 4.0]))
    tensor(3.)
    """
    values, order = stacked.sort(0)
    if shares is None:
        middle = (values[(len(values) - 1) // 2] + values[len(values) // 2]) / 2
    else:
        below = stacked.new_tensor(shares)[order].cumsum(0)
        low, high = ((below < half).sum(0, keepdim=True) for half in (0.5 - 1e-6, 0.5 + 1e-6))
        middle = (values.gather(0, low) + values.gather(0, high))[0] / 2
    return torch.where(values[-1].isnan(), values[-1], middle)


def class_dimension(shape: Sequence[int], class_dim: int | None) -> int:
    """The dimension of classes in logits of this shape. Raises if that is ambiguous."""
    if len(shape) > 2 and class_dim is None:
        raise ValueError(f"Logits of shape {tuple(shape)} need `class_dim`: 1 for segmentation, -1 for sequences.")
    dim = -1 if class_dim is None else class_dim
    if len(shape) >= 2 and not -len(shape) <= dim < len(shape):
        raise ValueError(f"`class_dim={dim}` is not a dimension of logits of shape {tuple(shape)}. Try 1 or -1.")
    if len(shape) < 2 or shape[dim] == 1:
        raise ValueError(
            f"A softmax over an output of shape {tuple(shape)} would mix samples or always give 1. Use "
            '`average="sigmoid"` for binary logits and `"mean"` for regression, or add a batch dimension.'
        )
    return dim


def classes_last(stacked: Tensor, class_dim: int | None) -> Tensor:
    """The members' stacked logits, with their `class_dimension` moved to the end."""
    dim = class_dimension(stacked.shape[1:], class_dim)
    return stacked.movedim(dim + (dim >= 0), -1)
