"""Each way to average, against members run one by one."""

import dataclasses
import math
import random
import statistics
from collections import namedtuple

import pytest
import torch
from torch import distributions as D
from torch import nn
from torch.nn.functional import mse_loss

from lightning_snapshot import SnapshotEnsembleModule
from lightning_snapshot.ensemble import averaging
from tests.support import assert_near, assert_same, batch_of, layers, log_mean_softmax, mean_of, members_of, one_by_one

X = batch_of(1)[0]


class Shaped(nn.Module):
    """A linear layer whose output `shape` puts into any structure."""

    def __init__(self, shape):
        super().__init__()
        self.layer, self.shape = nn.Linear(4, 6), shape

    def forward(self, x, *args, **kwargs):
        return self.shape(self.layer(x), *args, **kwargs)


def built(shape, count=3, **options):
    """An ensemble, and its members' outputs from the linear layer."""
    model = Shaped(shape)
    states = members_of(model, count)
    outputs = [X.double() @ state["layer.weight"].double().T + state["layer.bias"] for state in states]
    return SnapshotEnsembleModule(model, states, **options), torch.stack(outputs)


@pytest.mark.parametrize(("last", "weights"), [(None, None), (2, None), (3, [1, 0, 3]), (1, None)])
@pytest.mark.parametrize(
    ("average", "link", "inverse"),
    [
        ("mean", lambda y: y, lambda y: y),
        ("softmax", lambda y: y.softmax(-1), torch.log),
        ("sigmoid", torch.sigmoid, torch.logit),
    ],
)
def test_the_average_of_the_newest_members_by_weight(average, link, inverse, last, weights):
    ensemble, outputs = built(lambda y: y, 4, average=average, last=last, weights=weights)
    used = outputs[-(last or 4) :]
    shares = torch.tensor(weights or [1] * len(used), dtype=torch.float64)
    assert_near(ensemble(X), inverse(torch.einsum("m,mbc->bc", shares / shares.sum(), link(used))))
    assert_near(ensemble.member_outputs(X), used)
    assert ensemble.n_members == len(used)


@pytest.mark.parametrize("seed", range(20))
def test_the_weighted_median_is_the_median_of_repeated_values(seed):
    rng = random.Random(seed)
    values = [rng.random() for _ in range(rng.randint(1, 6))]
    counts = [rng.randint(0, 3) for _ in values[1:]] + [1]
    repeated = [value for value, count in zip(values, counts, strict=True) for _ in range(count)]
    weighted = averaging.median(torch.tensor(values), [count / sum(counts) for count in counts])
    assert [weighted, averaging.median(torch.tensor(repeated))] == pytest.approx([statistics.median(repeated)] * 2)


@pytest.mark.parametrize("weights", [None, [1, 0, 2]])
@pytest.mark.parametrize("average", ["mean", "softmax", "sigmoid", "median"])
def test_extreme_and_masked_logits_stay_right(average, weights):
    offsets = torch.tensor([0, -500, -math.inf, 500, 0, 0])
    result = built(lambda y: y + offsets, average=average, weights=weights)[0](X)
    assert (result[:, 2] == -math.inf).all()
    assert result[:, [0, 1, 3]].isfinite().all()
    assert_near((result[:, 3] - result[:, 1]) / 1000, torch.ones(8), 0.01)


def test_segmentation_needs_its_class_dimension():
    with pytest.raises(ValueError, match="need `class_dim`"):
        built(lambda y: y.view(8, 3, 2, 1), average="softmax")[0](X)
    ensemble, outputs = built(lambda y: y.view(8, 3, 2, 1), average="softmax", class_dim=1)
    assert_near(ensemble(X), log_mean_softmax(outputs.view(3, 8, 3, 2, 1), 1))


@pytest.mark.parametrize("shape", [lambda y: y[:, 0], lambda y: y[:, :1], lambda y: y.view(8, 1, 6)])
def test_a_softmax_that_would_be_nonsense_is_refused(shape):
    with pytest.raises(ValueError, match='average="sigmoid"'):
        built(shape, average="softmax", class_dim=1)[0](X)


@pytest.mark.parametrize("shape", [lambda y: (y[:, 0], y[:, 1].exp()), lambda y: {"var": y[:, 1].exp(), "mu": y[:, 0]}])
def test_heteroscedastic_outputs_merge_as_a_mixture(shape):
    ensemble, y = built(shape, average="gaussian")
    result = ensemble(X)
    mean, variance = (result["mu"], result["var"]) if isinstance(result, dict) else result
    assert_near(
        [mean, variance], [y[..., 0].mean(0), (y[..., 1].exp() + y[..., 0] ** 2).mean(0) - y[..., 0].mean(0) ** 2]
    )


@pytest.mark.parametrize("shape", [lambda y: y, lambda y: (y, -y.abs()), lambda y: {"mean": y, "std": y.exp()}])
def test_gaussian_refuses_what_is_not_a_mean_and_a_variance(shape):
    with pytest.raises(ValueError, match=r"\(mean, variance\) pair"):
        built(shape, average="gaussian")[0](X)


@dataclasses.dataclass(frozen=True)
class Detections:
    boxes: torch.Tensor
    extras: dict


Pair = namedtuple("Pair", "scores found")


def nested(y):
    return Pair(
        y, Detections(2 * y, {"ids": torch.arange(3), "parts": [y, None], "tag": "a", "n": 3, "model": object()})
    )


def test_structures_come_back_as_they_were_with_a_rule_for_each_key():
    ensemble, y = built(nested, average={"scores": "softmax", "found.extras.parts": lambda parts: parts[0].amax(0)})
    result = ensemble(X)
    assert (type(result), type(result.found)) == (Pair, Detections)
    assert_near(
        [result.scores, result.found.boxes, result.found.extras["parts"]],
        [log_mean_softmax(y), 2 * y.mean(0), y.amax(0)],
    )
    assert_same(result.found.extras["ids"], torch.arange(3))
    assert [result.found.extras[key] for key in ("tag", "n", "model")] == ["a", 3, None]
    assert_near(ensemble.member_outputs(X).found.boxes, 2 * y)


def test_a_callable_gets_the_whole_stacked_output():
    ensemble, y = built(lambda y: (y, -y), average=lambda pair: pair[0].amax(0) + pair[1].amax(0))
    assert_near(ensemble(X), y.amax(0) - y.amin(0))


def test_softmax_applies_only_to_logits_where_the_output_names_them():
    ensemble, y = built(lambda y: {"features": y, "logits": y}, average="softmax")
    assert_near(ensemble(X), {"features": y.mean(0), "logits": log_mean_softmax(y)})


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (lambda y: (y, y.argmax(1)), {}, r"output\[1\] is torch.int64 and they disagree.*`target`"),
        (lambda y: y[y > 0], {}, "cannot be paired.*`target`"),
        (lambda y: [y] * int((y > 0).sum()), {}, "differ in structure"),
        (lambda y: {"logits": y}, {"average": {"logit": "softmax"}}, "'logit'.*keys are: logits"),
        (lambda y: {"out": y, "loss": y.mean()}, {}, r"loss at output\['loss'\].*loss_fn"),
        (lambda y: (y.mean(), y), {"average": "softmax"}, r"loss at output\[0\]"),
    ],
)
def test_an_output_with_no_honest_average_is_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        built(shape, **options)[0](X)


def test_a_loss_is_recomputed_averaged_or_dropped_as_asked():
    def shape(y, target):
        return {"loss": mse_loss(y, target), "out": y}

    zeros = torch.zeros(8, 6)
    ensemble, y = built(shape, loss_fn=lambda output, x, target: mse_loss(output["out"], target))
    assert_near(ensemble(X, target=zeros), {"loss": y.mean(0).square().mean(), "out": y.mean(0)})
    ensemble, y = built(shape, average={"loss": "mean"})
    assert_near(ensemble(X, zeros)["loss"], y.square().mean())
    assert built(shape, average={"loss": None})[0](X, zeros)["loss"] is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("average", "vote"),
        ("average", {"a": "vote"}),
        ("average", None),
        ("class_dim", 1.0),
        ("last", 0),
        ("last", 4),
        ("weights", [1, 2]),
        ("weights", [0, 0, 0]),
        ("weights", [1, -1, 1]),
        ("target", "head"),
        ("target", nn.ReLU()),
        ("loss_fn", "ce"),
        ("devices", "cpu"),
        ("devices", ["gpu"]),
        ("early_exit", 0.5),
        ("outside_target", "ignore"),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        built(lambda y: y, **{name: value})


@pytest.mark.parametrize("weights", [None, [3, 0, 1, 2, 1]])
def test_early_exit_stops_for_each_sample_once_it_is_sure(weights):
    states, x, rows = members_of(layers(), 5, scale=0.8), batch_of(2, 64)[0], []
    probabilities = torch.stack(one_by_one(layers, states, lambda model: model(x))).double().softmax(-1)
    expected, used = [], 0
    for sample in range(64):
        total, seen = 0, 0
        for member in (member for member in reversed(range(5)) if not weights or weights[member]):
            share = weights[member] if weights else 1
            total, seen, used = total + share * probabilities[member, sample], seen + share, used + 1
            first, second = (total / seen).topk(2).values
            if first - second >= 0.4:
                break
        expected.append((total / seen).log())
    model = layers()
    model[0].register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    assert_near(
        SnapshotEnsembleModule(model, states, average="softmax", early_exit=0.4, weights=weights)(x),
        torch.stack(expected),
        1e-5,
    )
    assert 64 < sum(rows) == used < 4 * 64


@pytest.mark.parametrize(
    ("shape", "extra"),
    [
        (lambda y, mask: y, torch.ones(3)),
        (lambda y, names: y, ["a"] * 8),
        (lambda y, _: y.T, None),
        (lambda y, _: (y, y), None),
    ],
)
def test_early_exit_refuses_what_is_not_plainly_batch_first(shape, extra):
    with pytest.raises(ValueError, match="`early_exit` needs"):
        built(shape, average="softmax", early_exit=0.5)[0](X, extra)


def test_sums_are_kept_in_float32():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    states = [{"weight": torch.tensor([[value]])} for value in (256.0, 1, 1, -256)]
    ensemble, one = SnapshotEnsembleModule(model, states), torch.ones(1, 1, dtype=torch.bfloat16)
    assert (ensemble(one).item(), ensemble(one).dtype) == (0.5, torch.bfloat16)
    with torch.autocast("cpu"):
        assert SnapshotEnsembleModule(model, states[:2])(one).item() == mean_of(torch.tensor([256, 1])) == 128.5


DISTRIBUTIONS = {
    "normal": (lambda y: D.Normal(y[:, 0], y[:, 1].exp()), torch.ones(8)),
    "independent": (lambda y: D.Independent(D.Laplace(y[:, :3], 2.0), 1), torch.ones(8, 3)),
    "log normal": (lambda y: D.LogNormal(y[:, 0] / 4, 0.3), torch.ones(8)),
    "poisson": (lambda y: D.Poisson(y[:, 0].sigmoid()), torch.ones(8)),
    "bernoulli": (lambda y: D.Bernoulli(logits=y[:, 0]), torch.ones(8)),
    "one hot": (lambda y: D.OneHotCategorical(logits=y), torch.eye(6)[[2] * 8]),
}


@pytest.mark.parametrize(("make", "value"), DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
@pytest.mark.parametrize("average", ["mean", "softmax", "gaussian"])
def test_distributions_become_their_mixture(make, value, average):
    shares = torch.tensor([0.7, 0, 0.3])
    ensemble, y = built(make, weights=shares.tolist(), average=average)
    found, parts = ensemble(X), [make(each.float()) for each in y]

    def weighted(measure):
        return sum(share * measure(part) for share, part in zip(shares, parts, strict=True))

    mean = weighted(lambda part: part.mean)
    variance = weighted(lambda part: part.variance + part.mean**2) - mean**2
    assert_near([found.mean, found.variance], [mean, variance], 1e-4)
    assert_near(found.log_prob(value), weighted(lambda part: part.log_prob(value).exp()).log(), 1e-5)
    errors = (found.sample((20_000,)).mean(0) - mean) / (variance / 20_000).sqrt()
    assert errors.abs().max() < 5
    assert [type(each) for each in ensemble.member_outputs(X)] == [type(parts[0])] * 3


def test_a_mixture_of_categories_is_categorical_and_one_of_normals_has_a_cdf():
    ensemble, y = built(lambda y: {"class": D.Categorical(logits=y), "size": D.Normal(y[:, 0], 1.0)})
    found = ensemble(X)
    assert_near(found["class"].probs, y.softmax(-1).mean(0))
    assert_near(found["size"].cdf(torch.zeros(8)), torch.special.ndtr(-y[..., 0]).mean(0))


def detections(y):
    found = y[y[:, 5] > 0]
    return [{"boxes": found[:, :4], "scores": found[:, 4], "labels": torch.ones(len(found), dtype=torch.long)}]


@pytest.mark.parametrize(
    "shape",
    [
        detections,
        lambda y: namedtuple("Found", "bboxes scores")(y[:, :4], y[:, 4]),
        lambda y: {"logits": y[None, :, 4:], "pred_boxes": y[None, :, :4]},
    ],
)
def test_detections_are_refused(shape):
    with pytest.raises(ValueError, match=r"holds detections.*`average`"):
        built(shape)[0](X)


def test_a_function_gets_each_members_detections_and_boxes_that_correspond_can_be_averaged():
    ensemble, y = built(detections, average=lambda images: torch.cat(list(images[0]["boxes"])))
    assert_near(ensemble(X), torch.cat([detections(each)[0]["boxes"] for each in y]))
    ensemble, y = built(lambda y: {"box": y[:, :4], "score": y[:, 4]}, average={"box": "mean"})
    assert_near(ensemble(X)["box"], y.mean(0)[:, :4])
