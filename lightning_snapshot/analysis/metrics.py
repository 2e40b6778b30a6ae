"""How different the members are, as torchmetrics."""

from abc import abstractmethod
from typing import Any, final

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_snapshot.base import arguments
from lightning_snapshot.base.tensors import sum_dtype
from lightning_snapshot.ensemble.averaging import classes_last
from lightning_snapshot.ensemble.uncertainty import TASKS, Task


class _PairwiseMetric(Metric):
    full_state_update = False

    def __init__(self, n_members: int, *, task: Task, class_dim: int | None = None, matrix: bool = False) -> None:
        super().__init__()
        self.n_members = arguments.count("n_members", n_members, 2)
        self.task, self.class_dim, self.matrix = arguments.choice("task", task, TASKS), class_dim, matrix
        self._add_states(self.n_members)

    @abstractmethod
    def _add_states(self, n: int) -> None: ...

    @abstractmethod
    def _matrix(self) -> Tensor: ...

    def _classes_last(self, outputs: Tensor) -> Tensor:
        if len(outputs) != self.n_members:
            raise ValueError(
                f"Expected `member_outputs` of {self.n_members} members, but got {tuple(outputs.shape)}. "
                "Pass the result of `ensemble.member_outputs(...)`, and set `n_members` to its length."
            )
        if self.task != "multiclass":
            return outputs.detach()
        return classes_last(outputs.detach(), self.class_dim)

    def compute(self) -> Any:
        matrix = self._matrix().float()
        return matrix if self.matrix else matrix.triu(1).sum() / (self.n_members * (self.n_members - 1) / 2)


@final
class PairwiseDisagreement(_PairwiseMetric):
    """The share of samples on which two members predict different classes, as a mean over pairs or a `matrix`.

    >>> logits = torch.tensor([[1.0, 1.0, -1.0, -1.0], [1.0, 1.0, 1.0, -1.0]])  # Two members, four samples.
    >>> PairwiseDisagreement(2, task="binary")(logits)
    tensor(0.2500)
    """

    count: Tensor
    differing: Tensor

    def _add_states(self, n: int) -> None:
        arguments.choice("task", self.task, [task for task in TASKS if task != "regression"])
        self.add_state("count", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")
        self.add_state("differing", torch.zeros(n, n, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, member_outputs: Tensor) -> None:
        logits = self._classes_last(member_outputs)
        classes = (logits.argmax(-1) if self.task == "multiclass" else logits > 0).reshape(self.n_members, -1)
        self.differing += torch.stack([(classes != row).sum(1) for row in classes])
        self.count += classes.shape[1]

    def _matrix(self) -> Tensor:
        return self.differing / self.count


@final
class PairwiseCorrelation(_PairwiseMetric):
    """Pearson's correlation between two members' probabilities or predicted values, as a mean over pairs or a `matrix`.

    >>> PairwiseCorrelation(2, task="regression")(torch.tensor([[1.0, 2.0, 3.0], [1.0, 3.0, 2.0]]))
    tensor(0.5000)
    """

    moments: Tensor

    def _add_states(self, n: int) -> None:
        self.add_state("moments", torch.zeros(n + 3, n, dtype=torch.float32), dist_reduce_fx=_merged)

    def update(self, member_outputs: Tensor) -> None:
        values = self._classes_last(member_outputs)
        values = values.to(sum_dtype(values.dtype))
        if self.task != "regression":
            values = values.softmax(-1) if self.task == "multiclass" else values.sigmoid()
        if values.numel():
            self.moments = _merged(torch.stack([self.moments, _moments(values.reshape(self.n_members, -1))]))

    def _matrix(self) -> Tensor:
        products = self.moments[3:]
        deviation = products.diagonal().sqrt()
        return products / deviation.outer(deviation)


def _moments(values: Tensor) -> Tensor:
    """In rows: the count, one sample, the mean's distance from it, and the sums of products about the mean.

    Plain sums of products would need float64, which Apple's GPUs lack.
    """
    sample = values[:, 0].float()
    shifted = values - sample[:, None]
    mean = shifted.mean(1)
    centred = shifted - mean[:, None]
    products = [(centred * row).sum(1) for row in centred]  # Autocast and TF32 would round a matrix product.
    return torch.stack([torch.full_like(mean, values.shape[1]), sample.to(mean), mean, *products]).float()


def _merged(stacked: Tensor) -> Tensor:
    """The `_moments` of several sets of samples together, by Chan's method."""
    counts, samples, means = stacked[:, 0], stacked[:, 1], stacked[:, 2]
    sample, count = samples.gather(0, counts.argmax(0, keepdim=True))[0], counts.sum(0)
    offsets = samples - sample + means
    mean = (counts * offsets).sum(0) / count.clamp(min=1)
    distances = offsets - mean
    products = stacked[:, 3:] + (counts * distances)[:, :, None] * distances[:, None]
    return torch.cat([torch.stack([count, sample, mean]), products.sum(0)])
