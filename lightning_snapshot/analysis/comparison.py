"""The result of `compare`."""

import math
from abc import abstractmethod
from typing import Any, NamedTuple

from torch import Tensor
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from lightning_snapshot.analysis import plots
from lightning_snapshot.analysis.candidates import GREEDY, Candidates
from lightning_snapshot.analysis.table import Table
from lightning_snapshot.base.arguments import choice
from lightning_snapshot.ensemble.module import SnapshotEnsembleModule


class Difference(NamedTuple):
    """A figure minus the baseline's, and the ends of its 95% bootstrap interval, which are NaN with `monitor`."""

    value: float
    low: float
    high: float


class Comparison(Table):
    """The candidates' figures. It shows as a table.

    Attributes:
        rows: Each candidate's figures, and its ``"cost"`` in forward passes.
        differences: For each candidate, its main figures minus the baseline's.
        baseline: The name of the last snapshot.
        winner: The best candidate. With `task`, that is the baseline unless another clearly beats it.
        greedy: With `task`, the numbers, from 1, of the snapshots that the greedy search picks on all the data.
        expected: With `task`, the figures of picking the lowest loss, on samples that the pick did not see.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from lightning_snapshot import compare
        >>> snapshots = [{"weight": torch.tensor([[w]])} for w in (1.0, 3.0)]
        >>> data = [(x, 2 * x) for x in torch.arange(40.0).view(4, 10, 1)]
        >>> result = compare(nn.Linear(1, 1, bias=False), snapshots, data, task="regression", progress=False)
        >>> result.rows["last 2"]["cost"], result.state_dict()["weight"]
        (2, tensor([[2.]]))
    """

    winner: str
    differences: dict[str, dict[str, Difference]]

    def __init__(self, candidates: Candidates, rows: dict[str, dict[str, float]], figure: str, sign: int) -> None:
        self._candidates, self._figure, self._sign = candidates, figure, sign
        self.rows = {
            name: {**row, "cost": row.get("cost", len(candidates.members[name]))} for name, row in rows.items()
        }
        self.baseline, self.greedy, self.expected = candidates.baseline, list[int](), dict[str, float]()

    def build(self, name: str) -> SnapshotEnsembleModule:
        """The candidate of this row, ready to call or to give to a Trainer."""
        return self._candidates.build(choice("name", name, list(self.rows)))

    def best(self) -> SnapshotEnsembleModule:
        """Build the winner."""
        return self.build(self.winner)

    def state_dict(self, name: str | None = None) -> dict[str, Any]:
        """The weights of a row that is one model, for the model's own `load_state_dict`.

        By default that is the winner if it is one model, and otherwise the best such row.
        """
        singles = [row for row in self.rows if len(self._candidates.members[row]) == 1]
        if name is None:
            name = self.winner if self.winner in singles else self._best_of([row for row in singles if row != GREEDY])
        if choice("name", name, list(self.rows)) not in singles:
            raise ValueError(
                f"{name!r} is an ensemble, which has no one set of weights. Use `build({name!r}).save(path)`."
            )
        return self._candidates.state_dict(name)

    @abstractmethod
    def disagreement(self) -> Tensor:
        """For each pair of snapshots, the share of predictions on which their classes differ."""

    @abstractmethod
    def plot(self) -> Figure:
        """Draw the scores against ensemble size and, for classification, disagreement and reliability."""

    def _best_of(self, names: list[str]) -> str:
        """The row with the best figure that is not NaN. Among equals, that is the cheapest, and then the baseline."""
        scores = {name: self._sign * self.rows[name][self._figure] for name in names}
        if not (names := [name for name in names if not math.isnan(scores[name])]):
            raise ValueError(
                f"The {self._figure} of every candidate is NaN. Look for values that are not finite in the data."
            )
        return min(names, key=lambda name: (scores[name], len(self._candidates.members[name]), name != self.baseline))

    def _draw_sizes(self, axes: Axes, figure: str) -> None:
        sizes = [self.baseline, *(name for name in self.rows if name.startswith("last "))]
        others = {name: row[figure] for name, row in self.rows.items() if name in ("soup", "ema")}
        plots.draw_sizes(axes, figure, [self.rows[name][figure] for name in sizes], others)

    def _marked(self, name: str) -> str:
        return f"{name} *" if name == self.winner else name
