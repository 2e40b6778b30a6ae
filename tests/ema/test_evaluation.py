"""What a module does to its weights and buffers around an evaluation."""

import math
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning, OnExceptionCheckpoint
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim.swa_utils import update_bn

from lightning_snapshot import EMACallback, PostHocEMACallback, SnapshotEnsembleCallback, load_weights
from tests.support import (
    Boom,
    Merging,
    Net,
    On,
    SelfEditing,
    Trace,
    assert_near,
    assert_same,
    average_of,
    batch_of,
    differ,
    fail_at,
    fit,
    loaded,
    loader,
    read,
    score,
    state_of,
    steady,
    trainer,
)

X = batch_of(1)[0]
HOOKS = [f"validation{part}" for part in ("_start", "_epoch_start", "_batch_start", "_batch_end", "_epoch_end", "_end")]


def unvalidated(model, epochs=2):
    """The weights after each step of a run with no validation and no average."""
    trainer(trace := Trace(), max_epochs=epochs).fit(model)
    return trace.states


@pytest.mark.parametrize("interval", [1.0, 2])
@pytest.mark.parametrize("weights_only", [False, True])
def test_layers_that_merge_in_eval_are_scored_shipped_and_trained_unmerged(interval, weights_only):
    model, ema, states = Net(Merging), steady(), unvalidated(Net(Merging))
    saving = ModelCheckpoint(".", "{step}", save_top_k=-1, save_weights_only=weights_only)
    run = fit(model, ema, saving, val_check_interval=interval, num_sanity_val_steps=1)
    average = average_of(states, 0.7)
    assert_near(run.callback_metrics["loss"].item(), score(loaded(Net(Merging), average)))
    model.eval()
    assert_near([read("step=8.ckpt")["state_dict"], ema.averaged_state_dict()], [average] * 2)
    assert_near(ema.raw_state_dict(), states[-1])
    with ema.raw_weights():
        assert_near(model(X), loaded(Net(Merging), states[-1])(X))
    assert_near(model(X), loaded(Net(Merging), average)(X))
    assert model.net.merged


def test_a_merge_into_an_averaged_weight_is_no_edit_and_does_not_restart_the_average():
    def make():
        return Merging().requires_grad_(True)

    model, ema, states = Net(make), steady(), unvalidated(Net(make))
    run = fit(model, ema)
    assert_near(run.callback_metrics["loss"].item(), score(loaded(Net(make), average_of(states, 0.7))))
    model.eval().train()
    fit(model, ema, trace := Trace(), epochs=1)
    assert_near(trace.states[0], states[-1])
    assert ema.num_updates == 12


class Shifting(torch.optim.SGD):
    """Like a schedule-free optimizer, it moves the weights for evaluation, and keeps its mode in the param groups."""

    def set_mode(self, training):
        for group in self.param_groups:
            if group.setdefault("training", True) != training:
                group["training"] = training
                for parameter in group["params"]:
                    parameter.data += -0.25 if training else 0.25


class Shifted(Net):
    def configure_optimizers(self):
        optimizer = Shifting(self.parameters(), 0.1, momentum=0.5)
        optimizer.set_mode(True)
        return optimizer

    def on_train_batch_start(self, *_):
        self.trainer.optimizers[0].set_mode(True)

    def on_validation_model_eval(self):
        self.eval()
        self.trainer.optimizers[0].set_mode(False)

    def on_validation_model_train(self):
        self.train()
        self.trainer.optimizers[0].set_mode(True)


def test_an_optimizers_eval_mode_sees_one_set_even_if_the_other_is_read_meanwhile():
    model, ema, states, seen = Shifted(), steady(), unvalidated(Net()), []

    def look(*_):
        seen.append((ema.raw_state_dict(), ema.averaged_state_dict()))
        with ema.averaged_weights():
            assert_near(model.net[0].bias, seen[-1][1]["net.0.bias"] + 0.25)

    fit(model, ema, On(validation_epoch_end=look))
    assert_same(seen[-1][0], states[-1])
    assert_near([seen[-1][1], state_of(model)], [average_of(states, 0.7)] * 2)
    assert_near(model.scored[-1]["net.0.bias"], model.net[0].bias + 0.25)


@pytest.mark.filterwarnings("ignore:.*fit.ckpt_path=")
@pytest.mark.parametrize("by", ["hook", "exception"])
def test_a_checkpoint_from_within_an_optimizers_eval_mode_resumes_exactly(by):
    if by == "hook":
        fit(Shifted(), steady(), On(validation_end=lambda run, _: run.save_checkpoint("saved.ckpt")), epochs=1)
    else:
        with pytest.raises(Boom):
            fit(Shifted(), steady(), OnExceptionCheckpoint(".", "saved"), fail_at(4, "validation_batch_end"))
    fit(Shifted(), resumed := steady(), path="saved.ckpt")
    fit(Shifted(), whole := steady())
    assert_same(resumed.raw_state_dict(), whole.raw_state_dict())
    assert_same(resumed.averaged_state_dict(), whole.averaged_state_dict())


EDITS = {
    "in place": lambda layer: nn.init.zeros_(layer.weight),
    "data": lambda layer: layer.weight.data[0, 0].add_(1e-3),
    "sign": lambda layer: layer.weight.data.neg_(),
    "replaced": lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(3, 6))),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hooks_edit_to_the_average_is_an_error_that_loses_nothing(hook, edit):
    model, ema, done = Net(), steady(), []
    once = On(**{hook: lambda *_: done or done.append(EDITS[edit](model.net[3]))})
    with pytest.raises(RuntimeError, match=r"changed net\.3\.weight while.*raw_weights\(\)"):
        fit(model, ema, once)
    states = unvalidated(Net(), 1)
    assert_same([state_of(model), ema.raw_state_dict()], [states[-1]] * 2)
    assert_near(ema.averaged_state_dict(), average_of(states, 0.7))


@pytest.mark.parametrize("hook", HOOKS)
def test_an_edit_inside_raw_weights_is_kept_as_without_the_callback(hook):
    def halve(_, model):
        model.net[3].weight.data /= 2

    def halve_raw(run, model):
        with EMACallback.find(run).raw_weights():
            halve(run, model)

    fit(alone := Net(), On(**{hook: halve}))
    fit(Net(), ema := steady(), On(**{hook: halve_raw}))
    assert_same(ema.raw_state_dict(), state_of(alone))


@pytest.mark.parametrize("way", SelfEditing.WAYS)
@pytest.mark.parametrize("caller", ["step", "validation_start", "validation_epoch_end"])
def test_what_a_forward_pass_writes_to_the_average_is_dropped(way, caller):
    class Model(Net):
        def validation_step(self, batch):
            if caller == "step":
                self.forward(batch[0])

    ema, states = steady(), unvalidated(Net(lambda: SelfEditing(way)))
    hook = On(validation_end=lambda *_: None) if caller == "step" else On(**{caller: lambda _, model: model(X)})
    fit(Model(lambda: SelfEditing(way)), ema, hook)
    assert_same(ema.raw_state_dict(), states[-1])
    assert_near(ema.averaged_state_dict(), average_of(states, 0.7))


def test_a_precision_that_hooks_lower_for_validation_is_no_edit():
    class Model(Net):
        def validation_step(self, batch):
            self(batch[0].bfloat16())

    halving = On(validation_start=lambda _, model: model.bfloat16(), validation_end=lambda _, model: model.float())
    fit(Model(), ema := steady(), halving)
    assert_same(ema.raw_state_dict(), unvalidated(Net())[-1])


def refresh(_, model):
    update_bn(loader(3), model)


@pytest.mark.parametrize("buffers", ["average", "copy"])
@pytest.mark.parametrize("interval", [1.0, 2])
def test_refreshed_statistics_are_shipped_and_reach_neither_set(buffers, interval):
    def run(*callbacks, path=None):
        model, ema = Net(), steady(buffers=buffers)
        done = fit(model, ema, On(validation_start=refresh), *callbacks, val_check_interval=interval, path=path)
        return model, ema, done.callback_metrics["loss"].item()

    model, ema, loss = run(ModelCheckpoint(".", "{step}", save_top_k=-1))
    states = unvalidated(Net())
    for state in (
        state_of(model),
        ema.averaged_state_dict(),
        read("step=8.ckpt")["state_dict"],
        load_weights("step=8.ckpt"),
    ):
        assert score(loaded(Net(), state)) == loss
    assert_near(loaded(ema.module, state_of(ema.module))(X), model.eval()(X))
    assert_same([ema.raw_state_dict(), load_weights("step=8.ckpt", "raw")], [states[-1]] * 2)
    if buffers == "average":
        assert_near(ema.state_dict()["shadow"]["net.1.running_var"], average_of(states, 0.7)["net.1.running_var"])
    resumed = run(path="step=4.ckpt")[1]
    assert_same([resumed.state_dict()["shadow"], resumed.raw_state_dict()], [ema.state_dict()["shadow"], states[-1]])


def test_refreshed_statistics_last_until_the_next_update():
    ema, trace = steady(), Trace()
    fit(Net(), ema, trace, On(validation_start=refresh), val_check_interval=3)
    assert_near(ema.averaged_state_dict(), average_of(trace.states, 0.7))


def test_a_refresh_after_fit_is_shipped_and_a_second_fit_starts_from_the_raw_statistics():
    model, ema = Net(), steady()
    fit(model, ema)
    raw, run = ema.raw_state_dict(), trainer(ema, On(validation_start=refresh))
    (scores,) = run.validate(model, loader(2), verbose=False)
    run.save_checkpoint("refreshed.ckpt")
    assert score(loaded(Net(), load_weights("refreshed.ckpt"))) == scores["loss"]
    fit(model, ema, trace := Trace())
    assert_same(trace.states[0], raw)


def test_validation_in_training_mode_leaves_no_statistics_behind():
    class Model(Net):
        def on_validation_model_eval(self):
            self.train()

    model, ema, states = Model(), steady(), unvalidated(Net())
    fit(model, ema).validate(model, loader(), verbose=False)
    assert_same(ema.raw_state_dict(), states[-1])
    assert_near(state_of(model), average_of(states, 0.7))


@pytest.mark.parametrize("include", [(), "threshold"])
def test_what_a_hook_writes_to_another_buffer_is_kept(include):
    def adjust(run, model):
        model.threshold = torch.tensor(run.current_epoch + 0.5)

    model, ema = Net(), steady(include=include)
    model.register_buffer("threshold", torch.tensor(math.nan))
    fit(model, ema, On(validation_epoch_end=adjust), ModelCheckpoint(".", "last"))
    states = (state_of(model), ema.raw_state_dict(), load_weights("last.ckpt"), load_weights("last.ckpt", "raw"))
    assert [state["threshold"].item() for state in states] == [1.5] * 4


@pytest.mark.parametrize("width", [6, 5000])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("reader", ["validation", "save", "state dict"])
def test_a_value_that_is_not_finite_leaves_the_average_with_the_next_reading(reader, value, width):
    ema, seen = steady(), {}

    def glitch(run, model):
        weight = model.net[0].weight.data
        if run.global_step == 1:
            seen["good"], weight[0, 0] = weight[0, 0].clone(), value

    def recover(run, model):
        if run.global_step == 2:
            model.net[0].weight.data[0, 0] = seen["good"]

    def look(run, model):
        if reader == "save":
            run.save_checkpoint("now.ckpt", weights_only=True)
        seen["average"] = {"validation": lambda: model.scored[-1], "save": lambda: read("now.ckpt")["state_dict"]}.get(
            reader, ema.averaged_state_dict
        )()
        seen["raw"] = state_of(model)

    class Model(Net):
        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            glitch(self.trainer, self)

    model = Model(lambda: nn.Sequential(nn.Linear(4, width), nn.Linear(width, 3)), lr=1e-3)
    hooks, trace = On(train_batch_start=recover, train_epoch_end=look), Trace()
    fit(model, ema, trace, hooks, epochs=1, limit_val_batches=int(reader == "validation"))
    expected = average_of(trace.states, 0.7)
    expected["net.0.weight"][0, 0] = seen["raw"]["net.0.weight"][0, 0]
    assert_near(seen["average"], expected)


def pruning(permanent):
    options = {"use_lottery_ticket_hypothesis": False, "parameters_to_prune": (), "parameter_names": ["weight"]}
    return ModelPruning("l1_unstructured", amount=0.3, make_pruning_permanent=permanent, **options)


def masked(state):
    masks = {key.removesuffix("_mask"): value for key, value in state.items() if key.endswith("_mask")}
    rest = {key: value for key, value in state.items() if not key.endswith(("_mask", "_orig"))}
    return rest | {key: mask * state[f"{key}_orig"] for key, mask in masks.items()}


def test_pruning_made_permanent_reaches_both_sets_in_the_model_and_in_checkpoints():
    fit(Net(), reference := steady(), pruning(False))
    fit(model := Net(), ema := steady(), pruning(True), ModelCheckpoint(".", "last"))
    expected = [masked(reference.averaged_state_dict()), masked(reference.raw_state_dict())]
    fit(Net(), resumed := steady(), path="last.ckpt")
    assert_same([load_weights("last.ckpt"), load_weights("last.ckpt", "raw")], expected)
    assert_same([[each.averaged_state_dict(), each.raw_state_dict()] for each in (ema, resumed)], [expected] * 2)
    assert not read("last.ckpt")["callbacks"]["EMACallback"]["shadow"]
    fit(model, ema, trace := Trace())
    assert_same(trace.states[0], expected[1])


@pytest.mark.parametrize("hook", ["train_epoch_end", "validation_epoch_end"])
def test_pruning_made_permanent_in_mid_run_reaches_both_sets(hook):
    model, ema, trace, mask = Net(), steady(), Trace(), torch.tensor([1.0, 0, 1, 1]).expand(6, 4)
    prune.custom_from_mask(model.net[0], "weight", mask)
    remove = On(**{hook: lambda run, _: run.current_epoch or prune.remove(model.net[0], "weight")})
    fit(model, ema, trace, remove)
    weights = [{"w": masked(state)["net.0.weight"]} for state in trace.states]
    assert_near(model.net[0].weight, average_of(weights, 0.7)["w"])


def test_a_parametrization_that_is_removed_from_the_average_leaves_no_raw_weights_to_read():
    model, ema = Net(lambda: parametrizations.weight_norm(nn.Linear(4, 3))), steady()
    fit(model, ema)
    expected = model.net.weight.detach().clone()
    parametrize.remove_parametrizations(model.net, "weight")
    assert_same(ema.averaged_state_dict()["net.weight"], expected)
    with pytest.raises(RuntimeError, match=r"net\.weight has no raw value.*raw_weights"):
        ema.raw_state_dict()


def test_a_state_dict_that_the_module_computes_is_computed_from_the_set_that_is_read():
    class Model(Net):
        def state_dict(self, **options):
            return {f"doubled.{key}": 2 * value for key, value in super().state_dict(**options).items()}

    ema, trace = steady(), Trace()
    fit(Model(), ema, trace)
    assert_same(ema.raw_state_dict(), trace.states[-1])
    assert_near(ema.averaged_state_dict(), average_of(trace.states, 0.7))


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_stays_patched_but_the_trainers_save(fails):
    model = Net()
    callbacks = [steady(validate_both=True), PostHocEMACallback(save_every_n_steps=4), SnapshotEnsembleCallback(2)]
    run = trainer(*callbacks, ModelCheckpoint(), fail_at(4 if fails else -1, "validation_batch_end"), max_epochs=2)
    try:
        run.fit(model, val_dataloaders=loader(1))
    except Boom:
        assert fails
    optimizer = run.optimizers[0]
    run.test(model, loader(1), verbose=False)
    loops = [run.fit_loop.epoch_loop.val_loop, run.validate_loop, run.test_loop, run.predict_loop]
    owners = [run, run.strategy, model, optimizer, run.checkpoint_callback, *loops]
    patched = [name for owner in owners for name in vars(owner) if callable(getattr(type(owner), name, None))]
    assert patched == ["save_checkpoint"]
    assert not torch.nn.modules.module._has_any_global_hook()
    assert differ(
        *(getattr(pickle.loads(pickle.dumps(callbacks[0])), f"{s}_state_dict")() for s in ("raw", "averaged"))
    )
