"""Each feature on models that no profile has seen, as a multiple of the speed of its best peer."""

from functools import partial

import torch
import torchvision

from benchmarks import ema, ensemble, snapshots, teaching
from benchmarks.timing import row, table
from lightning_snapshot import EMACallback


def densenet(blocks):
    return torchvision.models.DenseNet(4, (blocks,) * 3, 8, 2, num_classes=10)


def vit(layers, width):
    return torchvision.models.VisionTransformer(32, 8, layers, width // 64, width, 4 * width, num_classes=10)


CASES = {
    "Thin DenseNet, 24 blocks": partial(densenet, 8),
    "Thin DenseNet, 180 blocks": partial(densenet, 60),
    "ViT, 4 layers of 128": partial(vit, 4, 128),
    "ViT, 8 layers of 512": partial(vit, 8, 512),
}


def speed_ups(make, options):
    device = options.device
    peers = {name: partial(ema.Updating, peer) for name, peer in ema.PEERS.items()}
    ours, *theirs = ema.added_ms(make(), {"ours": EMACallback} | peers, 15, 3, device=device).values()
    yield min(theirs) / ours
    ours, _, lightnings = ema.validation_ms(make(), device)
    yield lightnings / ours
    ours, plain, _ = snapshots.waiting_ms(make(), options)
    yield plain / ours
    x, nets = torch.randn(2, 3, 32, 32, device=device), [make() for _ in range(5)]
    for vectorize in (False, True):
        with torch.no_grad():
            speed_up = ensemble.race(*ensemble.contenders(nets, device, vectorize=vectorize), lambda model: model(x))[2]
        yield speed_up
    for measure in (teaching.with_an_average, teaching.distilling):
        yield measure(make, x, 3, device)[2]


def run(options):
    features = ["EMA step", "Validation", "Snapshot", "Ensemble", "Vectorized", "Teacher", "Distillation"]
    table("Models that were not tuned on: speed as a multiple of the best peer's", "Model", "Tensors", *features)
    for name, make in CASES.items():
        row(name, len(make().state_dict()), *speed_ups(make, options))
