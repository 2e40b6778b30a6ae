"""The recurrence, and what counts as a step."""

import csv
import math
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_snapshot import EMACallback, HalfLife, InversePower, PowerFunction, Uniform
from tests.support import Gan, Net, On, Trace, assert_near, assert_same, average_of, loader, state_of, trainer, warm


class Scripted(L.LightningModule):
    """One weight, which starts at 0 and is stepped to the given values."""

    def __init__(self, values):
        super().__init__()
        self.w, self.values = nn.Parameter(torch.zeros((), dtype=torch.float64)), iter(values)

    def training_step(self, batch):
        return (self.w - next(self.values)) ** 2 / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def test_the_worked_example():
    ema, model, seen = EMACallback(0.99), Scripted([5, 10, 10]), []
    watch = On(train_batch_end=lambda *_: seen.append(ema.averaged_state_dict()["w"].item()))
    trainer(ema, watch, max_steps=1).fit(model, loader())
    state = ema.state_dict()
    state["tally"]["averaged_steps"] = 10_000
    ema.load_state_dict(state)
    trainer(ema, watch, max_steps=2).fit(model, loader())
    assert seen == pytest.approx([4.5, 4.555, 4.60945], abs=1e-12)


def linear_decay(n):
    return n / 20


@pytest.mark.parametrize(
    ("options", "decay"),
    [
        ({"decay": 0.4}, warm(0.4)),
        ({"decay": 0.9, "warmup": None}, 0.9),
        ({"decay": 0, "warmup": None}, 0),
        ({"decay": 0.2, "warmup": "epoch"}, lambda n: warm(0.2)(n // 4)),
        ({"decay": HalfLife(3)}, 2 ** (-1 / 3)),
        (
            {"decay": InversePower(inv_gamma=2, power=1, min_decay=0.2, max_decay=0.8)},
            lambda n: min(max(n / (n + 2), 0.2), 0.8),
        ),
        ({"decay": PowerFunction(sigma_rel=0.1)}, lambda n: (1 - 1 / (n + 1)) ** 7.937204),
        ({"decay": Uniform()}, lambda n: n / (n + 1)),
        ({"decay": linear_decay}, linear_decay),
    ],
)
@pytest.mark.parametrize(("start", "every"), [(0, 1), (3, 1), (2, 3)])
def test_each_schedule_follows_the_recurrence(options, decay, start, every):
    ema = pickle.loads(pickle.dumps(EMACallback(**options, start_step=start, every_n_steps=every)))
    model, trace = Net(), Trace()
    trainer(trace, ema, max_epochs=3).fit(model)
    if options.get("warmup") == "epoch":
        decay = lambda n: warm(0.2)((n + start) // 4)  # noqa: E731
    expected = average_of(trace.states, decay, start, every)
    assert_near(ema.averaged_state_dict(), expected)
    assert_near(model.state_dict(), expected)
    assert_same(ema.raw_state_dict(), trace.states[-1])
    assert ema.num_updates == (12 - start) // every


def test_uniform_is_the_plain_mean_of_the_steps_since_the_start():
    trainer(EMACallback(Uniform(), start_step=0.5), trace := Trace(), max_epochs=2).fit(model := Net())
    assert_near(model.net[0].weight, sum(state["net.0.weight"] for state in trace.states[5:]) / 4)


def test_a_fractional_start_is_a_share_of_the_run():
    ema = EMACallback(start_step=0.29)
    trainer(ema, max_steps=100).fit(Net())
    assert ema.num_updates == 71


def test_a_fractional_start_needs_a_known_length():
    with pytest.raises(ValueError, match=r"start_step=0\.5.*unknown"):
        trainer(EMACallback(start_step=0.5), max_time={"seconds": 5}).fit(Net())


def test_it_only_watches():
    def run(*callbacks):
        torch.manual_seed(1)
        model = Net(
            lambda: nn.Sequential(nn.Linear(4, 5000), nn.BatchNorm1d(5000), nn.Dropout(), nn.Linear(5000, 3)), 0.001
        )
        trace = Trace()
        fit = trainer(
            trace, *callbacks, max_epochs=2, val_check_interval=3, num_sanity_val_steps=1, accumulate_grad_batches=2
        )
        fit.fit(model, val_dataloaders=loader())
        return trace.states, fit.optimizers[0].state_dict()["state"], torch.get_rng_state()

    assert_same(run(EMACallback()), run())


def test_accumulating_batches_make_no_update():
    ema, trace = EMACallback(0.5), Trace()
    trainer(ema, trace, max_epochs=2, accumulate_grad_batches=3).fit(Net())
    assert ema.num_updates == 4
    assert_near(ema.averaged_state_dict(), average_of(trace.states, warm(0.5)))


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_makes_no_update(fused):
    class Overflowing(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch_idx) * (math.inf if batch_idx == 1 else 1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01, fused=fused)

    ema, trace = EMACallback(0.5), Trace()
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))
    trainer(ema, trace, max_epochs=1, plugins=[plugin]).fit(Overflowing())
    del trace.states[2]
    assert ema.num_updates == 3
    assert_near(ema.averaged_state_dict(), average_of(trace.states, warm(0.5)))


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_step_with_no_gradients_makes_no_update():
    class Skipping(Net):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 2 else self.loss(batch_idx)

    ema = EMACallback()
    trainer(ema, max_epochs=1).fit(Skipping())
    assert ema.num_updates == 3


class Nested(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        self.zero_grad()
        return loss


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        self.inner = torch.optim.SGD(parameters, lr)
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, self.inner.defaults

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()


@pytest.mark.parametrize("kind", [Nested, Wrapper, torch.optim.LBFGS])
def test_unusual_optimizers_make_one_update_a_step(kind):
    class Model(Net):
        def configure_optimizers(self):
            torch.optim.SGD(self.parameters())  # torch then runs its hooks in the parent's `step` too.
            return kind(self.parameters(), 0.01)

    ema, model = EMACallback(0.5), Model()
    states = [state_of(model)]
    trainer(ema, On(train_batch_end=lambda _, m: states.append(state_of(m))), max_epochs=1).fit(model)
    assert ema.num_updates == 4
    assert_near(ema.averaged_state_dict(), average_of(states, warm(0.5)))


def test_an_inner_optimizer_that_is_stepped_directly_is_followed():
    class TwoPhase(Gan):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch_idx))
            self.optimizers().optimizer.inner.step()
            self.after_each.append(state_of(self))

        def configure_optimizers(self):
            return Wrapper(self.parameters(), 0.1)

    ema, model = EMACallback(0.5), TwoPhase()
    start = state_of(model)
    trainer(ema, max_epochs=1).fit(model)
    assert_near(ema.averaged_state_dict(), average_of([start, *model.after_each], warm(0.5)))


@pytest.mark.parametrize("unwrapped", [False, True])
@pytest.mark.parametrize(
    ("order", "optimizer_idx", "step_ends"),
    [((0, 1), None, [1]), ((0, 0, 0, 1), None, [0, 1, 3]), ((0, 0, 1), 1, [2]), ((0,), None, [0])],
)
def test_optimizers_share_a_step_until_one_repeats(order, optimizer_idx, step_ends, unwrapped):
    model, ema = Gan(order, unwrapped), EMACallback(0.5, optimizer_idx=optimizer_idx)
    start = state_of(model)
    trainer(ema, max_epochs=1).fit(model)
    states = [state for index, state in enumerate(model.after_each) if index % len(order) in step_ends]
    assert ema.num_updates == 4 * len(step_ends)
    assert_near(ema.averaged_state_dict(), average_of([start, *states], warm(0.5)))


def test_optimizers_and_schedulers_made_in_mid_run_are_followed():
    def renew(fit, _):
        if fit.current_epoch == 1:
            fit.strategy.setup_optimizers(fit)
        if fit.current_epoch == 2:
            torch.optim.lr_scheduler.StepLR(fit.optimizers[0], 1)

    ema = EMACallback()
    trainer(ema, On(train_epoch_start=renew), max_epochs=3).fit(Net())
    assert ema.num_updates == 12


def test_the_decay_is_logged():
    ema = EMACallback(0.25, name="slow")
    trainer(ema, max_epochs=1, logger=CSVLogger("logs"), log_every_n_steps=1).fit(Net())
    with open("logs/lightning_logs/version_0/metrics.csv") as file:
        logged = [float(row["ema_decay_slow"]) for row in csv.DictReader(file)]
    assert logged == pytest.approx([2 / 11, 0.25, 0.25, 0.25])
    assert ema.current_decay == 0.25


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("decay", value) for value in (1, -0.1, math.nan, "0.9", True, None, HalfLife)],
        *[("start_step", value) for value in (-1, 1.0, 2.5, "10%")],
        ("warmup", True),
        ("every_n_steps", 0),
        ("buffers", "ema"),
        ("exclude", [1]),
        ("include", [1]),
        ("validate_both", "yes"),
        ("use", "both"),
        ("device", "gpu"),
        ("optimizer_idx", -1),
        ("shard", "false"),
        ("name", ""),
    ],
)
def test_a_bad_argument_is_named_with_its_value(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be") as error:
        EMACallback(**{name: value})
    assert repr(value) in str(error.value)


@pytest.mark.parametrize("make", [lambda: HalfLife(0), lambda: PowerFunction(0.3), lambda: InversePower(min_decay=1)])
def test_a_bad_schedule_is_refused(make):
    with pytest.raises(ValueError, match="must be a number in"):
        make()


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([EMACallback(lambda n: 1.5)], r"`decay\(0\)` must be"),
        ([EMACallback(optimizer_idx=1)], "below the number of optimizers, 1"),
        ([EMACallback(exclude="head.*")], "'head.\\*' matches no"),
        ([EMACallback(include="*.num_batches_tracked")], "matches no floating-point buffer"),
        ([EMACallback(name="a"), EMACallback(name="b")], 'use="raw"'),
    ],
)
def test_what_only_a_run_can_show_is_refused_at_its_start(callbacks, message):
    with pytest.raises(ValueError, match=message):
        trainer(*callbacks, max_steps=1).fit(Net())
