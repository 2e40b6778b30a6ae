"""Drawing, with matplotlib, which the ``plot`` extra installs."""

from collections.abc import Mapping, Sequence

from torch import Tensor
lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import MaxNLocator, PercentFormatter

from lightning_snapshot.cycles.callback import SnapshotEnsembleCallback

_FEWEST_IN_A_BIN = 10


def panels(count: int, width: float = 4.4) -> tuple[Figure, list[Axes]]:
    """A new figure with `count` panels, at most two to a row if there are four."""
    rows = 2 if count == 4 else 1
    figure = pyplot.figure(figsize=(width * count / rows, 3.4 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, count // rows, index + 1) for index in range(count)]


def plot_learning_rate(cycles: SnapshotEnsembleCallback) -> Figure:
    """Draw the learning rate of a run's finished cycles, with a mark at each snapshot.

    Example:
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lightning import Trainer
        >>> from lightning_snapshot import SnapshotEnsembleCallback
        >>> cycles = SnapshotEnsembleCallback(n_cycles=2)
        >>> Trainer(max_steps=8, callbacks=[cycles], barebones=True).fit(BoringModel())
        >>> plot_learning_rate(cycles).savefig("rates.png")
    """
    rates, snapshots = cycles.learning_rates(), cycles.snapshots
    if not snapshots:
        raise ValueError("No cycle has finished yet. Plot after `fit`.")
    figure, (axes,) = panels(1, width=8)
    first = snapshots[-1].step - len(rates) + 1
    axes.plot(range(first, first + len(rates)), rates)
    steps = [snapshot.step for snapshot in snapshots]
    axes.plot(steps, [rates[step - first] for step in steps], "o", color="C3", label="snapshot")
    axes.set(xlabel="optimizer step", ylabel="learning rate")
    figure.legend(loc="outside upper right", frameon=False)
    return figure


def draw_sizes(axes: Axes, figure: str, by_size: Sequence[float], others: Mapping[str, float]) -> None:
    """A figure against the number of members, with a level line for each single model in `others`."""
    axes.plot(range(1, len(by_size) + 1), by_size, "o-", label="last m snapshots")
    for index, (name, value) in enumerate(others.items()):
        axes.axhline(value, color=f"C{index + 1}", linestyle="--", label=name)
    axes.set_xlabel("ensemble size m")
    axes.set_ylabel(figure, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if figure == "error":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)


def draw_disagreement(axes: Axes, matrix: Tensor) -> None:
    """The share of differing predictions for each pair of snapshots."""
    edge = len(matrix) + 0.5
    image = axes.imshow(matrix.numpy(), cmap="Blues", vmin=0, extent=(0.5, edge, edge, 0.5))
    axes.figure.colorbar(image, ax=axes, format=PercentFormatter(1), label="disagreement")
    axes.set(xlabel="snapshot", ylabel="snapshot")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    if len(matrix) <= 6:
        for row, values in enumerate(matrix.tolist()):
            for column, value in enumerate(values):
                colour = "white" if value > 0.6 * matrix.max() else "black"
                axes.text(
                    column + 1, row + 1, f"{100 * value:.1f}", ha="center", va="center", color=colour, size="small"
                )


def draw_reliability(axes: Axes, bins: Mapping[str, Tensor]) -> None:
    """How often predictions of each probability came true, from `Totals.bins`. Those with too few are left out."""
    axes.plot([0, 1], [0, 1], ":", color="grey", label="calibrated")
    for name, sums in bins.items():
        counts, *totals = sums[sums[:, 0] >= _FEWEST_IN_A_BIN].T
        points = [total / counts for total in totals]
        axes.plot(*(values.numpy() for values in points), "o-", markersize=4, label=name)
    axes.set(xlabel="predicted probability", ylabel="observed frequency")
    axes.legend(frameon=False)
