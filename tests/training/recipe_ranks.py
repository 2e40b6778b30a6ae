"""Rewinding and distilling in every process of a distributed job."""

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_snapshot import DistillationCallback, EMACallback, SnapshotEnsembleCallback, SnapshotEnsembleModule
from tests.distillation.support import kl
from tests.support import average_of, batch_of, cosine, loaded, members_of, state_of, warm
from tests.training.setups import SETUPS, Split, near, parallel, run_checks


def by_hand(teachers, weight):
    """The raw weights after three rewound cycles, and their average over the last."""
    model, members = Split(), [loaded(Split(), state).requires_grad_(False) for state in teachers]
    optimizer, first, states = model.configure_optimizers(), state_of(model), []
    for step, rate in enumerate(cosine([4] * 3)):
        if step % 4 == 0:
            model.load_state_dict({key: 0.7 * value + 0.3 * first[key] for key, value in state_of(model).items()})
            states = [state_of(model)]
        x, y = batch_of(100 * (step // 4) + step % 4, 12)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        divergence = kl([member(x) for member in members], model(x)).mean()
        (weight * divergence + (1 - weight) * cross_entropy(model(x), y)).backward()
        optimizer.step()
        states.append(state_of(model))
    return [states[-1], average_of(states, warm(0.6))]


def rewinding_and_distilling(*setups, path=None):
    for index, setup in enumerate(setups):
        kind, strategy, shard = SETUPS[setup]()
        torch.manual_seed(0)
        model, teachers, weight, ema = kind(), members_of(Split()), [1, 0.5][index % 2], EMACallback(0.6, shard=shard)
        ensemble = SnapshotEnsembleModule(model if weight == 1 else Split(), teachers, average="softmax")
        callbacks = [SnapshotEnsembleCallback(3, rewind=0.3), DistillationCallback(ensemble, weight=weight), ema]
        saving = ModelCheckpoint(f"recipe-{setup}", "{epoch}", save_top_k=-1, enable_version_counter=False)
        fit = parallel(*callbacks, saving, strategy=strategy, max_epochs=3)
        fit.fit(model, ckpt_path=path and f"recipe-{setup}/{path}")
        near([ema.raw_state_dict(), ema.averaged_state_dict()], by_hand(teachers, weight))


def resumed(*setups):
    rewinding_and_distilling(*setups, path="epoch=0.ckpt")


class WithAnOwnWeight(Split):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.scale


def ddp_does_not_wait_for_a_weight_that_only_the_ignored_loss_uses():
    for strategy in ("ddp", "ddp_find_unused_parameters_true"):
        model, teachers = WithAnOwnWeight(), members_of(Split())
        callback = DistillationCallback(SnapshotEnsembleModule(Split(), teachers, average="softmax"))
        parallel(SnapshotEnsembleCallback(3, rewind=0.3), callback, strategy=strategy, max_epochs=3).fit(model)
        near(state_of(model), by_hand(teachers, 1)[0] | {"scale": torch.ones(1)})


def spawned():
    model, teachers, cycles = Split(), members_of(Split()), SnapshotEnsembleCallback(3, rewind=0.3)
    callback = DistillationCallback(SnapshotEnsembleModule(model, teachers, average="softmax"))
    parallel(cycles, callback, strategy="ddp_spawn", max_epochs=3).fit(model)
    near([state_of(model), cycles.state_dict()["rewind"]["values"]], [by_hand(teachers, 1)[0], state_of(Split())])


if __name__ == "__main__":
    run_checks(globals())
