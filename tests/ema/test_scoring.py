"""Which weights are scored, seen and shipped."""

import copy
import pickle
import signal

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_snapshot import EMACallback, load_weights
from tests.support import (
    ROOT,
    Boom,
    Net,
    On,
    Trace,
    assert_near,
    assert_same,
    average_of,
    differ,
    fail_at,
    loader,
    read,
    state_of,
    steady,
    trainer,
)


def fitted(*others, **options):
    model, ema, trace = Net(), steady(**options), Trace()
    fit = trainer(*others, ema, trace, max_epochs=2)
    fit.fit(model, val_dataloaders=loader())
    return model, ema, fit, trace.states


def test_validation_test_and_predict_use_the_average():
    model, _, fit, states = fitted()
    fit.test(model, loader(), verbose=False)
    assert_near(model.scored, [average_of(states[:5], 0.7), *[average_of(states, 0.7)] * 2])
    reference = Net().eval()
    reference.load_state_dict(average_of(states, 0.7))
    assert_near(fit.predict(model, loader(1))[0], reference(next(iter(loader(1)))[0]))


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("interval", [1.0, 2])
def test_the_best_checkpoint_reproduces_its_score_without_the_package(weights_only, interval):
    best = ModelCheckpoint(monitor="loss", save_weights_only=weights_only)
    trainer(best, steady(), max_epochs=2, val_check_interval=interval).fit(Net(), val_dataloaders=loader())
    (score,) = trainer().validate(Net.load_from_checkpoint(best.best_model_path), loader(), verbose=False)
    assert score["loss"] == best.best_model_score.item()


def test_a_module_that_saves_its_own_weights_saves_the_average():
    class Saving(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["head"] = self.net[3].weight.detach().clone()

    trace = Trace()
    trainer(steady(), trace, ModelCheckpoint(".", "best", save_weights_only=True), max_epochs=1).fit(Saving())
    assert_near(read("best.ckpt")["head"], average_of(trace.states, 0.7)["net.3.weight"])


@pytest.mark.parametrize("options", [{"start_step": 100}, {"every_n_steps": 100}])
def test_before_the_first_update_everything_is_raw_and_the_run_says_so(options):
    with pytest.warns(UserWarning, match="made no update.*8 applied"):
        model, ema, _, states = fitted(ModelCheckpoint(".", "last"), **options)
    for state in (state_of(model), model.scored[-1], ema.averaged_state_dict(), read("last.ckpt")["state_dict"]):
        assert_same(state, states[-1])


def test_use_raw_scores_and_ships_the_raw_weights():
    model, ema, _, states = fitted(ModelCheckpoint(".", "last"), use="raw")
    for state in (state_of(model), model.scored[-1], read("last.ckpt")["state_dict"]):
        assert_same(state, states[-1])
    assert_near([ema.averaged_state_dict(), load_weights("last.ckpt")], [average_of(states, 0.7)] * 2)


def documented_hooks():
    table = (ROOT / "docs/ema.md").read_text().split("## Which weights each hook sees")[1].split("\n## ")[0]
    rows = [line.split("|")[1:3] for line in table.splitlines() if line.startswith("| `")]
    return {
        hook: weights.strip() for hooks, weights in rows for hook in hooks.split("`")[1::2] if hook.startswith("on_")
    }


@pytest.mark.parametrize("watcher", ["before", "after", "module"])
def test_each_hook_sees_the_documented_weights_in_any_order(watcher):
    model, ema, seen, expected = Net(), steady(), {}, documented_hooks()

    def look(name):
        def hook(*_, **__):
            seen[name] = "raw" if differ(state_of(model), ema.averaged_state_dict()) else "average"

        return hook

    spy = On(**{name.removeprefix("on_"): look(name) for name in expected})
    for name in expected if watcher == "module" else ():
        setattr(model, name, look(name))
    order = {"before": [spy, ema], "after": [ema, spy], "module": [ema]}[watcher]
    trainer(*order, ModelCheckpoint(), max_epochs=2).fit(model, val_dataloaders=loader())
    assert len(expected) > 10
    assert seen == expected


@pytest.mark.parametrize("hook", ["train_batch_end", "validation_batch_end", "train_end"])
def test_blocks_nest_and_restore_on_an_exception(hook):
    model, ema, trace, visits = Net(), steady(), Trace(), []

    def nest(*_):
        outside, average = state_of(model), average_of(trace.states, 0.7)
        with pytest.raises(Boom), ema.averaged_weights():  # noqa: PT012
            assert_near(state_of(model), average)
            with ema.raw_weights():
                assert_same(state_of(model), trace.states[-1])
                with ema.raw_weights(), ema.averaged_weights():
                    assert_near([state_of(model), ema.averaged_state_dict()], [average] * 2)
                    assert_same(ema.raw_state_dict(), trace.states[-1])
                assert_same(state_of(model), trace.states[-1])
            raise Boom
        assert_same(state_of(model), outside)
        visits.append(hook)

    trainer(trace, On(**{hook: nest}), ema, max_epochs=1).fit(model, val_dataloaders=loader(1))
    assert visits


def test_the_average_can_teach_between_a_forward_and_its_backward():
    class Teaching(Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch_idx)
            with EMACallback.find(self.trainer).averaged_weights(), torch.inference_mode():
                self.net[3](torch.ones(1, 6))
            return loss

    ema, alone = steady(), Net()
    trainer(ema, max_epochs=1).fit(Teaching())
    trainer(max_epochs=1).fit(alone)
    assert_same(ema.raw_state_dict(), state_of(alone))


def test_sampling_in_training_mode_disturbs_neither_set():
    def sample(fit, model):
        with EMACallback.find(fit).averaged_weights():
            for _ in range(3):
                model(torch.randn(8, 4))

    _, ema, _, _ = fitted(On(train_epoch_end=sample))
    _, undisturbed, _, _ = fitted()
    for key in ("net.1.running_mean", "net.1.running_var"):
        assert_same(ema.raw_state_dict()[key], undisturbed.raw_state_dict()[key])
        assert_same(ema.averaged_state_dict()[key], undisturbed.averaged_state_dict()[key])


def test_a_step_on_the_average_is_refused():
    def step(fit, _):
        with EMACallback.find(fit).averaged_weights():
            fit.optimizers[0].step()

    with pytest.raises(RuntimeError, match="while the model held its average"):
        fitted(On(train_batch_end=step))


def test_a_signal_never_finds_a_swap_half_done():
    ema, sums = steady(), []

    def swap_under_fire(_, model):
        def total():
            return sum(float(parameter.detach().double().sum()) for parameter in model.parameters())

        with ema.averaged_weights():
            whole = {total()}
        whole.add(total())
        previous = signal.signal(signal.SIGVTALRM, lambda *_: sums.append(total()))
        try:
            while len(sums) < 20:
                signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4)
                with ema.averaged_weights():
                    pass
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, previous)
        assert set(sums) <= whole

    model = Net(lambda: nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 3)))
    trainer(ema, On(train_batch_end=swap_under_fire), max_steps=1).fit(model)


def test_the_raw_weights_can_be_tested_after_fit():
    model, ema, fit, states = fitted()
    with ema.raw_weights():
        fit.test(model, loader(), verbose=False)
    assert_same(model.scored[-1], states[-1])


def test_after_an_interruption_the_model_is_raw_and_the_average_is_still_scored():
    model, trace = Net(), Trace()
    fit = trainer(steady(), trace, fail_at(4, "validation_batch_start"), max_epochs=2)
    with pytest.raises(Boom):
        fit.fit(model, val_dataloaders=loader())
    fit.test(model, loader(), verbose=False)
    assert_near(model.scored[-1], average_of(trace.states, 0.7))
    assert_same(state_of(model), trace.states[-1])


def test_nothing_done_to_the_model_after_fit_loses_either_set():
    model, ema, fit, states = fitted()
    model.load_state_dict(states[0] | {"net.1.num_batches_tracked": torch.tensor(8)})
    fit.test(model, loader(), verbose=False)
    assert_same(model.scored[-1]["net.0.weight"], states[0]["net.0.weight"])
    model.half()
    assert_near(ema.averaged_state_dict(), average_of(states, 0.7))
    assert_same(ema.raw_state_dict(), states[-1])


def test_several_averages_share_one_model():
    fast, trace, seen = steady(0.2, use="raw", name="fast", exclude="net.3"), Trace(), []
    look = On(validation_start=lambda *_: seen.append((fast.averaged_state_dict(), fast.raw_state_dict())))
    model, ema, fit, states = fitted(fast, look, trace)
    expected = average_of(states, 0.2) | {key: states[-1][key] for key in ("net.3.weight", "net.3.bias")}
    assert_near([seen[-1], (fast.averaged_state_dict(), fast.raw_state_dict())], [(expected, states[-1])] * 2)
    assert_near([model.scored[-1], state_of(model)], [average_of(states, 0.7)] * 2)
    assert (EMACallback.find(fit), EMACallback.find(fit, "fast")) == (ema, fast)
    with pytest.raises(ValueError, match="'fast'"):
        EMACallback.find(fit, "slow")
    fit.save_checkpoint("both.ckpt")
    assert_near(load_weights("both.ckpt", name="fast"), expected)
    resumed = [steady(0.2, use="raw", name="fast"), steady()]
    trainer(*resumed, trace, max_epochs=3).fit(Net(), ckpt_path="both.ckpt")
    assert_near(resumed[0].averaged_state_dict()["net.0.weight"], average_of(trace.states, 0.2)["net.0.weight"])
    assert_near(resumed[1].averaged_state_dict(), average_of(trace.states, 0.7))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_the_callback_holds_both_sets_and_trains_on(duplicate):
    model, ema, _, states = fitted()
    twin, trace = duplicate(ema), Trace()
    assert_same([twin.averaged_state_dict(), twin.raw_state_dict()], [ema.averaged_state_dict(), states[-1]])
    trainer(twin, trace, max_epochs=1).fit(model)
    assert_near(twin.averaged_state_dict(), average_of(states + trace.states[1:], 0.7))


def test_a_fitted_trainer_still_pickles():
    fit = trainer(steady(), max_epochs=1)
    fit.fit(Net())
    assert EMACallback.find(pickle.loads(pickle.dumps(fit))).num_updates == 4
