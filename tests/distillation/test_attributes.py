"""What a step hands to `forward` through attributes reaches the ensemble, or is refused."""

import pytest
import torch
from torch import nn

from lightning_snapshot import DistillationCallback, SnapshotEnsembleModule
from tests.distillation.support import Student, check, expected_gradients, gradients, squared, teachers
from tests.distillation.test_sequences import CHUNKS, Recurrent, unrolled
from tests.support import assert_near

X = CHUNKS[0]


class Conditioned(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.scale, self.context = 1.0, None

    def condition_on(self, scale):
        self.scale = scale

    def forward(self, x):
        return self.scale * super().forward(x if self.context is None else x + self.context)


class Conditioning(Student):
    def training_step(self, batch):
        self.net.condition_on(3.0)
        self.net.context = batch.flip(0)
        self.last_output = self(batch)
        return self.last_output.sum()


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("target", [None, "net"])
@pytest.mark.parametrize("is_the_teachers_model", [False, True])
def test_the_ensemble_gets_the_attributes_that_the_step_sets_for_forward(vectorize, target, is_the_teachers_model):
    def output(model, x):
        return 3 * nn.functional.linear(x + x.flip(0), model.net.weight, model.net.bias)

    student, other = (Conditioning(Conditioned(), None) for _ in range(2))
    states, members = teachers(student)
    expected = expected_gradients(
        student, lambda twin: squared([output(m, X) for m in members], output(twin, X)).mean()
    )
    ensemble = SnapshotEnsembleModule(
        student if is_the_teachers_model else other, states, target=target, vectorize=vectorize
    )
    assert_near(gradients(student, [CHUNKS[1], X], DistillationCallback(ensemble)), expected, 1e-5)
    if not is_the_teachers_model:
        assert_near(ensemble(X), sum(member(X) for member in members) / len(members), 1e-5)


class ReadsItsState(Student):
    state = None

    def forward(self, x):
        return self.net(x, self.state)

    def training_step(self, batch):
        output, state = self(batch)
        self.state = tuple(each.detach() for each in state)
        return output.sum()


def test_state_that_the_step_stores_for_forward_is_each_members_own():
    def loss(twin):
        outputs = [unrolled(member.net)[-1] for member in members]
        return squared(outputs, unrolled(twin.net, between=torch.detach)[-1]).mean()

    states, members = teachers(student := ReadsItsState(Recurrent(), None))
    expected = expected_gradients(student, loss)
    assert_near(
        gradients(student, CHUNKS, DistillationCallback(SnapshotEnsembleModule(student, states))), expected, 1e-5
    )


class KeepsItsState(Student):
    state = None

    def forward(self, x):
        output, state = self.net(x, self.state)
        self.state = tuple(each.detach() for each in state)
        return output

    def training_step(self, batch):
        self.state = None
        return sum(self(chunk).sum() for chunk in batch)


def test_state_that_forward_keeps_is_refused_only_if_a_call_starts_from_it():
    def loss(student, members, chunks):
        return squared(
            [unrolled(member.net, chunks) for member in members], unrolled(student.net, chunks, torch.detach)
        ).mean()

    check(KeepsItsState(Recurrent(), None), CHUNKS[:1], lambda *models: loss(*models, CHUNKS[:1]))
    check(KeepsItsState(Recurrent(), None), CHUNKS, lambda *models: loss(*models, CHUNKS), target="net")
    with pytest.raises(RuntimeError, match=r"keeps state on the module.*`target`"):
        check(KeepsItsState(Recurrent(), None), CHUNKS, lambda *models: loss(*models, CHUNKS))


class Counting(Student):
    def forward(self, x):
        output = self.net(x)
        self.usage, self.latest = self.usage + output.detach().abs().sum((0, 1)), output.detach()
        return output

    def on_train_epoch_start(self):
        self.usage, self.latest = 0, None


def test_running_totals_and_notes_that_forward_keeps_are_not_refused():
    student = Counting(nn.Linear(4, 3), lambda model, x: model(x).sum() + model(x).sum())
    student.on_train_epoch_start()
    check(student, X, lambda twin, members: squared([member(X) for member in members], twin(X)).mean())
