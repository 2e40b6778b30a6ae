"""The time that an average adds to a training step, and the time of a swap."""

from functools import partial

import ema_pytorch
import lightning as L
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from timm.utils import ModelEmaV3
from torch.optim import swa_utils

from benchmarks import models
from benchmarks.timing import interleaved, row, seconds, step_times, table
from lightning_snapshot import EMACallback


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


def swap_times(net, callback, device):
    """The seconds in the callback's hooks around one validation: a swap in and a swap out."""
    times = []

    def validate(trainer, module):
        for hook in ("start", "epoch_start", "epoch_end", "end"):
            getattr(callback, f"on_validation_{hook}")(trainer, module)

    class Validating(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            times.append(seconds(partial(validate, trainer, module)))

    step_times(net, [callback, Validating()], 1, device=device)
    return times[1:]


def run(options):
    cases = {
        "ResNet-110": (partial(models.cifar_resnet, 110), 100),
        "ResNet-50": (models.resnet50, 30),
        "GPT-2": (models.gpt2, 10),
        "GPT-2, bfloat16": (lambda: models.gpt2().bfloat16(), 10),
        "Adapters on frozen GPT-2": (models.gpt2_with_adapters, 10),
    }
    callbacks = {"Ours": EMACallback, "Lightning": EMAWeightAveraging}
    callbacks |= {name: partial(Updating, make) for name, make in (PEERS | {"Floor": floor}).items()}
    table("EMA: ms added to a step", "Model", *callbacks, "Best peer / ours", "Ours / floor")
    for name, (make, steps) in cases.items():
        ms = added_ms(make(), callbacks, steps, device=options.device)
        row(name, *ms.values(), min(ms[peer] for peer in PEERS) / ms["Ours"], ms["Ours"] / ms["Floor"])

    table("EMA: ms to swap in and out around a validation", "Model", "Ours", "Lightning", "Lightning / ours")
    for name in ("ResNet-110", "GPT-2"):
        net = cases[name][0]()
        swaps = {
            kind: lambda kind=kind, net=net: swap_times(net, kind(), options.device)
            for kind in (EMACallback, EMAWeightAveraging)
        }
        ours, theirs = interleaved(swaps, 3).values()
        row(name, 1000 * ours, 1000 * theirs, theirs / ours)
