"""MNIST-1D, which is generated and so needs no download, and a small network for it."""

import lightning as L
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from mnist1d.data import get_dataset_args, make_dataset
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def datasets(*sizes: int) -> list[TensorDataset]:
    """Separate sets of these sizes, of signals of shape (1, 40) in ten classes."""
    settings = get_dataset_args()
    settings.num_samples, settings.train_split = sum(sizes) + 20, 1.0  # It rounds down to whole classes.
    with isolate_rng():
        data = make_dataset(settings)
    signals, labels = torch.tensor(data["x"], dtype=torch.float32)[:, None], torch.tensor(data["y"])
    return list(map(TensorDataset, signals[: sum(sizes)].split(sizes), labels[: sum(sizes)].split(sizes), strict=True))


def conv_net(width: int = 32) -> nn.Module:
    def block(inputs: int) -> list[nn.Module]:
        return [nn.Conv1d(inputs, width, 3, stride=2, padding=1, bias=False), nn.BatchNorm1d(width), nn.ReLU()]

    return nn.Sequential(*block(1), *block(width), *block(width), nn.Flatten(), nn.Linear(5 * width, 10))


class Mnist1d(L.LightningDataModule):
    def __init__(self, samples: int = 4000, batch_size: int = 64) -> None:
        super().__init__()
        self.train, self.validation, self.test = datasets(samples, samples // 2, samples // 2)
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.validation, 500)

    def test_dataloader(self):
        return DataLoader(self.test, 500)
