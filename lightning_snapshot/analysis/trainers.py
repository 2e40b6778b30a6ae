"""Trainers for the package's own passes over the data, which leave the user's Trainer, logs and checkpoints alone."""

import importlib
import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytorch_lightning
import torch
from torch import nn


@contextmanager
def own_trainer(model: nn.Module, device: torch.device, like: Any, datamodule: Any, *, progress: bool) -> Iterator[Any]:
    """A Trainer on one device that writes nothing.

    Args:
        model: The model, whose namespace the Trainer must be of.
        device: The device.
        like: The user's Trainer, whose precision and limit on validation it takes, or ``None``.
        datamodule: A datamodule whose `trainer` is restored afterwards, or ``None``.
        progress: Whether to show a progress bar.
    """
    namespace = "pytorch_lightning" if isinstance(model, pytorch_lightning.LightningModule) else "lightning.pytorch"
    lightning, loggers = importlib.import_module(namespace), importlib.import_module(f"{namespace}.loggers.logger")
    options: dict[str, Any] = {"accelerator": device.type}
    if like is not None:
        options |= {"precision": like.precision, "limit_val_batches": like.limit_val_batches or None}
        options["inference_mode"] = like.validate_loop.inference_mode
        if device.type not in ("cpu", "cuda", "mps"):  # Given an object, Lightning would autocast for CUDA.
            options["accelerator"] = like.accelerator
    with ExitStack() as stack:
        if datamodule is not None:
            stack.callback(setattr, datamodule, "trainer", datamodule.trainer)
        for name in ("lightning.pytorch", "pytorch_lightning"):  # They list the hardware for each Trainer and each run.
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logger.level, logging.WARNING))
        yield lightning.Trainer(
            strategy=lightning.strategies.SingleDeviceStrategy(device),
            devices=1,
            logger=loggers.DummyLogger(),  # A validation may well use `self.logger.experiment`.
            default_root_dir=stack.enter_context(tempfile.TemporaryDirectory()),
            enable_checkpointing=False,
            enable_progress_bar=progress,
            **options,
        )
