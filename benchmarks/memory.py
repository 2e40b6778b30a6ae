"""The most memory that each feature adds to a process, in copies of the weights."""

import os
import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from benchmarks.timing import Trivial, quiet, row, table, trainer
from lightning_snapshot import EMACallback, PostHocEMACallback, SnapshotEnsembleCallback, SnapshotEnsembleModule

LAYERS, WIDTH, MEMBERS = 50, 1000, 5
COPY = 4 * LAYERS * WIDTH**2


def net():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


class Validating(Trivial):
    def val_dataloader(self):
        return range(1)

    def validation_step(self, batch):
        pass


def fit(folder, *callbacks, resume=False):
    """Training has no gradients or optimizer state to speak of, so none of their memory hides ours."""
    name = "-".join(type(callback).__name__ for callback in callbacks) or "none"
    saving = ModelCheckpoint(folder, name, every_n_train_steps=2, enable_version_counter=False)
    options = {"max_steps": 6 if resume else 4, "val_check_interval": 2, "default_root_dir": folder}
    trainer(*callbacks, saving, **options).fit(Validating(net()), ckpt_path=f"{folder}/{name}.ckpt" if resume else None)


def write_members(folder):
    for index in range(MEMBERS):
        torch.save(net().state_dict(), f"{folder}/{index}.pt")


def build(folder, **options):
    SnapshotEnsembleModule(net(), [f"{folder}/{index}.pt" for index in range(MEMBERS)], **options)


WORK = {
    "train": fit,
    "`fit` with an EMA, saves included": lambda folder: fit(folder, EMACallback()),
    "Post-hoc EMA with two profiles": lambda folder: fit(folder, PostHocEMACallback(save_every_n_steps=3)),
    "Cycles": lambda folder: fit(folder, SnapshotEnsembleCallback(2)),
    "resume": lambda folder: fit(folder, resume=True),
    "Resuming with an EMA": lambda folder: fit(folder, EMACallback(), resume=True),
    "write": write_members,
    "hold": lambda _: [net() for _ in range(1 + MEMBERS)],
    "Building an ensemble, beyond its members": build,
    "The same with `vectorize=True`": lambda folder: build(folder, vectorize=True),
}


def peak(name, folder):
    quiet()
    WORK[name](folder)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / COPY


def run(options):
    """Each runs in a new process. A name in lower case is what those after it are measured against."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that glibc gives each freed tensor back at once.
    table("Peak extra memory, in copies of the weights", "Work", "Copies")
    for name in WORK:
        with ProcessPoolExecutor(1, get_context("forkserver")) as process:
            copies = process.submit(peak, name, options.scratch).result()
        if name.islower():
            baseline = copies
        else:
            row(name, f"{copies - baseline:.1f}")
    del os.environ["MALLOC_MMAP_THRESHOLD_"]
