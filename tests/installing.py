"""Installing as a user does. It is slow and needs a package index, so only `make test-install` runs it."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.test_docs import blocks


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_readme_and_the_recipes_run_in_a_new_environment(source):
    if source == "git":
        requirement = f"git+{ROOT.as_uri()}"
    else:
        subprocess.run([sys.executable, "-m", "build", f"--{source}", "--outdir=dist", ROOT], check=True)
        (requirement,) = Path("dist").iterdir()
    if source == "wheel":
        with zipfile.ZipFile(requirement) as wheel:
            assert "lightning_snapshot/py.typed" in wheel.namelist()
    subprocess.run([sys.executable, "-m", "venv", "new"], check=True)
    subprocess.run(["new/bin/pip", "install", "--quiet", requirement], check=True)
    subprocess.run(["new/bin/python", "-c", blocks(ROOT / "README.md", "python")[0]], check=True)
    Path("recipes").mkdir()
    recipes = "".join(blocks(ROOT / "docs/recipes.md", "python"))
    subprocess.run([Path("new/bin/python").absolute(), "-c", recipes], cwd="recipes", check=True)
    report = subprocess.check_output(
        ["new/bin/lightning-snapshot", "inspect", "lightning_logs/version_0/snapshots"], text=True
    )
    assert "All 5 files are whole" in report
