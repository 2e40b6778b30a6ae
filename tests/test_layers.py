import ast
import re
import sys
import tomllib

import pytest

from tests.support import ROOT

LAYERS = ["base", "storage", "training", "ema", "posthoc", "cycles", "ensemble", "distillation", "analysis", "cli"]
PURE = [
    "ema/decay.py",
    "posthoc/profiles.py",
    "ema/kernels.py",
    "cycles/schedule.py",
    "ensemble/averaging.py",
    "distillation/divergence.py",
]


def imports_of(file):
    nodes = list(ast.walk(ast.parse(file.read_text())))
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return [name.split(".") for name in plain + [node.module for node in nodes if isinstance(node, ast.ImportFrom)]]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_downward(layer):
    files = list((ROOT / "lightning_snapshot" / layer).glob("*.py"))
    used = {name[1] for file in files for name in imports_of(file) if name[0] == "lightning_snapshot"}
    assert files
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])


@pytest.mark.parametrize("file", PURE)
def test_mathematics_knows_nothing_of_lightning(file):
    assert not {name[0] for name in imports_of(ROOT / "lightning_snapshot" / file)} & {"lightning", "pytorch_lightning"}


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = {
        re.split("[<>=]", each)[0].replace("-", "_")
        for each in project["dependencies"] + extras["plot"] + extras["safetensors"]
    }
    used = {name[0] for file in (ROOT / "lightning_snapshot").rglob("*.py") for name in imports_of(file)}
    assert used - sys.stdlib_module_names - {"lightning_snapshot"} == declared
