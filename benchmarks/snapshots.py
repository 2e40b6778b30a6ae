"""The time that training waits for a snapshot, and for the learning rate."""

from functools import partial

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from benchmarks import models
from benchmarks.ema import Updating, added_ms
from benchmarks.timing import interleaved, row, step_times, table
from lightning_snapshot import SnapshotEnsembleCallback


def waiting_ms(net, options):
    """What ours, `torch.save` and ModelCheckpoint add to a step."""
    common = {"device": options.device, "default_root_dir": options.scratch}

    def ours(net):
        cycles = SnapshotEnsembleCallback(cycle_steps=1, keep_last=1)
        # A real cycle outlasts a write, so the write ends between the timed steps.
        return step_times(net, [cycles], 3, lambda: cycles.snapshots, **common)

    def plain(net):
        return step_times(
            net, [Updating(lambda _: lambda: torch.save(net.state_dict(), f"{options.scratch}/w.pt"))], 3, **common
        )

    def lightnings(net):
        return step_times(net, [ModelCheckpoint(every_n_train_steps=1, save_weights_only=True)], 3, **common)

    contenders = {way: partial(way, net) for way in (ours, plain, lightnings)}
    *times, idle = interleaved(contenders | {None: partial(step_times, net, [], 3, **common)}, 3).values()
    return [1000 * (time - idle) for time in times]


def run(options):
    common = {"device": options.device, "default_root_dir": options.scratch}
    table("Snapshots: ms that training waits", "Model", "Ours", "torch.save", "ModelCheckpoint", "Ratios")
    cases = {"ResNet-110": partial(models.cifar_resnet, 110), "ResNet-50": models.resnet50, "GPT-2": models.gpt2}
    for name, make in cases.items():
        ms = waiting_ms(make(), options)
        row(name, *ms, f"{ms[1] / ms[0]:.1f}x, {ms[2] / ms[0]:.1f}x")

    callbacks = {"Ours": partial(SnapshotEnsembleCallback, 1), "A callback that does nothing": L.Callback}
    table("The learning rate: microseconds added to a step", *callbacks, "Difference")
    ours_ms, empty_ms = added_ms(nn.Linear(2, 2), callbacks, 500, rounds=15, **common).values()
    row(1000 * ours_ms, 1000 * empty_ms, 1000 * (ours_ms - empty_ms))
