"""A comparison of what `forward` returns, from one pass over the data."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torchmetrics import Metric
lazy from matplotlib.figure import Figure

from lightning_snapshot.analysis import plots
from lightning_snapshot.analysis.candidates import GREEDY, Candidates
from lightning_snapshot.analysis.collect import DataPass
from lightning_snapshot.analysis.comparison import Comparison
from lightning_snapshot.analysis.scoring import Scoring
from lightning_snapshot.base.arguments import choice
from lightning_snapshot.ensemble.module import SnapshotEnsembleModule

FIGURES = ("error", "nll", "brier", "ece", "rmse", "mae", "coverage", "cost")


class TaskComparison(Comparison):
    """The winner has the lowest loss among the rows that clearly beat the baseline."""

    def __init__(
        self,
        candidates: Candidates,
        reading: DataPass,
        device: torch.device,
        metrics: Mapping[str, Metric],
        seed: int,
        *,
        greedy: bool,
    ) -> None:
        singles = {name: candidates.members.pop(name) for name in ("soup", "ema") if name in candidates.members}
        candidates.members |= ({GREEDY: []} if greedy else {}) | singles
        self._scoring = scoring = Scoring(candidates.members, candidates.n_snapshots, reading.task, metrics, seed)
        everyone = SnapshotEnsembleModule(candidates.model, candidates.sources, **candidates.options).to(device)
        reading.run(everyone, everyone.member_outputs, scoring.add, scoring.bytes_per_sample)
        scoring.score_held()
        loss, rows, self._task = scoring.scorer.loss, scoring.rows(), reading.task
        candidates.options["average"] = scoring.scorer.average
        if greedy:
            candidates.members[GREEDY] = scoring.selection.on_all()
        super().__init__(candidates, rows, loss, 1)

        self.greedy = [index + 1 for index in candidates.members.get(GREEDY, ())]
        self.differences, self.expected = scoring.differences(rows, self.baseline), scoring.expected()
        gains = [name for name, differences in self.differences.items() if differences[loss].high < 0]
        self.winner = self._best_of(
            gains or ([self.baseline] if math.isfinite(rows[self.baseline][loss]) else list(rows))
        )

    def disagreement(self) -> Tensor:
        choice("task", self._task, ("multiclass", "binary", "multilabel"))
        return self._scoring.disagreement.compute() if self._candidates.n_snapshots > 1 else torch.zeros(1, 1)

    def plot(self) -> Figure:
        figures, has_classes = self._scoring.figures, self._task != "regression"
        has_pairs = has_classes and self._candidates.n_snapshots > 1
        figure, panels = plots.panels(len(figures) + int(has_classes) + int(has_pairs))
        for name in figures:
            self._draw_sizes(panels.pop(0), name)
        if has_classes:
            bins = {name: self._scoring.totals[name].bins.sum(0) for name in (self.baseline, self.winner)}
            plots.draw_reliability(panels.pop(), bins)
        if has_pairs:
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
            lines.append(
                [self._marked(name), *values, *(["baseline"] * len(changes) if name == self.baseline else differences)]
            )
        return lines

    def _notes(self) -> list[str]:
        scorer = self._scoring.scorer
        expected = ", ".join(f"{name} {_formatted(name, self.expected[name])}" for name in self._scoring.figures)
        reason = "has the lowest" if self.winner != self.baseline else "stands: nothing has a clearly lower"
        notes = [
            f"* {self.winner} {reason} {scorer.loss}. Picking the lowest gives {expected} on samples not used to pick.",
            f"greedy is snapshots {', '.join(map(str, self.greedy))}; no sample is scored by a subset it chose.",
        ]
        return notes if self.greedy else notes[:1]


def _formatted(figure: str, value: float, sign: str = "") -> str:
    if figure in ("error", "coverage"):
        return f"{value:{sign}.2%}"
    return f"{value:{sign}#.4g}" if figure in ("rmse", "mae") else f"{value:{sign}.3f}"
