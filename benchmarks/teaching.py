"""Whole training steps with a teacher, beside the same written by hand."""

import copy
from functools import partial

import torch
from torch.nn.functional import kl_div, mse_loss

from benchmarks import models
from benchmarks.timing import Stepping, duel, row, step_times, table
from lightning_snapshot import DistillationCallback, EMACallback, SnapshotEnsembleModule


class Learning(Stepping):
    """Trains all of `net` on one batch. Its loss is `loss(self, x)`."""

    def __init__(self, net, x, loss):
        super().__init__(net)
        self.x, self.loss, self._trained = x, loss, list(net.parameters())

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return self.loss(self, self.x)


class WithAKeptCopy(Learning):
    """The usual way, with torch's grouped update."""

    def on_train_start(self):
        self.teacher = [copy.deepcopy(self.net).eval().requires_grad_(False)]

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        kept, live = (
            [t for t in (*net.parameters(), *net.buffers()) if t.is_floating_point()]
            for net in (self.teacher[0], self.net)
        )
        torch._foreach_lerp_(kept, live, 0.001)


def race(contenders, steps, device):
    """Each contender makes a module and its callbacks. Returns the milliseconds of a step of each, and their ratio."""
    ways = {name: lambda make=make: step_times(*make(), steps, device=device) for name, make in contenders.items()}
    return duel(ways, 11)  # Whole runs take turns, so drift needs many rounds to even out.


def with_an_average(make, x, steps, device):
    def by_hand():
        return WithAKeptCopy(make(), x, lambda module, x: mse_loss(module(x), module.teacher[0](x))), []

    def ours():
        ema = EMACallback()
        return Learning(make(), x, lambda module, x: mse_loss(module(x), ema.module(x))), [ema]

    return race({"by hand": by_hand, "ours": ours}, steps, device)


def distilling(make, x, steps, device):
    def divergence(module, x):
        with torch.no_grad():
            taught = torch.stack([teacher(x).softmax(-1) for teacher in teachers]).mean(0)
        return kl_div(module(x).log_softmax(-1), taught, reduction="batchmean")

    def ours():
        module = Learning(make(), x, lambda module, x: module(x).mean())
        ensemble = SnapshotEnsembleModule(module.net, [each.state_dict() for each in teachers], average="softmax")
        return module, [DistillationCallback(ensemble)]

    teachers = [make().eval().to(device) for _ in range(5)]
    return race({"by hand": lambda: (Learning(make(), x, divergence), []), "ours": ours}, steps, device)


def run(options):
    cases = {
        "MLP, batch 256": (models.mlp, (256, 784), 50),
        "ResNet-20, batch 16": (partial(models.cifar_resnet, 20), (16, 3, 32, 32), 8),
        "ResNet-110, batch 1": (partial(models.cifar_resnet, 110), (1, 3, 32, 32), 6),
        "Transformer, batch 16": (models.transformer, (16, 32, 128), 8),
    }
    for title, measure in {
        "A step with `.module` as its teacher": with_an_average,
        "A step of distilling five": distilling,
    }.items():
        table(title, "Model", "By hand, ms", "Ours, ms", "Speed-up")
        for name, (make, shape, steps) in cases.items():
            row(name, *measure(make, torch.randn(shape, device=options.device), steps, options.device))
