"""Everything that the project shows as an example runs."""

import ast
import gzip
import inspect
import os
import re
import shlex
import subprocess
import sys

import nbformat
import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from nbclient import NotebookClient

import lightning_snapshot
from examples.classifier import Classifier
from examples.mnist_1d import Mnist1d, conv_net
from lightning_snapshot import EMACallback, PostHocEMACallback, SnapshotEnsembleCallback, load_weights
from lightning_snapshot.cli.main import main
from lightning_snapshot.storage.folder import read_folder
from tests.support import ENV, ROOT, differ, read, trainer

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore:Starting from v1.9.0, `tensorboardX`", "ignore:GPU available but not used")
@pytest.mark.filterwarnings("ignore:.*there is no last checkpoint")
@pytest.mark.filterwarnings("ignore:.*overrides the module's StepLR")  # BoringModel has one.
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_examples_of_each_page_run(page):
    model, data, ema, cycles = Classifier(conv_net(4)), Mnist1d(128), EMACallback(), SnapshotEnsembleCallback(4)
    others = [PostHocEMACallback(save_every_n_steps=1), ModelCheckpoint(".", "last")]
    trainer(ema, cycles, *others, max_epochs=4).fit(model, data)
    names = {"model": model, "data": data, "ema": ema, "snapshots": cycles.snapshots, "folder": "snapshots"}
    names["x"] = data.test.tensors[0]
    for block in blocks(page, "python"):
        exec(block, names)
    commands = [
        line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("lightning-snapshot")
    ]
    assert [main(shlex.split(command)[1:]) for command in commands] == [0] * len(commands)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-").replace("`", "") for heading in headings]


@pytest.mark.parametrize("name", lightning_snapshot.__all__)
def test_the_reference_has_every_public_name_and_argument(name):
    is_a_result = name in ("Comparison", "Sweep", "Uncertainty")
    item = getattr(lightning_snapshot, name)
    arguments = [] if is_a_result else inspect.signature(item.__init__ if isinstance(item, type) else item).parameters
    assert {name, *arguments} - {"self"} <= set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))


@pytest.mark.parametrize("name", lightning_snapshot.__all__)
def test_every_public_name_has_an_example(name):
    assert ">>> " in getattr(lightning_snapshot, name).__doc__


def run_example(name, *arguments):
    environment = ENV | {"HOME": os.getcwd(), "MASTER_ADDR": "127.0.0.1"}
    command = [sys.executable, "-m", f"examples.{name}", *map(str, arguments)]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=200).stdout


def test_the_quickstart():
    output = run_example("quickstart", "--epochs=5", "--samples=200")
    rows = re.findall(r"^(snapshot \d|last \d|soup|ema)\b", output, re.MULTILINE)
    assert set(rows) == {*(f"snapshot {n}" for n in range(1, 6)), *(f"last {n}" for n in range(2, 6)), "soup", "ema"}
    assert os.path.getsize(output.split()[-1])


@pytest.fixture
def idx_files():
    labels = np.arange(256, dtype=np.uint8) % 10
    images = np.zeros((256, 28, 28), np.uint8)
    images[range(256), 2 * labels] = 255
    for split, opener, suffix in (("train", gzip.open, ".gz"), ("t10k", open, "")):
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            with opener(f"{split}-{name}-ubyte{suffix}", "wb") as file:
                file.write(bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes())


@pytest.mark.usefixtures("idx_files")
def test_the_mean_teacher_example_learns_with_and_without_its_teacher():
    output = run_example("mean_teacher", "--data-dir=.", "--labels=100", "--steps=60", "--seeds=1")
    errors, nlls = zip(*re.findall(r"teacher +error ([\d.]+)% +NLL ([\d.]+)", output), strict=True)
    assert max(map(float, errors)) < 75
    assert len(set(nlls)) == 2


@pytest.mark.usefixtures("idx_files")
@pytest.mark.parametrize("devices", [1, 2])
def test_the_fashion_mnist_example_learns_from_idx_files(devices):
    output = run_example("fashion_mnist", "--data-dir=.", "--epochs=20", f"--devices={devices}")
    assert re.search(r"ensemble +error 0\.00%", output)


def test_lightning_cli_sets_up_every_callback_from_yaml():
    config = (ROOT / "examples/lightning_cli.yaml").read_text()
    with open("config.yaml", "w", newline="\r\n") as file:
        file.write(config.replace("# dirpath", "dirpath"))
    run_example("lightning_cli", "fit", "--config=config.yaml", "--data.samples=128", "--trainer.max_epochs=10")
    logs = "outputs/lightning_logs/version_0"
    checkpoint = f"{logs}/checkpoints/epoch=9-step=20.ckpt"
    states = read(checkpoint)["callbacks"]
    assert [states[key]["tally"]["updates"] for key in ("EMACallback", "EMACallback[slow]")] == [18, 20]
    assert [
        "net.1.running_var" in states["EMACallback"]["shadow"],
        "net.0.weight" in states["EMACallback[slow]"]["shadow"],
    ] == [False] * 2
    assert differ(load_weights(checkpoint), load_weights(checkpoint, name="slow"))
    assert [snapshot.step for snapshot in read_folder("runs/first/snapshots")] == [5, 10, 15, 20]
    assert [save.step for save in read_folder(f"{logs}/posthoc")] == [20]
    # The configuration that it saved works too.
    run_example(
        "lightning_cli", "fit", f"--config={logs}/config.yaml", f"--ckpt_path={checkpoint}", "--trainer.max_epochs=15"
    )
    assert len(read_folder("runs/first/snapshots")) == 6


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_each_notebook_has_its_outputs_and_runs_at_a_small_size(path):
    notebook = nbformat.read(path, 4)
    assert any("image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ()))
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    names = [name.id for name in ast.parse(parameters.source).body[0].targets[0].elts]
    parameters.source = "; ".join(f"{name} = {dict(EPOCHS=5, STEPS=64, SAMPLES=128)[name]}" for name in names)  # noqa: C408
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": path.parent}}).execute()
