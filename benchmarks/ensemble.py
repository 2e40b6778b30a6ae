"""An ensemble of five, beside a plain loop over five whole models."""

import copy
from collections import OrderedDict
from functools import partial

import lightning as L
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import models
from benchmarks.timing import duel, row, table, timed_calls, trainer
from examples.classifier import Classifier
from examples.fashion_mnist import load, small_cnn
from lightning_snapshot import SnapshotEnsembleCallback, SnapshotEnsembleModule

CASES = {
    "MLP": (models.mlp, (784,)),
    "ResNet-20": (partial(models.cifar_resnet, 20), (3, 32, 32)),
    "Transformer": (models.transformer, (32, 128)),
}


class Predicting(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)

    def predict_step(self, batch):
        return self(batch)


class Loop(nn.ModuleList):
    """Five whole models."""

    average = "softmax"

    def forward(self, x):
        if self.average == "mean":
            return torch.stack([model(x) for model in self]).mean(0)
        return torch.stack([model(x).softmax(-1) for model in self]).mean(0).log()


def contenders(nets, device, wrap=lambda net: net, **options):
    loop = Loop(map(wrap, nets)).eval()
    loop.average = options.setdefault("average", "softmax")
    ensemble = SnapshotEnsembleModule(wrap(copy.deepcopy(nets[0])), [wrap(net).state_dict() for net in nets], **options)
    return wrap(loop).to(device), ensemble.to(device)


def race(loop, ours, call):
    """The milliseconds of the loop and of the ensemble, and their ratio."""
    return duel(*timed_calls({"loop": partial(call, loop), "ours": partial(call, ours)}))


def added_to_a_run(pair, predict, x):
    theirs, ours, _ = race(*pair, partial(predict, dataloaders=DataLoader([x], batch_size=None)))
    return ours - theirs


def exact(device):
    table(
        "Ensemble: speed as a multiple of the loop's",
        "Model",
        "Batch",
        "Loop, ms",
        '"mean"',
        '"softmax"',
        "Trainer.predict",
        "Added to a run, ms",
    )
    for name, (make, shape) in CASES.items():
        nets = [make() for _ in range(5)]
        for size in (1, 16, 256):
            x = torch.randn(size, *shape, device=device)
            direct = [
                race(*contenders(nets, device, average=average), lambda model, x=x: model(x))
                for average in ("mean", "softmax")
            ]
            batches = [x] * max(min(int(500 / direct[0][0]), 1000), 1)
            pair = contenders(nets, device, Predicting)
            predict = partial(trainer(device=device).predict, dataloaders=DataLoader(batches, batch_size=None))
            row(
                name,
                size,
                direct[0][0],
                direct[0][2],
                direct[1][2],
                race(*pair, predict)[2],
                added_to_a_run(pair, predict, x) if size == 1 else "",
            )


def vectorized(device):
    sizes = (1, 4, 16, 64)
    table("`vectorize=True`: speed as a multiple of the loop's", "Model", *(f"Batch {size}" for size in sizes))
    for name, (make, shape) in CASES.items():
        pair = contenders([make() for _ in range(5)], device, vectorize=True)
        inputs = [torch.randn(size, *shape, device=device) for size in sizes]
        row(name, *(race(*pair, lambda model, x=x: model(x))[2] for x in inputs))

    lengths = (1, 4, 16, 128)
    table("`vectorize=True`, adapters", "Model", *(f"Length {length}" for length in lengths))
    nets = models.adapted_gpt2s(5)
    loop, ours = contenders(nets, device, vectorize=True, class_dim=-1)

    def by_hand(tokens):
        return torch.stack([net(tokens, use_cache=False).logits.softmax(-1) for net in loop]).mean(0).log()

    calls = by_hand, partial(ours, use_cache=False)
    inputs = [torch.randint(1, 1000, (1, length), device=device) for length in lengths]
    row("GPT-2, 6 layers of 768", *(race(*calls, lambda call, x=x: call(x))[2] for x in inputs))


def shortcuts(device):
    table("Ensemble: other ways to run it", "Case", "Loop, ms", "Ours, ms", "Speed-up")
    backbone = nn.Sequential(*models.cifar_resnet(20)[:-1])
    nets = [nn.Sequential(OrderedDict(backbone=copy.deepcopy(backbone), head=nn.Linear(64, 10))) for _ in range(5)]
    for size in (1, 64):
        x = torch.randn(size, 3, 32, 32, device=device)
        row(
            f"`target` a head on a frozen ResNet-20, batch {size}",
            *race(*contenders(nets, device, target="head"), lambda m, x=x: m(x)),
        )

    loop, ours = contenders([models.cifar_resnet(20) for _ in range(5)], device)
    for size in (1, 64):
        x = torch.randn(size, 3, 32, 32, device=device)
        with torch._inductor.config.patch(freezing=True):
            compiled = torch.compile(
                ours, fullgraph=True, dynamic=False, mode="reduce-overhead" if device == "cuda" else None
            )
            torch.testing.assert_close(compiled(x), loop(x), rtol=1e-2, atol=1e-2)
            row(f"`torch.compile` with freezing, ResNet-20, batch {size}", *race(loop, compiled, lambda m, x=x: m(x)))


def generated(nets, prompt, steps):
    """Greedy tokens from a hand-written loop with a cache for each model."""
    tokens, caches = [prompt], [None] * len(nets)
    for _ in range(steps):
        outputs = [net(tokens[-1], cache=cache, logits_to_keep=1) for net, cache in zip(nets, caches, strict=True)]
        caches = [output.cache for output in outputs]
        tokens.append(sum(output.logits[:, -1].softmax(-1) for output in outputs).argmax(1, keepdim=True))
    return torch.cat(tokens, 1)


def generation(device):
    table("Ensemble: generating 16 tokens after 16", "Model", "Batch", "Loop, ms", "Ours, ms", "Speed-up")
    cases = {
        "GPT-2, 2 layers of 128": (lambda: [models.small_gpt2(2, 128, 1000) for _ in range(5)], False),
        "The same, vectorized": (lambda: [models.small_gpt2(2, 128, 1000) for _ in range(5)], True),
        "Adapters on GPT-2, 6 layers of 768": (partial(models.adapted_gpt2s, 5), False),
        "Those adapters, vectorized": (partial(models.adapted_gpt2s, 5), True),
    }
    for name, (make, vectorize) in cases.items():
        loop, ours = contenders(make(), device, vectorize=vectorize)
        for size in (1, 8):
            prompt = torch.randint(1, 1000, (size, 16), device=device)
            calls = partial(generated, loop, prompt, 16), partial(ours.generate, prompt, max_new_tokens=16)
            row(name, size, *race(*calls, lambda call: call()))


def early_exit(options):
    L.seed_everything(0)
    images, labels = load("train", options.data_dir)
    model, cycles = Classifier(small_cnn()), SnapshotEnsembleCallback(5, dirpath=options.scratch)
    with torch.enable_grad():
        data = DataLoader(TensorDataset(images[:10_000], labels[:10_000]), 128, shuffle=True)
        trainer(cycles, device=options.device, max_epochs=30).fit(model, data)
    nets = [copy.deepcopy(model) for _ in cycles.snapshots]
    for net, snapshot in zip(nets, cycles.snapshots, strict=True):
        net.load_state_dict(snapshot.state_dict())
    images, labels = (tensor.to(options.device) for tensor in load("t10k", options.data_dir))

    def predict(ensemble, size=256):
        return torch.cat([ensemble(batch) for batch in images.split(size)])

    header = ["Margin", "Speed-up, batch 256", "Batch 2,048", "Same class", "Error", "NLL"]
    table("`early_exit` on Fashion-MNIST's test set", *header)
    for margin in (None, 0.95, 0.8, 0.5):
        loop, ours = contenders(nets, options.device, early_exit=margin)
        logits = predict(ours)
        same, right = ((logits.argmax(1) == classes).double().mean() for classes in (predict(loop).argmax(1), labels))
        speed_ups = [race(loop, ours, partial(predict, size=size))[2] for size in (256, 2048)]
        row(margin or "None", *speed_ups, f"{same:.2%}", f"{1 - right:.2%}", cross_entropy(logits, labels).item())


@torch.no_grad()
def run(options):
    exact(options.device)
    vectorized(options.device)
    shortcuts(options.device)
    generation(options.device)
    early_exit(options)
