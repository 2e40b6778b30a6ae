"""Time the package beside its peers. Each part prints a Markdown table."""

import argparse
import importlib
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.timing import quiet

PARTS = ["ema", "sharding", "snapshots", "ensemble", "teaching", "comparing", "scaling", "memory", "untuned"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--data-dir", type=Path, help="a folder with Fashion-MNIST's IDX files; by default, download them")
options = parser.parse_args()

quiet()
hardware = torch.cuda.get_device_name() if options.device == "cuda" else f"{platform.machine()}, {os.cpu_count()} cores"
print(hardware, *(f"{name} {version(name)}" for name in ("torch", "lightning", "timm", "ema-pytorch")), sep="; ")
for part in options.only:
    with tempfile.TemporaryDirectory() as options.scratch:
        importlib.import_module(f"benchmarks.{part}").run(options)
