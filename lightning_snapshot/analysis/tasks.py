"""What is scored for each kind of task.

A prediction is cut into *elements*: the samples, pixels, tokens or labels that have one true value each.
Each element is a row of numbers: log probabilities of its classes, or a mean and perhaps a variance.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lightning_snapshot.base.structure import tensors_in
from lightning_snapshot.base.tensors import is_float_or_complex, sum_dtype
from lightning_snapshot.ensemble import averaging
from lightning_snapshot.ensemble.merging import Method
from lightning_snapshot.ensemble.outputs import gaussian_pair, prediction_path
from lightning_snapshot.ensemble.uncertainty import Task

CALIBRATION_BINS = 15
_Z_95 = 1.959964


class Elements(NamedTuple):
    """Predictions and truth.

    Attributes:
        values: ``(members, elements, numbers)``.
        truth: ``(elements,)``.
        sample: The index of the sample that each element belongs to, among those that have a label.
        used: In the shape of the predictions, which of them have a label, and so are elements.
    """

    values: Tensor
    truth: Tensor
    sample: Tensor
    used: Tensor

    @property
    def samples(self) -> int:
        """How many samples have a label."""
        return int(self.sample[-1]) + 1 if len(self.sample) else 0


def to_elements(stacked: Any, labels: Any, task: Task, class_dim: int | None, ignore_index: int | None) -> Elements:
    """One batch's elements, on the CPU, from outputs that are stacked over members. A label that is NaN is missing."""
    if labels is None:
        raise ValueError("The batches have no labels. Give `unpack=lambda batch: (inputs, labels)`.")
    tensors = {
        path: t.detach().to("cpu", sum_dtype(t.dtype))
        for path, t in tensors_in(stacked).items()
        if is_float_or_complex(t)
    }
    prediction, truth = tensors[prediction_path(stacked)], torch.as_tensor(labels).cpu()
    if task == "multiclass":
        values = averaging.classes_last(prediction, class_dim).log_softmax(-1)
    elif task != "regression":
        values = torch.stack([logsigmoid(-prediction), logsigmoid(prediction)], -1)
    elif len(tensors) == 2 and len({tensor.shape for tensor in tensors.values()}) == 1:
        values = torch.stack([tensors[path] for path in gaussian_pair(tensors)], -1)
    else:
        values = prediction[..., None]
    shape = values.shape[1:-1]
    if [size for size in truth.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(
            f"Labels of shape {tuple(truth.shape)} do not fit an output of shape {tuple(prediction.shape[1:])} for "
            f"task={task!r}, which needs {tuple(shape)}. Check `task` and `class_dim`, or convert them in `unpack`."
        )
    truth, values = truth.flatten(), values.reshape(len(values), -1, values.shape[-1])
    sample = torch.arange(shape[0] if shape else 1).repeat_interleave(shape[1:].numel())
    used = ~truth.isnan()
    if task != "regression" and ignore_index is not None:
        used &= truth.double() != ignore_index
    values, sample = values if used.all() else values[:, used], sample[used].unique_consecutive(return_inverse=True)[1]
    if task == "regression":
        return Elements(values, truth[used].to(values.dtype), sample, used.view(shape))
    classes = truth[used].long()
    if (wrong := (classes != truth[used]) | (classes < 0) | (classes >= values.shape[-1])).any():
        raise ValueError(
            f"For task={task!r} labels must be whole numbers from 0 to {values.shape[-1] - 1}, or `ignore_index`, "
            f"but one is {truth[used][wrong][0].item()}. Convert them in `unpack`, or set `ignore_index`."
        )
    return Elements(values, classes, sample, used.view(shape))


class Classification:
    """Scores log probabilities. Members are merged by their mean probability."""

    headline, loss = "error", "nll"

    def __init__(self, task: Task) -> None:
        self._is_binary = task != "multiclass"
        self.average: Method = "sigmoid" if self._is_binary else "softmax"

    def merge(self, values: Sequence[Tensor]) -> Tensor:
        """Several members' elements as one prediction."""
        return averaging.log_mean_exp(values)

    def loss_terms(self, values: Tensor, truth: Tensor) -> Tensor:
        """The numbers that `loss_of` needs of each element. An ensemble's are the mean of its members'."""
        return values.gather(2, truth.expand(len(values), -1)[..., None]).double().exp()

    def loss_of(self, loss_terms: Tensor) -> Tensor:
        """Each element's loss, from the mean of some members' `loss_terms`."""
        return -loss_terms[..., 0].clamp(min=1e-300).log()

    def figures(self, merged: Tensor, truth: Tensor) -> dict[str, Tensor]:
        """The figures that are means over elements, for each element."""
        true = merged.gather(1, truth[:, None])[:, 0]
        brier = (2 * merged).exp().sum(1) - 2 * true.exp() + 1
        return {"error": merged.argmax(1) != truth, "nll": -true, "brier": brier / 2 if self._is_binary else brier}

    def forecasts(self, merged: Tensor, truth: Tensor) -> tuple[Tensor, Tensor] | None:
        """A probability for each element and whether it came true: of the predicted class, or of the positive one."""
        if self._is_binary:
            return merged[:, 1].exp().clamp(max=1), truth
        best = merged.max(1)
        return best.values.exp().clamp(max=1), (best.indices == truth).long()

    def for_metrics(self, merged: Tensor) -> Tensor:
        """The predictions as torchmetrics takes them."""
        return (merged[:, 1] if self._is_binary else merged).exp().clamp(max=1)


class Regression:
    """Scores means, or Gaussians. See `Classification` for the methods."""

    headline = "rmse"

    def __init__(self, *, has_variance: bool) -> None:
        self._has_variance = has_variance
        self.loss = "nll" if has_variance else "rmse"
        self.average: Method = "gaussian" if has_variance else "mean"

    def merge(self, values: Sequence[Tensor]) -> Tensor:
        if self._has_variance:
            return torch.stack(averaging.gaussian([each[:, 0] for each in values], [each[:, 1] for each in values]), 1)
        return averaging.mean(values)

    def loss_terms(self, values: Tensor, truth: Tensor) -> Tensor:
        miss = values[..., 0].double() - truth
        return torch.stack([miss, miss.square() + values[..., 1]], 2) if self._has_variance else miss[..., None]

    def loss_of(self, loss_terms: Tensor) -> Tensor:
        square = loss_terms[..., 0].square()
        return _gaussian_nll(square, loss_terms[..., 1] - square) if self._has_variance else square

    def figures(self, merged: Tensor, truth: Tensor) -> dict[str, Tensor]:
        miss = merged[:, 0] - truth
        figures = {"rmse": miss.square(), "mae": miss.abs()}  # `finished` takes the root.
        if self._has_variance:
            figures["nll"] = _gaussian_nll(miss.square(), merged[:, 1])
            figures["coverage"] = miss.abs() <= _Z_95 * merged[:, 1].sqrt()
        return figures

    def forecasts(self, merged: Tensor, truth: Tensor) -> tuple[Tensor, Tensor] | None:
        return None

    def for_metrics(self, merged: Tensor) -> Tensor:
        return merged[:, 0]


type Scorer = Classification | Regression


def finished(figure: str, mean: Tensor) -> Tensor:
    """A figure, from the mean of its values for each element."""
    return mean.sqrt() if figure == "rmse" else mean


def _gaussian_nll(square: Tensor, variance: Tensor) -> Tensor:
    variance = variance.clamp(min=torch.finfo(variance.dtype).tiny)
    return (square / variance + (2 * math.pi * variance).log()) / 2
