"""Validating a range of post-hoc EMA widths."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Literal

import lightning.pytorch as pl
import torch
from torch import nn
lazy from matplotlib.figure import Figure

from lightning_snapshot.analysis import plots
from lightning_snapshot.analysis.monitored import validated
from lightning_snapshot.analysis.table import Table
from lightning_snapshot.analysis.trainers import own_trainer
from lightning_snapshot.base.arguments import choice, invalid
from lightning_snapshot.base.modes import unmerged
from lightning_snapshot.base.names import renamed_like
from lightning_snapshot.posthoc.reconstruct import profile_error, reconstruct_ema
from lightning_snapshot.storage.files import PathLike


class Sweep(Table):
    """The result of `sweep_ema`. It shows as a table.

    Attributes:
        rows: For each width, what the module logged.
        profile_errors: For each width, how well its weighting of the steps could be matched.

    Example:
        >>> Sweep({0.05: {"loss": 0.4}, 0.1: {"loss": 0.3}}, profile_errors={0.05: 0.0, 0.1: 0.0}).best("loss")
        0.1
    """

    def __init__(self, rows: Mapping[float, Mapping[str, float]], profile_errors: Mapping[float, float]) -> None:
        self.rows, self.profile_errors = rows, profile_errors
        self._logged = list(next(iter(rows.values())))

    def best(self, metric: str, mode: Literal["min", "max"] = "min") -> float:
        """The width with the best `metric`."""
        choice("metric", metric, self._logged)
        sign = 1 if choice("mode", mode, ("min", "max")) == "min" else -1
        scores = {width: sign * row[metric] for width, row in self.rows.items()}
        return min(scores, key=lambda width: (scores[width] != scores[width], scores[width]))  # NaN comes last.

    def plot(self, *metrics: str) -> Figure:
        """Draw the named metrics, by default all, against the width."""
        names = [choice("metric", metric, self._logged) for metric in metrics] or self._logged
        figure, panels = plots.panels(len(names))
        for axes, name in zip(panels, names, strict=True):
            axes.plot(list(self.rows), [row[name] for row in self.rows.values()], "o-")
            axes.set_xlabel("sigma_rel")
            axes.set_ylabel(name, parse_math=False)
        return figure

    def _cells(self) -> list[list[str]]:
        lines = [
            [f"{width:g}", *(f"{row[name]:#.5g}" for name in self._logged), f"{self.profile_errors[width]:.1e}"]
            for width, row in self.rows.items()
        ]
        return [["sigma_rel", *self._logged, "profile error"], *lines]


def sweep_ema(
    model: pl.LightningModule,
    dirpath: PathLike,
    dataloaders: Any = None,
    *,
    datamodule: pl.LightningDataModule | None = None,
    sigma_rels: Iterable[float] = (0.03, 0.05, 0.075, 0.10, 0.125, 0.15, 0.20, 0.25),
    step: int | None = None,
    trainer: pl.Trainer | None = None,
    weights_only: bool = True,
) -> Sweep:
    """Run the model's own validation on the average of each width. The model's weights are left as they were.

    Every width sees the same random numbers, so a noisy loss such as a diffusion model's still gives a smooth curve.

    Args:
        model: The module.
        dirpath: The folder of a `PostHocEMACallback`.
        dataloaders: As for `Trainer.validate`.
        datamodule: Likewise.
        sigma_rels: The widths.
        step: As for `reconstruct_ema`.
        trainer: The Trainer to validate with; by default one on one device that writes nothing.
        weights_only: As for `reconstruct_ema`.

    Example:
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lightning import Trainer
        >>> from lightning_snapshot import PostHocEMACallback
        >>> posthoc = PostHocEMACallback(save_every_n_steps=4)
        >>> Trainer(max_steps=32, callbacks=[posthoc], barebones=True).fit(BoringModel())
        >>> class Logging(BoringModel):
        ...     def validation_step(self, batch):
        ...         self.log("loss", self.step(batch))
        >>> quiet = Trainer(devices=1, logger=False, enable_progress_bar=False)
        >>> sweep = sweep_ema(Logging(), posthoc.folder, sigma_rels=[0.05, 0.1], trainer=quiet)
        >>> list(sweep.rows), list(sweep.rows[0.1])
        ([0.05, 0.1], ['loss'])
    """
    errors = {
        float(width): profile_error(dirpath, sigma_rel=width, step=step, weights_only=weights_only)
        for width in sorted(sigma_rels)
    }
    if not errors:
        raise invalid("sigma_rels", sigma_rels, "at least one width")
    rows = {}
    with ExitStack() as stack:
        if trainer is None:
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            device = torch.device(accelerator.type, 0) if accelerator else torch.device("cpu")
            trainer = stack.enter_context(own_trainer(model, device, None, datamodule, progress=True))
        with unmerged(model):
            stack.callback(_load, model, copy.deepcopy(model.state_dict()))
        for width in errors:
            _load(model, reconstruct_ema(dirpath, sigma_rel=width, step=step, weights_only=weights_only))
            rows[width] = validated(trainer, model, dataloaders, datamodule)
            if not rows[width]:
                raise ValueError("The model's validation logged nothing to compare. Call `self.log` in its step.")
    return Sweep(rows, errors)


def _load(model: nn.Module, state: Mapping[str, Any]) -> None:
    """`load_state_dict`, whatever wrappers either side has, and whatever the last validation left merged."""
    with unmerged(model):
        model.load_state_dict(renamed_like(state, model.state_dict()))
