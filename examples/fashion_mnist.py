"""Train a small BatchNorm CNN on Fashion-MNIST with both callbacks, and test the ensemble.

    python -m examples.fashion_mnist --data-dir /usr/share/datasets/fashion-mnist
    python -m examples.fashion_mnist --devices 2

Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando Research, 2017), under the MIT licence.
"""

import argparse
import gzip
from pathlib import Path

import lightning as L
import numpy as np
import pooch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from examples.classifier import Classifier
from lightning_snapshot import EMACallback, SnapshotEnsembleCallback, SnapshotEnsembleModule

URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
MD5 = {
    "train-images-idx3-ubyte": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte": "bb300cfdad3c16e7a12a480ee83cd310",
}


def read_idx(name: str, folder: Path | None) -> torch.Tensor:
    if folder is None:
        path = Path(pooch.retrieve(f"{URL}/{name}.gz", f"md5:{MD5[name]}", fname=f"{name}.gz"))
    else:
        path = next(folder.expanduser().glob(f"{name}*"), None)
    if path is None:
        raise SystemExit(f"{folder} has no {name} or {name}.gz. Leave out --data-dir to download the data.")
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return torch.tensor(np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape))


def load(split: str, folder: Path | None) -> tuple[torch.Tensor, torch.Tensor]:
    images = read_idx(f"{split}-images-idx3-ubyte", folder)[:, None] / 255
    return (images - 0.286) / 0.353, read_idx(f"{split}-labels-idx1-ubyte", folder).long()


def small_cnn() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(*block(1, 16), *block(16, 32), *block(32, 64), nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path, help="a folder with the four IDX files; by default, download them")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--images", type=int, default=10_000, help="how many training images to use")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--output", default="outputs", help="the folder for logs and snapshots")
    options = parser.parse_args()

    L.seed_everything(0)
    images, labels = load("train", options.data_dir)
    train_set = TensorDataset(images[: options.images], labels[: options.images])
    train = DataLoader(train_set, batch_size=128 // options.devices, shuffle=True)
    test = DataLoader(TensorDataset(*load("t10k", options.data_dir)), batch_size=500)

    model, ema, cycles = Classifier(small_cnn()), EMACallback(decay=0.995), SnapshotEnsembleCallback(n_cycles=5)
    trainer = L.Trainer(
        max_epochs=options.epochs,
        devices=options.devices,
        callbacks=[ema, cycles],
        default_root_dir=options.output,
        limit_val_batches=0,
    )
    trainer.fit(model, train)

    with ema.raw_weights():
        scores = {"last snapshot": trainer.test(model, test, verbose=False)}
    scores["average"] = trainer.test(model, test, verbose=False)
    ensemble = SnapshotEnsembleModule(model, cycles.snapshots, average="softmax")
    scores["ensemble"] = trainer.test(ensemble, test, verbose=False)
    for name, (score,) in scores.items():
        trainer.print(f"{name:14} error {score['error']:.2%}  NLL {score['nll']:.3f}")


if __name__ == "__main__":
    main()
