"""How unsure the members are, sample by sample."""

from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.special import entr

from lightning_snapshot.base.arguments import choice
from lightning_snapshot.base.structure import tensors_in
from lightning_snapshot.base.tensors import sum_dtype
from lightning_snapshot.ensemble import averaging
from lightning_snapshot.ensemble.outputs import prediction_path

type Task = Literal["multiclass", "binary", "multilabel", "regression"]
TASKS = get_args(Task.__value__)


class Uncertainty(NamedTuple):
    """One value for each sample (and pixel, token or label). Entropies are in nats, and ``None`` for regression.

    Attributes:
        entropy: The entropy of the mean prediction, which is the total uncertainty.
        mutual_information: `entropy` minus the members' mean entropy: the part that comes from their differences.
        disagreement: The members' standard deviation: of the predicted class's probability, or of the predicted
            value. It leaves out the noise in the data, so it is far too narrow to be an interval.

    Example:
        >>> uncertainty(torch.tensor([[1.0], [3.0]]), task="regression")  # Two members, one sample.
        Uncertainty(entropy=None, mutual_information=None, disagreement=tensor([1.]))
    """

    entropy: Tensor | None
    mutual_information: Tensor | None
    disagreement: Tensor


def uncertainty(
    member_outputs: Any, *, task: Task, class_dim: int | None = None, shares: averaging.Shares = None
) -> Uncertainty:
    """The uncertainty in the result of `SnapshotEnsembleModule.member_outputs`: logits, or a regression's values.

    >>> opposed = torch.tensor([[[99.0, 0.0]], [[0.0, 99.0]]])
    >>> uncertainty(opposed, task="multiclass")
    Uncertainty(entropy=tensor([0.6931]), mutual_information=tensor([0.6931]), disagreement=tensor([0.5000]))
    """
    choice("task", task, TASKS)
    stacked = tensors_in(member_outputs)[prediction_path(member_outputs)]
    stacked = stacked.to(sum_dtype(stacked.dtype))

    def spread(values: Tensor) -> Tensor:
        return averaging.mean((values - averaging.mean(values, shares)).square(), shares).sqrt()

    if task == "regression":
        return Uncertainty(None, None, spread(stacked))
    if task == "multiclass":
        probabilities = averaging.classes_last(stacked, class_dim).softmax(-1)
    else:
        probabilities = torch.stack([(-stacked).sigmoid(), stacked.sigmoid()], -1)
    mean = averaging.mean(probabilities, shares)
    entropy = entr(mean).sum(-1)
    information = (entropy - averaging.mean(entr(probabilities).sum(-1), shares)).clamp(min=0)
    return Uncertainty(entropy, information, spread(probabilities).gather(-1, mean.argmax(-1, keepdim=True))[..., 0])
