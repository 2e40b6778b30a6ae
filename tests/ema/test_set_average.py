"""Going on from an average that was made elsewhere."""

import pickle

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_snapshot import EMA, EMACallback, Uniform
from tests.support import (
    Net,
    On,
    Trace,
    assert_near,
    assert_same,
    average_of,
    fit,
    layers,
    loader,
    members_of,
    state_of,
    trainer,
)


def given():
    return members_of(Net(), 1)[0]


@pytest.mark.parametrize("when", ["before", "pickled", "fit_start", "train_start", "train_epoch_start"])
@pytest.mark.parametrize("start_step", [0, 100])
def test_training_goes_on_from_it_with_no_warm_up(when, start_step):
    ema, trace, start = EMACallback(0.9, start_step=start_step), Trace(), given()
    if when in ("before", "pickled"):
        ema.set_average(start)
        ema = pickle.loads(pickle.dumps(ema)) if when == "pickled" else ema
        assert_same([ema.averaged_state_dict(), ema.num_updates], [start, 1])
    hook = On(**{when: lambda run, _: run.current_epoch or ema.set_average(start)})
    fit(model := Net(), ema, trace, hook, ModelCheckpoint(".", "{step}", save_top_k=-1))
    assert_same(trace.states[0], state_of(Net()))
    assert_near([state_of(model), ema.num_updates], [average_of([start, *trace.states[1:]], 0.9), 9])
    fit(Net(), resumed := EMACallback(0.9, start_step=start_step), path="step=4.ckpt")
    assert_same(resumed.averaged_state_dict(), ema.averaged_state_dict())


@pytest.mark.parametrize("hook", ["train_batch_end", "validation_start", "validation_epoch_end", "train_epoch_end"])
def test_it_replaces_the_average_in_mid_run(hook):
    ema, trace, start = EMACallback(0.9), Trace(), given()

    def replace(run, _):
        if run.global_step == 4:
            teacher = ema.module
            ema.set_average(start)
            assert_same(teacher.net[0].weight, start["net.0.weight"])

    fit(model := Net(), ema, trace, On(**{hook: replace}))
    fit(alone := Net())
    assert_same(ema.raw_state_dict(), state_of(alone))
    assert_near(state_of(model), average_of([start, *trace.states[5:]], 0.9))
    if hook in ("train_batch_end", "validation_start"):
        assert_same(model.scored[0]["net.0.weight"], start["net.0.weight"])


@pytest.mark.parametrize("after_a_fit", [False, True])
def test_it_is_scored_and_saved_at_once_and_the_raw_weights_stay(after_a_fit):
    model, ema, start = Net(), EMACallback(0.9), given()
    if after_a_fit:
        fit(model, ema)
    raw = ema.raw_state_dict() if after_a_fit else state_of(model)
    ema.set_average(start)
    run = trainer(ema)
    run.validate(model, loader(1), verbose=False)
    run.save_checkpoint("light.ckpt", weights_only=True)
    for state in (model.scored[-1], torch.load("light.ckpt")["state_dict"]):
        assert_same(state["net.0.weight"], start["net.0.weight"])
    fit(model, ema, trace := Trace())
    assert_same(trace.states[0], raw)
    assert_near(state_of(model), average_of([start, *trace.states[1:]], 0.9))


def test_a_checkpoint_with_an_average_takes_its_place_and_one_without_does_not():
    start = given()
    fit(Net(), whole := EMACallback(0.9), ModelCheckpoint("with", "{step}", save_top_k=-1))
    fit(Net(), trace := Trace(), ModelCheckpoint("without", "{step}", save_top_k=-1))
    expected = {"with": whole.averaged_state_dict(), "without": average_of([start, *trace.states[5:]], 0.9)}
    for folder, average in expected.items():
        (ema := EMACallback(0.9)).set_average(start)
        fit(Net(), ema, path=f"{folder}/step=4.ckpt")
        assert_near(ema.averaged_state_dict(), average)


def test_steps_places_it_on_a_schedule():
    ema, trace, start = EMACallback(Uniform()), Trace(), given()
    with pytest.raises(ValueError, match=r"would erase.*`steps`"):
        ema.set_average(start)
    ema.set_average(start, steps=12)
    fit(model := Net(), ema, trace)
    total = 12 * start["net.0.weight"] + sum(state["net.0.weight"] for state in trace.states[1:])
    assert_near(model.net[0].weight, total / 20)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
def test_parameters_alone_will_do_at_any_precision_and_are_copied(prefix):
    ema = EMA(model := layers(), 0.5)
    ones = {prefix + name: torch.ones_like(value, dtype=torch.bfloat16) for name, value in model.named_parameters()}
    ema.set_average(ones)
    ones[f"{prefix}0.weight"].zero_()
    ema.update()
    assert_near(ema.averaged_state_dict(), state_of(model) | {n: (1 + p) / 2 for n, p in model.named_parameters()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {f"model_ema.{key}": value for key, value in state.items()}, "lacks 0.weight.*model_ema"),
        (lambda state: state | {"3.bias": torch.zeros(1)}, r"wrong shape for 3\.bias"),
        (lambda state: {"state_dict": state}, "mapping from the model's names to tensors"),
        (lambda state: list(state.values()), "mapping from the model's names to tensors"),
    ],
)
def test_an_average_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    ema = EMA(model := layers())
    with pytest.raises(ValueError, match=message):
        ema.set_average(change(state_of(model)))
    assert ema.num_updates == 0


def test_one_that_was_given_before_there_was_a_model_is_refused_before_the_first_step():
    (ema := EMACallback()).set_average(state_of(layers()))
    with pytest.raises(ValueError, match=r"does not fit Net: it lacks net\.0\.weight"):
        fit(model := Net(), ema)
    assert_same(state_of(model), state_of(Net()))
