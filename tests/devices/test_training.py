"""The callbacks give on a device what arithmetic on the host gives."""

import random
import threading

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import Precision
from torch import nn

from lightning_snapshot import (
    EMA,
    DistillationCallback,
    EMACallback,
    PostHocEMACallback,
    PowerFunction,
    SnapshotEnsembleCallback,
    SnapshotEnsembleModule,
    load_weights,
    reconstruct_ema,
)
from tests.cycles.test_rewind import ByStep, by_hand, members
from tests.devices.support import X, on_host
from tests.distillation.support import Student
from tests.distillation.test_runs import HandDistilled
from tests.distillation.test_sequences import CHUNKS, Recurrent, resetting_late
from tests.support import (
    Gan,
    Net,
    On,
    Trace,
    assert_near,
    assert_same,
    average_of,
    layers,
    loaded,
    loader,
    members_of,
    score,
    state_of,
    steady,
    trainer,
    warm,
)


@pytest.mark.parametrize("order", ["to the device", "to the host", "on the device"])
@pytest.mark.parametrize("home", [None, "cpu"])
def test_the_shadow_is_placed_anew_after_a_resume(device, order, home):
    def look(run, _):
        places.update(stored.values.device.type for stored in ema._average.shadow.values.values())

    first, second = (trainer if order == each else device.trainer for each in ("to the device", "to the host"))
    trace, ema, places = Trace(), EMACallback(0.5, device=home), set()
    first(EMACallback(0.5), trace, ModelCheckpoint(".", "first"), max_epochs=1).fit(Net())
    run = second(ema, trace, On(train_batch_end=look), max_epochs=2)
    run.fit(Net(), val_dataloaders=loader(1), ckpt_path="first.ckpt")
    assert places == {home or run.strategy.root_device.type}
    assert_near(ema.averaged_state_dict(), average_of(on_host(trace.states), warm(0.5)))
    assert_near(load_weights("first.ckpt"), average_of(on_host(trace.states[:5]), warm(0.5)))


class Sequence(nn.GRU):
    """cuDNN keeps its weights as views of one tensor."""

    def forward(self, x):
        return super().forward(x)[0]


def recurrent():
    return nn.Sequential(Sequence(4, 6, 2), *layers()[1:])


@pytest.mark.parametrize("home", [None, "cpu"])
@pytest.mark.parametrize("make", [layers, recurrent])
def test_a_teacher_and_both_validations_see_the_right_weights(device, home, make):
    ema, trace, taught = steady(device=home, validate_both=True), Trace(), []
    teach = On(train_batch_end=lambda _, model: taught.append(ema.module(X.to(model.device))))
    (run := device.trainer(ema, trace, teach, max_epochs=2)).fit(Net(make), val_dataloaders=loader(2))
    device.trainer(alone := Trace(), max_epochs=2).fit(Net(make), val_dataloaders=loader(2))
    assert_same(trace.states, alone.states)
    states = on_host(trace.states)
    averages = [loaded(Net(make), average_of(states[: step + 2], 0.7)) for step in range(len(taught))]
    assert_near(taught, [average(X) for average in averages], device.tolerance)
    logged = [run.callback_metrics[name].item() for name in ("loss", "loss_raw")]
    assert_near(logged, [score(averages[-1]), score(loaded(Net(make), states[-1]))], device.tolerance)


@pytest.mark.parametrize("home", [None, "cpu"])
def test_a_plain_loop_goes_on_from_an_average_on_the_host(device, home):
    model, (given,) = layers().to(device.main), members_of(layers(), 1)
    ema, optimizer, states = EMA(model, 0.7, device=home), torch.optim.SGD(model.parameters(), 0.1), [given]
    ema.set_average(given)
    for _ in range(3):
        model(X.to(device.main)).square().mean().backward()
        optimizer.step()
        ema.update()
        states.append(state_of(model))
    with ema.averaged_weights():
        assert_near(state_of(model), average_of(on_host(states), 0.7))
    assert_same(state_of(model), states[-1])


def test_cycles_rewinding_distillation_and_an_average_resume_together(device):
    def run(path=None):
        model, cycles = ByStep(), SnapshotEnsembleCallback(2, rewind=0.5)
        ensemble = SnapshotEnsembleModule(model, teachers, average="softmax")
        look = On(
            train_batch_end=lambda *_: places.update(each.values.device for each in cycles._starts.values.values())
        )
        saving = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
        callbacks = [DistillationCallback(ensemble), steady(), cycles, look, saving]
        device.trainer(*callbacks, max_epochs=2).fit(model, val_dataloaders=loader(1), ckpt_path=path)
        places.update([ensemble.device, ensemble(X).device])
        return [members(cycles), state_of(model)]

    teachers, places = members_of(Net()), set()
    states, beginnings = by_hand(HandDistilled(teachers), [4, 4], 0.5)
    expected = [states[4::4], average_of([beginnings[1], *states[5:]], 0.7)]
    assert_near([run(), run("step=3.ckpt")], [expected] * 2, device.tolerance)
    assert places == {torch.device("cpu")}


@pytest.mark.parametrize("steps", [6, 9])
def test_distillation_refuses_changed_state_by_the_next_step(device, steps):
    model = Student(Recurrent(), resetting_late)
    run = device.trainer(DistillationCallback(SnapshotEnsembleModule(model, members_of(model))), max_epochs=1)
    with pytest.raises(RuntimeError, match="pass recurrent state back unchanged"):
        run.fit(model, torch.utils.data.DataLoader([CHUNKS[0]] * steps, None))
    assert run.global_step == 6


def test_post_hoc_averages(device):
    device.trainer(posthoc := PostHocEMACallback(save_every_n_steps=2), trace := Trace(), max_epochs=2).fit(Net())
    assert_near(reconstruct_ema(posthoc.folder, sigma_rel=0.1), average_of(on_host(trace.states), PowerFunction(0.1)))


def test_a_snapshot_is_right_although_the_optimizer_steps_while_it_is_written(device, monkeypatch):
    def slow_save(*args):
        assert has_stepped.wait(60)
        save(*args)

    save, has_stepped, cycles, trace = torch.save, threading.Event(), SnapshotEnsembleCallback(2), Trace()
    monkeypatch.setattr(torch, "save", slow_save)
    release = On(train_batch_end=lambda run, _: run.global_step == 7 and has_stepped.set())
    device.trainer(cycles, trace, release, max_epochs=2).fit(Net())
    assert_same(members(cycles), trace.states[4::4])


class Overflowing(Precision):
    """Does to a fused optimizer what a gradient scaler does: it calls `step` with a flag that is on the device."""

    def __init__(self, skips):
        self.skips, self.calls = skips, 0

    def optimizer_step(self, optimizer, model, closure, **_):
        loss = closure()
        optimizer.found_inf = torch.full((), float(self.skips(self.calls)), device=model.device)
        optimizer.step()
        del optimizer.found_inf
        self.calls += 1
        return loss


class FusedSgd(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                parameter -= group["lr"] * parameter.grad * (1 - self.found_inf)


def large_and_small():
    return nn.Sequential(nn.Linear(4, 5000), nn.BatchNorm1d(5000), nn.Tanh(), nn.Linear(5000, 3))


class Fused(ByStep):
    def configure_optimizers(self):
        return FusedSgd(self.parameters(), 0.001)


@pytest.mark.parametrize("seed", range(8))
def test_a_step_that_the_device_skips_does_not_count(device, seed):
    rng = random.Random(seed)
    skips, start, every = [rng.random() < 0.35 for _ in range(16)], rng.choice([0, 3]), rng.choice([1, 1, 2])
    ema, trace = EMACallback(0.8, start_step=start, every_n_steps=every, device=rng.choice([None, "cpu"])), Trace()
    posthoc, counts = PostHocEMACallback(save_every_n_steps=3), []
    look = On(train_epoch_end=lambda *_: counts.append(ema.num_averaged_steps), train_batch_end=lambda *_: ema.module)
    run = device.trainer(ema, posthoc, trace, look, plugins=Overflowing(skips.__getitem__), max_epochs=4)
    run.fit(Fused(large_and_small), val_dataloaders=loader(1))
    states = on_host([state for state, skip in zip(trace.states, [False, *skips], strict=True) if not skip])
    weights = [key for key, value in states[0].items() if value.is_floating_point()]
    found = [ema.averaged_state_dict(), state_of(ema.module), reconstruct_ema(posthoc.folder, sigma_rel=0.1)]
    expected = [average_of(states, warm(0.8), start, every)] * 2 + [average_of(states, PowerFunction(0.1))]
    weights = [key for key in weights if not (start and "running" in key)]  # A skipped step moves them.
    assert_near(*([[state[key] for key in weights] for state in each] for each in (found, expected)), 1e-5)
    assert counts == [max(skips[:end].count(False) - start, 0) for end in (4, 8, 12, 16)]


def test_two_optimizers_make_a_step_unless_the_device_skips_both(device):
    class FusedGan(Gan):
        def configure_optimizers(self):
            return [FusedSgd(self.net[index].parameters(), 0.1) for index in (0, 3)]

    skips, model = [0, 0, 0, 1, 1, 1, 1, 0], FusedGan()
    first = state_of(model)
    device.trainer(ema := steady(), plugins=Overflowing(skips.__getitem__), max_epochs=1).fit(model)
    assert ema.num_updates == 3
    assert_near(ema.averaged_state_dict(), average_of(on_host([first, *(model.after_each[n] for n in (1, 3, 7))]), 0.7))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision_averages_the_steps_that_were_applied(cuda, precision, fused):
    class Spiking(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch_idx) * (1e9 if precision == "16-mixed" and self.global_step in (0, 6, 7, 15) else 1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01, fused=fused)

    trace, ema, cycles = Trace(), EMACallback(0.5, buffers="copy"), SnapshotEnsembleCallback(2)
    cuda.trainer(ema, cycles, trace, precision=precision, max_epochs=4).fit(Spiking(), val_dataloaders=loader(1))
    weights = [state["net.0.weight"] for state in trace.states]
    applied = [{"w": now} for old, now in zip([-weights[0], *weights], weights, strict=False) if not now.equal(old)]
    assert ema.num_updates == len(applied) - 1 <= (12 if precision == "16-mixed" else 16)
    assert_near(ema.averaged_state_dict()["net.0.weight"], average_of(applied, warm(0.5))["w"])
    assert_same(cycles.snapshots[-1].state_dict(), trace.states[-1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_compiled_training(cuda, mode):
    model, ema, trace = Net(), EMACallback(0.5), Trace()
    model.net = torch.compile(model.net, mode=mode)
    cuda.trainer(ema, trace, max_epochs=2).fit(model, val_dataloaders=loader(1))
    assert_near(model.scored[-1], average_of(trace.states, warm(0.5)))
