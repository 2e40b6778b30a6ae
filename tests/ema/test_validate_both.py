"""`validate_both`: the other set's scores, with nothing else changed."""

import csv

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, MetricCollection, MinMetric
from torchmetrics.classification import MulticlassPrecision, MulticlassRecall

from lightning_snapshot import EMACallback
from tests.support import (
    Merging,
    Net,
    On,
    Trace,
    assert_near,
    assert_same,
    average_of,
    fit,
    layers,
    loaded,
    loader,
    read,
    score,
    state_of,
    steady,
    trainer,
)

SUFFIXES = frozendict(ema="_raw", raw="_ema")


def scores_by_hand(states, ends, make=layers):
    sets = {"raw": [states[end] for end in ends], "ema": [average_of(states[: end + 1], 0.7) for end in ends]}
    return {which: [score(loaded(Net(make), state)) for state in each] for which, each in sets.items()}


def columns(logger):
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    return {name: [(int(row["step"]), float(row[name])) for row in rows if row[name]] for name in rows[0]}


@pytest.mark.parametrize(("use", "make"), [("ema", layers), ("raw", layers), ("ema", Merging)])
@pytest.mark.parametrize(("interval", "ends"), [(1.0, [4, 8]), (3, [3, 7])])
def test_each_set_is_logged_at_the_same_step(use, make, interval, ends):
    logger, ema, trace = CSVLogger("."), steady(use=use, validate_both=True), Trace()
    fit(Net(make), ema, trace, logger=logger, val_check_interval=interval, num_sanity_val_steps=1)
    expected, found = scores_by_hand(trace.states, ends, make), columns(logger)
    for name, which in (("loss", use), ("loss" + SUFFIXES[use], SUFFIXES[use][1:])):
        assert_near(found[name], [(end - 1, value) for end, value in zip(ends, expected[which], strict=True)])


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 3}, {"enable_progress_bar": True}])
def test_training_the_random_stream_and_the_checkpoint_are_as_without_it(options):
    class Noisy(Net):
        def validation_step(self, batch, batch_idx):
            self.net.seen += 1
            self.log("noise", torch.rand(()), on_step=True, prog_bar=True)

        def val_dataloader(self):
            return DataLoader(loader().dataset, batch_size=8, shuffle=True)

    def run(both):
        torch.manual_seed(0)
        model, logger = Noisy(lambda: layers().append(nn.Dropout())), CSVLogger(".")
        model.net.register_buffer("seen", torch.zeros(()))
        ema, saving = steady(validate_both=both), ModelCheckpoint(str(both), "last")
        trainer(ema, saving, logger=logger, max_epochs=2, **options).fit(model)
        logged, saved = columns(logger), read(saving.best_model_path)
        progress = saved["loops"]["fit_loop"]["epoch_loop.val_loop.batch_progress"]
        return ema.raw_state_dict(), state_of(model), torch.rand(3), logged["noise_step"], progress

    assert_same(run(True), run(False))


@pytest.mark.parametrize(("monitor", "which"), [("loss", "ema"), ("loss_raw", "raw")])
@pytest.mark.parametrize("interval", [1.0, 2])
def test_checkpoints_stopping_and_plateaus_act_once_on_either_score(monitor, which, interval):
    class Plateau(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=99)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.plateau, "monitor": monitor}}

    model, trace, stopping = Plateau(), Trace(), EarlyStopping(monitor, min_delta=9, patience=3)
    saving = ModelCheckpoint(".", "{step}", monitor=monitor, save_top_k=-1)
    run = fit(model, steady(validate_both=True), trace, saving, stopping, epochs=9, val_check_interval=interval)
    ends = [4, 8, 12, 16] if interval == 1 else [2, 4, 6, 8]
    assert (run.global_step, model.plateau.last_epoch) == (ends[-1], ends[-1] // 4)
    assert_near([value.item() for value in saving.best_k_models.values()], scores_by_hand(trace.states, ends)[which])
    assert_near(
        [read(path)["state_dict"] for path in saving.best_k_models],
        [average_of(trace.states[: end + 1], 0.7) for end in ends],
    )


class Tracking(Net):
    """Keeps its best loss so far, as the Lightning-Hydra template does."""

    def __init__(self):
        super().__init__(lr=0.5)
        self.mean, self.best = MeanMetric(), MinMetric()
        self.rates = MetricCollection([MulticlassPrecision(3), MulticlassRecall(3)])

    def on_train_start(self):
        self.best.reset()

    def validation_step(self, batch):
        self.mean(cross_entropy(self(batch[0]), batch[1]))
        self.rates.update(self(batch[0]), batch[1])
        self.log("loss", self.mean)
        self.log_dict(self.rates)

    def on_validation_epoch_end(self):
        self.best(self.mean.compute())
        self.log("best", self.best.compute())
        self.log("looked up", self.trainer.callback_metrics["loss"])


@pytest.mark.parametrize("sanity", [0, 1])
def test_the_modules_metrics_see_one_set_each(sanity):
    def run(**options):
        logger = CSVLogger(".")
        fit(Tracking(), steady(**options), epochs=5, logger=logger, num_sanity_val_steps=sanity)
        return {name: values for name, values in columns(logger).items() if name not in ("step", "epoch")}

    assert_same(run(validate_both=True), run() | {f"{name}_raw": values for name, values in run(use="raw").items()})


def test_several_dataloaders_keep_their_indices():
    class Model(Net):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            super().validation_step(batch, batch_idx)

    run = trainer(steady(validate_both=True), trace := Trace(), max_epochs=1)
    run.fit(Model(), val_dataloaders=[loader(1), loader(2)])
    assert set(run.callback_metrics) == {f"{name}/dataloader_idx_{i}" for name in ("loss", "loss_raw") for i in (0, 1)}
    assert_near(run.callback_metrics["loss_raw/dataloader_idx_1"].item(), score(loaded(Net(), trace.states[-1])))


@pytest.mark.parametrize("call", range(4))
def test_a_checkpoint_from_inside_either_pass_resumes_exactly(call):
    calls = iter(range(99))
    save = On(validation_batch_end=lambda run, _: next(calls) == call and run.save_checkpoint("inside.ckpt"))
    fit(Net(), whole := steady(validate_both=True), save, trace := Trace(), val_check_interval=2)
    assert_near(read("inside.ckpt")["state_dict"], average_of(trace.states[:3], 0.7))
    fit(Net(), resumed := steady(validate_both=True), val_check_interval=2, path="inside.ckpt")
    assert_same(*([ema.raw_state_dict(), ema.averaged_state_dict()] for ema in (resumed, whole)))


def test_it_does_not_apply_outside_fit():
    run = fit(model := Net(), steady(validate_both=True))
    assert [list(scores) for scores in run.validate(model, loader(1), verbose=False)] == [["loss"]]


def test_names_that_would_clash_are_refused():
    with pytest.raises(ValueError, match=r"logs both.*'loss_raw'"):
        fit(Net(), steady(validate_both=True), On(validation_epoch_end=lambda _, model: model.log("loss_raw", 1.0)))
    with pytest.raises(ValueError, match="only one of them"):
        fit(Net(), *(EMACallback(use="raw", validate_both=True, name=name) for name in "ab"))
