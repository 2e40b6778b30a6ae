"""`compare`: its memory at the usual size and at ten times that, and its time beside validations run by hand."""

import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import lightning as L
import torch
from torch.utils.data import DataLoader

from benchmarks import models
from benchmarks.timing import interleaved, quiet, row, seconds, table, trainer
from lightning_snapshot import SnapshotEnsembleModule, compare, soup


def cost_of_a_language_model(sequences):
    """The seconds, and the MiB by which the process's peak grows, for three snapshots of a 50,257-token model."""
    quiet()
    nets = [models.small_gpt2(1, 64, 50_257) for _ in range(3)]
    batches = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50_257, (sequences, 64)).split(2)]
    run = partial(compare, nets[0], [net.state_dict() for net in nets], task="multiclass", class_dim=-1, progress=False)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds(partial(run, batches)), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


class Validating(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = models.cifar_resnet(20)

    def forward(self, x):
        return self.net(x)

    def validation_step(self, batch):
        self.log("size", self(batch).square().mean())


def by_hand(model, states, data, device):
    validator = trainer(device=device)
    for state in (*states, soup(states)):
        model.load_state_dict(state)
        validator.validate(model, data, verbose=False)
    for count in range(2, len(states) + 1):
        validator.validate(SnapshotEnsembleModule(model, states, last=count), data, verbose=False)


def run(options):
    table("`compare` by `task`, on a language model", "Sequences", "All logits, MiB", "Seconds", "Peak memory, MiB")
    for sequences in (20, 200):
        with ProcessPoolExecutor(1) as process:
            cost = process.submit(cost_of_a_language_model, sequences).result()
        row(sequences, 4 * sequences * 64 * 50_257 * 4 // 2**20, *cost)

    table("`compare` by `monitor`: seconds", "Images", "By hand", "Ours", "Ours / by hand")
    model, states = Validating(), [Validating().state_dict() for _ in range(3)]
    for images in (128, 1280):
        data = DataLoader(torch.randn(images, 3, 32, 32), batch_size=64)
        calls = {
            "by hand": partial(by_hand, model, states, data, options.device),
            "ours": partial(compare, model, states, data, monitor="size", device=options.device, progress=False),
        }
        theirs, ours = interleaved(
            {name: lambda call=call: [seconds(call)] for name, call in calls.items()}, 3
        ).values()
        row(images, theirs, ours, ours / theirs)
