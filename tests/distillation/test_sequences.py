"""Padding, recurrent state, and features between targets."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_snapshot import DistillationCallback, SnapshotEnsembleModule
from tests.distillation.support import Student, check, expected_gradients, gradients, kl, squared, teachers
from tests.ensemble.test_generation import gpt2, t5
from tests.support import assert_near

LENGTHS = torch.tensor([5, 2, 4])
REAL = torch.arange(5) < LENGTHS[:, None]
TOKENS = (torch.arange(15).view(3, 5) % 6 + 1) * REAL
LABELS = TOKENS.masked_fill(~REAL, -100)


class Tagger(nn.Module):
    def __init__(self, width=7, shape=lambda logits: logits):
        super().__init__()
        self.embedding, self.head, self.shape = nn.Embedding(7, 4), nn.Linear(4, width), shape

    def forward(self, tokens, src_key_padding_mask=None):
        return self.shape(self.head(self.embedding(tokens)))


def tagging(ignored=-100):
    return lambda model, batch: cross_entropy(model(batch[0]).mT, batch[1], ignore_index=ignored)


def by_key(model, batch):
    return model(batch["input_ids"]).sum()


def on_real_positions(student, members):
    return kl([member(TOKENS) for member in members], student(TOKENS))[REAL].mean()


MARKS = {
    "attention mask": ({"input_ids": TOKENS, "attention_mask": REAL.long()}, by_key),
    "labels by name": ({"input_ids": TOKENS, "types": TOKENS * 0, "labels": LABELS}, by_key),
    "labels in a pair": ((TOKENS, LABELS), tagging()),
    "the loss's own index": ((TOKENS, TOKENS.clone()), tagging(0)),
    "lengths": ({"input_ids": TOKENS, "lengths": LENGTHS}, by_key),
    "torch's mask, made in the step": (TOKENS, lambda model, tokens: model(tokens, tokens == 0).sum()),
    "one token longer": (
        {"input_ids": TOKENS.repeat(1, 2)[:, :6], "attention_mask": nn.functional.pad(REAL, (0, 1))},
        lambda model, batch: model(batch["input_ids"][:, :-1]).sum(),
    ),
}


@pytest.mark.parametrize("name", MARKS)
def test_padding_does_not_count(name):
    batch, step = MARKS[name]
    check(Student(Tagger(), step), batch, on_real_positions, average="softmax", class_dim=-1, target="net")


@pytest.mark.parametrize(
    ("width", "shape", "real"),
    [
        (2, lambda values: values, lambda values: values[REAL]),
        (1, lambda values: values[..., 0], lambda values: values[REAL]),
        (2, lambda values: values.transpose(0, 1), lambda values: values[REAL.T]),
        (2, lambda values: values.mT, lambda values: values.mT[REAL]),
        (5, lambda values: values[:, 0], lambda values: values),
    ],
    ids=["features", "scalars", "time first", "channels first", "as many features as positions"],
)
def test_the_mask_is_laid_over_any_output_that_has_positions(width, shape, real):
    def loss(student, members):
        return real(squared([member(TOKENS) for member in members], student(TOKENS))).mean()

    check(Student(Tagger(width, shape), by_key), MARKS["attention mask"][0], loss)


@pytest.mark.parametrize("batch", [{"input_ids": TOKENS, "mask": REAL}, (TOKENS, TOKENS, REAL)])
def test_a_mask_of_unknown_meaning_is_refused_until_the_user_gives_it(batch):
    model, options = Student(Tagger(), lambda model, _: model(TOKENS).sum()), {"average": "softmax", "class_dim": -1}
    with pytest.raises(ValueError, match=r"marks padding.*`mask=lambda"):
        check(model, batch, on_real_positions, **options)
    check(model, batch, on_real_positions, callback={"mask": lambda _: REAL}, **options)
    with pytest.raises(ValueError, match=r"`mask` gave \(5, 3\)"):
        check(model, batch, on_real_positions, callback={"mask": lambda _: REAL.T}, **options)


def test_a_mask_for_another_length_is_refused():
    model = Student(Tagger(shape=lambda logits: logits[:, ::2]), by_key)
    with pytest.raises(ValueError, match=r"\(3, 5\) does not fit.*`mask=lambda"):
        check(model, MARKS["attention mask"][0], lambda s, _: s(TOKENS).sum(), average="softmax", class_dim=-1)


@pytest.mark.parametrize("make", [gpt2, t5])
def test_a_hugging_face_model_that_computes_its_own_loss(make):
    labels = LABELS.flip(0) if make is t5 else LABELS
    batch = {"input_ids": TOKENS, "attention_mask": REAL.long(), "labels": labels}

    def loss(student, members):
        output = student(**batch)
        divergence = kl([member(**batch).logits for member in members], output.logits)[labels != -100].mean()
        return 0.75 * divergence + 0.25 * output.loss

    model = Student(make().eval(), lambda model, batch: model.net(**batch).loss)
    check(model, batch, loss, average="softmax", class_dim=-1, target="net", callback={"weight": 0.75})


class Recurrent(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, width), nn.Linear(width, 3)

    def forward(self, x, state=None):
        hidden, state = self.lstm(x, state)
        return self.head(hidden), state


CHUNKS = torch.randn(3, 2, 5, 4, generator=torch.Generator().manual_seed(0))


def unrolled(model, chunks=CHUNKS, between=lambda tensor: tensor):
    outputs, state = [], None
    for chunk in chunks:
        output, state = model(chunk, state and tuple(map(between, state)))
        outputs.append(output)
    return torch.stack(outputs)


@pytest.mark.parametrize("width", [6, 2])
@pytest.mark.parametrize("across_steps", [False, True])
def test_each_member_goes_on_from_its_own_recurrent_state(width, across_steps):
    def truncated(model, chunk):
        output, state = model(chunk, vars(model).get("state"))
        model.state = tuple(each.detach() for each in state)
        return output.sum()

    def loss(twin):
        own = unrolled(twin, between=torch.detach if across_steps else lambda tensor: tensor)
        return kl(map(unrolled, members), own)[-1 if across_steps else slice(None)].mean()

    states, members = teachers(teacher := Recurrent())
    student = Student(Recurrent(width), truncated if across_steps else lambda model, x: unrolled(model, x).sum())
    callback = DistillationCallback(SnapshotEnsembleModule(teacher, states, average="softmax", class_dim=-1))
    expected = expected_gradients(student, loss)
    assert_near(gradients(student, CHUNKS if across_steps else [CHUNKS], callback), expected)


@pytest.mark.parametrize("change", [lambda state: state * 0.5, lambda state: state.detach().clone()])
def test_state_that_the_step_has_changed_is_refused(change):
    model = Student(Recurrent(), lambda model, x: unrolled(model, x, change).sum())
    with pytest.raises(RuntimeError, match="pass recurrent state back unchanged"):
        check(model, CHUNKS, lambda student, _: unrolled(student).sum())


def resetting_late(model, chunk):
    """Truncated backpropagation that clears one sample's state in the sixth step."""
    state = vars(model).get("state")
    if model.global_step == 5:
        state = tuple(each.index_fill(1, each.new_zeros(1, dtype=torch.long), 0) for each in state)
    output, state = model(chunk, state)
    model.state = tuple(each.detach() for each in state)
    return output.sum()


@pytest.mark.parametrize("steps", [6, 9])
def test_state_that_is_first_changed_in_a_late_step_is_refused(steps):
    model = Student(Recurrent(), resetting_late)
    callback = DistillationCallback(SnapshotEnsembleModule(model, teachers(model)[0]))
    with pytest.raises(RuntimeError, match="pass recurrent state back unchanged"):
        gradients(model, [CHUNKS[0]] * steps, callback)


def two_layers():
    return Student(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3)), lambda model, x: model(x).sum())


def test_features_from_one_target_to_the_next_stay_each_members_own():
    def loss(student, members):
        return squared([member(CHUNKS) for member in members], student(CHUNKS)).mean()

    check(two_layers(), CHUNKS, loss, target=["net.0", "net.1"])


def test_a_target_behind_trained_layers_is_refused():
    with pytest.raises(RuntimeError, match=r"'net.1' was computed by the student's own layers.*`target`"):
        check(two_layers(), CHUNKS, lambda student, _: student(CHUNKS).sum(), target="net.1")


def test_a_prediction_that_is_fed_back_is_an_input_like_any_other():
    def loss(student, members):
        inputs = [CHUNKS, student(CHUNKS).tanh()]
        return sum(squared([member(x.detach()) for member in members], student(x)).mean() for x in inputs) / 2

    check(Student(nn.Linear(4, 4), lambda model, x: model(model(x).tanh()).sum()), CHUNKS, loss)
