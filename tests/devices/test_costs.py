"""How often the host waits for the device, and how much of its memory is used."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_snapshot import (
    DistillationCallback,
    EMACallback,
    PostHocEMACallback,
    SnapshotEnsembleCallback,
    SnapshotEnsembleModule,
)
from tests.devices.support import X, peak_copies, waits, wide
from tests.devices.test_training import FusedSgd, Overflowing
from tests.distillation.support import Student
from tests.distillation.test_gradients import Heads
from tests.distillation.test_sequences import LABELS, REAL, TOKENS, Tagger, by_key
from tests.support import Net, On, layers, members_of


def resident(device, batch, count):
    """Batches that are on the device already."""
    batch = {key: value.to(device.main) for key, value in batch.items()}
    return torch.utils.data.DataLoader([batch] * count, None)


def forward(model, batch):
    return model(batch["x"])[0].square().mean()


def distilling(net, batch, step=forward, **options):
    model = Student(net, step)
    return model, batch, [DistillationCallback(SnapshotEnsembleModule(model, members_of(model), **options))]


def with_a_teacher():
    ema = EMACallback()
    return Student(layers(), lambda model, batch: (model(batch["x"]) - ema.module(batch["x"])).sum()), {"x": X}, [ema]


def plain(*callbacks):
    return Student(layers(), forward), {"x": X}, callbacks


STEPS = {
    "average": lambda: plain(EMACallback(), EMACallback(start_step=10**6, use="raw", name="late")),
    "teacher": with_a_teacher,
    "cycles": lambda: plain(SnapshotEnsembleCallback(2, max_lr=0.001, rewind=0.5), EMACallback()),
    "post-hoc": lambda: plain(PostHocEMACallback(save_every_n_steps=100)),
    "distillation": lambda: distilling(layers(), {"x": X}, average="softmax"),
    "a Gaussian's distillation": lambda: distilling(Heads(lambda a, b: (a, b.exp())), {"x": X}, average="gaussian"),
    "padding by a mask": lambda: distilling(Tagger(), {"input_ids": TOKENS, "attention_mask": REAL}, by_key),
    "padding by labels": lambda: distilling(
        Tagger(), {"input_ids": TOKENS, "labels": LABELS}, by_key, average="softmax", class_dim=-1
    ),
}


@pytest.mark.filterwarnings("ignore:.*made no update")
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_a_training_step_never_waits(device, name, fused):
    def count(steps):
        model, batch, callbacks = STEPS[name]()
        if fused:
            model.configure_optimizers = lambda: FusedSgd(model.parameters(), 0.001)
        run = device.trainer(*callbacks, max_steps=steps, plugins=[Overflowing(lambda n: n == 2)] * fused)
        data = resident(device, batch, steps)
        return waits(device, lambda: run.fit(model, data))

    count(8)
    assert count(16) == count(8)


class Validating(Student):
    def validation_step(self, batch):
        self(batch["x"])


class WithAHook(Validating):
    def on_validation_epoch_end(self):
        pass


@pytest.mark.parametrize("kind", [Validating, WithAHook])
@pytest.mark.parametrize("options", [{}, {"validate_both": True}, {"buffers": "copy"}])
def test_a_validation_waits_as_often_for_many_tensors_as_for_few(device, kind, options):
    def count(depth, validations):
        model = kind(
            nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(4, 4), nn.BatchNorm1d(4)))), forward
        )
        run = device.trainer(EMACallback(**options), max_epochs=1, val_check_interval=4 // validations)
        data = [resident(device, {"x": X}, batches) for batches in (4, 1)]
        return waits(device, lambda: run.fit(model, *data))

    count(1, 1)
    assert count(10, 2) - count(10, 1) == count(1, 2) - count(1, 1) < 10


def test_an_ensembles_call_never_waits(device):
    ensemble = SnapshotEnsembleModule(Net(), members_of(Net()), average="softmax").to(device.main)
    ensemble(x := X.to(device.main))
    assert waits(device, lambda: ensemble(x)) == 0


@pytest.mark.parametrize(
    ("callbacks", "copies"),
    [
        (lambda: [EMACallback(device="cpu")], 0),
        (lambda: [EMACallback()], 2),
        (lambda: [SnapshotEnsembleCallback(2, rewind=0.5)], 0),
        (lambda: [PostHocEMACallback(save_every_n_steps=1)], 2),
        (lambda: [PostHocEMACallback(save_every_n_steps=1, device="cpu")], 0),
    ],
    ids=["average on the host", "average", "cycles", "post-hoc", "post-hoc on the host"],
)
def test_training_and_saving_take_no_more_memory_than_documented(device, callbacks, copies):
    def peak(*callbacks):
        free = On(train_batch_end=lambda run, _: run.optimizers[0].zero_grad())
        run = device.trainer(*callbacks, free, ModelCheckpoint(every_n_train_steps=1), max_steps=2)
        return peak_copies(device, lambda: run.fit(Net(wide, lr=1e-4)))

    assert copies / 2 - 0.1 < peak(*callbacks()) - peak() < copies + 0.3


def test_offloading_peaks_at_about_one_member(device):
    ensemble = SnapshotEnsembleModule(wide(), members_of(wide(), 4, 0.01), offload=True).to(device.main)
    ensemble(x := X.to(device.main))
    assert 0.9 < peak_copies(device, lambda: ensemble(x)) < 1.3
