"""The same lines on each device. The CPU cases run everywhere, and the others with `make gpu`."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.profiler import ProfilerActivity, profile

from lightning_snapshot import EMA, EMACallback, SnapshotEnsembleCallback, SnapshotEnsembleModule
from tests.awkward import MODELS
from tests.ensemble.test_generation import PROMPTS, STEPS, ByHand, gpt2, t5
from tests.support import (
    Net,
    On,
    Trace,
    assert_near,
    assert_same,
    average_of,
    batch_of,
    fit,
    layers,
    loaded,
    loader,
    mean_of,
    members_of,
    one_by_one,
    score,
    state_of,
    steady,
    trainer,
    warm,
)

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
X = batch_of(1)[0]


def wide():
    return nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 3))


WIDE_BYTES = 4 * 2 * 2000 * 2000


def shadow_devices(ema):
    return {stored.values.device.type for stored in ema._average.shadow.values.values()}


@pytest.mark.parametrize("first", ["cpu", CUDA])
@pytest.mark.parametrize("second", ["cpu", CUDA])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_shadow_is_placed_anew_after_a_resume(first, second, device):
    trace, ema, places = Trace(), EMACallback(0.5, device=device), set()
    trainer(EMACallback(0.5), trace, ModelCheckpoint(".", "first"), accelerator=first, max_epochs=1).fit(Net())
    look = On(train_batch_end=lambda *_: places.update(shadow_devices(ema)))
    trainer(ema, trace, look, accelerator=second, max_epochs=2).fit(
        Net(), val_dataloaders=loader(1), ckpt_path="first.ckpt"
    )
    assert places == {device or second}
    assert_near(ema.averaged_state_dict(), average_of(on_host(trace.states), warm(0.5)))


class Sequence(nn.LSTM):
    """cuDNN keeps its weights as views of one tensor."""

    def forward(self, x):
        return super().forward(x)[0]


def recurrent():
    return nn.Sequential(Sequence(4, 6, 2), *layers()[1:])


def on_host(states):
    return [{key: value.cpu() for key, value in state.items()} for state in states]


@pytest.mark.parametrize("accelerator", ["cpu", CUDA])
@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("make", [layers, recurrent])
def test_a_teacher_and_both_validations_see_the_right_weights(accelerator, device, make):
    ema, trace, taught = steady(device=device, validate_both=True), Trace(), []
    teach = On(train_batch_end=lambda _, model: taught.append(ema.module(X.to(model.device))))
    logged = fit(Net(make), ema, trace, teach, accelerator=accelerator).callback_metrics
    fit(Net(make), alone := Trace(), accelerator=accelerator)
    assert_same(trace.states, alone.states)
    states = on_host(trace.states)
    averages = [loaded(Net(make), average_of(states[: step + 2], 0.7)) for step in range(len(taught))]
    assert_near(taught, [average(X) for average in averages], 1e-3)
    expected = [score(averages[-1]), score(loaded(Net(make), states[-1]))]
    assert_near([logged["loss"].item(), logged["loss_raw"].item()], expected, 1e-3)


@pytest.mark.parametrize("accelerator", ["cpu", CUDA])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_plain_loop_goes_on_from_an_average_on_the_host(accelerator, device):
    model, (given,) = layers().to(accelerator), members_of(layers(), 1)
    ema, optimizer, states = EMA(model, 0.7, device=device), torch.optim.SGD(model.parameters(), 0.1), [given]
    ema.set_average(given)
    for _ in range(3):
        model(X.to(accelerator)).square().mean().backward()
        optimizer.step()
        ema.update()
        states.append(state_of(model))
    with ema.averaged_weights():
        assert_near(state_of(model), average_of(on_host(states), 0.7))
    assert_same(state_of(model), states[-1])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision_averages_the_steps_that_were_applied(precision):
    trace, ema, cycles = Trace(), EMACallback(0.5, buffers="copy"), SnapshotEnsembleCallback(2)
    trainer(ema, cycles, trace, accelerator="cuda", precision=precision, max_epochs=4).fit(
        Net(), val_dataloaders=loader(1)
    )
    weights = [state["net.0.weight"] for state in trace.states]
    applied = [
        {"w": now} for before, now in zip([-weights[0], *weights], weights, strict=False) if not now.equal(before)
    ]
    assert_near(ema.averaged_state_dict()["net.0.weight"], average_of(applied, warm(0.5))["w"])
    assert_same(cycles.snapshots[-1].state_dict(), trace.states[-1])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
def test_compiled_training_and_a_compiled_ensemble():
    model, ema, trace = Net(), EMACallback(0.5), Trace()
    trainer(ema, trace, accelerator="cuda", max_epochs=2).fit(torch.compile(model), val_dataloaders=loader(1))
    assert_near(model.scored[-1], average_of(trace.states, warm(0.5)))
    ensemble = SnapshotEnsembleModule(Net(), trace.states[-3:]).cuda()
    assert_near(torch.compile(ensemble, fullgraph=True)(X.cuda()), ensemble(X.cuda()), 1e-4)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_does_not_wait_for_the_device():
    class Resident(Net):
        def training_step(self, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if batch_idx in (1, 2) else "default")
            return self(batch[0]).square().mean()

    ema, relax = EMACallback(), On(train_batch_end=lambda *_: torch.cuda.set_sync_debug_mode("default"))
    try:
        trainer(ema, SnapshotEnsembleCallback(1), relax, accelerator="cuda", max_epochs=1).fit(Resident())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert ema.num_updates == 4


def peak_bytes(device, action):
    """The most that `action` has allocated at one time."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        action()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(torch.tensor([0] + [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize(("precision", "size"), [(torch.float32, 1), (torch.bfloat16, 0.5)])
def test_a_swap_takes_one_copy_of_the_raw_weights_once_and_nothing_else_takes_any(precision, size):
    ema, peaks = EMACallback(), {}

    def swap():
        with ema.averaged_weights():
            pass

    def measure(run, model):
        peaks["update"] = peak_bytes("cpu", EMA(model).update)
        peaks["first swap"], peaks["swap"] = peak_bytes("cpu", swap), peak_bytes("cpu", swap)
        peaks["save"] = peak_bytes("cpu", lambda: run.save_checkpoint("full.ckpt"))
        peaks["copy"] = peak_bytes("cpu", ema.averaged_state_dict)
        peaks["module"] = peak_bytes("cpu", lambda: ema.module)

    trainer(ema, On(train_batch_end=measure), max_steps=1).fit(Net(wide, lr=1e-4).to(precision))
    expected = {"update": 0, "first swap": size, "swap": 0, "save": 0, "copy": 1, "module": size % 1}
    assert {name: peak / WIDE_BYTES for name, peak in peaks.items()} == pytest.approx(expected, abs=0.1)


@pytest.mark.gpu
def test_a_shadow_on_the_host_takes_no_device_memory():
    def allocated(*callbacks):
        seen, before = [], torch.cuda.memory_allocated()
        look = On(train_batch_end=lambda *_: seen.append(torch.cuda.memory_allocated() - before))
        trainer(look, *callbacks, accelerator="cuda", max_steps=2).fit(Net(wide, lr=1e-4))
        return seen[-1]

    allocated()  # cuBLAS keeps the workspace that it takes on first use.
    assert allocated(EMACallback(device="cpu")) < allocated() + 0.1 * WIDE_BYTES < allocated(EMACallback())


@pytest.mark.gpu
def test_offloading_peaks_at_about_one_member():
    ensemble, x = SnapshotEnsembleModule(wide(), members_of(wide(), 5, 0.01), offload=True).cuda(), X.cuda()
    ensemble(x)
    assert 0.9 * WIDE_BYTES < peak_bytes("cuda", lambda: ensemble(x)) < 1.6 * WIDE_BYTES


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("placement", ["offload", "devices"])
def test_members_on_several_devices_give_the_same_outputs(device, placement):
    states = members_of(Net())
    options = {"offload": True} if placement == "offload" else {"devices": [f"{device}:0", "cpu"]}
    (output,) = trainer(accelerator=device).predict(SnapshotEnsembleModule(Net(), states, **options), loader(1))
    assert_near(output, mean_of(one_by_one(Net, states, lambda model: model(loader(1).dataset.tensors[0]))), 1e-4)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("kind", ["lstm", "merging", "closure", "hook", "writes by renorm", "transformer"])
def test_members_that_are_hard_to_copy_go_to_the_device_and_back(device, offload, kind):
    model = MODELS[kind]()
    states = members_of(model)
    ensemble = SnapshotEnsembleModule(model, states, offload=offload).to(device)
    outputs = [ensemble(X.to(device)), ensemble(X.to(device)), ensemble.cpu()(X)]
    with ensemble.applied():
        outputs.append(model.to(device)(X.to(device)))
    assert_near(outputs, [mean_of(one_by_one(MODELS[kind], states, lambda member: member(X)))] * 4, 2e-3)
    assert all(parameter.is_cpu for parameter in model.parameters())


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("make", [gpt2, t5])
@pytest.mark.parametrize("placement", [None, "offload", "devices"])
def test_an_ensemble_generates_on_each_device(device, make, placement):
    hand, options = ByHand(make), {None: {}, "offload": {"offload": True}, "devices": {"devices": [device, "cpu"]}}
    ensemble = SnapshotEnsembleModule(hand.model, hand.states, **options[placement]).to(device)
    found = ensemble.generate(
        prompts := PROMPTS.to(device), attention_mask=prompts > 0, max_new_tokens=STEPS, num_beams=3
    )
    assert_same(found, torch.stack([hand.best_beam(prompt, 3) for prompt in PROMPTS]))
