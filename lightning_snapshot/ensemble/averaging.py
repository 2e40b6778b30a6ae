"""Ways to average. Each takes the members' values stacked on the first dimension, and their shares."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

type Shares = Sequence[float] | None  # They sum to 1. ``None`` means equal shares.


def _column(shares: Sequence[float], like: Tensor) -> Tensor:
    return like.new_tensor(shares).view(-1, *[1] * (like.ndim - 1))


def mean(stacked: Tensor, shares: Shares = None) -> Tensor:
    """The mean.

    >>> mean(torch.tensor([1.0, 5.0]), [0.75, 0.25])
    tensor(2.)
    """
    if shares is None:
        return stacked.mean(0)
    if 0 in shares:  # Zero times a mask's -inf would be NaN.
        used = [index for index, share in enumerate(shares) if share]
        stacked, shares = stacked[used], [shares[index] for index in used]
    return (stacked * _column(shares, stacked)).sum(0)


def log_mean_exp(stacked: Tensor, shares: Shares = None) -> Tensor:
    """The log of the mean probability, from log probabilities, without underflow."""
    if shares is None:
        terms = stacked.unbind()
        return reduce(torch.logaddexp, terms) - math.log(len(terms))  # Twice as fast as `logsumexp`, small or large.
    return reduce(torch.logaddexp, (stacked + _column(shares, stacked).log()).unbind())


def softmax(stacked: Tensor, shares: Shares = None, class_dim: int = -1) -> Tensor:
    """The log of the mean softmax. `class_dim` counts the dimensions of one member's logits.

    >>> softmax(torch.tensor([[[0.0, 0.0]], [[100.0, 0.0]]])).exp()
    tensor([[0.7500, 0.2500]])
    """
    return log_mean_exp(stacked.log_softmax(class_dim + (class_dim >= 0)), shares)


def sigmoid(stacked: Tensor, shares: Shares = None) -> Tensor:
    """The logit of the mean sigmoid.

    >>> sigmoid(torch.tensor([0.0, 100.0])).sigmoid()
    tensor(0.7500)
    """
    return log_mean_exp(logsigmoid(stacked), shares) - log_mean_exp(logsigmoid(-stacked), shares)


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


def gaussian(means: Tensor, variances: Tensor, shares: Shares = None) -> tuple[Tensor, Tensor]:
    """The mean and variance of a mixture: the mean variance plus the variance of the means.

    >>> gaussian(torch.tensor([0.0, 2.0]), torch.tensor([1.0, 3.0]))
    (tensor(1.), tensor(3.))
    """
    centre = mean(means, shares)
    return centre, mean(variances, shares) + mean((means - centre).square(), shares)


def class_dimension(shape: Sequence[int], class_dim: int | None) -> int:
    """The dimension of classes in logits of this shape, where that is beyond doubt."""
    if len(shape) > 2 and class_dim is None:
        raise ValueError(f"Logits of shape {tuple(shape)} need `class_dim`: 1 for segmentation, -1 for sequences.")
    dim = -1 if class_dim is None else class_dim
    if len(shape) >= 2 and not -len(shape) <= dim < len(shape):
        raise ValueError(f"`class_dim={dim}` is not a dimension of logits of shape {tuple(shape)}.")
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
