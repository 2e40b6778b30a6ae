"""The time that `shard=True` adds to a step on two ranks, beside peers that each rank runs whole."""

import os
import subprocess
import sys
from functools import partial

import torch
from lightning.pytorch.strategies import DDPStrategy

from benchmarks import models
from benchmarks.ema import PEERS, Updating
from benchmarks.timing import interleaved, quiet, row, step_times, table
from lightning_snapshot import EMACallback


class Unsynchronised(DDPStrategy):
    """Leaves out the exchange of gradients, which would drown what is measured."""

    def configure_ddp(self):
        pass


def run(options):
    if options.device == "cpu" or torch.cuda.device_count() > 1:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        threads = str(max(torch.get_num_threads() // 2, 1))
        subprocess.run(
            [*launcher, "-m", __name__, options.device], env=os.environ | {"OMP_NUM_THREADS": threads}, check=True
        )


def on_each_rank(device):
    quiet()
    report = os.environ["RANK"] == "0"
    callbacks = {"shard=True": lambda: [EMACallback(shard=True)], "shard=False": lambda: [EMACallback()]}
    callbacks |= {name: lambda make=make: [Updating(make)] for name, make in PEERS.items()}
    if report:
        table("EMA on two ranks: ms added to a step", "Model", *callbacks, "Best peer / sharded")

    def times(net, make):
        options = {"device": device, "devices": 2, "strategy": Unsynchronised()}
        return step_times(net, make(), 10, torch.distributed.barrier, **options)

    for name, net in {"ResNet-50": models.resnet50(), "GPT-2": models.gpt2()}.items():
        medians = interleaved({key: partial(times, net, make) for key, make in (callbacks | {None: list}).items()}, 3)
        ms = {key: 1000 * (medians[key] - medians[None]) for key in callbacks}
        if report:
            row(name, *ms.values(), min(ms[peer] for peer in PEERS) / ms["shard=True"])


if __name__ == "__main__":
    on_each_rank(sys.argv[1])
