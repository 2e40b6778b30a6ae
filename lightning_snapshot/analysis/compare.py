"""`compare`: every way to ship a run, scored on held-out data."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import Metric

from lightning_snapshot.analysis.batches import Unpack
from lightning_snapshot.analysis.candidates import Candidates
from lightning_snapshot.analysis.collect import MAX_BYTES, DataPass
from lightning_snapshot.analysis.comparison import Comparison
from lightning_snapshot.analysis.monitored import MonitoredComparison, monitored_rows, validated
from lightning_snapshot.analysis.soup import recalibrate, recalibrating
from lightning_snapshot.analysis.task_comparison import FIGURES, TaskComparison
from lightning_snapshot.analysis.trainers import own_trainer
from lightning_snapshot.base import arguments
from lightning_snapshot.base.names import listed
from lightning_snapshot.ema.callback import EMACallback
from lightning_snapshot.ensemble.hooks import overrides
from lightning_snapshot.ensemble.merging import Average
from lightning_snapshot.ensemble.targets import Target, find_targets
from lightning_snapshot.ensemble.uncertainty import TASKS, Task
from lightning_snapshot.storage.files import PathLike
from lightning_snapshot.storage.importers import load_weights
from lightning_snapshot.storage.sources import Sources, resolve


def compare(
    model: nn.Module,
    snapshots: Sources,
    dataloader: Iterable[Any] | None = None,
    *,
    datamodule: pl.LightningDataModule | None = None,
    monitor: str | None = None,
    mode: Literal["min", "max"] = "min",
    average: Average = "mean",
    loss_fn: Callable[..., Any] | None = None,
    outside_target: Literal["error", "newest"] = "error",
    task: Task | None = None,
    metrics: Mapping[str, Metric] | None = None,
    unpack: Unpack | None = None,
    ignore_index: int | None = -100,
    max_bytes: int = MAX_BYTES,
    seed: int = 0,
    ema: EMACallback | Mapping[str, Any] | PathLike | None = None,
    train_dataloader: Iterable[Any] | None = None,
    ensembles: bool = True,
    target: Target | Iterable[Target] | None = None,
    class_dim: int | None = None,
    trainer: pl.Trainer | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    weights_only: bool = True,
) -> Comparison:
    """Score each snapshot, the last m for each m, the soup and the moving average. Give `monitor` or `task`.

    Args:
        model: Supplies the code, and is left as it was.
        snapshots: As for `SnapshotEnsembleModule`.
        dataloader: Held-out data; by default that of `datamodule`, or else of the model's `val_dataloader`.
        datamodule: Gives the validation data and its batch transfer hooks.
        monitor: A name that the module's validation logs. That runs once for each row.
        mode: With `monitor`, whether a low or a high value is better.
        average: With `monitor`, as for `SnapshotEnsembleModule`.
        loss_fn: Likewise.
        outside_target: Likewise.
        task: ``"multiclass"``, ``"binary"``, ``"multilabel"`` or ``"regression"``, to score what `forward` returns.
            That reads the data once, and adds a greedy subset and intervals.
        metrics: With `task`, further torchmetrics by name. They get probabilities or predicted values, and labels.
        unpack: With `task`, gives a batch's ``(inputs, labels)``, if its layout is unusual.
        ignore_index: With `task`, a class label that is not scored.
        max_bytes: With `task`, the most memory that one batch's predictions and the samples' scores may take.
        seed: With `task`, for the folds and the bootstrap. torch's global random stream is not used for them.
        ema: An `EMACallback`, a state dict or a checkpoint, for the ``"ema"`` row.
        train_dataloader: Data on which to recalibrate the soup's BatchNorm.
        ensembles: Whether to have the rows of more than one member.
        target: The submodule that gives the predictions, if the model has no `forward` or its steps go around it.
        class_dim: The dimension of classes, for outputs of more than two dimensions.
        trainer: A Trainer whose device and precision to use, and with `monitor` its `limit_val_batches`. It is not run.
        device: Where to run; by default the first device of `trainer`, or else where the model is.
        progress: Whether to show progress.
        weights_only: ``False`` opens files that could run code as they load. Use it only on files that you trust.

    Example:
        >>> snapshots = [{"weight": torch.tensor([[w]])} for w in (1.0, 3.0)]
        >>> data = [(x, 2 * x) for x in torch.arange(40.0).view(4, 10, 1)]
        >>> result = compare(nn.Linear(1, 1, bias=False), snapshots, data, task="regression", progress=False)
        >>> result.winner, result.rows["soup"]["rmse"]
        ('soup', 0.0)
    """
    if (monitor is None) == (task is None):
        raise ValueError(
            '`compare` needs exactly one way to score. Give either `monitor`, such as "val_loss", or `task`, such as '
            '"multiclass".'
        )
    if dataloader is not None and datamodule is not None:
        raise ValueError("The data is given twice. Give either `dataloader` or `datamodule`.")
    for_a_monitor = {"mode": mode != "min", "average": average != "mean", "loss_fn": loss_fn}
    other_form = for_a_monitor if task else {"metrics": metrics, "unpack": unpack}
    if unused := [f"`{name}`" for name, is_given in other_form.items() if is_given]:
        raise ValueError(f"{listed(unused)} has no effect with `{'task' if task else 'monitor'}`. Leave it out.")
    if not isinstance(model, nn.Module):
        raise arguments.invalid("model", model, "an instance of a LightningModule or nn.Module")
    options = {"target": list(find_targets(model, target)), "class_dim": class_dim, "outside_target": outside_target}
    sources = resolve(snapshots, weights_only=weights_only)
    candidates = Candidates(model, sources, options, ensembles=arguments.flag("ensembles", ensembles))
    averaged, where = _average_in(ema, weights_only), _device_for(model, trainer, device)

    def add_singles(recalibrate: Callable[[Any, nn.Module], object]) -> None:
        candidates.add_soup(None if train_dataloader is None else partial(recalibrate, train_dataloader))
        if averaged is not None:
            candidates.add("ema", averaged)

    if task is not None:
        arguments.choice("task", task, TASKS)
        own_metrics = _checked(metrics)
        add_singles(lambda data, member: recalibrate(member.to(where), data, unpack, datamodule))
        with _validation_data(candidates.model, dataloader, datamodule) as data:
            title = "Comparing" if progress else None
            reading = DataPass(data, task, unpack, ignore_index, max_bytes, datamodule, trainer, title)
            return TaskComparison(candidates, reading, where, own_metrics, seed, greedy=ensembles)

    assert monitor is not None
    arguments.choice("mode", mode, ("min", "max"))
    if not overrides(candidates.model, "validation_step"):
        raise ValueError(
            f"`monitor` needs a LightningModule with a `validation_step`. For {type(model).__name__}, use `task`."
        )
    candidates.options |= {"average": average, "loss_fn": loss_fn}
    with own_trainer(candidates.model, where, trainer, datamodule, progress=progress) as validator:
        add_singles(partial(_recalibrate_by_validating, validator, datamodule))
        validate = partial(validated, validator, dataloaders=dataloader, datamodule=datamodule)
        return MonitoredComparison(
            candidates, monitored_rows(candidates, validate, monitor, progress=progress), monitor, mode
        )


def _recalibrate_by_validating(validator: Any, datamodule: Any, data: Any, member: nn.Module) -> None:
    """Recalibrate BatchNorm by running the module's own validation step, which knows how to read its batches."""
    if datamodule is not None:  # For its batch transfer hooks.
        datamodule = copy.copy(datamodule)
        datamodule.val_dataloader, data = lambda loader=data: loader, None
    with recalibrating(member) as norms:
        if norms:
            validated(validator, member, data, datamodule)


def _average_in(ema: EMACallback | Mapping[str, Any] | PathLike | None, weights_only: bool) -> Mapping[str, Any] | None:
    if not isinstance(ema, EMACallback):
        return ema if isinstance(ema, Mapping | None) else load_weights(ema, weights_only=weights_only)
    if not ema.num_updates:
        raise ValueError("`ema` has made no update, so it has no average. Leave it out.")
    return ema.averaged_state_dict()


def _device_for(model: nn.Module, trainer: pl.Trainer | None, device: str | torch.device | None) -> torch.device:
    if device is not None:
        return arguments.device("device", device)
    if trainer is not None:
        return trainer.strategy.root_device
    return next((each.device for each in model.parameters() if not each.is_meta), torch.device("cpu"))


def _checked(metrics: Mapping[str, Metric] | None) -> dict[str, Metric]:
    if metrics is None:
        return {}
    if not (hasattr(metrics, "items") and all(isinstance(metric, Metric) for metric in metrics.values())):
        raise arguments.invalid("metrics", metrics, "a dict of torchmetrics, or a MetricCollection")
    if taken := [name for name, _ in metrics.items() if name in FIGURES]:
        raise ValueError(f"`compare` has a figure of its own named {listed(map(repr, taken))}. Rename it in `metrics`.")
    return dict(metrics.items())


@contextmanager
def _validation_data(model: Any, dataloader: Any, datamodule: Any) -> Iterator[Iterable[Any]]:
    if dataloader is not None:
        yield dataloader
        return
    source = model if datamodule is None else datamodule
    if not overrides(source, "val_dataloader"):
        raise ValueError(f"{type(source).__name__} has no `val_dataloader`. Give `dataloader`.")
    if datamodule is not None:
        datamodule.prepare_data()
        datamodule.setup("validate")
    try:
        data = source.val_dataloader()
        if isinstance(data, Mapping) or (
            isinstance(data, list | tuple) and any(isinstance(each, DataLoader) for each in data)
        ):
            raise ValueError(
                "`val_dataloader` gives several loaders. Pass one of them as `dataloader`, or use `monitor`."
            )
        yield data
    finally:
        if datamodule is not None:
            datamodule.teardown("validate")
