"""Bringing batches to a model as a Trainer would: through the batch transfer hooks, and in its precision."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from lightning_snapshot.analysis.trainers import own_trainer
from lightning_snapshot.base import private
from lightning_snapshot.ensemble.hooks import LIGHTNING_MODULES, TRANSFER_HOOKS, ModelHooks, overrides


class Feed(NamedTuple):
    """What a Trainer does to each batch, and the block in which it runs each step."""

    device: torch.device
    transfer: Callable[[Any], Any]
    precision: Callable[[], AbstractContextManager[Any]]


@contextmanager
def feeding(
    module: Any, device: torch.device, *, datamodule: Any = None, like: Any = None, training: bool = False
) -> Iterator[Feed]:
    """A block that gives a `Feed`. If the model's hooks may use `self.trainer`, it is given a Trainer meanwhile.

    Args:
        module: The model or the ensemble.
        device: Where the batches go.
        datamodule: A datamodule whose batch transfer hooks replace the module's, or ``None``.
        like: The user's Trainer, for its precision.
        training: Whether the hooks are told that the batches are for training instead.
    """
    is_an_ensemble = isinstance(module, ModelHooks)
    model: nn.Module = module.ensemble.model if is_an_ensemble else module
    has_hooks = any(overrides(model, name) for name in (*TRANSFER_HOOKS, "on_validation_model_eval"))
    if not (has_hooks or datamodule is not None or like is not None):
        yield Feed(device, partial(move_data_to_device, device=device), nullcontext)
        return
    if not (is_an_ensemble or isinstance(module, LIGHTNING_MODULES)):
        module = LightningModule()  # For the hooks that the datamodule leaves out.
    with ExitStack() as stack:
        trainer = stack.enter_context(own_trainer(model, device, like, datamodule, progress=False))
        stack.callback(setattr, module, "trainer", vars(module)[private.TRAINER])
        module.trainer, trainer.datamodule = trainer, datamodule
        trainer.strategy.connect(module)
        trainer.state.fn = TrainerFn.FITTING if training else TrainerFn.VALIDATING
        setattr(trainer, "training" if training else "validating", True)
        if datamodule is not None:
            datamodule.trainer = trainer
        if is_an_ensemble:
            trainer.precision_plugin.convert_module(module)
            stack.callback(module.end_run)
            module.on_validation_model_eval()
        before, move, after = (
            getattr(datamodule if overrides(datamodule, name) else module, name) for name in TRANSFER_HOOKS
        )
        yield Feed(
            device,
            lambda batch: after(move(before(trainer.precision_plugin.convert_input(batch), 0), device, 0), 0),
            trainer.precision_plugin.forward_context,
        )
