"""An ordinary LightningModule, which knows nothing of averaging or snapshots."""

import lightning as L
import torch
from torch.nn.functional import cross_entropy


class Classifier(L.LightningModule):
    def __init__(self, net: torch.nn.Module, lr: float = 0.1) -> None:
        super().__init__()
        self.net, self.lr = net, lr

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        x, y = batch
        return cross_entropy(self(x), y)

    def test_step(self, batch):
        x, y = batch
        logits = self(x)
        error = (logits.argmax(1) != y).float().mean()
        self.log_dict({"error": error, "nll": cross_entropy(logits, y)}, sync_dist=True)

    validation_step = test_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9, weight_decay=5e-4)
