"""The same tests for each accelerator: ``pytest tests/devices --device simulated``, or ``--device cuda``.

They need a process of their own, because the simulated device changes torch for good.
"""

import gc
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from tests.support import trainer
lazy from tests.devices import simulated


class Simulated:
    main, other, type = "sim:0", "sim:1", "sim"
    tolerance = 1e-5

    def __init__(self):
        self.watch, self.allocated, self.options = simulated.watch, simulated.live_bytes, simulated.on_device

    def trainer(self, *callbacks, **options):
        return trainer(*callbacks, **{"accelerator": "auto"} | self.options() | options)


class Cuda:
    main, type = "cuda:0", "cuda"
    tolerance = 1e-4

    def __init__(self):
        self.other, self.allocated = "cuda:1" if torch.cuda.device_count() > 1 else "cpu", torch.cuda.memory_allocated
        torch.backends.cudnn.allow_tf32 = False
        layer = torch.nn.Linear(4, 4, device=self.main)  # cuBLAS keeps the workspace that each thread first takes.
        layer(layer(layer.weight)).sum().backward()

    def trainer(self, *callbacks, **options):
        return trainer(*callbacks, accelerator="cuda", **options)

    @contextmanager
    def watch(self, *, float64=True):
        usage = SimpleNamespace()
        torch.cuda.reset_peak_memory_stats()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield usage
            finally:
                torch.cuda.set_sync_debug_mode("default")
        usage.syncs = sum("synchronizing CUDA operation" in str(each.message) for each in caught)
        usage.peak = torch.cuda.max_memory_allocated()


def pytest_addoption(parser):
    parser.addoption("--device", choices=["simulated", "cuda"], default="simulated")


@pytest.fixture(scope="session")
def _device(request):
    return {"simulated": Simulated, "cuda": Cuda}[request.config.getoption("--device")]()


@pytest.fixture
def device(_device):
    """The accelerator. The simulated one refuses float64 throughout, as Apple's does."""
    gc.collect()
    if _device.type == "cuda":
        yield _device
    else:
        with _device.watch(float64=False):
            yield _device


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("needs autocast, a compiler or cuDNN")
    return device
