"""`.module`: the average as a model of its own."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torchmetrics import SumMetric

from lightning_snapshot import EMA, EMACallback
from tests.support import (
    Merging,
    Net,
    On,
    SelfEditing,
    Trace,
    assert_near,
    assert_same,
    average_of,
    batch_of,
    fit,
    layers,
    loaded,
    loader,
    read,
    state_of,
    steady,
    trainer,
)

X = batch_of(1)[0]


class Student(Net):
    """Its loss pulls it toward a teacher, which it gets anew in each step or keeps from the hook `kept_from`."""

    def __init__(self, make=layers, kept_from=None, teacher_trains=False):
        super().__init__(make)
        self.kept_from, self.teacher_trains, self.total = kept_from, teacher_trains, SumMetric()

    def keep(self, hook):
        if self.kept_from == hook:
            self.teacher = EMACallback.find(self.trainer).module

    def setup(self, stage):
        self.keep("setup")

    def on_fit_start(self):
        self.keep("on_fit_start")

    def on_train_start(self):
        self.keep("on_train_start")

    def target(self, x):
        teacher = self.teacher if self.kept_from else EMACallback.find(self.trainer).module
        return (teacher.train() if self.teacher_trains else teacher)(x)

    def training_step(self, batch, batch_idx):
        x = X.to(self.dtype)
        self.total.update(1)
        return self.loss(batch_idx) + mse_loss(self(x), self.target(x + 1))


def taught_by_hand(make=layers, teacher_trains=False, is_kept=False, **options):
    """The weights after each step, with a newly built teacher for each."""
    trace = Trace()

    class ByHand(Student):
        def target(self, x):
            state = average_of(trace.states, 0.7) if self.global_step or is_kept else state_of(self)
            return loaded(Net(make).to(self.dtype), state).train(teacher_trains)(x).detach()

    trainer(trace, max_epochs=2, **options).fit(ByHand(make))
    return trace.states


@pytest.mark.parametrize("kept_from", [None, "setup", "on_fit_start", "on_train_start"])
@pytest.mark.parametrize("teacher_trains", [False, True])
def test_it_teaches_as_a_separate_model_would_and_is_not_saved(kept_from, teacher_trains):
    model, ema = Student(layers, kept_from, teacher_trains), steady()
    states = taught_by_hand(layers, teacher_trains, kept_from)
    fit(model, ema, ModelCheckpoint(".", "{step}", save_top_k=-1), num_sanity_val_steps=1)
    assert_near([ema.raw_state_dict(), read("step=8.ckpt")["state_dict"]], [states[-1], average_of(states, 0.7)])
    assert ema.module.training == teacher_trains
    assert all(parameter.grad is None for parameter in ema.module.parameters())
    fit(Student(layers, kept_from, teacher_trains), resumed := steady(), path="step=4.ckpt")
    assert_same(resumed.raw_state_dict(), ema.raw_state_dict())


@pytest.mark.parametrize("make", [Merging, *(lambda way=way: SelfEditing(way) for way in SelfEditing.WAYS)])
def test_what_its_layers_write_reaches_neither_set(make):
    states = taught_by_hand(make, is_kept=True)
    fit(Student(make, "on_train_start"), ema := steady())
    assert_near([ema.raw_state_dict(), ema.averaged_state_dict()], [states[-1], average_of(states, 0.7)])


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "64-true"])
@pytest.mark.parametrize("kept_from", [None, "setup"])
def test_it_has_the_precision_of_the_model(precision, kept_from):
    fit(Student(kept_from=kept_from), ema := steady(), precision=precision)
    expected = taught_by_hand(is_kept=kept_from, precision=precision)[-1]
    assert_near(ema.raw_state_dict(), expected, 0.02 if "bf16" in precision else 1e-12)


@pytest.mark.parametrize("options", [{}, {"start_step": 3}, {"every_n_steps": 3}, {"exclude": "net.0"}, {"use": "raw"}])
def test_in_every_hook_and_block_it_equals_the_average(options):
    ema, kept, count = steady(**options), [], 0

    def check(*_):
        nonlocal count
        kept.append(kept[0] if kept else ema.module)
        assert_same(state_of(kept[0]), ema.averaged_state_dict())
        with ema.raw_weights():
            assert_same(state_of(ema.module), ema.averaged_state_dict())
        count += 1

    hooks = ("fit_start", "train_batch_start", "train_batch_end", "validation_batch_end", "train_end", "fit_end")
    fit(model := Net(), ema, On(**dict.fromkeys(hooks, check)))
    fit(model, ema, On(**dict.fromkeys(hooks, check)))
    check()
    assert count == 47


def test_it_has_metrics_of_its_own():
    fit(model := Student(), ema := steady())
    ema.module.total.update(100)
    assert (model.total.compute(), ema.module.total.compute()) == (8, 108)


def test_it_shares_the_shadow_and_frozen_weights():
    model = layers()
    model[3].requires_grad_(False)
    ema = EMA(model)
    ema.update()
    shadow = ema._average.shadow.values["0.weight"].values
    assert ema.module[0].weight.data_ptr() == shadow.data_ptr()
    assert ema.module[3].weight.data_ptr() == model[3].weight.data_ptr()


def test_a_gradient_goes_through_it_to_its_input_only():
    fit(model := Net(), ema := steady())
    model.zero_grad()
    x, reference = X.clone().requires_grad_(), loaded(Net(), ema.averaged_state_dict())
    ema.module(x).square().sum().backward()
    assert_same(x.grad, torch.autograd.grad(reference(x).square().sum(), x)[0])
    assert all(parameter.grad is None for parameter in (*model.parameters(), *ema.module.parameters()))


@pytest.mark.parametrize("updates", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_graph_that_is_kept_across_an_update_is_an_error(dtype, updates):
    model = layers(norm=False).to(dtype)
    ema = EMA(model)
    for _ in range(updates):
        ema.update()
    output = ema.module(X.to(dtype, copy=True).requires_grad_()).sum()
    ema.update()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


def test_asking_for_it_again_leaves_a_graph_as_it_was():
    ema, x = EMA(model := layers()), X.clone().requires_grad_()
    expected, output = torch.autograd.grad(copy.deepcopy(model).eval()(x).sum(), x), ema.module(x).sum()
    model(X)
    assert_same(state_of(ema.module), state_of(model))
    assert_same(torch.autograd.grad(output, x), expected)


def test_it_can_be_compiled_and_tested_by_a_trainer():
    model, ema, compiled, trace = Net(), steady(), [], Trace()

    def check(*_):
        compiled.append(compiled[0] if compiled else torch.compile(ema.module, backend="aot_eager", fullgraph=True))
        assert_near(compiled[0](X), loaded(Net(), average_of(trace.states, 0.7))(X))

    run = fit(model, ema, trace, On(train_batch_end=check))
    assert trainer().test(ema.module, loader(), verbose=False) == run.test(model, loader(), verbose=False)


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace.*manual_seed", "ignore:The .grad attribute")
def test_a_compiled_module_can_ask_for_it_in_its_step():
    fit(torch.compile(Student(), backend="eager"), ema := steady())
    assert_near(ema.raw_state_dict(), taught_by_hand()[-1])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_that_keeps_it_can_be_copied(duplicate):
    fit(model := Student(kept_from="on_train_start"), steady())
    twin = duplicate(model)
    assert_same([state_of(twin), twin.teacher(X)], [state_of(model), model.eval()(X)])


@pytest.mark.parametrize("held", [lambda teacher: teacher, lambda teacher: teacher[0], nn.Sequential])
def test_neither_it_nor_a_part_of_it_joins_the_model(held):
    model = nn.Module()
    model.net = layers()
    before, ema = list(model.state_dict()), EMA(model)
    model.teacher = kept = held(ema.module.net)
    assert list(model.state_dict()) == before
    ema.update()
    assert list(model.state_dict()) == list(ema.module.state_dict()) == list(ema.averaged_state_dict()) == before
    assert model.train().teacher is kept
    assert not ema.module.net[0].training


def test_it_is_refused_among_the_models_layers():
    fit(model := Net(), ema := steady())
    with pytest.raises(ValueError, match="Keep it as a plain attribute"):
        model.net.append(ema.module)
    with pytest.raises(ValueError, match="Keep it as a plain attribute"):
        model.probe = nn.Sequential(ema.module.net, nn.Linear(3, 1))


def test_before_any_run_there_is_no_model_to_copy():
    with pytest.raises(RuntimeError, match="no model yet"):
        _ = steady().module


@pytest.mark.parametrize(
    ("register", "action"),
    [
        (nn.modules.module.register_module_module_registration_hook, lambda _: layers()),
        (register_optimizer_step_pre_hook, lambda optimizer: optimizer.step()),
    ],
)
def test_an_average_may_be_collected_while_torch_runs_its_hooks(register, action):
    averages, calls, optimizer = [EMA(layers())], [], torch.optim.SGD(layers().parameters())
    averages[0].module(X)
    gone = weakref.ref(averages[0])

    def collect(*_):
        averages.clear()
        gc.collect()

    hooks = [register(hook) for hook in (collect, lambda *_: calls.append(gone()))]
    try:
        action(optimizer)
    finally:
        for hook in hooks:
            hook.remove()
    assert set(calls) == {None}
