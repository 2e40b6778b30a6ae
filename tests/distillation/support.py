"""One step's gradient from a real Trainer, beside that of a loss written by hand."""

import copy

import lightning as L
import torch

from lightning_snapshot import DistillationCallback, SnapshotEnsembleModule
from tests.support import On, assert_near, members_of, trainer


class Student(L.LightningModule):
    """Its loss is `step(self, batch)`."""

    def __init__(self, net, step):
        super().__init__()
        self.net, self.step = net, step

    def forward(self, *args, **kwargs):
        return self.net(*args, **kwargs)

    def training_step(self, batch):
        return self.step(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def teachers(model, count=3):
    """Other weights for the model, and a copy of it with each."""
    states, members = members_of(model, count, 0.2), []
    for state in states:
        members.append(copy.deepcopy(model).eval().requires_grad_(False))
        members[-1].load_state_dict(state)
    return states, members


def gradients_of(model):
    return {name: torch.zeros_like(p) if p.grad is None else p.grad.clone() for name, p in model.named_parameters()}


def gradients(student, batches, callback, **options):
    """Those of the last step."""
    seen = []
    look = On(before_optimizer_step=lambda _, model: seen.append(gradients_of(model)))
    trainer(callback, look, max_epochs=1, **options).fit(student, (batch for batch in batches))
    return seen[-1]


def expected_gradients(student, loss):
    twin = copy.deepcopy(student)
    twin.zero_grad()
    loss(twin).backward()
    assert any(gradient.any() for gradient in gradients_of(twin).values())
    return gradients_of(twin)


def check(student, batch, loss, *, callback=None, **options):
    """`loss(student, members)` is the right one for an ensemble with these `options`."""
    states, members = teachers(student)
    expected = expected_gradients(student, lambda twin: loss(twin, members))
    ensemble = SnapshotEnsembleModule(student, states, **options)
    assert_near(gradients(student, [batch], DistillationCallback(ensemble, **callback or {})), expected, 1e-5)


def kl(members, student, dim=-1, temperature=1):
    """At each position, from the members' logits and the student's."""
    p = torch.stack([logits.double().softmax(dim) for logits in members]).mean(0) ** (1 / temperature)
    p = p / p.sum(dim, keepdim=True)
    return temperature**2 * (p * (p.log() - (student.double() / temperature).log_softmax(dim))).sum(dim)


def squared(members, student):
    return (torch.stack(list(members)).double().mean(0) - student) ** 2
