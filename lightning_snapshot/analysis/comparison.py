"""The result of `compare`."""

from collections.abc import Callable, Mapping

from torch import Tensor
from torchmetrics import Metric
lazy from matplotlib.figure import Figure

from lightning_snapshot.analysis import plots
from lightning_snapshot.analysis.metrics import PairwiseDisagreement
from lightning_snapshot.analysis.scoring import Scoring
from lightning_snapshot.analysis.table import Table
from lightning_snapshot.base.arguments import choice
from lightning_snapshot.ensemble.module import SnapshotEnsembleModule
from lightning_snapshot.ensemble.uncertainty import Task
from lightning_snapshot.storage.sources import Source


class Comparison(Table):
    """The candidates' figures. It shows as a table.

    Attributes:
        rows: Each candidate's figures, and its ``"cost"`` in forward passes.
        differences: For each candidate, how two of its figures differ from the baseline's.
        baseline: The name of the last snapshot.
        greedy: The numbers, from 1, of the snapshots that the greedy search picks on all the data.
        winner: The candidate with the lowest loss among those that clearly beat the baseline, else the baseline.
        expected: The figures of picking the lowest loss, on samples that the pick did not see.
    """

    def __init__(
        self,
        build: Callable[..., SnapshotEnsembleModule],
        snapshots: list[Source],
        singles: Mapping[str, Source],
        scoring: Scoring,
        metrics: Mapping[str, Metric],
        task: Task,
    ) -> None:
        self._build, self._sources, self._scoring = build, [*snapshots, *singles.values()], scoring
        self._task, self._n = task, len(snapshots)
        n, loss = self._n, scoring.scorer.loss
        greedy_by_fold, greedy = scoring.greedy_subsets(n)
        self._members = {f"snapshot {index + 1}": [index] for index in range(n)}
        self._members |= {f"last {m}": list(range(n - m, n)) for m in range(2, n + 1)}
        self._members |= {"greedy": greedy} | {name: [n + index] for index, name in enumerate(singles)}
        self._by_fold = {name: [members] for name, members in self._members.items()} | {"greedy": greedy_by_fold}
        labels = int(scoring.sizes[0]) if task == "multilabel" else 0
        scores = {name: scoring.score(by_fold, metrics, labels) for name, by_fold in self._by_fold.items()}

        self.baseline, self.greedy = f"snapshot {n}", [index + 1 for index in greedy]
        self.rows = {name: {**scores[name].figures, "cost": len(self._members[name])} for name in scores}
        self.differences = scoring.differences(scores, self.baseline)
        gains = [name for name, differences in self.differences.items() if differences[loss].high < 0]
        self.winner = min(gains, key=lambda name: self.rows[name][loss], default=self.baseline)
        fixed = [(members, scores[name]) for name, members in self._members.items() if name != "greedy"]
        self.expected = scoring.score(scoring.picked_by_fold(fixed, greedy_by_fold), {}).figures

    def build(self, name: str) -> SnapshotEnsembleModule:
        """The candidate of this row, ready to call or to give to a Trainer."""
        sources = [self._sources[index] for index in self._members[choice("name", name, list(self.rows))]]
        return self._build(sources, average=self._scoring.scorer.average)

    def best(self) -> SnapshotEnsembleModule:
        """Build the winner."""
        return self.build(self.winner)

    def disagreement(self) -> Tensor:
        """For each pair of snapshots, the share of predictions on which their classes differ."""
        choice("task", self._task, ("multiclass", "binary", "multilabel"))
        metric = PairwiseDisagreement(self._n, task="multiclass", matrix=True)
        metric.sync_on_compute = False
        for batch in self._scoring.collected:
            metric.update(batch.values[: self._n])
        return metric.compute()  # type: ignore[no-any-return]

    def plot(self) -> Figure:
        """Draw the scores against ensemble size and, for classification, disagreement and reliability."""
        scorer, sizes = self._scoring.scorer, [self.baseline, *(f"last {m}" for m in range(2, self._n + 1))]
        figures = list(dict.fromkeys([scorer.headline, scorer.loss]))
        forecasts = {
            name: pair
            for name in (self.baseline, self.winner)
            if (pair := self._scoring.forecasts(self._by_fold[name]))
        }
        figure, panels = plots.panels(len(figures) + (1 + (self._n > 1) if forecasts else 0))
        for name in figures:
            others = {row: values[name] for row, values in self.rows.items() if row in {"soup", "ema"}}
            plots.draw_sizes(panels.pop(0), name, [self.rows[row][name] for row in sizes], others)
        if forecasts:
            plots.draw_reliability(panels.pop(), forecasts)
        if panels:
            plots.draw_disagreement(panels.pop(), self.disagreement())
        return figure

    def _cells(self) -> list[list[str]]:
        changes = [f"Δ {figure} [95%]" for figure in self.differences[self.baseline]]
        lines = [["", *self.rows[self.baseline], *changes]]
        for name, figures in self.rows.items():
            values = [
                f"{value}x" if figure == "cost" else _formatted(figure, value) for figure, value in figures.items()
            ]
            differences = [
                "{} [{}, {}]".format(*(_formatted(figure, end, "+") for end in difference))
                for figure, difference in self.differences[name].items()
            ]
            marked = f"{name} *" if name == self.winner else name
            lines.append([marked, *values, *(["baseline"] * len(changes) if name == self.baseline else differences)])
        return lines

    def _notes(self) -> list[str]:
        scorer = self._scoring.scorer
        expected = ", ".join(
            f"{name} {_formatted(name, self.expected[name])}" for name in dict.fromkeys([scorer.headline, scorer.loss])
        )
        reason = "has the lowest" if self.winner != self.baseline else "stands: nothing has a clearly lower"
        return [
            f"* {self.winner} {reason} {scorer.loss}. Picking the lowest gives {expected} on samples not used to pick.",
            f"greedy is snapshots {', '.join(map(str, self.greedy))}; no sample is scored by a subset it chose.",
        ]


def _formatted(figure: str, value: float, sign: str = "") -> str:
    if figure in ("error", "coverage"):
        return f"{value:{sign}.2%}"
    return f"{value:{sign}#.4g}" if figure in ("rmse", "mae") else f"{value:{sign}.3f}"
