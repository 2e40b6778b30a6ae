"""What release 0.1.0 stored opens whole, and resumes to the results that it got."""

import zipfile
from pathlib import Path

import fsspec
import pytest
import torch

from lightning_snapshot import EMACallback, SnapshotEnsembleModule, load_weights, reconstruct_ema
from tests.released.record import FOLDER, RUNS, Leveled, X, everything, sets_of
from tests.support import assert_near, fit, loaded, loader, state_of, trainer


@pytest.fixture
def results():
    """What the release got. Its files are put back where it wrote them."""
    files = fsspec.get_mapper(FOLDER)
    with zipfile.ZipFile(Path(__file__).with_name("format-1.zip")) as archive:
        files.update({name: archive.read(name) for name in archive.namelist()})
    with fsspec.open(f"{FOLDER}/results.pt") as file:
        yield torch.load(file)
    files.clear()


def near(actual, expected, name=""):
    """Processors round differently."""
    assert_near(actual, {key: expected[key] for key in actual}, 0.03 if name == "half" else 1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes_to_the_same_result(results, name):
    options, trainer_options = RUNS[name]
    ema = EMACallback(0.8, **options, include=() if options.get("buffers") else "level")
    fit(Leveled(), ema, path=f"{FOLDER}/{name}/step=4.ckpt", **trainer_options)
    near(sets_of(ema), results[name], name)


@pytest.mark.parametrize("step", [4, 8])
def test_without_include_a_buffer_that_was_averaged_goes_on_from_its_raw_value(results, step):
    fit(model := Leveled(), ema := EMACallback(0.8), path=f"{FOLDER}/default/step={step}.ckpt", epochs=3)
    expected = results["default"]["second fit"]
    assert expected["ema"]["level"] < 12
    assert [state["level"] for state in (state_of(model), ema.averaged_state_dict(), ema.raw_state_dict())] == [12] * 3


@pytest.mark.parametrize("name", RUNS)
def test_both_sets_are_read_from_a_checkpoint(results, name):
    (options, trainer_options), path = RUNS[name], f"{FOLDER}/{name}/step=8.ckpt"
    near({which: load_weights(path, which) for which in ("ema", "raw")}, results[name])
    run = trainer(ema := EMACallback(0.8, **options), **trainer_options)
    run.test(Leveled(), loader(1), ckpt_path=path, verbose=False)
    near(sets_of(ema), results[name])


@pytest.mark.parametrize("name", ["default", "raw", "pending"])
def test_a_callbacks_state_dict_trains_on(results, name):
    options = RUNS[name][0]
    ema = EMACallback(0.8, **options, include=() if options.get("buffers") else "level")
    ema.load_state_dict(results[name]["state"])
    fit(loaded(Leveled(), results[name]["model"]).train(), ema, epochs=1)
    near(sets_of(ema), results[name]["second fit"])


def test_a_run_with_every_callback_resumes_and_its_folders_open(results):
    expected = results["everything"]
    near(reconstruct_ema(f"{FOLDER}/posthoc", sigma_rel=0.08), expected["posthoc"])
    ensemble = SnapshotEnsembleModule(Leveled(), f"{FOLDER}/snapshots").eval()
    assert_near(ensemble(X), expected["ensemble"]["output"], 1e-5)
    for tensor in ensemble.state_dict().values():
        tensor.zero_()
    ensemble.load_state_dict(expected["ensemble"]["state"])
    assert_near(ensemble(X), expected["ensemble"]["output"], 1e-5)

    slow, fast, posthoc, _ = callbacks = everything(include="level")
    fit(Leveled(), *callbacks, path=f"{FOLDER}/everything/step=4.ckpt")
    assert_near([sets_of(slow), sets_of(fast)], expected["averages"], 1e-5)
    near(reconstruct_ema(posthoc.folder, sigma_rel=0.08), expected["posthoc"])
