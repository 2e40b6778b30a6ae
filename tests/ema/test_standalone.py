"""`EMA`, in plain loops and under Fabric."""

import copy
import gc
import pickle
import weakref

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_snapshot import EMA, EMACallback, Uniform, load_weights
from tests.support import (
    Merging,
    Net,
    Trace,
    assert_near,
    assert_same,
    average_of,
    batch_of,
    fit,
    layers,
    loaded,
    read,
    state_of,
    warm,
)

X = batch_of(1)[0]


def train(model, steps, *emas, backward=torch.Tensor.backward):
    """The weights before and after each of these steps of plain SGD."""
    optimizer, states = torch.optim.SGD(model.parameters(), 0.1), [state_of(model)]
    for step in steps:
        x, y = batch_of(step)
        optimizer.zero_grad()
        backward(cross_entropy(model(x), y))
        optimizer.step()
        for ema in emas:
            ema.update()
        states.append(state_of(model))
    return states


@pytest.mark.parametrize(
    ("options", "decay", "start", "every"),
    [
        ({"decay": 0.6}, warm(0.6), 0, 1),
        ({"decay": 0.6, "warmup": None, "start_step": 2, "every_n_steps": 3}, 0.6, 2, 3),
        ({"decay": Uniform(), "start_step": 4}, lambda n: n / (n + 1), 4, 1),
    ],
)
def test_it_follows_the_recurrence_and_only_watches(options, decay, start, every):
    model = layers()
    alone, ema = copy.deepcopy(model), EMA(model, **options)
    states = train(model, range(9), ema)
    assert_same([states, ema.raw_state_dict()], [train(alone, range(9)), states[-1]])
    expected = average_of(states, decay, start, every)
    assert_near([ema.averaged_state_dict(), state_of(ema.module)], [expected] * 2)
    assert (ema.num_updates, ema.num_averaged_steps) == ((9 - start) // every, 9 - start)


def test_it_starts_from_weights_that_are_loaded_before_the_first_step():
    ema = EMA(model := layers(norm=False), 0.9, warmup=None)
    train(layers(), range(1))
    model.load_state_dict(layers(norm=False).state_dict())
    assert_same([ema.averaged_state_dict(), state_of(ema.module)], [state_of(model)] * 2)
    states = train(model, range(3), ema)
    assert_near([ema.averaged_state_dict(), state_of(ema.module)], [average_of(states, 0.9)] * 2)


@pytest.mark.parametrize("make", [layers, Merging])
def test_scoring_in_a_block_leaves_training_as_it_was(make):
    model = make()
    alone, ema = copy.deepcopy(model), EMA(model, 0.6)
    states = train(model, range(3), ema)
    expected = loaded(make(), average_of(states, warm(0.6)))(X)
    for outer_mode in (True, False):
        model.train(outer_mode)
        with ema.averaged_weights():
            assert_near(model.eval()(X), expected)
    assert_near(train(model.train(), range(3, 6), ema)[-1], train(alone, range(6))[-1])


def test_a_buffer_that_is_set_in_a_block_is_kept_only_in_evaluation_mode():
    model = layers()
    model.register_buffer("threshold", torch.zeros(()))
    ema = EMA(model)
    train(model, range(2), ema)
    for is_training, expected in ((True, 0), (False, 1)):
        model.train(is_training)
        with ema.averaged_weights():
            model.threshold.fill_(1)
        assert model.threshold == expected


def test_an_update_inside_the_block_is_refused():
    ema = EMA(model := layers())
    train(model, range(2), ema)
    with ema.averaged_weights(), pytest.raises(RuntimeError, match="Step outside"):
        ema.update()
    assert ema.num_updates == 2


def test_two_averages_of_one_model_nest():
    model = layers()
    fast, slow = EMA(model, 0.2, warmup=None), EMA(model, 0.9, warmup=None)
    states = train(model, range(4), fast, slow)
    with slow.averaged_weights():
        with fast.averaged_weights():
            assert_near([state_of(model), slow.raw_state_dict()], [average_of(states, 0.2), states[-1]])
        assert_near(state_of(model), average_of(states, 0.9))
    assert_same(state_of(model), states[-1])


@pytest.mark.parametrize("order", [("model", "ema"), ("ema", "model")])
@pytest.mark.parametrize("in_a_block", [False, True])
@pytest.mark.parametrize(("precision", "stop"), [("32-true", 1), ("32-true", 3), ("32-true", 5), ("bf16-true", 5)])
def test_fabric_saves_and_resumes_it_exactly(order, in_a_block, precision, stop):
    fabric = L.Fabric(accelerator="cpu", devices=1, precision=precision)

    def start(seed):
        torch.manual_seed(seed)
        model = fabric.setup(layers())
        return model, EMA(model, 0.8, start_step=2, every_n_steps=2)

    model, ema = start(0)
    train(model, range(stop), ema, backward=fabric.backward)
    with ema.averaged_weights() if in_a_block else ema.raw_weights():
        fabric.save("saved.ckpt", {key: {"model": model, "ema": ema}[key] for key in order})
    assert ("0.weight" in read("saved.ckpt")["ema"]["raw"]) == (in_a_block and stop == 5)
    if stop == 5:
        assert_same([load_weights("saved.ckpt"), load_weights("saved.ckpt", "raw")], both_sets(ema))
    other, resumed = start(1)
    fabric.load("saved.ckpt", {key: {"model": other, "ema": resumed}[key] for key in order})
    for each, average in ((model, ema), (other, resumed)):
        train(each, range(stop, 9), average, backward=fabric.backward)
    assert_same([both_sets(resumed), resumed.num_updates], [both_sets(ema), 3])


def both_sets(ema):
    return [ema.averaged_state_dict(), ema.raw_state_dict()]


def test_names_are_the_unwrapped_models():
    model = layers()
    wrapped = L.Fabric(accelerator="cpu", devices=1).setup(torch.compile(model, backend="eager"))
    assert list(EMA(wrapped, exclude="0").averaged_state_dict()) == list(model.state_dict())


def test_a_state_dict_is_a_copy_and_stays_one_when_loaded():
    ema = EMA(model := layers())
    train(model, range(2), ema)
    state = ema.state_dict()
    before = copy.deepcopy(state["shadow"])
    ema.load_state_dict(state)
    train(model, range(2), ema)
    assert_same(state["shadow"], before)


def test_the_state_of_another_model_is_refused():
    ema = EMA(model := layers())
    train(model, range(2), ema)
    for other in (nn.Linear(4, 3), nn.Sequential(nn.Linear(4, 5))):
        with pytest.raises(ValueError, match="does not fit"):
            EMA(other).load_state_dict(ema.state_dict())
    (callback := EMACallback()).load_state_dict(ema.state_dict())
    with pytest.raises(ValueError, match="does not fit Net"):
        fit(Net(), callback)
    with pytest.raises(ValueError, match="set_average"):
        ema.load_state_dict(model.state_dict())


def test_it_goes_on_from_a_callbacks_state():
    fit(Net(), callback := EMACallback(0.6), trace := Trace())
    model = loaded(Net(), callback.raw_state_dict()).train()
    ema = EMA(model, 0.6)
    ema.load_state_dict(callback.state_dict())
    states = trace.states + train(model, range(2), ema)[1:]
    assert_near(ema.averaged_state_dict(), average_of(states, warm(0.6)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_model_that_holds_it_can_be_copied(duplicate):
    model = layers()
    model.ema = EMA(model, 0.6)
    states = train(model, range(2), model.ema)
    twin = duplicate(model)
    more = train(twin, range(2), twin.ema)[1:]
    assert_near(state_of(twin.ema.module), average_of(states + more, warm(0.6)))
    assert_near(model.ema.averaged_state_dict(), average_of(states, warm(0.6)))


def test_it_keeps_no_model_alive():
    ema = EMA(model := layers())
    train(model, range(1), ema)
    references = [weakref.ref(model), weakref.ref(ema.module)]
    del ema, model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": 0.999}, "`model`.*nn.Module"),
        ({"warmup": "epoch"}, "`warmup`"),
        ({"start_step": 0.5}, "`start_step`"),
        ({"decay": Uniform}, "instance of a schedule"),
        ({"exclude": "absent"}, "matches no parameter"),
        ({"include": "0.weight"}, "matches no floating-point buffer"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        EMA(**{"model": layers()} | options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(3, 5)[:1, 0],
        lambda: torch.ones(3, 5)[:0, 0],
        lambda: torch.ones(()).expand(1),
        lambda: torch.ones(4, 3).T[:1, :1],
    ],
)
def test_a_parameter_of_one_element_or_none_may_have_any_stride(make):
    model = nn.ParameterList([make(), torch.ones(2)])
    ema = EMA(model, 0.5, warmup=None)
    model[0].data += 2
    ema.update()
    assert_same(ema.averaged_state_dict(), {"0": 2 * make(), "1": torch.ones(2)})
