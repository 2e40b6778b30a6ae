"""Keeping the user's random streams as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch.utilities.seed import isolate_rng


@contextmanager
def forked_randomness(device: torch.device) -> Iterator[None]:
    """A block after which the host's streams and that of `device` go on as if it had not run.

    Lightning's `isolate_rng` handles no accelerator but CUDA, and would read the stream of every GPU in the machine.
    """
    devices = [] if device.type == "cpu" else [device]
    with isolate_rng(include_cuda=False), torch.random.fork_rng(devices, device_type=device.type):
        yield
