"""The comparison of Huang et al. 2017 at a small size: ways to spend the same steps on Fashion-MNIST.

Every arm gets the same grid of peak learning rates and the same seeds. Its rate is chosen by the mean
error on 10,000 held-out training images; the test set is only reported. Finished runs are kept in
--output, so the command can be stopped and run again.
"""

import argparse
import contextlib
import json
import logging
import statistics
import tempfile
import warnings
from pathlib import Path

import lightning as L
import torch
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from examples.classifier import Classifier
from examples.fashion_mnist import load, small_cnn
from lightning_snapshot import EMACallback, SnapshotEnsembleCallback, SnapshotEnsembleModule

MEMBERS, DECAY, BATCH = 5, 0.995, 128
RATES = (0.02, 0.06, 0.2, 0.6)
SINGLE_MODELS = ("step decay", "one cosine")
SCHEDULES = {
    "step decay": lambda optimizer, steps: lr_scheduler.MultiStepLR(optimizer, [steps // 2, 3 * steps // 4]),
    "one cosine": lambda optimizer, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps),
    "constant LR": lambda optimizer, steps: lr_scheduler.ConstantLR(optimizer, factor=1.0),
}


class Scheduled(Classifier):
    schedule = None

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if self.schedule is None:
            return optimizer
        scheduler = SCHEDULES[self.schedule](optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class EvenlySpaced(L.Callback):
    """Collects the raw weights and their average at the end of each fifth of the run."""

    def __init__(self, ema):
        self.ema, self.raw, self.averaged = ema, [], []

    def on_train_epoch_end(self, trainer, pl_module):
        if (trainer.current_epoch + 1) % max(trainer.max_epochs // MEMBERS, 1) == 0:
            self.raw.append(self.ema.raw_state_dict())
            self.averaged.append(self.ema.averaged_state_dict())


def fit(loader, lr, epochs, schedule=None, callbacks=()):
    model, ema = Scheduled(small_cnn(), lr), EMACallback(DECAY, use="raw")
    model.schedule, states = schedule, EvenlySpaced(ema)
    L.Trainer(max_epochs=epochs, devices=1, callbacks=[ema, states, *callbacks], barebones=True).fit(model, loader)
    return model, states


def ensemble_of(model, states):
    return SnapshotEnsembleModule(model, states, average="softmax")


def scheduled(name):
    def run(loader, lr, epochs):
        model, states = fit(loader, lr, epochs, name)
        arms = {f"{name} + EMA": ensemble_of(model, states.averaged[-1:])}
        if name in SINGLE_MODELS:
            arms[name] = model.eval()
        if name == "step decay":
            arms["snapshots without cycles"] = ensemble_of(model, states.raw)
        return arms

    return run


def independent(loader, lr, epochs):
    models = [fit(loader, lr, epochs // MEMBERS, "one cosine")[0] for _ in range(MEMBERS)]
    return {"independent short runs": ensemble_of(models[0], [model.state_dict() for model in models])}


def cyclic(loader, lr, epochs):
    with tempfile.TemporaryDirectory() as folder:
        cycles = SnapshotEnsembleCallback(MEMBERS, dirpath=folder)
        model, states = fit(loader, lr, epochs, callbacks=[cycles])
        return {
            "snapshot ensemble": ensemble_of(model, cycles.snapshots),
            "its last snapshot": model.eval(),
            "snapshots of the EMA": ensemble_of(model, states.averaged),  # What source="ema" captures.
        }


def with_torchensemble(loader, lr, epochs):
    from torchensemble import SnapshotEnsembleClassifier

    peer = SnapshotEnsembleClassifier(estimator=small_cnn(), n_estimators=MEMBERS, cuda=False)
    peer.set_optimizer("SGD", lr=lr, momentum=0.9, weight_decay=5e-4)
    with contextlib.redirect_stdout(None):
        peer.fit(loader, epochs=epochs, log_interval=10**9, save_model=False)
    peer.eval()
    return {"torchensemble": lambda x: peer(x).clamp(min=1e-30).log()}


RUNS = {name: scheduled(name) for name in SCHEDULES} | {
    "independent": independent,
    "cyclic": cyclic,
    "torchensemble": with_torchensemble,
}


@torch.no_grad()
def score(predict, images, labels):
    logits = torch.cat([predict(batch) for batch in images.split(250)])
    return {"error": (logits.argmax(1) != labels).float().mean().item(), "nll": cross_entropy(logits, labels).item()}


def report(results):
    def column(arm, lr, split, figure):
        return [row[split][figure] for row in results if (row["arm"], row["lr"]) == (arm, lr)]

    def line(arm, lr, note=""):
        errors, nlls = column(arm, lr, "test", "error"), column(arm, lr, "test", "nll")
        error = f"{100 * statistics.mean(errors):.2f} ± {100 * statistics.stdev(errors):.2f}"
        print(f"| {arm}{note} | {lr} | {error} | {statistics.mean(nlls):.3f} ± {statistics.stdev(nlls):.3f} |")

    print("| Arm | Peak LR | Test error, % | Test NLL |\n|---|---|---|---|")
    for arm in dict.fromkeys(row["arm"] for row in results):
        ranked = sorted(RATES, key=lambda lr: statistics.mean(column(arm, lr, "validation", "error")))
        line(arm, ranked[0])
        if arm == "snapshot ensemble":
            line(arm, ranked[1], ", second-best LR")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="a folder with the four IDX files; by default, download them")
    parser.add_argument("--output", type=Path, default=Path("outputs/paper"))
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 100), metavar="N")
    parser.add_argument("--epochs", type=int, default=30, choices=range(5, 1000, 5), metavar="5N")
    parser.add_argument("--images", type=int, default=10_000, choices=range(1, 50_001), metavar="N")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")

    images, labels = load("train", options.data_dir)
    splits = {"validation": (images[50_000:], labels[50_000:]), "test": load("t10k", options.data_dir)}
    loader = DataLoader(TensorDataset(images[: options.images], labels[: options.images]), BATCH, shuffle=True)
    options.output.mkdir(parents=True, exist_ok=True)
    results = []
    for seed in range(options.seeds):
        for lr in RATES:
            for name, run in RUNS.items():
                file = options.output / f"{name}-{options.images}x{options.epochs}-lr{lr}-seed{seed}.json"
                if not file.exists():
                    print(f"Training {file.stem}", flush=True)
                    L.seed_everything(seed, verbose=False)
                    rows = [
                        {"arm": arm, "lr": lr} | {split: score(predict, *data) for split, data in splits.items()}
                        for arm, predict in run(loader, lr, options.epochs).items()
                    ]
                    file.write_text(json.dumps(rows))
                results += json.loads(file.read_text())
    report(results)


if __name__ == "__main__":
    main()
