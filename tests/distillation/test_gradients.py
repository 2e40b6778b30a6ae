import random

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributions import Bernoulli, Categorical, Independent, Laplace, Normal, kl_divergence
from torch.nn.functional import cross_entropy, gaussian_nll_loss, mse_loss
from torch.utils.checkpoint import checkpoint

from lightning_snapshot import DistillationCallback, SnapshotEnsembleModule
from tests.distillation.support import Student, check, expected_gradients, gradients, kl, squared, teachers
from tests.support import assert_near, batch_of, layers

X, Y = batch_of(1)


def classify(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def classifier(step=classify):
    return Student(layers(norm=False), step)


def soft(student, members, x=X):
    return kl([member(x) for member in members], student(x)).mean()


class Heads(nn.Module):
    """`pack` makes the output of two heads."""

    def __init__(self, pack):
        super().__init__()
        self.first, self.second, self.pack = nn.Linear(4, 3), nn.Linear(4, 3), pack

    def forward(self, x):
        return self.pack(self.first(x), self.second(x))


@pytest.mark.parametrize("seed", range(6))
def test_softmax_with_any_weight_and_temperature(seed):
    rng = random.Random(seed)
    weight, temperature = rng.choice([0, 1, rng.random(), rng.random()]), rng.choice([1, rng.uniform(0.5, 4)])

    def loss(student, members):
        divergence = kl([member(X) for member in members], student(X), temperature=temperature).mean()
        return weight * divergence + (1 - weight) * cross_entropy(student(X), Y)

    check(classifier(), (X, Y), loss, average="softmax", callback={"weight": weight, "temperature": temperature})


@pytest.mark.parametrize("temperature", [1, 3])
def test_sigmoid(temperature):
    def loss(student, members):
        p = torch.stack([member(X).double().sigmoid() for member in members]).mean(0)
        pair = (Bernoulli(logits=logits / temperature) for logits in (p.logit(), student(X).double()))
        return temperature**2 * kl_divergence(*pair).mean()

    check(classifier(), (X, Y), loss, average="sigmoid", callback={"temperature": temperature})


@pytest.mark.parametrize(
    ("options", "merge"),
    [
        ({}, lambda stacked: stacked.mean(0)),
        ({"average": "median"}, lambda stacked: stacked.median(0).values),
        ({"average": lambda stacked: stacked.amax(0)}, lambda stacked: stacked.amax(0)),
        ({"weights": [1, 0, 3]}, lambda stacked: (stacked[0] + 3 * stacked[2]) / 4),
    ],
)
def test_every_other_average_gives_the_squared_error(options, merge):
    def loss(student, members):
        return mse_loss(student(X), merge(torch.stack([member(X) for member in members])))

    check(classifier(), (X, Y), loss, **options)


def to_mixture(means, variances):
    means, variances = torch.stack(means), torch.stack(variances)
    return Normal(means.mean(0), (variances.mean(0) + means.var(0, correction=0)).sqrt())


def test_gaussian():
    def loss(student, members):
        teacher, (mean, variance) = to_mixture(*zip(*(member(X) for member in members), strict=True)), student(X)
        return kl_divergence(teacher, Normal(mean, variance.sqrt())).mean()

    model = Student(Heads(lambda a, b: (a, b.exp())), lambda model, x: gaussian_nll_loss(x[:, :3], *model(x)))
    check(model, X, loss, average="gaussian")


@pytest.mark.parametrize("kind", ["normal", "independent", "categorical"])
def test_distributions(kind):
    def pack(a, b):
        normal = Normal(a, b.exp())
        return {"normal": normal, "independent": Independent(normal, 1), "categorical": Categorical(logits=a + b)}[kind]

    def loss(student, members):
        own, theirs = student(X), [member(X) for member in members]
        if kind == "categorical":
            return kl([each.logits for each in theirs], own.logits).mean()
        teacher = to_mixture([each.mean for each in theirs], [each.variance for each in theirs])
        return kl_divergence(teacher, Normal(own.mean, own.stddev)).mean()

    check(Student(Heads(pack), lambda model, x: model(x).entropy().mean()), X, loss)


def test_a_distribution_with_no_closed_form_is_refused():
    with pytest.raises(ValueError, match=r"Laplace.*`target`"):
        check(
            Student(Heads(lambda a, b: Laplace(a, b.exp())), lambda m, x: m(x).mean.sum()),
            X,
            lambda s, _: s(X).loc.sum(),
        )


def test_each_output_of_a_mapping_has_its_own_divergence():
    def loss(student, members):
        own, theirs = student(X), [member(X) for member in members]
        classes = kl([each["kind"] for each in theirs], own["kind"]).mean()
        return classes + squared([each["size"] for each in theirs], own["size"]).mean()

    model = Student(Heads(lambda a, b: {"noise": a * b, "kind": a, "size": b}), lambda model, x: model(x)["kind"].sum())
    check(model, X, loss, average={"kind": "softmax", "size": "mean", "noise": None})


@pytest.mark.parametrize("heads", [1, 2])
def test_a_further_output_counts_only_if_the_modules_loss_reads_it(heads):
    def loss(student, members):
        return sum(kl([member(X)[n] for member in members], student(X)[n]).mean() for n in range(heads))

    def step(model, x):
        return sum(cross_entropy(logits, Y) for logits in model(x)[:heads])

    check(Student(Heads(lambda a, b: (a, b)), step), X, loss, average="softmax")


@pytest.mark.parametrize("pack", [lambda a, _: {"loss": a.sum(), "logits": a}, lambda a, _: (a.sum(), a)])
def test_a_loss_that_the_members_return_is_dropped(pack):
    def parts(output):
        return list(output.values() if isinstance(output, dict) else output)

    def loss(student, members):
        own, logits = parts(student(X))
        return (kl([parts(member(X))[1] for member in members], logits).mean() + own) / 2

    model = Student(Heads(pack), lambda model, x: {"loss": parts(model(x))[0], "note": 1})
    check(model, X, loss, average="softmax", callback={"weight": 0.5})


def test_segmentation_is_a_mean_over_pixels():
    x, y = torch.randn(2, 4, 5, 6), torch.randint(3, (2, 5, 6))

    def loss(student, members):
        return kl([member(x) for member in members], student(x), 1).mean()

    check(Student(nn.Conv2d(4, 3, 1), classify), (x, y), loss, average="softmax", class_dim=1)


def test_a_class_that_is_masked_out_adds_nothing():
    def loss(student, members):
        return kl([member(X)[:, :3] for member in members], student(X)[:, :3]).mean()

    pack = lambda a, b: nn.functional.pad(a, (0, 1), value=-torch.inf)  # noqa: E731
    check(Student(Heads(pack), classify), (X, Y), loss, average="softmax")


def in_place(model, batch):
    logits = model(batch[0])
    logits *= 3
    return cross_entropy(logits, batch[1])


def with_a_peek(model, batch):
    with torch.no_grad():
        model(batch[0] * 5)
    return classify(model, batch)


STEPS = {
    "forward": (lambda model, batch: cross_entropy(model.forward(batch[0]), batch[1]), None),
    "submodule": (lambda model, batch: cross_entropy(model.net(batch[0]), batch[1]), "net"),
    "submodule through the model": (classify, "net"),
    "two calls": (lambda model, batch: model(batch[0][:3]).sum() + model(batch[0][3:]).sum(), None),
    "changes the output": (in_place, None),
    "calls without gradients": (with_a_peek, None),
    "checkpointed": (lambda model, batch: checkpoint(classify, model, batch, use_reentrant=False), None),
    "own loss is NaN": (lambda model, batch: classify(model, batch) * torch.nan, None),
}


@pytest.mark.parametrize("name", STEPS)
def test_however_the_step_calls_its_target(name):
    step, target = STEPS[name]
    check(classifier(step), (X, Y), soft, average="softmax", target=target)


def test_the_ensemble_gets_the_input_before_the_student_changes_it():
    class Doubling(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(2))

    def loss(student, members):
        return kl([member(X.clone()) for member in members], student(X.clone())).mean()

    check(Student(Doubling(4, 3), classify), (X.clone(), Y), loss, average="softmax")


def test_a_smaller_student_of_another_class_and_the_ensembles_temperature():
    teacher, student = Heads(lambda a, b: {"features": b, "logits": a}), Student(nn.Linear(4, 3), classify)
    states, members = teachers(teacher)
    ensemble = SnapshotEnsembleModule(teacher, states, average="softmax")
    ensemble.temperature = 2
    logits = torch.stack([member(X)["logits"].softmax(1) for member in members]).mean(0).log() / 2
    expected = expected_gradients(student, lambda twin: kl([logits], twin(X)).mean())
    assert_near(gradients(student, [(X, Y)], DistillationCallback(ensemble)), expected)


def distilling(student):
    states, members = teachers(student)
    return DistillationCallback(SnapshotEnsembleModule(student, states, average="softmax")), members


def test_accumulated_batches_are_averaged():
    callback, members = distilling(student := classifier())
    expected = expected_gradients(student, lambda twin: soft(twin, members))
    assert_near(gradients(student, [(X[:4], Y[:4]), (X[4:], Y[4:])], callback, accumulate_grad_batches=2), expected)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("bf16-mixed", 4e-3), ("16-mixed", 5e-4), ("bf16-true", 4e-3), ("64-true", 1e-7)]
)
def test_each_precision_and_the_ensemble_keeps_its_own(precision, tolerance):
    callback, members = distilling(student := classifier())
    expected, before = expected_gradients(student, lambda twin: soft(twin, members)), callback.ensemble(X)
    scaled = {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256))}
    found = gradients(student, [(X, Y)], callback, **scaled if precision == "16-mixed" else {"precision": precision})
    assert_near(found, expected, tolerance)
    assert torch.equal(callback.ensemble(X), before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["module", "submodule", "forward", "in place"])
def test_a_compiled_student_is_compiled_once(how):
    def backend(graph, _):
        graphs.append(graph)
        return graph

    def run(steps):
        torch.compiler.reset()
        student = classifier()
        states, members = teachers(student)
        ensemble = SnapshotEnsembleModule(
            student, states, average="softmax", target=None if how == "in place" else "net"
        )
        expected = expected_gradients(student, lambda twin: soft(twin, members))
        if how == "submodule":
            student.net = torch.compile(student.net, backend=backend)
        elif how == "in place":
            student.compile(backend=backend)
        elif how == "forward":
            student.net.forward = torch.compile(student.net.forward, backend=backend)
        model = torch.compile(student, backend=backend) if how == "module" else student
        found = gradients(model, [(X, Y)] * steps, DistillationCallback(ensemble))
        assert_near(list(found.values()), list(expected.values()))
        return len(graphs)

    graphs = []
    assert 0 < 2 * run(2) == run(6)
