"""Every name that the package logs, on real loggers with local stores."""

import csv

import pytest
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_snapshot import DistillationCallback, EMACallback, PostHocEMACallback, SnapshotEnsembleModule
from tests.support import Net, fit, members_of, warm


def from_csv(logger):
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    return {name: [float(row[name]) for row in rows if row[name]] for name in rows[0] if name != "step"}


def from_tensorboard(logger):
    events = EventAccumulator(logger.log_dir).Reload()
    return {name: [each.value for each in events.Scalars(name)] for name in events.Tags()["scalars"]}


def from_mlflow(logger):
    client, run = logger.experiment, logger.run_id
    histories = {name: client.get_metric_history(run, name) for name in client.get_run(run).data.metrics}
    return {
        name: [each.value for each in sorted(values, key=lambda each: each.step)] for name, values in histories.items()
    }


LOGGERS = {
    "csv": (lambda: CSVLogger("logs"), from_csv),
    "tensorboard": (lambda: TensorBoardLogger("logs", default_hp_metric=False), from_tensorboard),
    "mlflow": (lambda: MLFlowLogger(tracking_uri="file:./logs"), from_mlflow),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", LOGGERS)
def test_each_logger_takes_all_names_together(kind, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    names = {"fast": "fast", "fast/er": "fast_er", "d=0.5 (old)": "d_0.5_old_"}
    averages = [EMACallback(0.5, validate_both=True), *(EMACallback(0.2, use="raw", name=name) for name in names)]
    distilling = DistillationCallback(SnapshotEnsembleModule(Net(), members_of(Net())))
    make, read = LOGGERS[kind]
    fit(
        Net(),
        *averages,
        PostHocEMACallback([0.05], save_every_n_steps=4),
        distilling,
        logger=(logger := make()),
        log_every_n_steps=1,
    )
    found = read(logger)
    assert found.keys() == {
        *("epoch", "loss", "loss_raw", "distillation_divergence", "ema_decay", "ema_decay_posthoc-0.05"),
        *(f"ema_decay_{name}" for name in names.values()),
    }
    assert found["ema_decay"] == pytest.approx([warm(0.5)(n) for n in range(1, 9)])
