"""The default peak, and what a resume may change."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import lr_scheduler as schedulers

from lightning_snapshot import SnapshotEnsembleCallback
from tests.support import Net, Trace, assert_near, cosine, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*overrides the module's")


class Told:
    """A scheduler that is told the epoch, as timm's are."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, epoch):
        for group in self.optimizer.param_groups:
            group["lr"] = 0.01 * (1 + epoch)

    state_dict, load_state_dict = dict, print


class Scheduled(Net):
    def __init__(self, make, **config):
        super().__init__()
        self.make, self.config = make, config

    def rise(self, step):
        return 1 + 3 * step if step < 3 else 10 * 0.9 ** (step - 3)

    def configure_optimizers(self):
        groups = [{"params": self.net[0].parameters()}, {"params": self.net[3].parameters(), "lr": 0.002}]
        optimizer = torch.optim.SGD(groups, 0.01)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.make(self, optimizer), **self.config}}

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(self.current_epoch + 1) if isinstance(scheduler, Told) else scheduler.step()


SCHEDULES = {
    "method": lambda self, optimizer: schedulers.LambdaLR(optimizer, self.rise),
    "for each group": lambda self, optimizer: schedulers.LambdaLR(optimizer, [self.rise, lambda step: 0.5]),
    "still rising": lambda _, optimizer: schedulers.ExponentialLR(optimizer, 1.1),
    "warm-up": lambda _, optimizer: schedulers.LinearLR(optimizer, 0.01, total_iters=100),
    "in sequence": lambda self, optimizer: schedulers.SequentialLR(
        optimizer, [schedulers.ConstantLR(optimizer, 0.5, 1), schedulers.LambdaLR(optimizer, self.rise)], [1]
    ),
    "told": lambda _, optimizer: Told(optimizer),
}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(
    "config", [{"interval": "step"}, {"interval": "epoch"}, {"interval": "step", "frequency": 2}], ids=str
)
def test_the_peak_is_the_highest_rate_of_the_modules_own_run(name, config):
    if name == "told":
        config = {"interval": "epoch"}
    trainer(own := Trace(), max_epochs=3).fit(Scheduled(SCHEDULES[name], **config))
    peaks = [max(first, *rates) for first, rates in zip((0.01, 0.002), zip(*own.lrs, strict=True), strict=True)]
    trainer(SnapshotEnsembleCallback(2, start_step=4), trace := Trace(), max_epochs=3).fit(
        Scheduled(SCHEDULES[name], **config)
    )
    assert_near(trace.lrs, own.lrs[:4] + [[peak * share for peak in peaks] for share in cosine([4, 4], 1)], 1e-9)


def resumed(first, second, **options):
    trainer(SnapshotEnsembleCallback(**first), ModelCheckpoint(".", "{epoch}", save_top_k=-1), max_epochs=4).fit(Net())
    cycles, trace = SnapshotEnsembleCallback(**second), Trace()
    trainer(cycles, trace, max_epochs=4, **options).fit(Net(), ckpt_path="epoch=1.ckpt")
    return cycles, trace.first_lrs


@pytest.mark.parametrize(
    ("first", "second"),
    [({"max_lr": 0.3}, {"max_lr": 0.02}), ({}, {"max_lr": 0.02, "min_lr": 0.01}), ({"max_lr": 0.3, "min_lr": 0.2}, {})],
)
def test_a_range_that_is_changed_on_a_resume_applies(first, second):
    cycles, rates = resumed({"n_cycles": 4} | first, {"n_cycles": 4} | second)
    before, after = (cosine([4, 4], each.get("max_lr", 0.1), each.get("min_lr", 0)) for each in (first, second))
    assert_near([rates, cycles.learning_rates()], [after, before + after], 1e-9)


@pytest.mark.parametrize("change", [{"n_cycles": 2}, {"cycle_steps": 3}, {"start_step": 9}, {"warmup_steps": 1}])
def test_a_change_that_cannot_apply_is_reported(change):
    with pytest.warns(UserWarning, match=f"keeps the cycles.*`{next(iter(change))}` from"):
        assert_near(resumed({"n_cycles": 4}, {"n_cycles": 4} | change)[1], cosine([4, 4]), 1e-9)
