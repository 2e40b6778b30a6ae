"""Learn Fashion-MNIST from a few labels, with the model's own average as a teacher on the other images.

    python -m examples.mean_teacher --data-dir /usr/share/datasets/fashion-mnist

The method is Tarvainen and Valpola's, "Mean teachers are better role models" (2017). Each seed is run twice, and
the two runs differ only in the weight of the teacher's loss.
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from torch.nn.functional import cross_entropy, mse_loss, pad
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from examples.classifier import Classifier
from examples.fashion_mnist import load, small_cnn
from lightning_snapshot import EMACallback


def shifted(images: torch.Tensor) -> torch.Tensor:
    """Each image moved by up to two pixels, and perhaps mirrored."""
    count = len(images)
    rows, columns = torch.randint(5, (2, count, 1)) + torch.arange(28)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns, columns.flip(1))
    padded = pad(images, (2, 2, 2, 2), mode="replicate")
    return padded[torch.arange(count)[:, None, None], 0, rows[:, :, None], columns[:, None]][:, None]


def degraded(images: torch.Tensor) -> torch.Tensor:
    """`shifted`, with a square blanked out."""
    rows, columns = (torch.arange(28) - torch.randint(28, (2, len(images), 1, 1))).abs() < 6
    return shifted(images).masked_fill(rows[..., None] & columns[..., None, :], 0)


class MeanTeacher(Classifier):
    def __init__(self, weight: float) -> None:
        super().__init__(small_cnn(), lr=0.05)
        self.weight = weight

    def training_step(self, batch):
        (images, labels), (unlabelled,) = batch
        teacher = EMACallback.find(self.trainer).module
        targets = teacher(shifted(unlabelled)).softmax(1)

        logits = self(degraded(torch.cat([images, unlabelled])))
        labelled, others = logits.split([len(images), len(unlabelled)])
        ramp = min(1, 3 * self.global_step / self.trainer.max_steps)  # At first the teacher knows nothing.
        return cross_entropy(labelled, labels) + ramp * self.weight * mse_loss(others.softmax(1), targets)


def batches(tensors: list[torch.Tensor], size: int, steps: int) -> DataLoader:
    data = TensorDataset(*tensors)
    return DataLoader(data, size, sampler=RandomSampler(data, num_samples=size * steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path, help="a folder with the four IDX files; by default, download them")
    parser.add_argument("--labels", type=int, default=500, help="how many training images keep their labels")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    images, labels = load("train", options.data_dir)
    test = DataLoader(TensorDataset(*load("t10k", options.data_dir)), batch_size=500)
    for seed in range(options.seeds):
        for name, weight in (("no teacher", 0), ("mean teacher", 30)):
            L.seed_everything(seed, verbose=False)
            chosen = torch.randperm(len(images))[: options.labels]
            train = [batches([images[chosen], labels[chosen]], 32, options.steps), batches([images], 96, options.steps)]
            model, ema = MeanTeacher(weight), EMACallback(decay=0.99)
            trainer = L.Trainer(
                max_steps=options.steps,
                accelerator="cpu",
                callbacks=[ema],
                limit_val_batches=0,
                logger=False,
                enable_checkpointing=False,
            )
            trainer.fit(model, train)
            (score,) = trainer.test(model, test, verbose=False)
            print(f"seed {seed}  {name:12}  error {score['error']:.2%}  NLL {score['nll']:.3f}")


if __name__ == "__main__":
    main()
