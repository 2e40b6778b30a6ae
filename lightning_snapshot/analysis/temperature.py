"""Temperature scaling (Guo et al. 2017)."""

from collections.abc import Iterable
from typing import Any, Literal

from lightning_snapshot.analysis.batches import Unpack
from lightning_snapshot.analysis.collect import MAX_BYTES, collect
from lightning_snapshot.analysis.tasks import Elements
from lightning_snapshot.base.arguments import choice
from lightning_snapshot.base.structure import map_tensors
from lightning_snapshot.ensemble.module import SnapshotEnsembleModule


def fit_temperature(
    ensemble: SnapshotEnsembleModule,
    dataloader: Iterable[Any],
    *,
    task: Literal["multiclass", "binary", "multilabel"],
    unpack: Unpack | None = None,
    ignore_index: int | None = -100,
    max_bytes: int = MAX_BYTES,
) -> float:
    """Set, and return, the `temperature` between 0.01 and 100 that gives the ensemble its lowest NLL on held-out data.

    The arguments are as for `compare`. The predicted classes do not change. With a `target`, it must be the
    submodule that gives the final logits.
    """
    choice("task", task, ("multiclass", "binary", "multilabel"))
    before, ensemble.temperature = ensemble.temperature, 1.0
    try:
        collected = collect(
            lambda *args, **kwargs: map_tensors(lambda tensor: tensor[None], ensemble(*args, **kwargs)),
            dataloader,
            ensemble.device,
            task=task,
            unpack=unpack,
            class_dim=ensemble.ensemble.merger.class_dim,
            ignore_index=ignore_index,
            max_bytes=max_bytes,
            title=None,
        )
    finally:
        ensemble.temperature = before
    low, high = 0.01, 100.0
    while high / low > 1 + 1e-6:  # The NLL is convex in 1 / T, so its slope changes sign once.
        middle = (low * high) ** 0.5
        low, high = (middle, high) if sum(_slope(batch, middle) for batch in collected) > 0 else (low, middle)
    ensemble.temperature = low
    return low


def _slope(batch: Elements, temperature: float) -> float:
    """The derivative of the summed NLL with respect to 1 / T."""
    logits = batch.values[0].double()
    expected = ((logits / temperature).softmax(1) * logits).nansum(1)
    return float((expected - logits.gather(1, batch.truth[:, None])[:, 0]).sum())
