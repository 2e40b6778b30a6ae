"""The figures of every candidate, added up batch by batch."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_snapshot.analysis.candidates import GREEDY
from lightning_snapshot.analysis.comparison import Difference
from lightning_snapshot.analysis.metrics import PairwiseDisagreement
from lightning_snapshot.analysis.selection import FOLDS, Selection, bootstrap_means
from lightning_snapshot.analysis.tasks import Classification, Elements, Regression, Scorer, finished
from lightning_snapshot.analysis.totals import Totals, figures_of
from lightning_snapshot.ensemble.uncertainty import Task

_HELD_BYTES = 16 << 20


class Scoring:
    """Scores subsets of members. Samples are dealt into folds, so that a choice is scored on data it did not see.

    The first batches are held back until the greedy search has seen them all. Each later one is scored as it comes,
    with the subsets chosen so far.

    Args:
        members: For each row, its members. The row `GREEDY` is filled in here.
        n_snapshots: How many of the members the greedy search may choose.
        task: The task.
        metrics: The user's torchmetrics.
        seed: For the folds and the bootstrap.
    """

    scorer: Scorer

    def __init__(
        self, members: Mapping[str, list[int]], n_snapshots: int, task: Task, metrics: Mapping[str, Metric], seed: int
    ) -> None:
        self._members, self._n, self._task = members, n_snapshots, task
        self._generator = torch.Generator().manual_seed(seed)
        self.totals = {name: Totals(metrics, by_row=task == "multilabel") for name in members}
        self.disagreement = PairwiseDisagreement(max(n_snapshots, 2), task="multiclass", matrix=True)
        self.disagreement.sync_on_compute = False
        self.bytes_per_sample = 8 * (2 * len(members) + 1)
        self._held: list[tuple[Elements, Tensor]] | None = []
        self._by_sample: list[Tensor] = []
        self._samples = self._held_bytes = 0

    def add(self, batch: Elements) -> None:
        """Score one batch, or hold it back for the greedy search."""
        if not self._samples:
            is_regression, has_variance = self._task == "regression", batch.values.shape[2] == 2
            self.scorer = Regression(has_variance=has_variance) if is_regression else Classification(self._task)
            self.figures = list(dict.fromkeys([self.scorer.headline, self.scorer.loss]))
            self.selection = Selection(self.scorer.loss_of, self._n, self._generator)
        folds = ((self._samples + torch.randperm(batch.samples, generator=self._generator)) % FOLDS)[batch.sample]
        self._samples += batch.samples
        self.selection.add(self.scorer.loss_terms(batch.values, batch.truth), folds)
        if self._task != "regression" and self._n > 1:
            self.disagreement.update(batch.values[: self._n])
        if self._held is None:
            self._score(batch, folds)
            return
        self._held.append((batch, folds))
        self._held_bytes += batch.values.nbytes
        if self._held_bytes > _HELD_BYTES:
            self.score_held()

    def score_held(self) -> None:
        """Score the batches that have been held back, and hold no more."""
        held, self._held = self._held or [], None
        for batch, folds in held:
            self._score(batch, folds)

    def rows(self) -> dict[str, dict[str, float]]:
        """Each candidate's figures. If its loss is NaN, they all are."""
        rows = {name: figures_of([totals] * FOLDS) | totals.metric_values() for name, totals in self.totals.items()}
        return {
            name: dict.fromkeys(row, math.nan) if math.isnan(row[self.scorer.loss]) else row
            for name, row in rows.items()
        }

    def expected(self) -> dict[str, float]:
        """The figures of taking, for each fold, the candidate with the lowest loss on the other folds."""
        fixed = {name: members for name, members in self._members.items() if name != GREEDY}
        greedy = [{GREEDY: subset} if GREEDY in self._members else {} for subset in self.selection.by_fold()]
        return figures_of([self.totals[self.selection.best(fixed | greedy[fold], fold)] for fold in range(FOLDS)])

    def differences(self, rows: Mapping[str, Mapping[str, float]], baseline: str) -> dict[str, dict[str, Difference]]:
        """How each candidate's headline figure and loss differ from the baseline's."""
        columns = [(name, figure) for name in self._members for figure in self.figures]
        by_sample, self._by_sample = torch.cat(self._by_sample), []
        means = dict(zip(columns, bootstrap_means(by_sample[:, 1:], by_sample[:, 0], self._generator).T, strict=True))
        result: dict[str, dict[str, Difference]] = {name: {} for name in self._members}
        for name, figure in columns:
            resampled = finished(figure, means[name, figure]) - finished(figure, means[baseline, figure])
            interval = resampled.quantile(resampled.new_tensor([0.025, 0.975])).tolist()
            result[name][figure] = Difference(rows[name][figure] - rows[baseline][figure], *interval)
        return result

    def _score(self, batch: Elements, folds: Tensor) -> None:
        columns = [torch.ones(len(folds), dtype=torch.float64)]
        for name, members in self._members.items():
            merged = self._merged(batch, folds, self.selection.by_fold() if name == GREEDY else [members])
            figures = self.totals[name].add(self.scorer, merged, batch, folds)
            columns += [figures[figure] for figure in self.figures]
        by_element = torch.stack(columns, 1)
        self._by_sample.append(
            by_element.new_zeros(batch.samples, len(columns)).index_add_(0, batch.sample, by_element)
        )

    def _merged(self, batch: Elements, folds: Tensor, by_fold: Sequence[list[int]]) -> Tensor:
        """A batch's prediction, from one subset of members or from one for each fold."""
        result = self.scorer.merge([batch.values[member] for member in by_fold[0]])
        for fold, members in enumerate(by_fold):
            if members != by_fold[0]:
                rows = folds == fold
                result[rows] = self.scorer.merge([batch.values[member, rows] for member in members])
        return result
