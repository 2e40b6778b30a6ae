"""The raw weights are never lost."""

import os
import random

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, LearningRateFinder, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.tuner import Tuner
from torch import nn

from lightning_snapshot import EMACallback, SnapshotEnsembleCallback, load_weights
from tests.support import (
    Boom,
    Net,
    On,
    Trace,
    assert_near,
    assert_same,
    average_of,
    fail_at,
    layers,
    loader,
    read,
    state_of,
    trainer,
    warm,
)


def every_step():
    return ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1, auto_insert_metric_name=False)


def outcome(ema):
    return ema.averaged_state_dict(), ema.raw_state_dict(), ema.num_updates, ema.current_decay


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true", "bf16-mixed"])
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"warmup": "epoch", "start_step": 1},
        {"start_step": 0.5},
        {"every_n_steps": 3, "warmup": None},
        {"use": "raw"},
    ],
    ids=str,
)
def test_a_resume_at_any_step_changes_nothing(options, accumulate, precision):
    def run(*callbacks, path=None):
        ema = EMACallback(0.8, **options)
        fit = trainer(
            ema,
            *callbacks,
            max_epochs=2,
            precision=precision,
            accumulate_grad_batches=accumulate,
            num_sanity_val_steps=1,
        )
        model = Net().double() if precision == "64-true" else Net()  # Lightning loads before it converts.
        fit.fit(model, val_dataloaders=loader(1), ckpt_path=path)
        return outcome(ema)

    expected = run(every_step())
    assert len(os.listdir("steps")) == (8 if accumulate == 1 else 4)
    for name in os.listdir("steps"):
        assert_same(run(path=f"steps/{name}"), expected)


@pytest.mark.parametrize("use", ["ema", "raw"])
def test_float64_survives_being_loaded_into_a_model_built_in_float32(use):
    before, after = EMACallback(use=use), EMACallback(use=use)
    trainer(before, ModelCheckpoint(".", "wide"), max_epochs=1, precision="64-true").fit(Net())
    trainer(after, max_epochs=1, precision="64-true").fit(Net(), ckpt_path="wide.ckpt")
    assert_same(outcome(after), outcome(before))


def uninterrupted(epochs=3):
    ema = EMACallback(0.8)
    trainer(ema, max_epochs=epochs).fit(Net())
    return outcome(ema)


def resumed(path, model=None, epochs=3):
    ema = EMACallback(0.8)
    trainer(ema, max_epochs=epochs).fit(model or Net(), val_dataloaders=loader(1), ckpt_path=path)
    return outcome(ema)


@pytest.mark.parametrize("hook", ["validation_batch_start", "validation_end", "train_epoch_end", "train_batch_start"])
@pytest.mark.filterwarnings("ignore:.*fit.ckpt_path=")
def test_a_checkpoint_on_an_exception_resumes(hook):
    with pytest.raises(Boom):
        trainer(OnExceptionCheckpoint("."), fail_at(4, hook), EMACallback(0.8), max_epochs=3).fit(
            Net(), val_dataloaders=loader(1)
        )
    assert_same(load_weights("on_exception.ckpt"), uninterrupted(1)[0])
    assert_same(resumed("on_exception.ckpt"), uninterrupted())


@pytest.mark.parametrize("when", ["validation", "after fit", "in a raw block", "asynchronously"])
def test_a_checkpoint_from_any_moment_ships_the_scored_set_and_resumes(when):
    ema, save = EMACallback(0.8), lambda fit, _=None: fit.save_checkpoint("moment.ckpt")
    hooks = {"validation": {"validation_batch_end": save}, "asynchronously": {"train_epoch_end": save}}.get(when, {})
    fit = trainer(ema, On(**hooks), max_epochs=1, plugins=[AsyncCheckpointIO()] if when == "asynchronously" else [])
    fit.fit(Net(), val_dataloaders=loader(1))
    if not hooks:
        with ema.raw_weights() if when == "in a raw block" else ema.averaged_weights():
            save(fit)
    assert_same(read("moment.ckpt")["state_dict"], uninterrupted(1)[when == "in a raw block"])
    assert_same(resumed("moment.ckpt"), uninterrupted())


@pytest.mark.parametrize(("precision", "bytes_per_weight"), [("32-true", 4), ("bf16-true", 6)])
@pytest.mark.parametrize("plugins", [list, lambda: [AsyncCheckpointIO()]])
def test_a_checkpoint_grows_by_one_copy_of_the_averaged_tensors(precision, bytes_per_weight, plugins):
    def size(name, *callbacks):
        model = Net(
            lambda: nn.Sequential(nn.Linear(4, 500).requires_grad_(False), nn.Linear(500, 500), nn.Linear(500, 3))
        )
        trainer(*callbacks, ModelCheckpoint(".", name), max_steps=1, precision=precision, plugins=plugins()).fit(model)
        return os.path.getsize(f"{name}.ckpt")

    assert size("with", EMACallback()) - size("without") == pytest.approx(bytes_per_weight * 501 * 503, abs=5000)


def test_a_second_fit_goes_on_from_the_raw_weights():
    ema, model = EMACallback(0.8), Net()
    fit = trainer(ema, max_epochs=1)
    fit.fit(model)
    fit.fit(model)  # The limit is reached, so this does nothing.
    assert_same(state_of(model), uninterrupted(1)[0])
    fit.fit_loop.max_epochs = 2
    fit.fit(model)

    alone, trace = Net(), Trace()
    fit = trainer(trace, max_epochs=1)
    fit.fit(alone)
    fit.fit_loop.max_epochs = 2
    fit.fit(alone)
    assert_same(ema.raw_state_dict(), state_of(alone))
    assert_near(state_of(model), average_of(trace.states, warm(0.8)))


def test_callbacks_that_the_module_makes_anew_for_each_call_lose_nothing():
    class SelfConfiguring(Net):
        def configure_callbacks(self):
            return [EMACallback(0.8), SnapshotEnsembleCallback(cycle_steps=2)]

    model, trace = SelfConfiguring(), Trace()
    fit = trainer(trace, max_epochs=1)
    fit.fit(model)
    fit.test(model, loader(), verbose=False)
    fit.save_checkpoint("tested.ckpt")
    assert_same(load_weights("tested.ckpt", "raw"), trace.states[-1])
    fit.fit_loop.max_epochs = 2
    fit.fit(model)
    fit.save_checkpoint("light.ckpt", weights_only=True)
    assert_near([state_of(model), load_weights("light.ckpt")], [average_of(trace.states, warm(0.8))] * 2)
    assert [snapshot.step for snapshot in fit.callbacks[1].snapshots] == [2, 4, 6, 8]


def test_a_forward_between_fits_does_not_restart_the_average():
    ema, model, trace = EMACallback(0.8), Net(), Trace()
    trainer(ema, max_epochs=1).fit(model)
    raw = ema.raw_state_dict()
    model(torch.randn(8, 4))
    trainer(ema, trace, max_epochs=1).fit(model)
    assert ema.num_updates == 8
    assert_same(trace.states[0]["net.0.weight"], raw["net.0.weight"])


def test_a_loaded_shadow_is_kept_whatever_the_model_holds():
    first, second, trace = EMACallback(0.8, warmup=None), EMACallback(0.8, warmup=None), Trace()
    trainer(first, max_epochs=1).fit(Net())
    second.load_state_dict(first.state_dict())
    trainer(second, trace, max_epochs=1).fit(Net())
    assert_same(trace.states[0], state_of(Net()))
    assert_near(second.averaged_state_dict(), average_of([first.averaged_state_dict(), *trace.states[1:]], 0.8))


def test_a_checkpoint_made_without_the_callback_starts_the_average_there():
    trace, ema = Trace(), EMACallback(0.8, start_step=2)
    trainer(ModelCheckpoint(".", "plain"), trace, max_epochs=1).fit(Net())
    trainer(ema, max_epochs=1).fit(Net(lr=1))  # What the callback held before must not matter.
    trainer(ema, trace, max_epochs=2).fit(Net(), ckpt_path="plain.ckpt")
    assert_near(ema.averaged_state_dict(), average_of(trace.states, warm(0.8), start=4))


def saved(model, name="saved"):
    trainer(EMACallback(0.8), ModelCheckpoint(".", name), max_epochs=1).fit(model)
    return f"{name}.ckpt"


def test_resuming_without_the_callback_trains_from_the_average():
    trace = Trace()
    trainer(trace, max_epochs=2).fit(Net(), ckpt_path=saved(Net()))
    assert_same(trace.states[0], uninterrupted(1)[0])


def test_resuming_under_another_name_still_trains_from_the_raw_weights():
    ema = EMACallback(name="renamed")
    trainer(ema, max_epochs=3).fit(Net(), ckpt_path=saved(Net()))
    assert_same(ema.raw_state_dict(), uninterrupted()[1])


def test_testing_a_checkpoint_gives_the_callback_both_of_its_sets():
    ema, model = EMACallback(0.8), Net()
    trainer(ema).test(model, loader(), ckpt_path=saved(Net()), verbose=False)
    assert_same([model.scored[-1], *outcome(ema)], [uninterrupted(1)[0], *uninterrupted(1)])


def rekeyed(state, old, new):
    return {key.replace(old, new): value for key, value in state.items()}


class Old(Net):
    def __init__(self):
        super().__init__()
        self.body = self._modules.pop("net")

    def forward(self, x):
        return self.body(x)


class Renaming(Net):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = rekeyed(checkpoint["state_dict"], "body.", "net.")


class RenamingBothWays(Renaming):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = rekeyed(checkpoint["state_dict"], "net.", "body.")


class RenamingLate(Net):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(rekeyed(state, "body.", "net."), strict)


@pytest.mark.parametrize(
    ("before", "after"), [(Old, Renaming), (Old, RenamingLate), (RenamingBothWays, RenamingBothWays)]
)
def test_a_module_that_renames_weights_on_loading_keeps_both_sets(before, after):
    assert_same(resumed(saved(before()), after()), uninterrupted())


class Doubling(Net):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["net.3.bias"] = 2 * checkpoint["state_dict"]["net.3.bias"]


class DoublingInPlace(Net):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["net.3.bias"].data.mul_(2)


class DoublingLate(Net):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(state | {"net.3.bias": 2 * state["net.3.bias"]}, strict)


@pytest.mark.parametrize("kind", [Doubling, DoublingInPlace, DoublingLate])
def test_a_module_that_rewrites_weights_on_loading_rewrites_both_sets(kind):
    for actual, before in zip(resumed(saved(Net()), kind(), epochs=1)[:2], uninterrupted(1)[:2], strict=True):
        assert_same(actual, before | {"net.3.bias": 2 * before["net.3.bias"]})


def test_a_load_hook_that_undoes_the_save_hook_changes_neither_set():
    class BothWays(Doubling):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["net.3.bias"] = checkpoint["state_dict"]["net.3.bias"] / 2

    assert_same(resumed(saved(BothWays()), BothWays()), uninterrupted())


def test_a_newer_format_is_refused():
    checkpoint = read(saved(Net()))
    checkpoint["callbacks"]["EMACallback"]["format"] = 2
    torch.save(checkpoint, "newer.ckpt")
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        resumed("newer.ckpt")


@pytest.mark.parametrize("updated", [True, False])
def test_a_run_begun_with_lightnings_callback_resumes_with_both_sets(updated):
    theirs = EMAWeightAveraging(decay=0.8, update_starting_at_step=None if updated else 100)
    trace, ema = Trace(), EMACallback(0.8, warmup=None)
    trainer(theirs, trace, ModelCheckpoint(".", "theirs"), max_epochs=1).fit(Net())
    trainer(ema, trace, max_epochs=3).fit(Net(), ckpt_path="theirs.ckpt")
    start = read("theirs.ckpt")["state_dict"] if updated else trace.states[4]
    assert_same(ema.raw_state_dict(), uninterrupted()[1])
    assert_near(ema.averaged_state_dict(), average_of([start, *trace.states[5:]], 0.8))
    assert ema.num_updates == (12 if updated else 8)


def test_the_tuner_leaves_no_trace():
    ema, model = EMACallback(0.8), Net()
    fit = trainer(ema, max_epochs=3)
    Tuner(fit).lr_find(model, num_training=14, update_attr=False)
    fit.fit(model)
    assert ema.num_updates == 12
    assert_same(outcome(ema), uninterrupted())


def test_a_search_in_mid_run_leaves_no_trace():
    class Later(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, fit, module):
            if fit.current_epoch == 1:
                self.lr_find(fit, module)

    def run(*callbacks):
        trace = Trace()
        trainer(Later(num_training_steps=14, update_attr=False), trace, *callbacks, max_epochs=2).fit(Net())
        return trace.states

    ema = EMACallback(0.8)
    assert_same(run(ema), states := run())
    assert_near(ema.averaged_state_dict(), average_of(states, warm(0.8)))


@pytest.mark.parametrize("seed", range(25))
def test_any_sequence_of_calls_keeps_the_promises(seed):
    """`history` is the model of the promises: the raw weights after each step since the average started."""
    rng, ema, model = random.Random(seed), EMACallback(0.8), Net(lambda: layers(norm=False))
    history, checkpoints, last, in_model, loaded = [], [], None, None, None

    def train(*extra, path=None, **options):
        nonlocal history, last, in_model, loaded
        trace, expected_start = Trace(), loaded or (history[-1] if history else state_of(model))
        last = trainer(ema, trace, *extra, num_sanity_val_steps=rng.randrange(2), **options)
        try:
            last.fit(model, val_dataloaders=loader(1), ckpt_path=path)
            in_model = "average"
        except Boom:
            in_model = "raw"
        assert_same(trace.states[0], expected_start)
        history, loaded = (history[:-1] if not loaded else []) + trace.states, None

    train(max_epochs=1)
    for _ in range(10):
        action, average = (
            rng.choice(["fit", "fail", "validate", "test", "save", "resume", "load"]),
            average_of(history, warm(0.8)),
        )
        if action == "fit":
            train(max_steps=rng.randint(1, 6))
        elif action == "fail":
            train(fail_at(4, rng.choice(["train_batch_end", "validation_start", "validation_epoch_end"])), max_epochs=2)
        elif action in ("validate", "test"):
            getattr(trainer(ema), action)(model, loader(1), verbose=False)
            assert_near(model.scored[-1], loaded or average)
        elif action == "save":
            last.save_checkpoint(path := f"{len(checkpoints)}.ckpt")
            assert_near(read(path)["state_dict"], loaded or average)
            checkpoints.append((path, last.global_step, history, loaded))
        elif action == "resume" and checkpoints:
            path, step, history, loaded = rng.choice(checkpoints)
            train(path=path, max_steps=step + 2)
        elif action == "load":
            loaded = {key: torch.randn_like(value) for key, value in history[0].items()}
            model.load_state_dict(loaded)
        average = average_of(history, warm(0.8))
        assert_near(state_of(model), loaded or (average if in_model == "average" else history[-1]))
        assert_near(ema.averaged_state_dict(), average)
        assert_same(ema.raw_state_dict(), history[-1])
        assert ema.num_updates == len(history) - 1
