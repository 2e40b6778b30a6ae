"""Temperature scaling (Guo et al. 2017)."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.polynomial.chebyshev import Chebyshev, chebpts2

from lightning_snapshot.analysis.batches import Unpack
from lightning_snapshot.analysis.collect import MAX_BYTES, DataPass
from lightning_snapshot.analysis.tasks import Elements
from lightning_snapshot.base.arguments import choice
from lightning_snapshot.base.structure import map_tensors
from lightning_snapshot.ensemble.module import SnapshotEnsembleModule

# The NLL's slope is smooth in log T. So one pass adds it up at these values, and a polynomial gives it in between.
_LOG_TEMPERATURES = math.log(100) * chebpts2(48)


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

    Example:
        >>> import torch
        >>> ensemble = SnapshotEnsembleModule(torch.nn.Linear(1, 1, bias=False), [{"weight": torch.ones(1, 1)}])
        >>> logits, labels = torch.full((4, 1), math.log(9)), torch.tensor([1, 1, 1, 0])  # 90% sure, and 75% right.
        >>> round(fit_temperature(ensemble, [(logits, labels)], task="binary"), 3)
        2.0
    """
    choice("task", task, ("multiclass", "binary", "multilabel"))
    slopes = np.zeros_like(_LOG_TEMPERATURES)
    before, ensemble.temperature = ensemble.temperature, 1.0
    try:
        DataPass(dataloader, task, unpack, ignore_index, max_bytes).run(
            ensemble,
            lambda *args, **kwargs: map_tensors(lambda tensor: tensor[None], ensemble(*args, **kwargs)),
            lambda batch: np.add(slopes, _slopes(batch), out=slopes),
        )
    finally:
        ensemble.temperature = before
    ensemble.temperature = math.exp(_root(slopes))
    return ensemble.temperature


def _slopes(batch: Elements) -> list[float]:
    """The derivative of the summed NLL with respect to 1 / T, at each temperature."""
    logits = batch.values[0]
    logits = logits - logits.gather(1, batch.truth[:, None])
    if logits.isnan().any():
        raise ValueError(
            "The ensemble's output is NaN or not finite for some labels. Look for such values in the data."
        )
    finite = logits.nan_to_num(neginf=0)  # A masked class has no probability.
    return [float(((logits / math.exp(each)).softmax(1) * finite).sum(1).double().sum()) for each in _LOG_TEMPERATURES]


def _root(slopes: np.ndarray) -> float:
    """The log of the best temperature. The NLL is convex in 1 / T, so its slope changes sign once."""
    too_low = int((slopes > 0).sum())
    low, high = _LOG_TEMPERATURES[max(too_low - 1, 0)], _LOG_TEMPERATURES[min(too_low, len(slopes) - 1)]
    slope = Chebyshev.fit(_LOG_TEMPERATURES, slopes, len(slopes) - 1)
    while high - low > 1e-7:
        middle = (low + high) / 2
        low, high = (middle, high) if slope(middle) > 0 else (low, middle)
    return float(low)
