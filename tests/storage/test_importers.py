"""Other tools' files, made with the real libraries."""

import argparse
import os

import ema_pytorch
import pytest
import safetensors.torch
import torch
import torch_ema
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch.optim.swa_utils import AveragedModel

from lightning_snapshot import EMACallback, SnapshotEnsembleCallback, load_weights
from tests.support import (
    Net,
    Trace,
    assert_near,
    assert_same,
    average_of,
    differ,
    layers,
    members_of,
    state_of,
    trainer,
    warm,
)


def saved(contents):
    torch.save(contents, "file.pt")
    return "file.pt"


def moved(model, update):
    """Call `update` after each of a few changes to the model."""
    for state in members_of(model):
        model.load_state_dict(state)
        update()


def assert_holds(path, ema=None, raw=None):
    for which, expected in (("ema", ema), ("raw", raw)):
        if expected is None:
            with pytest.raises(ValueError, match=f"gives no {'average' if which == 'ema' else 'raw weights'}"):
                load_weights(path, which)
        else:
            assert_near(load_weights(path, which), expected)
    assert ema is None or raw is None or differ(ema, raw)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_our_files(precision):
    trace, cycles = Trace(), SnapshotEnsembleCallback(1)
    checkpoints = [
        ModelCheckpoint(".", "full"),
        ModelCheckpoint(".", "light", save_weights_only=True, every_n_train_steps=4),
    ]
    trainer(EMACallback(0.5), trace, cycles, *checkpoints, max_epochs=1, precision=precision).fit(model := Net())
    assert_holds("full.ckpt", average_of(trace.states, warm(0.5)), trace.states[-1])
    assert_holds("light.ckpt", ema=state_of(model))
    assert_holds(cycles.snapshots[0].path, raw=trace.states[-1])


@pytest.mark.parametrize("weights_only", [False, True])
def test_our_checkpoint_from_before_the_first_update_has_no_average(weights_only):
    checkpoint = ModelCheckpoint(".", "early", save_weights_only=weights_only)
    with pytest.warns(UserWarning, match="no update"):
        trainer(EMACallback(every_n_steps=9), checkpoint, max_epochs=1).fit(model := Net())
    assert_holds("early.ckpt", raw=state_of(model))


@pytest.mark.parametrize("updated", [True, False])
def test_lightnings_weight_averaging(updated):
    model, trace = Net(), Trace()
    theirs = EMAWeightAveraging(decay=0.5, update_starting_at_step=None if updated else 100)
    trainer(theirs, trace, ModelCheckpoint(".", "theirs"), max_epochs=1).fit(model)
    assert_holds("theirs.ckpt", state_of(model) if updated else None, trace.states[-1])


@pytest.mark.parametrize("layout", ["alone", "prefixed", "nested", "without the online model", "never updated"])
def test_ema_pytorch(layout):
    model = layers()
    ema = ema_pytorch.EMA(
        model, update_after_step=0, update_every=1, include_online_model=layout != "without the online model"
    )
    moved(model, ema.update if layout != "never updated" else lambda: None)
    contents = {
        "prefixed": {"state_dict": torch.nn.ModuleDict({"net": model, "ema": ema}).state_dict()},
        "nested": {"step": 3, "model": model.state_dict(), "ema": ema.state_dict()},
    }.get(layout, ema.state_dict())
    average = None if layout == "never updated" else ema.ema_model.state_dict()
    assert_holds(saved(contents), average, None if layout == "without the online model" else model.state_dict())


def test_torchs_averaged_model():
    model = layers()
    first, second = AveragedModel(model), AveragedModel(model)
    assert_holds(saved(first.state_dict()))
    moved(model, lambda: first.update_parameters(model))
    assert_holds(saved(first.state_dict()), first.module.state_dict())
    assert_holds(
        saved({"model": model.state_dict(), "swa": first.state_dict()}), first.module.state_dict(), model.state_dict()
    )
    path = saved({"first": first.state_dict(), "second": second.state_dict()})
    with pytest.raises(ValueError, match="'first', 'second'"):
        load_weights(path)
    assert_same(load_weights(path, name="first"), first.module.state_dict())


def test_timms_layout_without_timm():
    raw, average = members_of(layers(), 2)
    assert_holds(
        saved({"state_dict": raw, "state_dict_ema": {f"module.{k}": v for k, v in average.items()}}), average, raw
    )


def test_plain_weights_are_raw_and_hold_no_average():
    state = layers().state_dict()
    safetensors.torch.save_file(state, "file.safetensors")
    for path in (saved(state), "file.safetensors"):
        assert_holds(path, raw=state)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_file_from_before_the_zip_format_opens_only_when_trusted(protocol):
    state = layers().state_dict()
    torch.save(state, "old.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match=r"before 1\.6.*weights_only=False"):
        load_weights("old.pt", "raw")
    assert_same(load_weights("old.pt", "raw", weights_only=False), state)


def test_the_result_can_be_saved_over_its_file():
    state = layers().state_dict()
    saved(load_weights(saved(state), "raw"))
    assert_holds("file.pt", raw=state)


def test_tensors_without_names_are_never_guessed():
    model = layers()
    with pytest.raises(ValueError, match=r"without names.*copy_to"):
        load_weights(saved(torch_ema.ExponentialMovingAverage(model.parameters(), 0.9).state_dict()))
    nemo = {"state_dict": model.state_dict(), "optimizer_states": [{"opt": {}, "ema": tuple(model.parameters())}]}
    with pytest.raises(ValueError, match=r"without names.*-EMA\.ckpt"):
        load_weights(saved(nemo))


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_a_file_that_needs_more_than_weights_names_its_classes_and_runs_nothing():
    with pytest.raises(ValueError, match=r"argparse\.Namespace.*safe_globals") as error:
        load_weights(saved({"state_dict": {}, "args": argparse.Namespace(), "trap": Trap()}))
    assert "open" in str(error.value)
    assert not os.path.exists("sprung")


def without_dots(state):
    parameters = {key.replace(".", ""): value for key, value in state.items() if key.endswith(("weight", "bias"))}
    return parameters | {"decay": torch.tensor(0.99), "num_updates": torch.tensor(5)}


@pytest.mark.parametrize("layout", [dict, lambda state: {f"module.{k}": v for k, v in state.items()}, without_dots])
@pytest.mark.parametrize("attribute", ["model", "net.inner"])
def test_an_average_under_a_prefix_is_paired_by_name(layout, attribute):
    raw, average = ({f"{attribute}.{k}": v for k, v in each.items()} for each in members_of(layers(), 2))
    others = {"scale": torch.ones(1), "encoder.0.weight": torch.ones(6, 4)}
    kept = layout({key.removeprefix(f"{attribute}."): value for key, value in reversed(average.items())})
    state = others | {f"model_ema.{key}": value for key, value in kept.items()} | raw
    assert_holds(saved({"state_dict": state}), others | average, others | raw)


def test_an_average_under_that_key_beside_the_model():
    raw, average = members_of(layers(), 2)
    assert_holds(saved({"model": raw, "model_ema": average, "epoch": 3}), average, raw)


@pytest.mark.parametrize(
    ("raw", "average", "message"),
    [
        (["left.w", "right.w"], ["w"], "any of 'left.', 'right.'"),
        (["model.1.10", "model.11.0"], ["110"], "not those of any part"),
        (["model.w"], ["shadow_params.0"], "not those of any part"),
        (["model.w"], ["w", "num_updates"], "never updated"),
    ],
)
def test_a_prefixed_average_that_cannot_be_paired_for_sure_is_refused(raw, average, message):
    path = saved(dict.fromkeys([*raw, *(f"model_ema.{key}" for key in average)], torch.zeros(1)))
    with pytest.raises(ValueError, match=message):
        load_weights(path)
    assert list(load_weights(path, "raw")) == raw
