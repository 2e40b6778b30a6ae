"""`drive_lr=False`."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_snapshot import SnapshotEnsembleCallback
from tests.cycles.test_rewind import jumps, members
from tests.support import Net, Trace, assert_near, assert_same, fit, read


class Scheduled(Net):
    """With `lr=1` under a LambdaLR, whose peak the callback could not tell."""

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.1 / (1 + step))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.parametrize("kind", [Net, Scheduled])
def test_training_is_as_without_the_callback_and_the_snapshots_come_at_the_same_steps(kind):
    cycles, trace, alone = SnapshotEnsembleCallback(3, drive_lr=False, start_step=2), Trace(), Trace()
    fit(kind(), cycles, trace, ModelCheckpoint(".", "with-{epoch}", save_top_k=-1), epochs=3)
    fit(kind(), alone, ModelCheckpoint(".", "without-{epoch}", save_top_k=-1), epochs=3)
    assert_same([trace.states, trace.lrs], [alone.states, alone.lrs])
    assert_same(members(cycles), [alone.states[step] for step in (5, 8, 12)])
    groups = [read(f"{name}-epoch=2.ckpt")["optimizer_states"][0]["param_groups"] for name in ("with", "without")]
    assert groups[0] == groups[1]

    fit(
        kind(), resumed := SnapshotEnsembleCallback(3, drive_lr=False, start_step=2), epochs=3, path="with-epoch=1.ckpt"
    )
    assert_same(members(resumed), members(cycles))
    with pytest.raises(RuntimeError, match="LearningRateMonitor"):
        cycles.learning_rates()


def test_a_resume_keeps_the_owner_of_the_rate_and_says_so():
    fit(Net(), SnapshotEnsembleCallback(cycle_steps=4, drive_lr=False), ModelCheckpoint(".", "first"), epochs=1)
    with pytest.warns(UserWarning, match="`drive_lr` from False to True"):
        fit(Net(), SnapshotEnsembleCallback(cycle_steps=4), trace := Trace(), path="first.ckpt")
    assert trace.first_lrs == [0.1] * 4


def test_the_weights_can_be_rewound_under_the_modules_schedule():
    first, end, begun = jumps(Scheduled(), drive_lr=False)
    assert_near(begun["net.0.weight"], 0.75 * end["net.0.weight"] + 0.25 * first["net.0.weight"])


@pytest.mark.parametrize("name", ["max_lr", "min_lr", "warmup_steps"])
def test_an_argument_that_would_do_nothing_is_refused(name):
    with pytest.raises(ValueError, match=f"`{name}`.*drive_lr=False"):
        SnapshotEnsembleCallback(drive_lr=False, **{name: 0.1})
