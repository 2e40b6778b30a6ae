"""The modules and strategies of the distributed checks."""

import os
import sys
import warnings

import lightning as L
import pytorch_lightning
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed import fsdp
from torch.nn.functional import cross_entropy

from tests.support import (
    NetCode,
    assert_near,
    batch_of,
    cosine,
    loader,
    one_by_one,
    state_of,
    trainer,
)

RANKS = int(os.environ.get("WORLD_SIZE", 2))
X, Y = batch_of(999)


def uneven(norm=False):
    net = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7) if norm else nn.Identity(), nn.Tanh(), nn.Linear(7, 3))
    return net.append(nn.PReLU())  # One weight, so some ranks hold none of it.


class SplitCode(NetCode):
    """Each rank takes its share of the same global batches, so one process is the reference for any number."""

    def __init__(self, make=uneven):
        super().__init__(make)
        self.losses = []

    def loss(self, batch_idx):
        x, y = batch_of(100 * self.current_epoch + batch_idx, 12)
        rank, ranks = self.global_rank, self.trainer.world_size
        return cross_entropy(self(x[rank::ranks]), y[rank::ranks])

    def validation_step(self, batch, batch_idx):
        self.losses.append(cross_entropy(self(X), Y).item())

    test_step = validation_step

    def val_dataloader(self):
        return loader(1)

    def configure_optimizers(self):
        return torch.optim.Adam([parameter for parameter in self.parameters() if parameter.requires_grad], self.lr)


class Split(SplitCode, L.LightningModule):
    pass


class LegacySplit(SplitCode, pytorch_lightning.LightningModule):
    pass


class Fsdp2(Split):
    def configure_model(self):
        if self._trainer and not isinstance(self, fsdp.FSDPModule):
            for module in (self.net[0], self):
                fsdp.fully_shard(module, mesh=self.device_mesh["data_parallel"])


class CpuFsdp1(FSDPStrategy):
    """Lightning's own refuses the CPU, and torch's offloading from it crashes."""

    def _setup_model(self, model):
        policy = fsdp.wrap.CustomPolicy(lambda module: module is model.net[0])
        options = {"sharding_strategy": self.sharding_strategy, "auto_wrap_policy": policy, **self.kwargs}
        return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)

    def lightning_module_state_dict(self):
        if self._state_dict_type == "sharded":
            return super().lightning_module_state_dict()
        with fsdp.FullyShardedDataParallel.state_dict_type(self.model, fsdp.StateDictType.FULL_STATE_DICT):
            return self.model.state_dict()

    def optimizer_state(self, optimizer):
        if self._state_dict_type == "sharded":
            return super().optimizer_state(optimizer)
        # Offloading from the CPU copies nothing, so Adam's second moment would overwrite its first.
        wrapper, config = fsdp.FullyShardedDataParallel, fsdp.FullOptimStateDictConfig(offload_to_cpu=False)
        with wrapper.state_dict_type(self.model, fsdp.StateDictType.FULL_STATE_DICT, None, config):
            return wrapper.optim_state_dict(self.model, optimizer)


SETUPS = {
    "ddp": lambda: (Split, "ddp", False),
    "shard": lambda: (Split, "ddp", True),
    "fsdp2-full": lambda: (Fsdp2, ModelParallelStrategy(RANKS, 1, save_distributed_checkpoint=False), False),
    "fsdp2-sharded": lambda: (Fsdp2, ModelParallelStrategy(RANKS, 1), False),
    "fsdp1-full": lambda: (Split, CpuFsdp1(), False),
    "fsdp1-sharded": lambda: (Split, CpuFsdp1(state_dict_type="sharded", sharding_strategy="SHARD_GRAD_OP"), False),
}


def parallel(*callbacks, strategy="ddp", **options):
    return trainer(*callbacks, strategy=strategy, devices=RANKS, use_distributed_sampler=False, **options)


def reference(epochs, make=uneven):
    """The raw weights after each step, from one process in plain torch."""
    model, rates = Split(make), cosine([4] * epochs)
    optimizer, states = model.configure_optimizers(), [state_of(model)]
    for step, rate in enumerate(rates):
        x, y = batch_of(100 * (step // 4) + step % 4, 12)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
        states.append(state_of(model))
    return states


def loss_of(state, make=uneven):
    return one_by_one(lambda: Split(make), [state], lambda model: cross_entropy(model(X), Y).item())[0]


def near(actual, expected):
    assert_near(actual, expected, 2e-5)


def run_checks(checks):
    """Run those that the command line names, as ``NAME:ARGUMENT ...``."""
    warnings.simplefilter("ignore")
    for call in sys.argv[1:]:
        name, *arguments = call.split(":")
        torch.manual_seed(0)
        checks[name](*arguments)
        print(f"passed {call}", flush=True)
