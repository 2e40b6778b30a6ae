"""`compare`: every way to ship a run, scored in one pass over the data."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from lightning_snapshot.analysis.batches import Unpack, load_into, restoring_weights
from lightning_snapshot.analysis.collect import MAX_BYTES, collect
from lightning_snapshot.analysis.comparison import Comparison
from lightning_snapshot.analysis.scoring import Scoring
from lightning_snapshot.analysis.soup import recalibrate_batchnorm, soup
from lightning_snapshot.analysis.tasks import Classification, Regression
from lightning_snapshot.base import arguments
from lightning_snapshot.base.names import renamed_like
from lightning_snapshot.ema.callback import EMACallback
from lightning_snapshot.ensemble.core import Target
from lightning_snapshot.ensemble.module import SnapshotEnsembleModule
from lightning_snapshot.ensemble.uncertainty import TASKS, Task
from lightning_snapshot.storage.files import PathLike
from lightning_snapshot.storage.importers import load_weights
from lightning_snapshot.storage.sources import Source, Sources, load, resolve


def compare(
    model: nn.Module,
    snapshots: Sources,
    dataloader: Iterable[Any],
    *,
    task: Task,
    ema: EMACallback | Mapping[str, Any] | PathLike | None = None,
    train_dataloader: Iterable[Any] | None = None,
    metrics: Mapping[str, Metric] | None = None,
    unpack: Unpack | None = None,
    target: Target | None = None,
    class_dim: int | None = None,
    ignore_index: int | None = -100,
    device: str | torch.device | None = None,
    max_bytes: int = MAX_BYTES,
    seed: int = 0,
    progress: bool = True,
) -> Comparison:
    """Score each snapshot, the last m for each m, a greedy subset, the soup and the moving average.

    Args:
        model: Supplies the code. Its `forward` returns logits, values, or a (mean, variance) pair.
        snapshots: As for `SnapshotEnsembleModule`.
        dataloader: Held-out data. It is read once.
        task: ``"multiclass"``, ``"binary"``, ``"multilabel"`` or ``"regression"``.
        ema: An `EMACallback`, a state dict or a checkpoint, for the ``"ema"`` row.
        train_dataloader: Data on which to recalibrate the soup's BatchNorm.
        metrics: Further torchmetrics by name. They get probabilities or predicted values, and labels.
        unpack: Gives a batch's ``(inputs, labels)``, if its layout is unusual.
        target: The submodule that gives the predictions, if the model has no `forward` or its steps go around it.
        class_dim: The dimension of classes, for outputs of more than two dimensions.
        ignore_index: A class label that is not scored.
        device: Where to run the members; by default where the model is.
        max_bytes: The most memory that the kept predictions may take.
        seed: For the folds and the bootstrap. torch's global random stream is not used for them.
        progress: Whether to show a progress bar.
    """
    arguments.choice("task", task, TASKS)
    if metrics is not None and not (hasattr(metrics, "items") and all(isinstance(m, Metric) for m in metrics.values())):
        raise arguments.invalid("metrics", metrics, "a dict of torchmetrics, or a MetricCollection")
    sources = resolve(snapshots)
    singles: dict[str, Source] = {"soup": _soup(model, sources, train_dataloader, unpack)}
    if isinstance(ema, EMACallback) and not ema.num_updates:
        raise ValueError("`ema` has made no update, so it has no average. Leave it out.")
    if ema is not None:
        given = ema.averaged_state_dict() if isinstance(ema, EMACallback) else ema
        singles["ema"] = given if isinstance(given, Mapping) else load_weights(given)
    build = partial(SnapshotEnsembleModule, model, target=target, class_dim=class_dim)
    everyone = build([*sources, *singles.values()])
    everyone.to(everyone.device if device is None else arguments.device("device", device))
    collected = collect(
        everyone.member_outputs,
        dataloader,
        everyone.device,
        task=task,
        unpack=unpack,
        class_dim=class_dim,
        ignore_index=None if task == "multilabel" else ignore_index,
        max_bytes=max_bytes,
        title="Comparing" if progress else None,
    )
    has_variance = collected[0].values.shape[2] == 2
    scorer = Regression(has_variance=has_variance) if task == "regression" else Classification(task)
    return Comparison(build, sources, singles, Scoring(collected, scorer, seed), dict((metrics or {}).items()), task)


def _soup(model: nn.Module, sources: list[Source], train: Iterable[Any] | None, unpack: Unpack | None) -> Source:
    own = model.state_dict()
    state = renamed_like(soup(sources), own)
    frozen = renamed_like(load(sources[-1], len(sources) - 1).frozen, own)
    state |= {key: own[key] for key in frozen.keys() & own.keys()}
    if train is not None:
        with restoring_weights(model):
            load_into(model, state)
            recalibrate_batchnorm(model, train, unpack=unpack)
            state |= {
                key: buffer.clone() for key, buffer in model.named_buffers(remove_duplicate=False) if key in state
            }
    return state
