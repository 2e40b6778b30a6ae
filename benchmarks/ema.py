"""The time that an average adds to a training step and to a validation."""

import gc
from functools import partial

import ema_pytorch
import lightning as L
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from timm.utils import ModelEmaV3
from torch.optim import swa_utils

from benchmarks import models
from benchmarks.timing import Trivial, interleaved, now, row, step_times, table, trainer
from lightning_snapshot import EMA, EMACallback


class Updating(L.Callback):
    """Calls after each step the function that `make` returns for the model."""

    def __init__(self, make):
        self.make = make

    def on_train_start(self, trainer, module):
        self.update = self.make(module.net)

    def on_train_batch_end(self, *_):
        self.update()


def with_timm(net):
    return partial(ModelEmaV3(net, 0.999, foreach=True).update, net)


def with_ema_pytorch(net):
    return ema_pytorch.EMA(net, beta=0.999, update_after_step=0, update_every=1, use_foreach=True).update


def with_swa_utils(net):
    average = swa_utils.AveragedModel(net, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999), use_buffers=True)
    return partial(average.update_parameters, net)


def floor(net):
    """One `lerp_` over a flat float32 tensor of all that training changes."""
    tensors = [p for p in net.parameters() if p.requires_grad] + [b for b in net.buffers() if b.is_floating_point()]
    flat = torch.cat([tensor.detach().flatten().float() for tensor in tensors])
    return partial(flat.clone().lerp_, flat, 0.001)


PEERS = {"timm": with_timm, "ema-pytorch": with_ema_pytorch, "swa_utils": with_swa_utils}


def added_ms(net, callbacks, steps, rounds=5, **options):
    """For each maker of a callback, the milliseconds by which it lengthens a step."""
    contenders = {
        name: lambda make=make: step_times(net, [make()], steps, **options) for name, make in callbacks.items()
    }
    times = interleaved(contenders | {None: lambda: step_times(net, [], steps, **options)}, rounds)
    return {name: 1000 * (times[name] - times[None]) for name in callbacks}


class Validating(Trivial):
    """Validates on one empty batch after each step, and times that."""

    def val_dataloader(self):
        return range(1)

    def validation_step(self, batch):
        pass

    def on_train_batch_end(self, *_):
        self._started = now()

    def on_train_batch_start(self, *_):
        if self._started:
            self.times.append(now() - self._started)


class ValidatingWithAHook(Validating):
    """A hook could edit the weights, so we look for that."""

    def on_validation_epoch_end(self):
        pass


def validation_times(module, callbacks, device):
    gc.collect()
    options = {"max_steps": 6, "val_check_interval": 1, "num_sanity_val_steps": 0}
    trainer(*callbacks, device=device, **options).fit(module)
    return module.times[1:]


def validation_ms(net, device):
    """What ours, ours with a hook, and Lightning's add to a validation."""

    def measure(module, *callbacks):
        return validation_times(module(net), [make() for make in callbacks], device)

    kinds = [
        [Validating],
        [Validating, EMACallback],
        [ValidatingWithAHook, EMACallback],
        [Validating, EMAWeightAveraging],
    ]
    bare, *times = interleaved(dict(enumerate(partial(measure, *kind) for kind in kinds)), 3).values()
    return [1000 * (each - bare) for each in times]


def with_ours(net):
    return EMA(net).update


def with_our_teacher(net):
    ema = EMA(net)
    return lambda: (ema.update(), ema.module)


def run(options):
    cases = {
        "ResNet-110": (partial(models.cifar_resnet, 110), 100),
        "ResNet-50": (models.resnet50, 30),
        "GPT-2": (models.gpt2, 10),
        "GPT-2, bfloat16": (lambda: models.gpt2().bfloat16(), 10),
        "Adapters on frozen GPT-2": (models.gpt2_with_adapters, 10),
    }
    ours = {"Ours": EMACallback, "`EMA`": partial(Updating, with_ours)}
    ours["With `.module`"] = partial(Updating, with_our_teacher)
    callbacks = ours | {"Lightning": EMAWeightAveraging}
    callbacks |= {name: partial(Updating, make) for name, make in (PEERS | {"Floor": floor}).items()}
    table("EMA: ms added to a step", "Model", *callbacks, "Best peer / ours", "Ours / floor")
    for name, (make, steps) in cases.items():
        ms = added_ms(make(), callbacks, steps, device=options.device)
        row(name, *ms.values(), min(ms[peer] for peer in PEERS) / ms["Ours"], ms["Ours"] / ms["Floor"])

    table("EMA: ms added to a validation", "Model", "Ours", "Ours, with a hook", "Lightning", "Lightning / ours")
    for name in ("ResNet-110", "GPT-2"):
        ms = validation_ms(cases[name][0](), options.device)
        row(name, *ms, ms[2] / ms[0])
