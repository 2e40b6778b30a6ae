"""Each member computes what a newly built model with its weights computes, and leaves the others alone."""

import copy
import functools
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_snapshot import SnapshotEnsembleModule
from tests.awkward import MODELS
from tests.support import (
    Merging,
    Net,
    On,
    assert_near,
    assert_same,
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
)

X = batch_of(1)[0]


def truth_of(make, states, call=lambda model: model(X)):
    return mean_of(one_by_one(make, states, call))


def memory_of(modules):
    tensors = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_however_a_model_reaches_or_writes_its_weights(kind, frozen, training):
    model = MODELS[kind]()
    states = members_of(model, scale=0 if frozen else 0.3)
    before = state_of(model.train(training))
    ensemble, truth = SnapshotEnsembleModule(model, states), truth_of(MODELS[kind], states)
    stored = state_of(ensemble)
    assert_near([ensemble(X), ensemble(X)], [truth] * 2, 1e-5)
    with ensemble.applied():
        assert_near(model(X), truth, 1e-5)
    assert_same([state_of(model), state_of(ensemble)], [before, stored])
    assert {module.training for module in model.modules()} == {training}


class Caching(Net):
    """Keeps something that it derives from its weights, from the first long batch on."""

    WAYS = (
        *("attribute", "new attribute", "number", "dict", "list", "helper", "closure", "class", "property", "lru"),
        *("buffer", "new buffer", "tensor"),
    )
    shared = {}  # noqa: RUF012

    def __init__(self, way):
        super().__init__()
        self.way, self.kept, self.table, self.items, self.helper = way, None, {}, [], SimpleNamespace(kept=None)
        self.register_buffer("buffer", torch.zeros(3), persistent=False)
        self.tensor, memo = torch.zeros(3), {}
        self.remember = lambda value: memo.setdefault(0, value)
        self.shared = self.shared if way == "class" else {}
        if way == "class":
            del self.shared

    @functools.cached_property
    def derived(self):
        return self.net[3].bias.detach().exp()

    @functools.cache  # noqa: B019
    def lookup(self):
        return self.net[3].bias.detach().exp()

    def cached(self):
        value = self.net[3].bias.detach().exp()
        match self.way:
            case "attribute" | "number":
                if self.kept is None:
                    self.kept = value if self.way == "attribute" else float(value[0])
                return self.kept
            case "new attribute":
                self.later = getattr(self, "later", value)
                return self.later
            case "dict":
                return self.table.setdefault("value", value)
            case "class":
                return self.shared.setdefault("value", value)
            case "list":
                self.items.append(value)
                return self.items[0]
            case "helper":
                self.helper.kept = value if self.helper.kept is None else self.helper.kept
                return self.helper.kept
            case "closure":
                return self.remember(value)
            case "property":
                return self.derived
            case "lru":
                return self.lookup()
            case "new buffer":
                self.buffer = self.buffer if self.buffer.any() else value
                return self.buffer
        kept = getattr(self, self.way)
        return kept if kept.any() else kept.copy_(value)

    def forward(self, x):
        return self.net(x) + (self.cached() if len(x) > 2 else 0)


def caching(way):
    return type("Own", (Caching,), {"shared": {}})(way)


@pytest.mark.parametrize("way", Caching.WAYS)
@pytest.mark.parametrize("model_runs_first", [False, True])
def test_no_cache_is_shared_with_another_member_or_with_the_model(way, model_runs_first):
    model, make = caching(way).eval(), functools.partial(caching, way)
    states, own = members_of(model), make().eval()(X)
    ensemble, truth = SnapshotEnsembleModule(model, states), truth_of(make, states)
    if model_runs_first:
        model(X)
    ensemble(X[:1])
    assert_near([ensemble(X), ensemble(X)], [truth] * 2)
    with ensemble.applied():
        assert_near([model(X), model(X)], [truth] * 2)
    assert_near([model(X), ensemble(X), ensemble.double()(X.double())], [own, truth, truth])
    others = members_of(model)
    ensemble.load_state_dict(SnapshotEnsembleModule(make(), others).state_dict())
    assert_near(ensemble(X.double()), truth_of(make, others))


@pytest.mark.parametrize(
    "write",
    [
        lambda total, value: total.view(-1).add_(value),
        lambda total, value: torch.add(total, value, out=total),
        lambda total, value: total[:3].add_(value),
        lambda total, value: total.data.add_(value),
    ],
)
def test_a_buffer_that_starts_equal_in_all_is_each_members_own_once_written(write):
    class Summing(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            write(self.total, self.net(x).mean(0))
            return self.net(x) + self.total

    model = Summing()
    ensemble = SnapshotEnsembleModule(model, states := members_of(model))
    assert_near([ensemble(X), ensemble(X)], [truth_of(Summing, states)] * 2)
    with ensemble.applied():
        assert_near([model(X), model(X)][1], truth_of(Summing, states, lambda each: [each(X), each(X)][1]))
    assert not model.total.any()


def test_such_a_write_after_the_first_call_is_an_error_from_then_on():
    class Late(Net):
        def forward(self, x):
            if x.abs().sum() > 0:
                self.net[1].running_mean.view(-1).add_(self.net[0].bias)
            return self.net(x)

    ensemble = SnapshotEnsembleModule(Late(), members_of(Net()))
    ensemble(0 * X)
    for use in (lambda: ensemble(X), lambda: ensemble(0 * X), ensemble.state_dict):
        with pytest.raises(RuntimeError, match=r"net\.1\.running_mean was changed through a view"):
            use()


GLOBAL = {}


class ThroughAGlobal(Net):
    def __init__(self, way):
        super().__init__()
        self.way = way
        GLOBAL.clear()
        GLOBAL["layer"] = self.net[3]

    def forward(self, x):
        if len(x) == 1:
            return self.net(x)
        return self.net(x) + (
            GLOBAL["layer"].bias if self.way == "layer" else GLOBAL.setdefault(0, 2 * self.net[3].bias)
        )


@pytest.mark.parametrize(
    ("way", "target", "whose"),
    [("layer", None, "the model's own"), ("layer", "net", "the model's own"), ("cache", None, "another member's")],
)
def test_what_cannot_be_copied_is_an_error_that_names_the_weight(way, target, whose):
    states = members_of(Net())
    ensemble = SnapshotEnsembleModule(ThroughAGlobal(way), states, target=target, outside_target="newest")
    ensemble(X[:1])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"{whose} net\.3\.bias"):
            ensemble(X)
        GLOBAL.pop(0, None)


def test_an_output_buffer_that_all_members_fill_is_averaged():
    def make():
        return type("Static", (Net,), {"forward": lambda self, x: GLOBAL["static"].copy_(self.net(x))})()

    GLOBAL["static"], states = torch.empty(8, 3), members_of(Net())
    outputs = one_by_one(Net, states, lambda model: model(X))
    ensemble = SnapshotEnsembleModule(make(), states)
    assert_near([ensemble(X), ensemble.member_outputs(X)], [mean_of(outputs), torch.stack(outputs)])


@pytest.mark.parametrize("target", [None, "1"])
@pytest.mark.parametrize("training", [True, False])
def test_a_frozen_layer_that_merges_counts_once_whatever_mode_the_model_is_in(target, training):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(Merging(4, 4).requires_grad_(False), Merging())

    model = make()
    states = members_of(model)
    ensemble, truth = SnapshotEnsembleModule(model.train(training), states, target=target), truth_of(make, states)
    for mode in (training, not training):
        model.train(mode)
        with ensemble.applied():
            assert_near([model(X), model.train()(X), model.eval()(X)], [truth] * 3, 1e-5)
        assert_near(ensemble(X), truth, 1e-5)
        assert_near(model(X), make()(X), 1e-5)
    assert_near(ensemble.double()(X.double()), truth, 1e-5)


class Scaled(Net):
    def __init__(self):
        super().__init__()
        self.scale, self.shift, self.config = 1.0, None, SimpleNamespace(options={"power": 1})

    def forward(self, x):
        return (self.scale * self.net(x) + (0 if self.shift is None else self.shift)) ** self.config.options["power"]


CHANGES = {
    "number": lambda model: setattr(model, "scale", 3.0),
    "tensor": lambda model: setattr(model, "shift", torch.arange(3.0)),
    "buffer": lambda model: (delattr(model, "shift"), model.register_buffer("shift", torch.arange(3.0))),
    "nested": lambda model: model.config.options.update(power=2),
    "layer": lambda model: model.net.__setitem__(2, nn.Sequential(nn.ReLU(), nn.Dropout().eval())),
    "hook": lambda model: model.net[0].register_forward_hook(lambda layer, _, output: output * layer.bias),
    "closure": lambda model: model.net.register_forward_hook(lambda *args: args[2] + model.net[3].bias),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("target", [None, "net"])
@pytest.mark.parametrize("inside", [False, True])
def test_what_is_set_on_the_model_reaches_every_member(change, target, inside):
    model = Scaled()
    ensemble = SnapshotEnsembleModule(model, states := members_of(model), target=target)
    members = one_by_one(Scaled, states, lambda member: (change(member), member)[1])
    truth = mean_of(member(X) for member in members)
    if target:
        settings = {name: getattr(members[0], name) for name in ("scale", "shift", "config")}
        truth = Scaled.forward(SimpleNamespace(**settings, net=lambda x: mean_of(each.net(x) for each in members)), X)
    ensemble(X)
    if inside:
        with ensemble.applied():
            change(model)
            assert_near(model(X), truth, 1e-5)
    else:
        change(model)
    assert_near(ensemble(X), truth, 1e-5)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("target", [None, "net"])
def test_what_is_set_on_the_model_reaches_an_ensemble_that_was_compiled_before(change, target):
    def backend(graph, _):
        graphs.append(graph)
        return graph

    model, changed, graphs = Scaled(), Scaled(), []
    ensemble = SnapshotEnsembleModule(model, states := members_of(model), target=target)
    torch.compiler.reset()
    compiled = torch.compile(ensemble, backend=backend, fullgraph=True)
    before, plain = compiled(X), SnapshotEnsembleModule(changed, states, target=target)
    change(model), change(changed)
    after = [compiled(X), compiled(X)]
    assert_near(after, [plain(X)] * 2, 1e-5)
    assert not torch.allclose(before, after[0])
    assert len(graphs) == 2


def test_a_changed_hyper_parameter_reaches_an_ensemble_that_was_compiled_before():
    class Tempered(Net):
        def forward(self, x):
            return self.net(x).softmax(1).log() / self.hparams.temperature

    model = Tempered()
    model.hparams.temperature = 1.0
    torch.compiler.reset()
    compiled = torch.compile(SnapshotEnsembleModule(model, members_of(model)), backend="eager", fullgraph=True)
    before = compiled(X)
    for model.hparams.temperature in (2.0, 4.0, 0.5):
        assert_near(compiled(X), before / model.hparams.temperature)


def test_modes_and_buffers_that_are_set_in_a_block_last_as_long_as_it():
    def change(model):
        model.net[1].running_var.fill_(4)
        before = model(X)
        model.net[1].train()
        return torch.stack([before, model(X), model.eval()(X)])

    model = Net()
    ensemble = SnapshotEnsembleModule(model, states := members_of(model))
    with ensemble.applied():
        assert_near(change(model), truth_of(Net, states, change))
    assert_near(ensemble(X), truth_of(Net, states))
    assert_same(state_of(model), state_of(Net()))


def test_a_list_of_outputs_costs_no_copies_and_is_left_to_the_model():
    class Collecting(Net):
        def validation_step(self, batch):
            self.scored.append(self(batch[0]))

    model = Collecting()
    ensemble = SnapshotEnsembleModule(model, states := members_of(model))
    trainer().validate(ensemble, data := loader(300), verbose=False)
    assert_near(torch.cat(model.scored), truth_of(Net, states, lambda each: each(data.dataset.tensors[0])))
    assert [member.scored for member in ensemble.members] == [[]] * 3


def test_a_batch_object_is_copied_and_a_layer_that_is_passed_in_is_the_members_own():
    class Graph:
        def __init__(self):
            self.x = X.clone()

        def __call__(self):
            return self.x

    class Model(Net):
        def forward(self, graph, first, last):
            graph.x = first(graph())
            return last(graph.x)

    def call(model, run=None):
        return (run or model)(Graph(), model.net[0], lambda x: model.net[3](x))

    model = Model()
    ensemble, truth = SnapshotEnsembleModule(model, states := members_of(model)), truth_of(Model, states, call)
    assert_near(call(model, ensemble), truth)
    with ensemble.applied():
        assert_near(call(model), truth)


@pytest.mark.parametrize("target", [None, "net"])
def test_the_model_and_the_ensemble_can_run_in_several_threads_at_once(target):
    barrier = threading.Barrier(3, timeout=20)
    GLOBAL["wait"] = barrier.wait

    class Waiting(Net):
        def forward(self, x):
            if threading.get_ident() not in GLOBAL.setdefault("arrived", set()):
                GLOBAL["arrived"].add(threading.get_ident())
                GLOBAL["wait"]()
            return self.net(x)

    model = Waiting().eval()
    ensemble = SnapshotEnsembleModule(model, states := members_of(model), target=target)
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda each: each(X), [ensemble, model, ensemble]))
    GLOBAL.clear()
    assert_near(outputs, [truth_of(Net, states), Net().eval()(X), truth_of(Net, states)])


def test_threads_share_no_state_that_forward_keeps():
    model = MODELS["hook"]()
    ensemble = SnapshotEnsembleModule(model, members_of(model))
    inputs = [X * scale for scale in range(200)]
    expected = list(map(ensemble, inputs))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(ensemble, inputs)), expected)


def test_members_are_real_modules_that_share_a_frozen_base():
    class Sliced(Net):
        def __init__(self):
            super().__init__()
            self.net[0].requires_grad_(False)
            self.register_buffer("table", torch.ones(1000, 4), persistent=False)

        def forward(self, x):
            return self.net(x + self.table[: len(x)] + self.net[0].weight[0])

    ensemble = SnapshotEnsembleModule(Sliced(), states := members_of(Sliced()))
    for dtype in (torch.float64, torch.float32):
        ensemble.to(dtype)(X.to(dtype))
        assert memory_of([ensemble, *ensemble.members]) == memory_of([ensemble]) < 1.1 * 4000 * dtype.itemsize
    assert [type(member) for member in ensemble.members] == [Sliced] * 3
    assert_same([state_of(member) for member in ensemble.members], states)
    assert score(ensemble.members[1]) == score(loaded(Sliced(), states[1]))
    assert {type(each) for each in copy.deepcopy(ensemble.members[0]).parameters()} == {nn.Parameter}


@pytest.mark.parametrize(
    "edit",
    [
        lambda member: member[0].weight.data.mul_(2),
        lambda member: member.load_state_dict(state_of(member) | {"0.bias": torch.ones(6)}),
        lambda member: setattr(member[0], "bias", nn.Parameter(torch.ones(6))),
    ],
)
def test_an_edit_to_one_member_is_its_own_and_is_never_stored_as_if_unmade(edit):
    def make():
        net = layers()
        net[0].requires_grad_(False)
        return net

    model = make()
    ensemble = SnapshotEnsembleModule(model, states := members_of(model))
    apart = one_by_one(make, states, lambda member: member)
    for member in (apart[0], ensemble.members[0]):
        edit(member)
    truth = mean_of(member(X) for member in apart)
    assert_near([ensemble(X), ensemble(X), ensemble.double()(X.double())], [truth] * 3)
    for store in (ensemble.state_dict, lambda: ensemble.save("ensemble.pt"), lambda: copy.deepcopy(ensemble)):
        with pytest.raises(RuntimeError, match=r"member's 0\.\w+ has been changed"):
            store()
    assert_near(SnapshotEnsembleModule(model, [member.state_dict() for member in ensemble.members])(X), truth)


def test_a_member_in_training_mode_updates_only_its_own_statistics():
    ensemble = SnapshotEnsembleModule(Net(), states := members_of(Net()))
    ensemble.members[0].train()(X)
    assert_same([state_of(member) for member in ensemble.members[1:]], states[1:])


def test_a_call_that_fails_part_way_leaves_no_state():
    class Counting(Net):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return self.calls * self.net(x)

    ensemble = SnapshotEnsembleModule(Counting(), states := members_of(Net()))
    with pytest.raises(RuntimeError, match="shapes"):
        ensemble(X.T)
    assert_near(ensemble(X), truth_of(Net, states))


def test_sparse_buffers_and_a_model_that_is_built_in_inference_mode():
    class Graph(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("links", torch.eye(8).roll(1, 0).to_sparse())
            self.others = torch.eye(8).flip(0).to_sparse()

        def forward(self, x):
            return self.others @ (self.links @ self.net(x))

    states = members_of(Graph())
    with torch.inference_mode():
        ensemble = SnapshotEnsembleModule(model := Graph(), states)
        with ensemble.applied():
            inside = model(X)
    assert_near([inside, ensemble(X)], [truth_of(Graph, states)] * 2)


def test_an_ensemble_of_a_model_that_is_training_changes_nothing_in_that_run():
    ensembles, outputs, states = [], [], members_of(Net())

    def look(_, model):
        ensembles[:] = ensembles or [SnapshotEnsembleModule(model, states)]
        with ensembles[0].applied():
            outputs.append(model(X))
        outputs.append(ensembles[0](X))

    ends = [
        fit(Net(), steady(), *more).lightning_module for more in ([], [On(train_batch_end=look, validation_end=look)])
    ]
    assert_same(*map(state_of, ends))
    assert_near(outputs, [truth_of(Net, states)] * 20)


class Remembering:
    kept = None

    def __call__(self, layer, inputs, output):
        self.kept = layer.bias.exp() if self.kept is None else self.kept
        return output + self.kept


def in_a_dict():
    kept = {}
    return lambda layer, _, output: output + kept.setdefault(0, layer.bias.exp())


def in_a_variable():
    kept = None

    def hook(layer, _, output):
        nonlocal kept
        kept = layer.bias.exp() if kept is None else kept
        return output + kept

    return hook


@pytest.mark.parametrize("hook", [Remembering, in_a_dict, in_a_variable])
def test_a_hook_that_caches_is_each_members_own_and_one_that_takes_notes_is_shared(hook):
    def make():
        model = Net()
        model.net[3].register_forward_hook(hook())
        return model

    def note(*_):
        nonlocal count
        count += 1

    model, count, notes = make().eval(), 0, {}
    model.register_forward_hook(note)
    model.register_forward_hook(lambda *_: notes.update({len(notes): 1}))
    assert_near(SnapshotEnsembleModule(model, states := members_of(model))(X), truth_of(make, states))
    assert (count, len(notes)) == (3, 3)
    assert_near(model(X), make().eval()(X))


@pytest.mark.filterwarnings("ignore")  # torch.cond compiles its branches.
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.net(x) + torch.from_numpy(self.array),
        lambda self, x: torch.cond(x.sum() > 0, self.net[0], lambda x: -self.net[0](x), (x,)),
        lambda self, x: torch.func.functional_call(self.net, {k: 2 * v for k, v in self.net.named_parameters()}, (x,)),
        lambda self, x: torch.vmap(torch.func.jacrev(self.net[0]))(x),
    ],
    ids=["numpy", "cond", "functional_call", "vmap"],
)
def test_other_ways_to_use_a_weight(forward):
    def make():
        model = type("Own", (Net,), {"forward": forward})()
        model.array = model.net[0].bias.detach().numpy()[1::2]
        return model

    ensemble = SnapshotEnsembleModule(make(), states := members_of(Net()))
    assert_near([ensemble(X), ensemble(X)], [truth_of(make, states)] * 2)


@pytest.mark.parametrize("kind", [list, dict, set])
def test_a_replaced_item_of_a_long_container_reaches_the_members(kind):
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x) * sum(self.items.values() if kind is dict else self.items)

    model = Counting(1, 1, bias=False)
    model.items = dict(enumerate(range(1000))) if kind is dict else kind(range(1000))
    ensemble, x = SnapshotEnsembleModule(model, [{"weight": torch.full((1, 1), w)} for w in (0.5, 1.5)]), torch.ones(1)
    assert ensemble(x) == sum(range(1000))
    if kind is set:
        model.items ^= {500, 5000}
    else:
        model.items[500] = 5000
    assert ensemble(x) == sum(range(1000)) + 4500


def looked_up(model):
    return model.rows[500]["scale"]


class LookingUp(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.rows[500]["scale"]

    def rescale(self):
        self.rows[500]["scale"] = 3


class LookingUpOutside(nn.Linear):
    def forward(self, x):
        return super().forward(x) * looked_up(self)


@pytest.mark.parametrize("make", [LookingUp, LookingUpOutside])
@pytest.mark.parametrize("kind", [list, tuple, deque, lambda rows: dict(enumerate(rows))])
@pytest.mark.parametrize("inside", [False, True])
def test_an_edit_inside_an_item_of_a_long_container_reaches_the_members(make, kind, inside):
    model = make(1, 1, bias=False)
    model.rows = kind({"scale": 1} for _ in range(1000))
    ensemble, x = SnapshotEnsembleModule(model, [{"weight": torch.full((1, 1), w)} for w in (1.0, 3.0)]), torch.ones(1)
    with ensemble.applied() if inside else nullcontext():
        assert ensemble(x) == 2
        LookingUp.rescale(model)
        assert ensemble(x) == 6
