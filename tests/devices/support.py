import gc

from torch import nn

from tests.support import batch_of

X = batch_of(1)[0]
WIDE_BYTES = 4 * 16 * 1024 * 1024


def wide():
    return nn.Sequential(nn.Linear(4, 1024), *(nn.Linear(1024, 1024) for _ in range(16)), nn.Linear(1024, 3))


def on_host(states):
    return [{key: value.cpu() for key, value in state.items()} for state in states]


def waits(device, action):
    """How often `action` makes the host wait for the device."""
    with device.watch() as used:
        action()
    return used.syncs


def peak_copies(device, action):
    """The most that `action` holds on the device, in copies of the weights of `wide`."""
    gc.collect()
    before = device.allocated()
    with device.watch() as used:
        action()
    return (used.peak - before) / WIDE_BYTES
