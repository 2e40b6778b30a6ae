"""Saving, exporting and compiling an ensemble."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_snapshot import SnapshotEnsembleCallback, SnapshotEnsembleModule, load_weights
from lightning_snapshot.cli.inspect import inspect
from tests.awkward import MODELS
from tests.ensemble.test_members import X, adapter, ensemble_and_truth
from tests.ensemble.test_replicas import caching
from tests.ensemble.test_state import Recurrent, Stateful
from tests.support import (
    ENV,
    Net,
    assert_near,
    assert_same,
    batch_of,
    layers,
    log_mean_softmax,
    members_of,
    one_by_one,
    read,
    state_of,
    trainer,
)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"average": "softmax", "weights": [1, 0, 3], "target": "net", "class_dim": 1},
        {"average": "softmax", "early_exit": 0.3, "offload": True, "last": 2},
        {"average": "median", "devices": ["cpu", "cpu"], "outside_target": "newest"},
    ],
    ids=str,
)
def test_a_saved_ensemble_gives_the_same_outputs(options):
    ensemble = SnapshotEnsembleModule(Net(adapter), members_of(Net(adapter)), **options)
    ensemble.temperature = 1.7
    ensemble.save(Path("new folder/ensemble [1].pt"))
    blank = Net(adapter)
    nn.init.zeros_(blank.net[0].weight)
    assert_same(SnapshotEnsembleModule.load("new folder/ensemble [1].pt", blank)(X), ensemble(X))
    contents = read("new folder/ensemble [1].pt")
    assert contents["lightning_snapshot"]["format"] == 1
    assert len({member["net.0.weight"].data_ptr() for member in contents["members"]}) == 1


def test_overrides_take_the_place_of_saved_settings():
    states = members_of(Net())
    SnapshotEnsembleModule(Net(), states, weights=[4, 1, 3]).save("memory://models/ensemble.pt")
    found = SnapshotEnsembleModule.load("memory://models/ensemble.pt", Net(), last=2, temperature=2)
    _, second, third = one_by_one(Net, states, lambda model: model(X))
    assert_near(found(X), (second + 3 * third) / 8)


def test_a_function_must_be_given_again():
    def highest(outputs):
        return outputs.amax(0)

    (ensemble := SnapshotEnsembleModule(Net(), members_of(Net()), average=highest)).save("ensemble.pt")
    with pytest.raises(ValueError, match=r"ensemble\.pt cannot hold.*average=\.\.\."):
        SnapshotEnsembleModule.load("ensemble.pt", Net())
    assert_same(SnapshotEnsembleModule.load("ensemble.pt", Net(), average=highest)(X), ensemble(X))


def test_layers_that_merge_are_stored_unmerged():
    model = MODELS["merging"]()
    (ensemble := SnapshotEnsembleModule(model, states := members_of(model))).save("ensemble.pt")
    assert_same(read("ensemble.pt")["members"], states)
    assert_same(SnapshotEnsembleModule.load("ensemble.pt", model)(X), ensemble(X))


def test_a_failed_save_leaves_the_earlier_file(monkeypatch):
    (ensemble := ensemble_and_truth()[0]).save("ensemble.pt")

    def fail(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"Could not write.*ensemble\.pt"):
        ensemble_and_truth()[0].save("ensemble.pt")
    assert os.listdir() == ["ensemble.pt"]
    assert_same(SnapshotEnsembleModule.load("ensemble.pt", Net())(X), ensemble(X))


def test_a_file_of_the_wrong_kind_is_named_with_the_way_out():
    ensemble_and_truth()[0].save("ensemble.pt")
    torch.save(state_of(Net()), "weights.pt")
    torch.save(read("ensemble.pt") | {"lightning_snapshot": {"format": 2}}, "newer.pt")
    Path("cut.pt").write_bytes(Path("ensemble.pt").read_bytes()[:-100])
    for action, message in [
        (lambda: SnapshotEnsembleModule.load("weights.pt", Net()), r"weights\.pt was not written by `save`"),
        (lambda: SnapshotEnsembleModule.load("newer.pt", Net()), r"newer\.pt has format 2"),
        (lambda: SnapshotEnsembleModule.load("cut.pt", Net()), r"cut\.pt is damaged"),
        (lambda: SnapshotEnsembleModule.load("ensemble.pt", layers()), r"ensemble\.pt does not fit Sequential"),
        (lambda: SnapshotEnsembleModule(Net(), "ensemble.pt"), r"SnapshotEnsembleModule\.load"),
        (lambda: load_weights("ensemble.pt"), r"SnapshotEnsembleModule\.load"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()


def test_the_command_describes_the_file(capsys):
    SnapshotEnsembleModule(Net(adapter), members_of(Net(adapter)), average="softmax", loss_fn=print).save("ensemble.pt")
    inspect("ensemble.pt")
    text = capsys.readouterr().out
    for fact in (
        "ensemble, whole",
        f"3 members, together 8 tensors, {30 + 3 * 21} values",
        "average: softmax",
        "loss_fn",
    ):
        assert fact in text


def test_the_state_dict_restores_the_members_weights_and_extra_state():
    class Scaled(Net):
        scale = 1.0

        def forward(self, x):
            return self.scale * self.net(x)

        def get_extra_state(self):
            return self.scale

        def set_extra_state(self, state):
            self.scale = state

    states = [state | {"_extra_state": 2.0 + index} for index, state in enumerate(members_of(Scaled()))]
    (ensemble := SnapshotEnsembleModule(Scaled(), states, weights=[1, 1, 8])).save("ensemble.pt")
    other = SnapshotEnsembleModule(Scaled(), members_of(Scaled()))
    other.load_state_dict(ensemble.state_dict())
    first, second, third = one_by_one(Scaled, states, lambda model: model(X))
    found = [each(X) for each in (ensemble, other, SnapshotEnsembleModule.load("ensemble.pt", Scaled()))]
    assert_near(found, [(first + second + 8 * third) / 10] * 3)


def record(ensemble, how):
    torch.compiler.reset()
    if how == "compile":
        return torch.compile(ensemble, backend="aot_eager")
    return torch.export.export(ensemble.to_module(), (X,)).module()


class Accumulating(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total.view(-1).add_(self.net[3].bias)
        return self.net(x) + self.total


IN_A_GRAPH = {
    **{way: lambda way=way: caching(way) for way in ("attribute", "dict", "helper")},
    **{kind: MODELS[kind] for kind in ("closure", "partial", "view", "merging", "hook", "pruned", "tied")},
    "stateful": Stateful,
    "accumulating": Accumulating,
}


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch's remarks on breaks in the graph, and on attributes.
@pytest.mark.parametrize("how", ["compile", "export"])
@pytest.mark.parametrize("kind", IN_A_GRAPH)
@pytest.mark.parametrize("called_first", [False, True])
def test_members_share_nothing_in_a_graph_either(how, kind, called_first):
    def make():
        model = IN_A_GRAPH[kind]()
        vars(model).get("lock") and setattr(model, "lock", torch.no_grad())
        return model

    ensemble, truth = ensemble_and_truth(make)
    if called_first:
        ensemble(X)
    elif (kind, how) == ("accumulating", "export"):
        with pytest.raises(RuntimeError, match="Call the ensemble once"):
            record(ensemble, how)
        return
    graph = record(ensemble, how)
    assert_near([graph(X), graph(X), graph(X), ensemble(X)], [truth] * 4, 1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_compiled_ensemble_keeps_each_members_returned_state():
    def two_steps(model):
        return model(X, model(X)[1])[0]

    ensemble, truth = ensemble_and_truth(Recurrent, two_steps)
    assert_near(two_steps(record(ensemble, "compile")), truth)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", [{}, {"target": "net"}, {"weights": [1, 2, 3], "average": "softmax"}], ids=str)
@pytest.mark.parametrize("how", ["export", "compile"])
def test_exported_and_compiled_ensembles_give_the_same_outputs(how, options, training):
    ensemble, _ = ensemble_and_truth(**options)
    model, plain, x = ensemble.ensemble.model.train(training), ensemble.to_module(), batch_of(5, 11)[0]
    before = state_of(model)
    torch.compiler.reset()
    shipped = {
        "export": lambda: torch.export.export(plain, (X,), dynamic_shapes={"x": {0: torch.export.Dim.AUTO}}).module(),
        "compile": lambda: torch.compile(ensemble, fullgraph=True, backend="aot_eager"),
    }[how]()
    assert_near([shipped(x), shipped(x)], [ensemble(x)] * 2)
    assert_same(state_of(model), before)
    assert (model.training, model.net[0].weight.requires_grad) == (training, True)


@pytest.mark.parametrize("target", [None, "net"])
def test_a_model_that_breaks_the_graph_still_compiles_to_the_same_outputs(target):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    ensemble, truth = ensemble_and_truth(lambda: Net(lambda: layers().insert(2, Branching())), target=target)
    torch.compiler.reset()
    compiled = torch.compile(ensemble, backend="aot_eager")
    assert_near([compiled(X), compiled(X), ensemble(X)], [truth] * 3)


@pytest.mark.filterwarnings("ignore")  # The compiler's own.
@pytest.mark.parametrize("target", [None, "net"])
def test_a_compiled_ensemble_can_be_frozen_and_follows_a_conversion_and_a_load(target):
    (ensemble, truth), (other, others_truth) = ensemble_and_truth(target=target), ensemble_and_truth(target=target)
    kinds = set()

    def backend(graph, inputs):
        kinds.update(map(type, inputs))  # Inductor's freezing takes no others.
        return graph

    torch.compiler.reset()
    compiled = torch.compile(ensemble, fullgraph=True, backend=backend)
    outputs = [compiled(X), compiled.double()(X.double())]
    ensemble.load_state_dict(other.state_dict())
    assert_near([*outputs, compiled(X.double())], [truth, truth, others_truth])
    assert kinds == {torch.Tensor, nn.Parameter}


def test_keyword_arguments_and_structured_outputs_compile_to_one_graph():
    class Structured(Net):
        def forward(self, x, scale):
            return scale * self.net(x), {"hidden": self.net[0](x)}

    ensemble = SnapshotEnsembleModule(Structured(), members_of(Net()))
    expected = ensemble(X, scale=2.0)
    torch.compiler.reset()
    assert_near(torch.compile(ensemble, fullgraph=True, backend="aot_eager")(X, scale=2.0), expected)


SHIPPING = """
import torch
from lightning_snapshot import SnapshotEnsembleModule
from tests.support import Net, batch_of
ensemble = SnapshotEnsembleModule(Net(), "snapshots", average="softmax")
torch.export.save(torch.export.export(ensemble.to_module(), (batch_of(1)[0],)), "ensemble.pt2")
"""


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_new_process_ships_the_ensemble_from_the_folder_alone():
    cycles = SnapshotEnsembleCallback(3)
    trainer(cycles, max_epochs=3).fit(Net())
    subprocess.run([sys.executable, "-c", SHIPPING], env=ENV, check=True)
    outputs = one_by_one(Net, [snapshot.state_dict() for snapshot in cycles.snapshots], lambda model: model(X))
    assert_near(torch.export.load("ensemble.pt2").module()(X), log_mean_softmax(outputs))
