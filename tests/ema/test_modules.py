"""Any module, at any precision."""

import math
import threading

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

from lightning_snapshot import EMACallback
from tests.support import Net, On, Trace, assert_near, assert_same, average_of, layers, loader, read, state_of, trainer


def run(model, *callbacks, ema=None, **options):
    """Train with validation, and check that the average was scored and that the raw weights are intact."""
    ema, trace = ema or EMACallback(0.7, warmup=None), Trace()
    fit = trainer(ema, trace, *callbacks, max_epochs=2, **options)
    fit.fit(model, val_dataloaders=loader(1))
    assert_same(model.scored[-1], state_of(model))
    return ema, trace.states, fit


def with_first(wrap):
    def make():
        net = layers()
        net[0] = wrap(net[0])
        return net

    return make


class Tied(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.a, self.b, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        if how == "parameter":
            self.b.weight = self.a.weight
        else:
            self.b.weight.data = self.a.weight.data if how == "memory" else self.a.weight.data.T

    def forward(self, x):
        return self.head(self.b(self.a(x).tanh()))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 3)

    def forward(self, x):
        return self.rnn(x)[0]


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(4, 3, dtype=torch.complex64))

    def forward(self, x):
        return (x.to(self.filter.dtype) @ self.filter).abs()


def big_channels_last():
    net = nn.Sequential(
        nn.Linear(4, 800), nn.Unflatten(1, (200, 2, 2)), nn.Conv2d(200, 400, 2), nn.Flatten(), nn.Linear(400, 3)
    )
    return net.to(memory_format=torch.channels_last)


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize(
    "make",
    [
        with_first(nn.utils.weight_norm),
        with_first(parametrizations.weight_norm),
        with_first(parametrizations.orthogonal),
        with_first(lambda layer: torch.compile(layer, backend="aot_eager")),
        lambda: Tied("parameter"),
        lambda: Tied("memory"),
        lambda: Tied("transposed"),
        Recurrent,
        big_channels_last,
    ],
)
def test_unusual_modules_are_averaged_and_train_as_without_the_callback(make):
    model, alone = Net(make, lr=0.01), Net(make, lr=0.01)
    model.lock = threading.Lock()
    ema, states, fit = run(model)
    trainer(max_epochs=2).fit(alone)
    assert_same(ema.raw_state_dict(), state_of(alone))
    assert_near(state_of(model), average_of(states, 0.7))
    fit.save_checkpoint("end.ckpt")
    assert_same(read("end.ckpt")["state_dict"], state_of(model))


def test_complex_weights_are_averaged():
    ema, states, _ = run(Net(Spectral))
    as_real = [{"w": torch.view_as_real(state["net.filter"])} for state in states]
    assert_near(torch.view_as_real(ema.averaged_state_dict()["net.filter"]), average_of(as_real, 0.7)["w"])


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_compiled_lightning_module_is_averaged():
    model = Net()
    ema, trace = EMACallback(0.7, warmup=None), Trace()
    trainer(ema, trace, max_steps=2).fit(torch.compile(model, backend="eager"))
    assert_near(state_of(model), average_of(trace.states, 0.7))


def test_tied_weights_count_once_and_stay_tied():
    model = Net(lambda: Tied("parameter"))
    ema, _, _ = run(model)
    assert model.net.a.weight is model.net.b.weight
    for state in (ema.state_dict()["shadow"], ema.averaged_state_dict()):
        assert state["net.a.weight"].data_ptr() == state["net.b.weight"].data_ptr()


def test_a_lazy_layer_starts_from_its_first_weights():
    model, ema, seen = Net(lambda: nn.Sequential(nn.LazyLinear(3))), EMACallback(0.7, warmup=None), []
    first = On(before_backward=lambda _, m: seen or seen.append(state_of(m)))
    trainer(ema, first, On(train_batch_end=lambda _, m: seen.append(state_of(m))), max_epochs=1).fit(model)
    assert_near(state_of(model), average_of(seen, 0.7))


def test_frozen_weights_take_no_memory_until_they_train():
    model, ema, kept = Net(), EMACallback(0.7, warmup=None), []
    model.net[0].requires_grad_(False)

    def next_epoch(fit, module):
        kept.append("net.0.weight" in ema.state_dict()["shadow"])
        module.net[0].requires_grad_(True)
        module.net[3].requires_grad_(False)

    _, states, _ = run(model, On(train_epoch_end=next_epoch), ema=ema)
    assert kept == [False, True]
    assert_near(state_of(model), average_of(states, 0.7))


@pytest.mark.parametrize(
    ("options", "live"),
    [
        ({"buffers": "copy"}, ["net.1.running_mean", "net.1.running_var"]),
        ({"exclude": "*.bias"}, ["net.0.bias", "net.1.bias", "net.3.bias"]),
        ({"exclude": ["net.3", "*_var"]}, ["net.3.weight", "net.3.bias", "net.1.running_var"]),
    ],
)
def test_excluded_tensors_stay_live(options, live):
    ema, states, _ = run(Net(), ema=EMACallback(0.7, warmup=None, **options))
    assert_near(ema.averaged_state_dict(), average_of(states, 0.7) | {key: states[-1][key] for key in live})
    assert not ema.state_dict()["shadow"].keys() & set(live)


class Buffered(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.full((80, 80), -math.inf).triu(1))
        self.register_buffer("constant", torch.tensor([0.1]).expand(3))
        self.register_buffer("lowest", torch.tensor(math.inf))
        self.register_buffer("counter", torch.tensor(2**53 + 1))
        self.register_buffer("flag", torch.tensor(False))
        self.register_buffer("replaced", torch.zeros(2))
        self.register_buffer("growing", torch.zeros(0))
        self.register_buffer("shrinking", torch.zeros(20))
        self.register_buffer("late", None)
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.register_buffer("validations", torch.zeros(()))
        self.transitions = nn.Parameter(torch.tensor([-math.inf, 1.0]).repeat(3000))

    def training_step(self, batch, batch_idx):
        self.lowest.fill_(1.0)
        self.counter += 2
        self.flag.logical_not_()
        self.replaced = self.replaced + 1
        self.growing = torch.cat([self.growing, torch.ones(1)])
        self.shrinking.resize_(len(self.shrinking) - 1).add_(1)
        self.late = torch.ones(1)
        self.cache += 1
        return self.loss(batch_idx)

    def on_validation_start(self):
        self.validations += 1


@pytest.mark.parametrize("include", [(), "*"])
def test_buffers_of_every_kind(include):
    model = Buffered()
    ema, states, _ = run(model, ema=EMACallback(0.7, warmup=None, include=include))
    average, raw = ema.averaged_state_dict(), ema.raw_state_dict()
    for key in ("mask", "constant", "lowest", "counter", "flag", "growing", "shrinking", "late", "transitions"):
        assert torch.equal(average[key], states[-1][key]), key
    assert_near(
        average["replaced"], average_of([{"r": state["replaced"]} for state in states], 0.7 if include else 0)["r"]
    )
    assert raw["replaced"].tolist() == [8, 8]
    assert (model.cache.item(), average["validations"].item(), raw["validations"].item()) == (8, 2, 2)


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_keeps_its_unit_vectors(wrap):
    ema, states, _ = run(Net(with_first(wrap), lr=1))
    vectors = [key for key in states[0] if key.endswith(("_u", "_v"))]
    assert len(vectors) == 2
    assert_near(ema.averaged_state_dict(), average_of(states, 0.7) | {key: states[-1][key] for key in vectors})


@pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")
def test_quantization_ranges_stay_live():
    def quantizing():
        net = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3))
        net.qconfig = quantization.get_default_qat_qconfig("x86", version=0)
        return quantization.prepare_qat(net)

    ema = EMACallback()
    trainer(ema, max_epochs=1).fit(Net(quantizing))
    assert list(ema.state_dict()["shadow"]) == ["net.1.weight", "net.1.bias"]


@pytest.mark.parametrize("hook", ["train_epoch_end", "validation_epoch_start"])
def test_pruning_in_mid_run_keeps_the_average_and_a_binary_mask(hook):
    mask = torch.tensor([1.0, 1, 0, 1])
    pruning = On(
        **{hook: lambda fit, m: prune.custom_from_mask(m.net[0], "weight", mask.roll(fit.current_epoch).expand(6, 4))}
    )
    ema, trace = EMACallback(0.7, warmup=None), Trace()
    trainer(ema, trace, pruning, max_epochs=2).fit(Net(), val_dataloaders=loader(1))
    weights = [{"w": state.get("net.0.weight", state.get("net.0.weight_orig"))} for state in trace.states]
    assert_near(ema.averaged_state_dict()["net.0.weight_orig"], average_of(weights, 0.7)["w"])
    assert_same(ema.raw_state_dict()["net.0.weight_orig"], weights[-1]["w"])
    assert ema.averaged_state_dict()["net.0.weight_mask"].unique().tolist() == [0, 1]


def test_weights_that_are_given_new_memory_are_followed():
    def move(_, module):
        for parameter in module.parameters():
            parameter.data = parameter.data.clone()

    ema, states, _ = run(Net(), On(train_batch_start=move))
    assert_near(ema.averaged_state_dict(), average_of(states, 0.7))


def test_extra_state_is_kept():
    class Extra(Net):
        def get_extra_state(self):
            return {"classes": 3}

        def set_extra_state(self, state):
            self.restored = state

    ema, _, _ = run(Extra())
    fresh = Extra()
    fresh.load_state_dict(ema.averaged_state_dict())
    assert fresh.restored == {"classes": 3}


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "bf16-true", "16-true"])
@pytest.mark.parametrize("width", [6, 70_000])
def test_the_shadow_is_at_least_float32(precision, width):
    model = Net(lambda: nn.Sequential(nn.Linear(4, width), nn.Linear(width, 3)), lr=0.1 / width)
    ema, states, _ = run(model, ema=EMACallback(0.999, warmup=None), precision=precision)
    assert_near(ema.averaged_state_dict(), average_of(states, 0.999), 1e-12 if precision == "64-true" else 4e-7)
    assert_same(ema.raw_state_dict(), states[-1])


def test_a_swap_inside_autocast_is_seen():
    model, x = Net(lambda: nn.Linear(4, 3)), torch.ones(1, 4)
    ema, _, _ = run(model)
    with torch.autocast("cpu"), torch.no_grad():
        averaged = model(x)
        with ema.raw_weights():
            assert not torch.equal(model(x), averaged)
