"""How different the members are, as torchmetrics."""

from abc import abstractmethod
from typing import Any, final

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_snapshot.base import arguments
from lightning_snapshot.ensemble.averaging import classes_last
from lightning_snapshot.ensemble.uncertainty import TASKS, Task


class _PairwiseMetric(Metric):
    full_state_update = False
    count: Tensor

    def __init__(self, n_members: int, *, task: Task, class_dim: int | None = None, matrix: bool = False) -> None:
        super().__init__()
        self.n_members = arguments.count("n_members", n_members, 2)
        self.task, self.class_dim, self.matrix = arguments.choice("task", task, TASKS), class_dim, matrix
        self.add_state("count", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")
        self._add_states(self.n_members)

    @abstractmethod
    def _add_states(self, n: int) -> None: ...

    @abstractmethod
    def _matrix(self) -> Tensor: ...

    def _classes_last(self, outputs: Tensor) -> Tensor:
        if len(outputs) != self.n_members:
            raise ValueError(f"Expected `member_outputs` of {self.n_members} members, but got {tuple(outputs.shape)}.")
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

    differing: Tensor

    def _add_states(self, n: int) -> None:
        arguments.choice("task", self.task, [task for task in TASKS if task != "regression"])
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

    sums: Tensor
    products: Tensor

    def _add_states(self, n: int) -> None:
        self.add_state("sums", torch.zeros(n, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("products", torch.zeros(n, n, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, member_outputs: Tensor) -> None:
        values = self._classes_last(member_outputs).double()
        if self.task != "regression":
            values = values.softmax(-1) if self.task == "multiclass" else values.sigmoid()
        values = values.reshape(self.n_members, -1)
        self.sums += values.sum(1)
        self.products += values @ values.T
        self.count += values.shape[1]

    def _matrix(self) -> Tensor:
        covariance = self.products - self.sums.outer(self.sums) / self.count
        deviation = covariance.diagonal().sqrt()
        return covariance / deviation.outer(deviation)
