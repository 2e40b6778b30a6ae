"""`compare` by the module's own validation."""

import math
import os

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.nn.functional import cross_entropy
from torchmetrics import MinMetric

from lightning_snapshot import SnapshotEnsembleCallback, compare, recalibrate_batchnorm, soup
from tests.ensemble.test_members import adapter
from tests.support import (
    Net,
    NetCode,
    assert_near,
    assert_same,
    layers,
    loaded,
    loader,
    log_mean_softmax,
    members_of,
    one_by_one,
    state_of,
    steady,
    trainer,
)

X, Y = loader().dataset.tensors


class Data(L.LightningDataModule):
    def val_dataloader(self):
        return loader()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {"features": 2 * batch[0], "answer": batch[1]}


class Unusual(Net):
    """Has batches of its own kind, a metric that remembers, a noisy score, and hooks that write."""

    def __init__(self):
        super().__init__()
        self.lowest, self.runs = MinMetric(), []

    def validation_step(self, batch):
        self.log("loss", loss := cross_entropy(self(batch["features"]), batch["answer"]), batch_size=8)
        self.lowest(loss)

    def on_validation_epoch_end(self):
        self.log_dict({"lowest": self.lowest.compute(), "<noise>": torch.rand(())})
        self.logger.experiment.log_metrics({"lowest": 0})
        self.runs.append(self.trainer.default_root_dir)


def compared(model, states, *data, **options):
    return compare(model, states, *data, **{"monitor": "loss", "progress": False} | options)


def test_each_row_is_what_the_module_logs_and_the_model_is_left_alone():
    model, data, (*states, ema) = Unusual(), Data(), members_of(Net(), 4)
    before, stream = state_of(model), torch.get_rng_state()
    result = compared(model, states, datamodule=data, average="softmax", ema=ema, train_dataloader=loader(2))
    assert list(result.rows) == ["snapshot 1", "snapshot 2", "snapshot 3", "last 2", "last 3", "soup", "ema"]
    assert_same([state_of(model), torch.get_rng_state()], [before, stream])
    assert (model.runs, model.lowest.update_called, model._trainer, data.trainer, os.listdir()) == (
        [],
        False,
        None,
        None,
        [],
    )

    souped = loaded(Net(), soup(states))
    recalibrate_batchnorm(souped, [(2 * x, y) for x, y in loader(2)])
    for name, members in {
        "snapshot 1": states[:1],
        "last 2": states[1:],
        "soup": [state_of(souped)],
        "ema": [ema],
    }.items():
        logits = log_mean_softmax(one_by_one(Net, members, lambda member: member(2 * X)))
        losses = cross_entropy(logits, Y, reduction="none").view(4, 8).mean(1)
        expected = {"loss": losses.mean().item(), "lowest": losses.min().item(), "cost": len(members)}
        assert result.rows[name] == pytest.approx(expected | {"<noise>": result.rows["soup"]["<noise>"]}, rel=1e-5)
        assert_near(result.build(name)(2 * X), logits, 1e-5)
    assert result.winner == min(result.rows, key=lambda name: result.rows[name]["loss"])
    assert result.differences["ema"]["loss"].value == result.rows["ema"]["loss"] - result.rows["snapshot 3"]["loss"]
    assert f"{result.winner} *" in str(result)
    assert "&lt;noise&gt;" in result._repr_html_()
    assert list(result.plot().axes[0].lines[0].get_ydata()) == [
        result.rows[n]["loss"] for n in ("snapshot 3", "last 2", "last 3")
    ]


def test_the_users_trainer_gives_its_settings_and_is_left_alone():
    model, ema, cycles = Net(), steady(), SnapshotEnsembleCallback(2)
    model.configure_callbacks = lambda: [ema, cycles]
    run = trainer(
        ModelCheckpoint(monitor="loss"),
        logger=CSVLogger("."),
        max_epochs=2,
        precision="bf16-mixed",
        limit_val_batches=2,
    )
    run.fit(model, val_dataloaders=loader())

    def footprint():
        files = {
            os.path.join(top, name): os.stat(os.path.join(top, name)).st_mtime_ns
            for top, _, names in os.walk(".")
            for name in names
        }
        return files, dict(run.callback_metrics), list(run.callbacks), run.lightning_module, model.trainer

    before = footprint()
    result = compared(model, cycles.snapshots, loader(), ema=ema, trainer=run)
    assert footprint() == before
    assert result.rows["ema"]["loss"] == run.callback_metrics["loss"].item()
    first = loaded(Net(), cycles.snapshots[0].state_dict())
    (own,) = trainer(precision="bf16-mixed", limit_val_batches=2).validate(first, loader(), verbose=False)
    assert result.rows["snapshot 1"]["loss"] == own["loss"]


class Rebuilding(NetCode, pytorch_lightning.LightningModule):
    def setup(self, stage):
        self.net = layers()

    def val_dataloader(self):
        return loader()


def test_a_module_of_the_other_namespace_that_has_its_own_data_and_rebuilds_its_layers():
    states = members_of(Net())
    assert compared(Rebuilding(), states).rows == compared(Net(), states, loader()).rows


class Scripted(Net):
    def validation_step(self, batch):
        self.log("loss", self.net[3].bias[0].log(), batch_size=1)


@pytest.mark.parametrize(("mode", "winner"), [("min", "snapshot 1"), ("max", "snapshot 2")])
def test_a_nan_never_wins(mode, winner):
    states = members_of(Net())
    for state, value in zip(states, (1, 20, -3), strict=True):
        state["net.3.bias"][0] = value
    result = compared(Scripted(), states, loader(1), mode=mode, ensembles=False)
    assert (math.isnan(result.rows["snapshot 3"]["loss"]), result.winner) == (True, winner)
    assert_same(result.state_dict(), states[int(winner[-1]) - 1])
    with pytest.raises(RuntimeError, match=r'(?s)`target="net"`.*`ensembles=False`'):
        compared(Scripted(), states, loader(1))


@pytest.mark.parametrize("options", [{}, {"monitor": None, "task": "multiclass"}], ids=["monitor", "task"])
def test_a_single_model_ships_in_one_line_with_its_frozen_base(options):
    cycles = SnapshotEnsembleCallback(3, save_frozen=False)
    trainer(cycles, max_epochs=3).fit(model := Net(adapter))
    result = compared(model, cycles.snapshots, loader(), **options)
    figure = "nll" if options else "loss"
    for name in (None, "soup", "snapshot 1"):
        shipped = Net(adapter)
        torch.nn.init.zeros_(shipped.net[0].weight)
        shipped.load_state_dict(result.state_dict(name))
        singles = [row[figure] for each, row in result.rows.items() if row["cost"] == 1 and each != "greedy"]
        expected = (
            result.rows[name or result.winner][figure]
            if name or result.rows[result.winner]["cost"] == 1
            else min(singles)
        )
        assert cross_entropy(shipped.eval()(X), Y).item() == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match=r"'last 2' is an ensemble.*save"):
        result.state_dict("last 2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "val_loss"}, "`monitor` must be a name that the validation logs.*'loss'"),
        ({"monitor": None}, "either `monitor`"),
        ({"task": "multiclass"}, "either `monitor`"),
        ({"mode": "lowest"}, "`mode` must be"),
        ({"unpack": tuple}, "`unpack` has no effect with `monitor`"),
        ({"monitor": None, "task": "multiclass", "average": "median"}, "`average` has no effect with `task`"),
        ({"datamodule": Data()}, "either `dataloader` or `datamodule`"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        compared(Net(), members_of(Net()), loader(), **options)


def test_a_long_comparison_shows_progress(capsys):
    compared(Net(), members_of(Net()), loader(), progress=True)
    assert "Comparing" in capsys.readouterr().err
