"""Ensembles and their analysis give on a device what they give on the host."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.strategies import DDPStrategy

from lightning_snapshot import (
    PairwiseCorrelation,
    PairwiseDisagreement,
    PostHocEMACallback,
    SnapshotEnsembleModule,
    compare,
    fit_temperature,
    recalibrate_batchnorm,
    soup,
    sweep_ema,
    uncertainty,
)
from tests.awkward import MODELS
from tests.devices.support import X, on_host
from tests.ensemble.test_generation import PROMPTS, STEPS, ByHand, gpt2, t5
from tests.support import (
    Net,
    assert_near,
    assert_same,
    loaded,
    loader,
    mean_of,
    members_of,
    one_by_one,
    state_of,
    trainer,
)
lazy from tests.devices import simulated

PLACEMENTS = ["together", "offload", "devices"]


def placed(device, placement):
    return {"together": {}, "devices": {"devices": [device.main, device.other]}}.get(placement, {placement: True})


@pytest.mark.filterwarnings("ignore:barrier")
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("ddp", [False, True])
def test_a_trainer_predicts_the_mean(device, placement, ddp):
    states = members_of(Net())
    ensemble, options = SnapshotEnsembleModule(Net(), states, **placed(device, placement)), {}
    if ddp:  # One rank, in a group that serves only the device's tensors.
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "sim:fake", store=dist.HashStore(), rank=0, world_size=1
        )
        is_real = device.type == "cuda"
        options = {
            "strategy": "ddp" if is_real else DDPStrategy(simulated.SimulatedAccelerator(), [torch.device("sim:0")])
        }
    try:
        (output,) = device.trainer(**options).predict(ensemble, loader(1))
    finally:
        if ddp:
            dist.destroy_process_group()
    expected = mean_of(one_by_one(Net, states, lambda model: model(loader(1).dataset.tensors[0])))
    assert_near(output, expected, device.tolerance)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("kind", ["lstm", "merging", "closure", "hook", "writes by renorm", "transformer"])
def test_members_that_are_hard_to_copy_go_to_the_device_and_back(device, placement, kind):
    model, x = MODELS[kind](), X.to(device.main)
    states = members_of(model)
    ensemble = SnapshotEnsembleModule(model, states, **placed(device, placement)).to(device.main)
    outputs = [ensemble(x), ensemble(x), ensemble.cpu()(X)]
    with ensemble.applied():
        outputs.append(model.to(device.main)(x))
    expected = mean_of(one_by_one(MODELS[kind], states, lambda member: member(X)))
    assert_near(outputs, [expected] * 4, 10 * device.tolerance)
    assert all(parameter.is_cpu for parameter in model.parameters())


@pytest.mark.parametrize("make", [gpt2, t5])
@pytest.mark.parametrize("placement", [*PLACEMENTS, "vectorize"])
def test_an_ensemble_generates(device, make, placement):
    hand, prompts = ByHand(make), PROMPTS.to(device.main)
    ensemble = SnapshotEnsembleModule(hand.model, hand.states, **placed(device, placement)).to(device.main)
    found = ensemble.generate(prompts, attention_mask=prompts > 0, max_new_tokens=STEPS, num_beams=3)
    assert_same(found, torch.stack([hand.best_beam(prompt, 3) for prompt in PROMPTS]))


@pytest.mark.parametrize(
    "options",
    [
        {"average": "softmax", "weights": [1, 2, 3]},
        {"average": "sigmoid"},
        {"average": "median", "weights": [1, 1, 3]},
        {"average": "softmax", "early_exit": 0.2},
        {"target": "net"},
        {"vectorize": True},
    ],
)
def test_each_average_is_saved_and_loaded_on_the_device(device, options):
    ensemble, x = SnapshotEnsembleModule(Net(), members_of(Net()), **options), X.to(device.main)
    expected = ensemble(X)
    ensemble.to(device.main).save("one.pt")
    again = SnapshotEnsembleModule.load("one.pt", Net().to(device.main)).to(device.main)
    again.load_state_dict(ensemble.state_dict())
    assert_near([ensemble(x), again(x), again.to_module()(x)], [expected] * 3, device.tolerance)


def test_uncertainty_diversity_and_temperature(device):
    def figures(where):
        stacked = ensemble.to(where).member_outputs(X.to(where))
        metrics = [kind(3, task="multiclass").to(where) for kind in (PairwiseCorrelation, PairwiseDisagreement)]
        ensemble.temperature = 1
        temperature = fit_temperature(ensemble, loader(), task="multiclass")
        return [tuple(uncertainty(stacked, task="multiclass")), [metric(stacked) for metric in metrics], temperature]

    ensemble = SnapshotEnsembleModule(Net(), members_of(Net()), average="softmax")
    assert_near(figures(device.main), figures("cpu"), 10 * device.tolerance)


@pytest.mark.parametrize(
    "how", [{"task": "multiclass"}, {"task": "multiclass", "train_dataloader": loader()}, {"monitor": "loss"}]
)
def test_compare_runs_on_the_device_and_leaves_the_model_where_it_is(device, how):
    model, states, seen = Net(), members_of(Net()), set()
    expected = compare(model, states, loader(), progress=False, **how)
    model.net[1].register_forward_hook(lambda _, inputs, __: seen.add(inputs[0].device.type))
    where = {"trainer": device.trainer()} if "monitor" in how else {"device": device.main}
    found = compare(model, states, loader(), progress=False, **how, **where)
    assert_near([found.rows, found.state_dict()], [expected.rows, expected.state_dict()], 10 * device.tolerance)
    assert seen == {device.type}
    assert all(tensor.is_cpu for tensor in model.state_dict().values())


def test_a_soup_of_states_on_the_device_is_recalibrated_there_after_sync_batchnorm(device):
    states, plugin = (
        [state_of(loaded(Net(), state).to(device.main)) for state in members_of(Net())],
        TorchSyncBatchNorm(),
    )
    model = loaded(plugin.revert(plugin.apply(Net())), soup(states))
    expected = mean_of(state["net.0.weight"] for state in on_host(states))
    features = model.net[0](loader().dataset.tensors[0])
    recalibrate_batchnorm(model.to(device.main), loader())
    assert_near([model.net[0].weight, model.net[1].running_mean], [expected, features.mean(0)], device.tolerance)


def test_a_sweep_of_post_hoc_averages(device):
    def sweep(run):
        return sweep_ema(Net(), posthoc.folder, loader(), sigma_rels=[0.06, 0.1], trainer=run).rows

    trainer(posthoc := PostHocEMACallback(save_every_n_steps=2), max_epochs=2).fit(Net())
    assert_near(sweep(device.trainer()), sweep(trainer()), device.tolerance)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["ensemble", "ensemble with CUDA graphs", "model with CUDA graphs"])
def test_a_compiled_ensemble(cuda, how):
    model, states, mode = Net(), members_of(Net()), "reduce-overhead" if "graphs" in how else None
    if how.startswith("model"):
        model.net = torch.compile(model.net, mode=mode)
    ensemble = SnapshotEnsembleModule(model, states).cuda()
    call = torch.compile(ensemble, fullgraph=True, mode=mode) if how.startswith("ensemble") else ensemble
    with torch.no_grad():
        outputs = [call(X.cuda()).clone() for _ in range(4)]
    assert_near(outputs, [mean_of(one_by_one(Net, states, lambda member: member(X)))] * 4, cuda.tolerance)
