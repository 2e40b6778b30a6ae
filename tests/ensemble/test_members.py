"""Loading members, keeping them apart, and shipping them."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_snapshot import SnapshotEnsembleCallback, SnapshotEnsembleModule, compare
from tests.support import (
    Net,
    assert_near,
    assert_same,
    batch_of,
    layers,
    loader,
    mean_of,
    members_of,
    one_by_one,
    read,
    state_of,
    trainer,
)

X = batch_of(1)[0]


def ensemble_and_truth(make=Net, call=lambda model: model(X), **options):
    model = make()
    states = members_of(model)
    return SnapshotEnsembleModule(model, states, **options), mean_of(one_by_one(make, states, call))


def test_every_kind_of_source_and_wrapper_prefix_gives_the_same_member():
    model, cycles = Net(), SnapshotEnsembleCallback(1)
    trainer(cycles, ModelCheckpoint(".", "full"), max_epochs=1).fit(model)
    state = state_of(model)
    safetensors.torch.save_file(state, "weights.safetensors")
    torch.save({f"module.{key}": value for key, value in state.items()}, "ddp.pt")
    compiled = {key.replace("net.", "net._orig_mod."): value for key, value in state.items()}
    sources = [
        *cycles.snapshots,
        cycles.snapshots[0].path,
        "full.ckpt",
        read("full.ckpt"),
        "weights.safetensors",
        "ddp.pt",
        compiled,
    ]
    wrapped = Net()
    wrapped.net = torch.compile(wrapped.net, backend="eager")
    for host in (Net(), wrapped):
        assert_near(SnapshotEnsembleModule(host, sources).member_outputs(X), model.eval()(X).expand(7, 8, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("net.0.bias"), r"missing net\.0\.bias"),
        (lambda state: state.update(extra=X), "unexpected extra"),
        (lambda state: state.update({"net.3.bias": X}), r"wrong shape of net\.3\.bias \(\(8, 4\), not \(3,\)\)"),
    ],
)
def test_a_file_that_does_not_fit_is_named_with_the_keys(change, message):
    change(state := state_of(Net()))
    torch.save(state, "odd.pt")
    with pytest.raises(ValueError, match=rf"odd\.pt does not fit Net: {message}"):
        SnapshotEnsembleModule(Net(), [state_of(Net()), "odd.pt"])


@pytest.mark.parametrize(
    ("snapshots", "message"), [([], "after `fit`"), (".", "no snapshots"), ("gone", "not exist"), ({"w": X}, "a list")]
)
def test_no_snapshots(snapshots, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        SnapshotEnsembleModule(Net(), snapshots)


def test_the_model_is_left_as_it_was_even_by_a_failure():
    model = Net()
    model.net[2].eval()
    before, parameters, attributes = state_of(model), list(model.parameters()), set(vars(model))
    ensemble = SnapshotEnsembleModule(model, members_of(model)).double().train()
    ensemble(X.double())
    with pytest.raises(RuntimeError), ensemble.applied():
        model(X.T)
    torch.testing.assert_close(state_of(model), before, rtol=0, atol=0)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert [module.training for module in model.net] == [True, True, False, True]
    assert (model.dtype, set(vars(model))) == (torch.float32, attributes)


def test_the_ensemble_owns_its_tensors_and_holds_equal_ones_once():
    model = Net()
    model.net[0].requires_grad_(False)
    states = members_of(model)
    ensemble = SnapshotEnsembleModule(model, states)
    expected = ensemble(X)
    for state in (*states, model.state_dict()):
        for tensor in state.values():
            tensor.zero_()
    assert_same(ensemble(X), expected)
    assert sum(parameter.numel() for parameter in ensemble.parameters()) == 30 + 3 * (12 + 21)


@pytest.mark.parametrize("options", [{}, {"offload": True}, {"devices": ["cpu", "cpu:0"]}], ids=str)
def test_conversions_and_state_dicts_reach_all_members(options):
    ensemble, truth = ensemble_and_truth(**options)
    other, _ = ensemble_and_truth(**options)
    other.load_state_dict(ensemble.state_dict())
    for twin in (other, pickle.loads(pickle.dumps(ensemble)), copy.deepcopy(ensemble)):
        assert_near(twin.to(torch.float64)(X.double()), truth)
    assert ensemble(X).dtype == torch.float32


@pytest.mark.parametrize(("options", "homes"), [({}, {"meta"}), ({"offload": True}, {"cpu"})])
def test_members_follow_the_ensemble_to_a_device_or_visit_it(options, homes):
    ensemble, _ = ensemble_and_truth(**options)
    assert ensemble.to("meta")(X.to("meta")).is_meta
    assert {parameter.device.type for parameter in ensemble.parameters()} == homes


def test_members_never_share_an_input():
    class InPlace(Net):
        def forward(self, x, options=None):
            return self.net(x.mul_(2) + (options["shifts"].pop() if options else 0))

    x, options = X.clone(), {"shifts": [1, 2]}
    ensemble, truth = ensemble_and_truth(InPlace, lambda model: model(X.clone()))
    assert_near([ensemble(x), ensemble(x)], [truth] * 2)
    ensemble, truth = ensemble_and_truth(InPlace, lambda model: model(X.clone(), {"shifts": [2]}))
    assert_near(ensemble(x, options), truth)
    assert options == {"shifts": [1, 2]}
    assert_same(x, X)


def test_a_forward_that_draws_random_numbers_is_warned_of_once():
    class Noisy(Net):
        def forward(self, x):
            return self.net(x + torch.randn_like(x))

    ensemble, _ = ensemble_and_truth(Noisy)
    with pytest.warns(UserWarning, match="random numbers.*`target`"):
        ensemble(X)
    ensemble(X)
    ensemble_and_truth(Noisy, target="net")[0](X)


def test_each_member_has_its_own_extra_state():
    class Scaled(Net):
        scale = 1.0

        def forward(self, x):
            return x * self.scale

        def get_extra_state(self):
            return {"scale": self.scale}

        def set_extra_state(self, state):
            self.scale = state["scale"]

    model = Scaled()
    assert_near(
        SnapshotEnsembleModule(model, [state_of(model) | {"_extra_state": {"scale": s}} for s in (2.0, 4.0)])(X), 3 * X
    )
    assert model.scale == 1


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm])
def test_hooks_and_parametrizations_of_the_target_run_for_each_member(wrap):
    ensemble, truth = ensemble_and_truth(lambda: Net(lambda: wrap(nn.Linear(4, 3))), target="net")
    assert_near([ensemble(X), ensemble(X)], [truth] * 2)


def test_a_fresh_lazy_model_takes_its_shapes_from_the_snapshots():
    states = members_of(Net(lambda: nn.Linear(4, 3)))
    ensemble = SnapshotEnsembleModule(Net(lambda: nn.LazyLinear(3)), states)
    truth = mean_of(one_by_one(lambda: Net(lambda: nn.Linear(4, 3)), states, lambda model: model(X)))
    assert_near(
        [ensemble(X), ensemble(X), *trainer().predict(ensemble, torch.utils.data.DataLoader([[X]], None))], [truth] * 3
    )
    assert ensemble.ensemble.model.net.has_uninitialized_params()


def test_threads_and_two_ensembles_can_share_a_model():
    model = Net()
    first, second = (SnapshotEnsembleModule(model, members_of(model)) for _ in range(2))
    expected = [first(X), second(X)]
    with first.applied():
        assert_same([model(X), second(X)], expected)
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda ensemble: ensemble(X), [first, second] * 300)), expected * 300)


def adapter():
    net = layers(norm=False)
    net[0].requires_grad_(False)
    return net


def test_an_adapter_needs_its_own_base_which_runs_once():
    cycles, calls = SnapshotEnsembleCallback(2, save_frozen=False), []
    trainer(cycles, max_epochs=2).fit(Net(adapter))
    states = [state_of(Net(adapter)) | snapshot.state_dict() for snapshot in cycles.snapshots]
    model = Net(adapter)
    model.net[0].register_forward_hook(lambda *_: calls.append(1))
    truth = mean_of(one_by_one(lambda: Net(adapter), states, lambda member: member(X)))
    assert_near(SnapshotEnsembleModule(model, cycles.snapshots, target="net.3")(X), truth)
    assert len(calls) == 1
    assert_near(
        compare(model, cycles.snapshots, loader(), task="multiclass", progress=False).build("soup")(X).exp(),
        truth.softmax(1),
    )
    model.net[0].weight.data[0, 0] += 1e-3
    with pytest.raises(ValueError, match=r"another frozen base.*net\.0\.weight"):
        SnapshotEnsembleModule(model, cycles.snapshots)
