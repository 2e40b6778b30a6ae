"""The figures of every candidate, from predictions that are already made."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_snapshot.analysis.selection import bootstrap_means, greedy_subset
from lightning_snapshot.analysis.tasks import Elements, Scorer, calibration_error, finished

_FOLDS = 5


class Difference(NamedTuple):
    """A figure less the baseline's, and the ends of its 95% bootstrap interval."""

    value: float
    low: float
    high: float


class Scores(NamedTuple):
    """One candidate's figures, and those of them that are means, as a sum for each sample."""

    figures: dict[str, float]
    sums: dict[str, Tensor]


class Scoring:
    """Scores subsets of members. Samples are dealt into folds, so that a choice is scored on data it did not see."""

    def __init__(self, collected: list[Elements], scorer: Scorer, seed: int) -> None:
        self.collected, self.scorer = collected, scorer
        self._generator = torch.Generator().manual_seed(seed)
        self._sample = torch.cat([batch.sample for batch in collected])
        self.sizes = self._sample.bincount().double()
        self.n_folds = min(_FOLDS, len(self.sizes))
        self._fold = torch.randperm(len(self.sizes), generator=self._generator) % self.n_folds

    def greedy_subsets(self, n_members: int) -> tuple[list[list[int]], list[int]]:
        """For each fold the subset chosen without it, and the subset chosen on all the data."""
        essentials = torch.cat([self.scorer.essentials(b.values[:n_members], b.truth) for b in self.collected], 1)
        fold = self._fold[self._sample]
        by_fold = [greedy_subset(essentials[:, fold != index], self.scorer.loss_of) for index in range(self.n_folds)]
        return by_fold, greedy_subset(essentials, self.scorer.loss_of)

    def merged(self, batch: Elements, by_fold: Sequence[list[int]]) -> Tensor:
        """A batch's prediction, from one subset of members or from one for each fold."""
        result = self.scorer.merge(batch.values[by_fold[0]])
        for index, members in enumerate(by_fold):
            if members != by_fold[0]:
                rows = self._fold[batch.sample] == index
                result[rows] = self.scorer.merge(batch.values[:, rows][members])
        return result

    def forecasts(self, by_fold: Sequence[list[int]]) -> tuple[Tensor, Tensor] | None:
        """All the probabilities that a candidate gave, and whether each came true."""
        pairs = [pair for b in self.collected if (pair := self.scorer.forecasts(self.merged(b, by_fold), b.truth))]
        return (torch.cat([pair[0] for pair in pairs]), torch.cat([pair[1] for pair in pairs])) if pairs else None

    def score(self, by_fold: Sequence[list[int]], metrics: Mapping[str, Metric], labels: int = 0) -> Scores:
        """A candidate's figures. Extra `metrics` get rows of `labels` elements each, if that is not 0."""
        sums: dict[str, Tensor] = {}
        own = {name: metric.clone().cpu() for name, metric in metrics.items()}
        for metric in own.values():
            metric.reset()
        for batch in self.collected:
            merged = self.merged(batch, by_fold)
            for name, values in self.scorer.figures(merged, batch.truth).items():
                if name not in sums:
                    sums[name] = torch.zeros_like(self.sizes)
                sums[name].index_add_(0, batch.sample, values.double())
            for metric in own.values():
                pair = self.scorer.for_metrics(merged), batch.truth
                metric.update(*(tensor.view(-1, labels) if labels else tensor for tensor in pair))
        figures = {name: float(finished(name, total.sum() / self.sizes.sum())) for name, total in sums.items()}
        if forecasts := self.forecasts(by_fold):
            figures["ece"] = calibration_error(*forecasts)
        for name, metric in own.items():
            if not isinstance(value := metric.compute(), Tensor) or value.numel() != 1:
                raise ValueError(f"The metric {name!r} must give one number. Set its `average`.")
            figures[name] = float(value)
        return Scores(figures, sums)

    def differences(self, scores: Mapping[str, Scores], baseline: str) -> dict[str, dict[str, Difference]]:
        """How each candidate's headline figure and loss differ from the baseline's."""
        figures = list(dict.fromkeys([self.scorer.headline, self.scorer.loss]))
        columns = [(name, figure) for name in scores for figure in figures]
        sums = torch.stack([scores[name].sums[figure] for name, figure in columns], 1)
        means = dict(zip(columns, bootstrap_means(sums, self.sizes, self._generator).T, strict=True))
        result: dict[str, dict[str, Difference]] = {name: {} for name in scores}
        for name, figure in columns:
            resampled = finished(figure, means[name, figure]) - finished(figure, means[baseline, figure])
            interval = resampled.quantile(resampled.new_tensor([0.025, 0.975])).tolist()
            result[name][figure] = Difference(
                scores[name].figures[figure] - scores[baseline].figures[figure], *interval
            )
        return result

    def picked_by_fold(self, fixed: Sequence[tuple[list[int], Scores]], greedy: Sequence[list[int]]) -> list[list[int]]:
        """For each fold, the candidate with the lowest loss on the other folds."""
        picked = []
        for index, subset in enumerate(greedy):
            candidates, others = [*fixed, (subset, self.score([subset], {}))], self._fold != index
            losses = [
                float(scores.sums[self.scorer.loss][others].sum().nan_to_num(torch.inf)) for _, scores in candidates
            ]
            picked.append(candidates[losses.index(min(losses))][0])
        return picked
