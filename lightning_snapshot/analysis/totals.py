"""What is kept of one candidate's predictions: a few sums for each fold."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_snapshot.analysis.selection import FOLDS
from lightning_snapshot.analysis.tasks import CALIBRATION_BINS, Elements, Scorer, finished
from lightning_snapshot.base.names import NO_LABEL

_EDGES = torch.linspace(0, 1, CALIBRATION_BINS + 1)


class Totals:
    """One candidate's sums.

    Args:
        metrics: The user's torchmetrics. They are copied.
        by_row: Whether those get a row of labels for each sample, with `NO_LABEL` for a label that is missing.

    Attributes:
        sums: For each fold, the sum of each figure, and under ``None`` the number of elements.
        bins: For each fold and range of probabilities: how many forecasts, their sum, and how many came true.
    """

    def __init__(self, metrics: Mapping[str, Metric], *, by_row: bool) -> None:
        self.sums: dict[str | None, Tensor] = {}
        self.bins = torch.zeros(FOLDS, CALIBRATION_BINS + 1, 3, dtype=torch.float64)
        self._metrics, self._by_row = {name: metric.clone().cpu() for name, metric in metrics.items()}, by_row
        for metric in self._metrics.values():
            metric.reset()

    def add(self, scorer: Scorer, merged: Tensor, batch: Elements, folds: Tensor) -> dict[str, Tensor]:
        """Add a batch's prediction, and return each element's figures."""
        figures = {name: values.double() for name, values in scorer.figures(merged, batch.truth).items()}
        ones = torch.ones(len(folds), dtype=torch.float64)
        for name, values in ((None, ones), *figures.items()):
            self.sums[name] = self.sums.get(name, ones.new_zeros(FOLDS)).index_add(0, folds, values)
        if forecasts := scorer.forecasts(merged, batch.truth):
            bins = torch.bucketize(forecasts[0], _EDGES.to(merged.dtype), right=True) - 1
            self.bins.index_put_((folds, bins), torch.stack([ones, *forecasts], 1), accumulate=True)
        if self._metrics:
            pair = scorer.for_metrics(merged), batch.truth
            if self._by_row:
                used = batch.used.flatten(1) if batch.used.ndim > 1 else batch.used[None]
                pair = (
                    pair[0].new_zeros(used.shape).masked_scatter(used, pair[0]),
                    torch.full(used.shape, NO_LABEL).masked_scatter(used, pair[1]),
                )
            for metric in self._metrics.values():
                metric.update(*pair)
        return figures

    def metric_values(self) -> dict[str, float]:
        """The results of the user's metrics."""
        values = {name: metric.compute() for name, metric in self._metrics.items()}
        for name, value in values.items():
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise ValueError(f"The metric {name!r} must give one number. Set its `average`.")
        return {name: float(value) for name, value in values.items()}


def figures_of(by_fold: Sequence[Totals]) -> dict[str, float]:
    """The overall figures when fold i is predicted by the candidate `by_fold[i]`."""
    sums = {
        name: torch.stack([each.sums[name][fold] for fold, each in enumerate(by_fold)]).sum()
        for name in by_fold[0].sums
    }
    figures = {name: float(finished(name, total / sums[None])) for name, total in sums.items() if name}
    counts, probabilities, outcomes = torch.stack([each.bins[fold] for fold, each in enumerate(by_fold)]).sum(0).T
    if counts.any():
        figures["ece"] = float((probabilities - outcomes).abs().sum() / counts.sum())
    return figures
