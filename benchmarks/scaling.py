"""Start-up costs, at the usual size and at ten times the tensors and the members."""

import subprocess
import sys
from functools import partial

import torch

from benchmarks import models
from benchmarks.timing import Stepping, call_times, row, table, trainer
from lightning_snapshot import EMACallback, SnapshotEnsembleModule


def resume(module, callbacks, path):
    trainer(*callbacks(), max_steps=3).fit(module, ckpt_path=path)


def checkpoint_ms(net, folder):
    """Saving and resuming, with the callback and with none."""
    calls = {}
    for name, callbacks in {"ours": lambda: [EMACallback()], "none": list}.items():
        module, fit, path = Stepping(net()), trainer(*callbacks(), max_steps=2), f"{folder}/{name}.ckpt"
        fit.fit(module)
        calls["save", name] = partial(fit.save_checkpoint, path)
        calls["resume", name] = partial(resume, Stepping(net()), callbacks, path)
    times = call_times(calls)
    return [f"{1000 * times[job, 'ours']:.0f} ({1000 * times[job, 'none']:.0f})" for job in ("save", "resume")]


def construction_ms(net, folder):
    """Building an ensemble of 5 and of 50 from files."""
    paths = [f"{folder}/{index}.pt" for index in range(50)]
    for path in paths:
        torch.save(net().state_dict(), path)
    calls = {count: partial(SnapshotEnsembleModule, net(), paths[:count]) for count in (5, 50)}
    return [1000 * time for time in call_times(calls).values()]


def run(options):
    header = ["Tensors", "Build 5 members", "Build 50", "Save (no callback)", "Resume (no callback)"]
    table("Start-up: ms", "Model", *header)
    for depth in (20, 200):
        net = partial(models.cifar_resnet, depth)
        row(
            f"ResNet-{depth}",
            len(net().state_dict()),
            *construction_ms(net, options.scratch),
            *checkpoint_ms(net, options.scratch),
        )

    programs = {
        "Importing Lightning": "import lightning",
        "Importing all of ours": "from lightning_snapshot import *",
        "`lightning-snapshot --help`": "from lightning_snapshot.cli.main import main; main(['--help'])",
    }
    imports = {
        name: partial(subprocess.run, [sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)
        for name, code in programs.items()
    }
    table("Import: seconds", *imports)
    row(*call_times(imports).values())
