"""Every callback, set up from a YAML file.

python -m examples.lightning_cli fit --config examples/lightning_cli.yaml
"""

from lightning.pytorch.cli import LightningCLI

from examples.classifier import Classifier
from examples.mnist_1d import Mnist1d, conv_net


class ConvClassifier(Classifier):
    def __init__(self, width: int = 32, lr: float = 0.1) -> None:
        super().__init__(conv_net(width), lr)
        self.save_hyperparameters()


if __name__ == "__main__":
    LightningCLI(ConvClassifier, Mnist1d)
