"""Train once with both callbacks on MNIST-1D (Greydanus and Kobak, 2024), and see what each way of averaging gains.

python -m examples.quickstart
"""

import argparse
import logging
import warnings
from pathlib import Path

import lightning as L
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader

from examples.classifier import Classifier
from examples.mnist_1d import conv_net, datasets
from lightning_snapshot import EMACallback, SnapshotEnsembleCallback, SnapshotEnsembleModule, plot_learning_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=150)
    parser.add_argument("--samples", type=int, default=2000, help="how many to train on; twice as many are tested")
    parser.add_argument("--output", type=Path, default=Path("outputs"), help="the folder for snapshots and the plot")
    options = parser.parse_args()
    warnings.simplefilter("ignore", PossibleUserWarning)  # Advice on workers, which data in memory does not need.
    warnings.filterwarnings("ignore", ".*LeafSpec")  # A deprecation inside Lightning.

    train_set, test_set = datasets(options.samples, 2 * options.samples)
    L.seed_everything(0)
    model = Classifier(conv_net(64), lr=0.3)
    ema, cycles = EMACallback(decay=0.995), SnapshotEnsembleCallback(n_cycles=5)
    trainer = L.Trainer(
        max_epochs=options.epochs, devices=1, callbacks=[ema, cycles], default_root_dir=options.output, logger=False
    )
    trainer.fit(model, DataLoader(train_set, batch_size=64, shuffle=True))

    logging.disable(logging.INFO)
    tester = L.Trainer(devices=1, logger=False, enable_progress_bar=False)

    def report(name: str, module: L.LightningModule) -> None:
        (score,) = tester.test(module, DataLoader(test_set, batch_size=500), verbose=False)
        print(f"{name:12} {score['error']:10.2%} {score['nll']:9.3f}")

    print(f"\n{'':12} {'test error':>10} {'test NLL':>9}")
    with ema.raw_weights():
        report("raw weights", model)
    report("average", model)
    for snapshot in cycles.snapshots:
        report(f"snapshot {snapshot.cycle}", SnapshotEnsembleModule(model, [snapshot]))
    report("ensemble", SnapshotEnsembleModule(model, cycles.snapshots, average="softmax"))

    plot_learning_rate(cycles).savefig(options.output / "learning_rate.png", dpi=150)
    print(f"\nThe learning rate is drawn in {options.output / 'learning_rate.png'}")


if __name__ == "__main__":
    main()
