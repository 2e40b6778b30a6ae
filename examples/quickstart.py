"""Train once with both callbacks on MNIST-1D (Greydanus and Kobak, 2024), and see what each way of averaging gains.

python -m examples.quickstart
"""

import argparse
import warnings
from pathlib import Path

import lightning as L
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader

from examples.classifier import Classifier
from examples.mnist_1d import conv_net, datasets
from lightning_snapshot import EMACallback, SnapshotEnsembleCallback, compare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=150)
    parser.add_argument("--samples", type=int, default=2000, help="how many to train on; twice as many are held out")
    parser.add_argument("--output", type=Path, default=Path("outputs"), help="the folder for snapshots and the plot")
    options = parser.parse_args()
    warnings.simplefilter("ignore", PossibleUserWarning)  # Advice on workers, which data in memory does not need.
    warnings.filterwarnings("ignore", ".*LeafSpec")  # A deprecation inside Lightning.

    train_set, held_out = datasets(options.samples, 2 * options.samples)
    L.seed_everything(0)
    model = Classifier(conv_net(64), lr=0.3)
    ema, cycles = EMACallback(decay=0.995), SnapshotEnsembleCallback(n_cycles=5, rewind=0.5)
    trainer = L.Trainer(
        max_epochs=options.epochs, devices=1, callbacks=[ema, cycles], default_root_dir=options.output, logger=False
    )
    trainer.fit(model, train := DataLoader(train_set, batch_size=64, shuffle=True))

    data = DataLoader(held_out, batch_size=500)
    result = compare(model, cycles.snapshots, data, task="multiclass", ema=ema, train_dataloader=train, progress=False)
    result.plot().savefig(plot := options.output / "comparison.png", dpi=150)
    print(f'\nOn held-out data, where "last 5" is the ensemble of all five snapshots:\n\n{result}')
    print(f"\nThe plot is in {plot}")


if __name__ == "__main__":
    main()
