"""The learning rate that the optimizer applied, and the weights that were captured."""

import math
import os
import pickle
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

from lightning_snapshot import EMACallback, SnapshotEnsembleCallback, SnapshotEnsembleModule
from tests.support import (
    Gan,
    Net,
    On,
    Stream,
    Trace,
    assert_near,
    assert_same,
    average_of,
    cosine,
    fail_at,
    loader,
    trainer,
    warm,
)


def run(cycles, *callbacks, model=None, data=None, path=None, **options):
    trace = Trace()
    trainer(trace, *callbacks, cycles, **options).fit(model or Net(), data, loader(1), ckpt_path=path)
    return trace


def assert_cycles(cycles, trace, lengths, lrs=None):
    ends = [sum(lengths[: index + 1]) for index in range(len(lengths))]
    assert trace.first_lrs == pytest.approx(lrs or cosine(lengths), rel=1e-12)
    assert [(snapshot.cycle, snapshot.step) for snapshot in cycles.snapshots] == list(enumerate(ends, 1))
    assert_same([snapshot.state_dict() for snapshot in cycles.snapshots], [trace.states[end] for end in ends])


def test_the_papers_formula_step_by_step():
    cycles = SnapshotEnsembleCallback(3)
    length = math.ceil(12 / 3)
    paper = [0.1 / 2 * (math.cos(math.pi * ((t - 1) % length) / length) + 1) for t in range(1, 13)]
    assert_cycles(cycles, run(cycles, max_epochs=3), [4, 4, 4], paper)
    assert cycles.learning_rates() == pytest.approx(paper)


@pytest.mark.parametrize(
    ("n_cycles", "options", "lengths"),
    [
        (5, {"max_epochs": 3}, [2, 2, 3, 2, 3]),
        (4, {"max_epochs": 1}, [1, 1, 1, 1]),
        (3, {"max_steps": 10}, [3, 3, 4]),
        (2, {"max_steps": 100, "max_epochs": 2}, [4, 4]),
        (2, {"max_steps": 6, "max_epochs": 9}, [3, 3]),
        (3, {"max_epochs": 4, "accumulate_grad_batches": 3}, [2, 3, 3]),
        (2, {"max_epochs": 3, "limit_train_batches": 0.75}, [4, 5]),
        (2, {"max_epochs": 2, "overfit_batches": 2}, [2, 2]),
    ],
)
@pytest.mark.filterwarnings("ignore:You requested to overfit")
def test_exactly_m_whole_cycles(n_cycles, options, lengths):
    cycles = SnapshotEnsembleCallback(n_cycles)
    assert_cycles(cycles, run(cycles, **options), lengths)


def test_accumulation_that_changes_in_mid_run():
    cycles = SnapshotEnsembleCallback(2)
    assert_cycles(cycles, run(cycles, GradientAccumulationScheduler({1: 2, 2: 4}), max_epochs=4), [4, 4])


@pytest.mark.parametrize("warmup", [2, 0.2])
def test_warm_up_and_the_range(warmup):
    cycles = SnapshotEnsembleCallback(2, max_lr=0.4, min_lr=0.01, warmup_steps=warmup)
    assert_cycles(cycles, run(cycles, max_epochs=3), [6, 6], [0.2, 0.4, *cosine([4, 6], 0.4, 0.01)])


@pytest.mark.parametrize("ema_first", [False, True])
@pytest.mark.parametrize("source", ["raw", "ema"])
def test_both_callbacks_together_in_either_order(source, ema_first):
    both, trace = [EMACallback(0.5), cycles := SnapshotEnsembleCallback(2, source=source)], Trace()
    trainer(trace, *(both if ema_first else both[::-1]), max_epochs=2).fit(Net(), val_dataloaders=loader(1))
    expected = [
        trace.states[end] if source == "raw" else average_of(trace.states[: end + 1], warm(0.5)) for end in (4, 8)
    ]
    assert trace.first_lrs == pytest.approx(cosine([4, 4]))
    assert_near([snapshot.state_dict() for snapshot in cycles.snapshots], expected)


def stream():
    return DataLoader(Stream(), batch_size=None)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({}, {"max_epochs": 1}, "4 steps.*too few for `n_cycles=5`"),
        ({"cycle_steps": 9}, {"max_epochs": 2}, "too few for `cycle_steps=9`"),
        ({"start_step": 6}, {"max_epochs": 2}, "start after 6"),
        ({"warmup_steps": 2}, {"max_epochs": 3}, "first cycle has only 2"),
        ({}, {"max_time": {"seconds": 5}}, "Give `cycle_steps`"),
        ({}, {"max_epochs": 3, "data": stream()}, "Give `cycle_steps`"),
        ({"min_lr": 0.2}, {"max_epochs": 3}, "`min_lr` must be"),
        ({"source": "ema"}, {"max_epochs": 3}, "no EMACallback"),
    ],
)
def test_an_impossible_plan_is_refused_before_the_first_step(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        run(SnapshotEnsembleCallback(**arguments), fail_at(0, "train_batch_start"), **options)
    assert not os.listdir()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_cycles", 0),
        ("cycle_steps", 2.5),
        ("max_lr", "1e-3"),
        ("min_lr", -1),
        ("dirpath", ""),
        ("keep_last", 0),
        ("source", "swa"),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        SnapshotEnsembleCallback(**{name: value})


@pytest.mark.parametrize("options", [{"max_epochs": 2, "data": stream()}, {"max_time": {"minutes": 5}}])
def test_fixed_cycles_repeat_until_training_stops(options, info):
    cycles = SnapshotEnsembleCallback(cycle_steps=3)
    stop = On(train_batch_end=lambda fit, _: setattr(fit, "should_stop", fit.global_step == 8))
    assert_cycles(cycles, run(cycles, stop, **options), [3, 3], cosine([3, 3, 3])[:8])
    assert "every 3 steps" in info.text
    assert "2 snapshots kept" in info.text


def test_early_stopping_is_warned_of_and_finished_snapshots_are_kept(info):
    cycles = SnapshotEnsembleCallback(4)
    with pytest.warns(UserWarning, match="EarlyStopping|Training ended") as caught:
        trace = run(cycles, EarlyStopping("loss", patience=1, min_delta=10), max_epochs=5)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "EarlyStopping may end" in messages
    assert "1 of 4 cycles finished and 1 snapshot kept" in messages
    assert "after steps 5, 10, 15, 20" in info.text
    assert_cycles(cycles, trace, [5], cosine([5, 5])[:8])


@pytest.mark.filterwarnings("ignore:Training ended")
def test_no_limit_is_warned_of():
    with pytest.warns(UserWarning, match="Lightning's default"):
        run(SnapshotEnsembleCallback(), On(train_batch_end=lambda fit, _: setattr(fit, "should_stop", True)))


def scheduled(make, interval="step", lr=0.1):
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": make(optimizer), "interval": interval, "monitor": "loss"}]

    return Scheduled(lr=lr)


def warm_then_cosine(optimizer):
    parts = [schedulers.LinearLR(optimizer, 0.01, total_iters=3), schedulers.CosineAnnealingLR(optimizer, 9)]
    return schedulers.SequentialLR(optimizer, parts, [3])


@pytest.mark.parametrize(
    "model",
    [
        scheduled(lambda o: schedulers.StepLR(o, 1, 0.5)),
        scheduled(lambda o: schedulers.ExponentialLR(o, 0.5), "epoch"),
        scheduled(lambda o: schedulers.ReduceLROnPlateau(o, patience=0, threshold=0.9), "epoch"),
        scheduled(lambda o: schedulers.LambdaLR(o, lambda step: min(step / 5, 1))),
        scheduled(warm_then_cosine),
        scheduled(lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=12), lr=5),
        scheduled(lambda o: schedulers.CyclicLR(o, 0.001, 0.1), lr=5),
    ],
)
def test_the_callback_overrides_any_scheduler_and_the_monitor_logs_its_rate(model):
    cycles, monitor = SnapshotEnsembleCallback(2), LearningRateMonitor("step")
    with pytest.warns(UserWarning, match="overrides the module's") as caught:
        trace = run(cycles, monitor, model=model, max_epochs=3, logger=CSVLogger("."), log_every_n_steps=1)
    assert sum("overrides" in str(warning.message) for warning in caught) == 1
    assert_cycles(cycles, trace, [6, 6])
    assert monitor.lrs["lr-SGD"] == pytest.approx(cosine([6, 6]))


def test_a_rate_set_by_hand_is_overridden():
    class ByHand(Net):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.param_groups[0]["lr"] = 7.0
            optimizer.step(closure=closure)

    cycles = SnapshotEnsembleCallback(2)
    assert_cycles(cycles, run(cycles, model=ByHand(), max_epochs=2), [4, 4])


def test_an_optimizer_that_is_used_again_keeps_its_peak():
    model = Net()
    optimizer = model.configure_optimizers()
    model.configure_optimizers = lambda: optimizer
    run(SnapshotEnsembleCallback(2), model=model, max_epochs=1)
    assert run(SnapshotEnsembleCallback(2), model=model, max_epochs=1).first_lrs == pytest.approx(cosine([2, 2]))


def test_a_scheduler_that_gives_absolute_rates_needs_max_lr():
    with pytest.raises(ValueError, match="Give SnapshotEnsembleCallback a `max_lr`"):
        run(
            SnapshotEnsembleCallback(2),
            model=scheduled(lambda o: schedulers.LambdaLR(o, lambda _: 0.01), lr=1),
            max_epochs=2,
        )


@pytest.mark.filterwarnings("ignore:.*overrides the module's")
@pytest.mark.parametrize("start", [3, 0.25])
def test_the_modules_scheduler_rules_until_the_start(start):
    cycles = SnapshotEnsembleCallback(2, start_step=start)
    trace = run(cycles, model=scheduled(lambda o: schedulers.StepLR(o, 1, 0.5)), max_epochs=3)
    assert_cycles(cycles, trace, [7, 5], [0.1, 0.05, 0.025, *cosine([4, 5])])


def test_groups_keep_their_ratio_and_a_tensor_rate_stays_that_tensor():
    rate = torch.tensor(0.05)

    class Grouped(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(
                [{"params": self.net[0].parameters()}, {"params": self.net[3].parameters(), "lr": rate}], 0.1
            )

    trace = run(SnapshotEnsembleCallback(2, max_lr=0.4, min_lr=0.04), model=Grouped(), max_epochs=2)
    assert_near(trace.lrs, [[lr, lr / 2] for lr in cosine([4, 4], 0.4, 0.04)])
    assert rate.item() == pytest.approx(cosine([4], 0.2, 0.02)[-1])


def test_a_group_added_later_peaks_at_the_rate_it_came_with():
    class Finetuned(Net):
        @property
        def backbone(self):
            return self.net[0]

        def configure_optimizers(self):
            return torch.optim.SGD(self.net[3].parameters(), 0.1)

    unfreeze = BackboneFinetuning(1, backbone_initial_lr=0.03)
    trace = run(SnapshotEnsembleCallback(2), unfreeze, model=Finetuned(), max_epochs=3)
    assert_near(trace.lrs[4:], [[lr, 0.3 * lr] for lr in cosine([6, 6])[4:]])


@pytest.mark.parametrize(
    ("options", "unwrapped", "steps"),
    [
        ({"max_epochs": 2}, False, [4, 8]),
        ({"max_epochs": 2}, True, [4, 8]),
        ({"max_steps": 16}, False, [8, 16]),
        ({"max_steps": 16, "max_epochs": 3}, False, [6, 12]),
    ],
)
def test_manual_optimization_counts_progress_toward_the_limit(options, unwrapped, steps):
    cycles, model = SnapshotEnsembleCallback(2), Gan(unwrapped=unwrapped)
    trace = run(cycles, model=model, **options)
    assert [snapshot.step for snapshot in cycles.snapshots] == steps
    assert_same([snapshot.state_dict() for snapshot in cycles.snapshots], [model.after_each[7], model.after_each[15]])
    progress = [0, 1, 3, 4] if steps == [6, 12] else range(0, steps[0], steps[0] // 4)
    expected = [cosine([steps[0]])[step] for step in progress] * 2
    assert_near([trace.first_lrs[::2], trace.first_lrs[1::2]], [expected, [2 * lr for lr in expected]])


def test_only_the_chosen_optimizer_is_driven():
    trace = run(SnapshotEnsembleCallback(2, optimizer_idx=1), model=Gan(), max_epochs=2)
    assert_near([trace.first_lrs[::2], trace.first_lrs[1::2]], [[0.1] * 8, cosine([4, 4], 0.2)])


def test_a_skipped_step_loses_no_snapshot():
    class Overflowing(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch_idx) * (math.inf if batch_idx == 3 else 1)

    cycles = SnapshotEnsembleCallback(2)
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))
    assert_cycles(cycles, run(cycles, model=Overflowing(), max_epochs=2, plugins=[plugin]), [4, 4], cosine([4])[:3] * 2)


def test_a_fast_dev_run_gives_an_ensemble_and_leaves_the_folder_free():
    cycles, model = SnapshotEnsembleCallback(5, dirpath="real", warmup_steps=100), Net()
    assert_cycles(cycles, run(cycles, model=model, fast_dev_run=True), [1])
    assert SnapshotEnsembleModule(model, cycles.snapshots).n_members == 1
    assert not os.path.exists("real")


def test_the_rate_that_the_tuner_finds_is_the_peak():
    cycles, model, trace = SnapshotEnsembleCallback(2), Net(lambda: nn.Linear(4, 3), lr=0.123), Trace()
    fit = trainer(cycles, trace, max_epochs=6)
    Tuner(fit).lr_find(model, num_training=20)
    fit.fit(model)
    assert model.lr != 0.123
    assert_cycles(cycles, trace, [12, 12], cosine([12, 12], model.lr))


@pytest.mark.filterwarnings("ignore:.*overrides the module's")
@pytest.mark.parametrize("epochs", [3, 6])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_resume_at_any_step_applies_the_same_rates_and_a_raised_limit_adds_cycles(accumulate, epochs):
    def make():
        return {"model": scheduled(lambda o: schedulers.StepLR(o, 1, 0.5)), "accumulate_grad_batches": accumulate}

    saving = ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)
    run(first := SnapshotEnsembleCallback(2, warmup_steps=1), saving, max_epochs=3, **make())
    length, count = 6 // accumulate, 2 * epochs // 3
    for step in range(1, 2 * length + 1):
        cycles = SnapshotEnsembleCallback(2, warmup_steps=1)
        trace = run(cycles, path=f"steps/step={step}.ckpt", max_epochs=epochs, **make())
        assert trace.first_lrs == pytest.approx([0.1, *cosine([length - 1] + [length] * (count - 1))][step:])
        assert [snapshot.step for snapshot in cycles.snapshots] == [length * (index + 1) for index in range(count)]
        kept = [[os.path.basename(each.path) for each in run.snapshots[: step // length]] for run in (cycles, first)]
        assert kept[0] == kept[1]
        assert_same(cycles.snapshots[1].state_dict(), first.snapshots[1].state_dict())


def test_a_checkpoint_from_between_a_step_and_its_capture_loses_no_snapshot():
    class Interrupted(Net):
        def lr_scheduler_step(self, *_):
            if self.global_step == 3:
                self.trainer.save_checkpoint("between.ckpt")

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": schedulers.StepLR(optimizer, 1), "interval": "step"}]

    warnings.filterwarnings("ignore", ".*overrides the module's")
    run(first := SnapshotEnsembleCallback(2), model=Interrupted(), max_steps=6)
    run(second := SnapshotEnsembleCallback(2), model=Interrupted(), max_steps=6, path="between.ckpt")
    assert [snapshot.step for snapshot in second.snapshots] == [3, 6]
    assert_same(second.snapshots[0].state_dict(), first.snapshots[0].state_dict())


def test_a_checkpoint_made_without_the_callback_gives_the_cycles_the_remaining_steps():
    trainer(ModelCheckpoint(".", "plain"), max_epochs=1).fit(Net())
    cycles = SnapshotEnsembleCallback(2)
    assert run(cycles, path="plain.ckpt", max_epochs=3).first_lrs == pytest.approx(cosine([4, 4]))
    assert [snapshot.step for snapshot in cycles.snapshots] == [8, 12]


def test_testing_the_best_checkpoint_does_not_shorten_the_snapshots():
    cycles = SnapshotEnsembleCallback(3)
    fit = trainer(cycles, ModelCheckpoint(monitor="step", mode="min"), max_epochs=3)
    fit.fit(Net())
    fit.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    assert "step=4" in fit.ckpt_path
    assert len(cycles.snapshots) == len(pickle.loads(pickle.dumps(cycles)).snapshots) == 3


def test_a_second_fit_goes_on_with_its_trainer_and_starts_over_with_a_new_one():
    cycles, trace, model = SnapshotEnsembleCallback(2), Trace(), Net()
    fit = trainer(cycles, trace, max_epochs=2)
    fit.fit(model)
    fit.fit_loop.max_epochs = 3
    fit.fit(model)
    assert_cycles(cycles, trace, [4, 4, 4])
    assert_cycles(cycles, run(cycles, max_epochs=1), [2, 2])
