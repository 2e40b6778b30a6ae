"""A comparison in which each row is what the module's own validation logs."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from tqdm.auto import tqdm
lazy from matplotlib.figure import Figure

from lightning_snapshot.analysis import plots
from lightning_snapshot.analysis.candidates import Candidates
from lightning_snapshot.analysis.comparison import Comparison, Difference
from lightning_snapshot.base.arguments import invalid
from lightning_snapshot.base.intercept import intercept
from lightning_snapshot.base.names import listed
from lightning_snapshot.base.randomness import forked_randomness
from lightning_snapshot.base.undo import until_undone
from lightning_snapshot.ensemble.entries import modules_but_metrics
from lightning_snapshot.ensemble.hooks import ModelHooks
from lightning_snapshot.ensemble.member import template_of
from lightning_snapshot.ensemble.submodules import SubmoduleRecord
from lightning_snapshot.training.callback import without_weight_callbacks


def validated(trainer: Any, module: nn.Module, dataloaders: Any, datamodule: Any) -> dict[str, float]:
    """What a validation logs. Each sees the same random numbers, so that a noisy loss can still be compared."""
    is_an_ensemble = isinstance(module, ModelHooks)  # It keeps its members' weights by itself.
    with (
        forked_randomness(trainer.strategy.root_device),
        nullcontext() if is_an_ensemble else _keeping_its_weights(module),
    ):
        results = trainer.validate(module, dataloaders, verbose=False, datamodule=datamodule)
    return {name: value for result in results for name, value in result.items()}


@contextmanager
def _keeping_its_weights(model: nn.Module) -> Iterator[None]:
    """A block in which neither the model's `setup` nor the callbacks that it configures can put in other weights."""
    submodules = SubmoduleRecord(model, modules_but_metrics(model))

    def setup(original: Callable[..., Any], stage: str) -> None:
        original(stage)
        submodules.restore()

    with (
        until_undone(intercept(model, "setup", setup)),
        until_undone(intercept(model, "configure_callbacks", lambda original: without_weight_callbacks(original()))),
    ):
        yield


def monitored_rows(
    candidates: Candidates, validate: Callable[[nn.Module], dict[str, float]], monitor: str, *, progress: bool
) -> dict[str, dict[str, float]]:
    """Each candidate's logged values. Copies of the model do the work, so its own metrics are untouched."""
    rows, model = {}, candidates.model
    # An ensemble comes first, so that a missing `target` is found at once.
    order = sorted(candidates.members, key=lambda name: len(candidates.members[name]) == 1)
    for name in tqdm(order, desc="Comparing", disable=not progress, leave=False):
        if len(candidates.members[name]) == 1:
            rows[name] = validate(candidates.as_a_model(name))
        else:
            try:
                rows[name] = validate(
                    candidates.build(name, candidates.in_the_models_modes(template_of(model)[id(model)]))
                )
            except (RuntimeError, ValueError) as error:
                error.add_note(f"This is from the row {name!r}. To compare only single models, pass `ensembles=False`.")
                raise
        if monitor not in rows[name]:
            logged = listed(map(repr, rows[name]), 20) or "nothing; is the data empty, or used up after one pass?"
            raise invalid("monitor", monitor, f"a name that the validation logs, which for {name!r} is {logged}")
    return {name: rows[name] for name in candidates.members}


class MonitoredComparison(Comparison):
    """The winner is the row with the best `monitor`. With one value for each row, there are no intervals."""

    def __init__(self, candidates: Candidates, rows: Mapping[str, dict[str, float]], monitor: str, mode: str) -> None:
        super().__init__(candidates, dict(rows), monitor, 1 if mode == "min" else -1)
        start = rows[self.baseline][monitor]
        self.differences = {
            name: {monitor: Difference(row[monitor] - start, math.nan, math.nan)} for name, row in rows.items()
        }
        self.winner = self._best_of(list(rows))

    def disagreement(self) -> Tensor:
        raise ValueError("A comparison by `monitor` sees no predictions. Use `task`, or `PairwiseDisagreement`.")

    def plot(self) -> Figure:
        figure, (axes,) = plots.panels(1)
        self._draw_sizes(axes, self._figure)
        return figure

    def _cells(self) -> list[list[str]]:
        names = list(dict.fromkeys([self._figure, *(name for name in self.rows[self.baseline] if name != "cost")]))
        lines = [["", *names, "cost", f"Δ {self._figure}"]]
        for name, row in self.rows.items():
            change = "baseline" if name == self.baseline else f"{self.differences[name][self._figure].value:+#.3g}"
            values = (f"{row.get(each, math.nan):#.5g}" for each in names)
            lines.append([self._marked(name), *values, f"{len(self._candidates.members[name])}x", change])
        return lines

    def _notes(self) -> list[str]:
        return [f"* {self.winner} has the {'lowest' if self._sign > 0 else 'highest'} {self._figure} on this data."]
