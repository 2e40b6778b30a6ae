"""Each row of the table in `docs/migrating.md`: the other tool and ours, through the same training."""

import importlib.metadata
import runpy

import diffusers
import ema_pytorch
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from timm.utils import ModelEmaV3
from torch.optim import swa_utils

from lightning_snapshot import EMACallback, InversePower, Uniform
from tests.support import Net, Trace, assert_near, batch_of, fit, loaded, state_of, steady

EPOCHS, X = 4, batch_of(5)[0]


class Leveled(Net):
    """It has a floating-point buffer that is no normalization statistic."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(1))

    def training_step(self, batch, batch_idx):
        self.level += 1
        return super().training_step(batch, batch_idx)


class Theirs(L.Callback):
    """`make(model)` gives the function to call with the number of each step, and one that gives the average."""

    def __init__(self, make):
        self.make = make

    def on_train_start(self, trainer, model):
        self.update, self.module = self.make(model)

    def on_train_batch_end(self, trainer, *_):
        self.update(trainer.global_step)


def stepped(make):
    fit(Leveled(), theirs := Theirs(make), epochs=EPOCHS)
    return theirs.module()


def lightnings(**options):
    fit(model := Leveled(), EMAWeightAveraging(decay=0.7, **options), epochs=EPOCHS)
    return model


def nemos_callback(**options):
    # The callback's file needs only Lightning, where importing its package would need all of NeMo's extras.
    file = importlib.metadata.distribution("nemo-toolkit").locate_file("nemo/collections/common/callbacks/ema.py")
    return runpy.run_path(str(file))["EMA"](0.7, **options)


def nemos(**options):
    fit(model := Leveled(), nemos_callback(**options), epochs=EPOCHS)
    return loaded(Leveled(), model.scored[-1])


def timms(*, with_step=False, **options):
    def make(model):
        ema = ModelEmaV3(model, 0.7, **options)
        return lambda step: ema.update(model, step if with_step else None), lambda: ema.module

    return stepped(make)


def ema_pytorchs(**options):
    def make(model):
        ema = ema_pytorch.EMA(model, beta=0.7, **{"update_every": 1, "update_after_step": 0} | options)
        return lambda _: ema.update(), lambda: ema.ema_model

    return stepped(make)


def diffusers_(**options):
    def make(model):
        ema = diffusers.EMAModel(model.parameters(), 0.7, **options)
        return lambda _: ema.step(model.parameters()), lambda: ema.copy_to(model.parameters()) or model

    return stepped(make)


def torchs(**options):
    def make(model):
        average = swa_utils.AveragedModel(model, **options)
        return lambda _: average.update_parameters(model), lambda: average.module

    return stepped(make)


def ours(ema):
    fit(Leveled(), ema, epochs=EPOCHS)
    return ema.module


POWER = InversePower(inv_gamma=2, power=0.75, max_decay=0.7)
ALL, NONE = {"include": "level"}, {"buffers": "copy"}
ROWS = {
    "Lightning": (lightnings, lambda: steady(start_step=1, **ALL)),
    "Lightning, later": (lambda: lightnings(update_starting_at_step=6), lambda: steady(start_step=7, **ALL)),
    "Lightning, less often": (
        lambda: lightnings(update_every_n_steps=3),
        lambda: steady(0.7 ** (1 / 3), start_step=1, every_n_steps=3, **ALL),
    ),
    "Lightning, no buffers": (lambda: lightnings(use_buffers=False), lambda: steady(start_step=1, **NONE)),
    "Lightning, on the host": (lambda: lightnings(device="cpu"), lambda: steady(start_step=1, device="cpu", **ALL)),
    "torch": (torchs, lambda: EMACallback(Uniform(), **NONE)),
    "torch's EMA": (
        lambda: torchs(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7), use_buffers=True),
        lambda: steady(start_step=1, **ALL),
    ),
    "timm": (timms, lambda: steady(**ALL)),
    "timm, with the step": (lambda: timms(with_step=True, update_after_step=3), lambda: steady(start_step=4, **ALL)),
    "timm, warm-up": (
        lambda: timms(with_step=True, use_warmup=True, warmup_gamma=2, warmup_power=0.75, update_after_step=3),
        lambda: EMACallback(POWER, start_step=3, **ALL),
    ),
    "timm, no buffers": (lambda: timms(exclude_buffers=True), lambda: steady(**NONE)),
    "ema-pytorch": (
        lambda: ema_pytorchs(inv_gamma=2, power=0.75, update_after_step=3),
        lambda: EMACallback(POWER, start_step=3, **ALL),
    ),
    "ema-pytorch, less often": (
        lambda: ema_pytorchs(inv_gamma=2, power=0.75, update_after_step=3, update_every=3),
        lambda: EMACallback(lambda n: 1 if (n + 1) % 3 else POWER(n + 1), start_step=4, every_n_steps=3, **ALL),
    ),
    "ema-pytorch, some names": (
        lambda: ema_pytorchs(inv_gamma=2, power=0.75, param_or_buffer_names_no_ema={"net.0.bias", "level"}),
        lambda: EMACallback(POWER, exclude="net.0.bias"),
    ),
    "diffusers, warm-up": (
        lambda: diffusers_(use_ema_warmup=True, inv_gamma=2, power=0.75, update_after_step=3),
        lambda: EMACallback(POWER, start_step=3, **NONE),
    ),
    "NeMo": (nemos, lambda: steady(**NONE)),
    "NeMo, on the host": (lambda: nemos(cpu_offload=True), lambda: steady(device="cpu", **NONE)),
    "NeMo, less often": (lambda: nemos(every_n_steps=3), lambda: EMACallback(lambda n: 1 if n % 3 else 0.7, **NONE)),
}


def fractional(module):
    return {key: value for key, value in state_of(module).items() if value.is_floating_point()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ROWS)
def test_the_averages_and_their_outputs_agree(name):
    theirs, mine = ROWS[name][0]().eval(), ours(ROWS[name][1]())
    assert_near([fractional(mine), mine(X)], [fractional(theirs), theirs(X)], 1e-5)


def test_diffusers_default_differs_by_a_share_of_the_first_step():
    fit(Leveled(), trace := Trace(), epochs=EPOCHS)
    share = torch.tensor([min(0.7, (1 + n) / (10 + n)) for n in range(4 * EPOCHS)]).prod()
    theirs, mine = diffusers_().net[0].weight, ours(EMACallback(0.7, **NONE)).net[0].weight
    assert share < 1e-6
    assert_near(mine, theirs + share * (trace.states[0]["net.0.weight"] - trace.states[1]["net.0.weight"]), 2e-7)


def test_nemo_validates_the_original_weights_as_we_do():
    fit(theirs := Leveled(), nemos_callback(validate_original_weights=True))
    fit(mine := Leveled(), steady(use="raw"))
    assert_near(mine.scored, theirs.scored)
