import math

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy, cross_entropy, gaussian_nll_loss, one_hot
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAUROC, MultilabelF1Score
from torchmetrics.functional.classification import multiclass_auroc, multiclass_calibration_error, multilabel_f1_score

from lightning_snapshot import (
    EMACallback,
    SnapshotEnsembleCallback,
    SnapshotEnsembleModule,
    compare,
    fit_temperature,
    plot_learning_rate,
    recalibrate_batchnorm,
    soup,
)
from tests.ensemble.test_averages import Shaped
from tests.support import (
    Net,
    assert_near,
    assert_same,
    batch_of,
    layers,
    loader,
    log_mean_softmax,
    mean_of,
    members_of,
    one_by_one,
    state_of,
    trainer,
)

X, Y = batch_of(7, 200)


def data(x=X, y=Y, **options):
    return DataLoader(TensorDataset(x, y), batch_size=64, **options)


def compared(model, states, batches=None, task="multiclass", **options):
    return compare(model, states, data() if batches is None else batches, task=task, progress=False, **options)


def test_classification_rows_from_one_pass_over_shuffled_data():
    model, calls = Net(), []
    *states, ema = members_of(model, 4)
    model.net.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    before = state_of(model)
    result = compared(model, states, data(shuffle=True), ema=ema, metrics={"auroc": MulticlassAUROC(3)})
    assert list(result.rows) == ["snapshot 1", "snapshot 2", "snapshot 3", "last 2", "last 3", "greedy", "soup", "ema"]
    assert sum(calls) == 5 * len(X)
    mean = {key: mean_of(state[key] for state in states) for key in ema}
    for name, members in {"snapshot 2": states[1:2], "last 2": states[1:], "soup": [mean], "ema": [ema]}.items():
        p = log_mean_softmax(one_by_one(Net, members, lambda member: member(X))).exp()
        expected = {
            "error": (p.argmax(1) != Y).double().mean(),
            "nll": cross_entropy(p.log(), Y),
            "brier": (p - one_hot(Y)).square().sum(1).mean(),
            "ece": multiclass_calibration_error(p.float(), Y, 3),
            "auroc": multiclass_auroc(p, Y, 3),
            "cost": len(members),
        }
        assert result.rows[name] == pytest.approx({key: float(value) for key, value in expected.items()}, abs=1e-5)
        assert_near(result.build(name)(X), p.log())
    assert_same(state_of(model), before)
    assert [line[:10] for line in str(result).splitlines() if "baseline" in line] == ["snapshot 3"]
    assert result._repr_html_().count("<tr>") == 9


def test_a_module_with_no_forward_is_compared_through_its_target():
    model, states = nn.ModuleDict({"net": layers()}), members_of(Net())
    result = compared(model, states, target="net")
    assert result.rows == compared(Net(), states).rows
    assert_near(result.build("last 3")(X), log_mean_softmax(one_by_one(Net, states, lambda member: member(X))))


def shaped(shape, count=3):
    model = Shaped(shape)
    states = members_of(model, count)
    return model, states, torch.stack([X @ state["layer.weight"].T + state["layer.bias"] for state in states]).double()


@pytest.mark.parametrize(("task", "labels"), [("binary", (X[:, 0] > 0).long()), ("multilabel", (X > 0).float())])
def test_binary_and_multilabel(task, labels):
    width = labels[0].numel()
    model, states, outputs = shaped(lambda y: y[:, :width])
    metrics = {"f1": MultilabelF1Score(4)} if task == "multilabel" else {}
    row = compared(model, states, data(y=labels), task, metrics=metrics).rows["last 3"]
    p, truth = outputs[..., :width].sigmoid().mean(0), labels.view(-1, width).double()
    expected = [((p > 0.5) != truth).double().mean(), binary_cross_entropy(p, truth), (p - truth).square().mean()]
    assert_near([row["error"], row["nll"], row["brier"]], [float(value) for value in expected])
    assert task == "binary" or row["f1"] == pytest.approx(float(multilabel_f1_score(p, truth.long(), 4)))


def test_regression_with_and_without_a_variance():
    truth = X[:, 0]
    model, states, outputs = shaped(lambda y: (y[:, :1], y[:, 1:2].exp()))
    mean = outputs[..., 0].mean(0)
    variance = outputs[..., 1].exp().mean(0) + outputs[..., 0].var(0, correction=0)
    point = {"rmse": float((mean - truth).square().mean().sqrt()), "mae": float((mean - truth).abs().mean()), "cost": 3}
    nll, inside = gaussian_nll_loss(mean, truth, variance, full=True), (mean - truth).abs() < 1.96 * variance.sqrt()
    result = compared(model, states, data(y=truth), "regression")
    assert result.rows["last 3"] == pytest.approx(
        point | {"nll": float(nll), "coverage": float(inside.double().mean())}, abs=1e-5
    )
    assert len(result.plot().axes) == 2
    assert compared(Shaped(lambda y: y[:, 0]), states, data(y=truth), "regression").rows["last 3"] == pytest.approx(
        point
    )


def test_dense_outputs_with_ignored_labels_and_unusual_batches():
    model, states, outputs = shaped(lambda y, scale: {"hidden": y, "logits": scale * y.view(-1, 3, 2)})
    labels = torch.stack([Y, torch.where(X[:, 0] > 0, Y, -100)], 1)
    labels[:3] = -100
    expected = pytest.approx(float(cross_entropy(log_mean_softmax(2 * outputs.view(3, -1, 3, 2), 1), labels)))
    batches = [("id", labels[rows], X[rows]) for rows in (slice(2), slice(2, None))]
    result = compared(model, states, iter(batches), unpack=lambda batch: ((batch[2], 2), batch[1]), class_dim=1)
    assert result.rows["last 3"]["nll"] == expected
    assert (
        compared(model, states, [{"x": X, "scale": 2, "labels": labels}], class_dim=1).rows["last 3"]["nll"] == expected
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": [(X, Y, Y)]}, "Give `unpack"),
        ({"batches": [X]}, "no labels"),
        ({"batches": []}, "no batches"),
        ({"batches": [(X, Y + 1)]}, "from 0 to 2.*is 3"),
        ({"task": "binary"}, r"Labels of shape \(64,\) do not fit"),
        ({"task": "classification"}, "`task` must be"),
        ({"ema": EMACallback()}, "no update"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        compared(Net(), members_of(Net()), **options)


def test_too_much_output_is_refused_at_the_first_batch():
    class Endless:
        def __len__(self):
            return 10**6

        def __iter__(self):
            yield X, Y
            pytest.fail("A second batch was read.")

    with pytest.raises(ValueError, match="`max_bytes` allows 2,048"):
        compared(Net(), members_of(Net()), Endless())


class Lookup(nn.Module):
    """Gives each sample logits of its own."""

    def __init__(self, samples):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(samples))

    def forward(self, index):
        return self.logits[index]


def test_a_subset_chosen_among_noise_does_not_look_better_than_chance():
    reported, refitted = [], []
    for seed in range(8):
        torch.manual_seed(seed)
        index, labels = torch.arange(40), torch.randint(2, (40,))
        result = compared(
            Lookup(40), [{"logits": 0.1 * torch.randn(40)} for _ in range(16)], data(index, labels), "binary"
        )
        reported += [result.rows["greedy"]["nll"], result.expected["nll"]]
        refitted.append(float(binary_cross_entropy(result.build("greedy")(index).sigmoid(), labels.float())))
    assert sum(refitted) / 8 < math.log(2) - 0.008
    assert sum(reported) / 16 > math.log(2) - 0.003


def test_the_interval_is_that_of_a_paired_difference_and_decides_the_winner():
    index, labels = torch.arange(2000), torch.ones(2000)
    baseline, noise = torch.randn(2000), torch.randn(2000)
    result = compared(
        Lookup(2000), [{"logits": baseline + 0.3 * noise + 2}, {"logits": baseline}], data(index, labels), "binary"
    )
    gaps = nn.functional.logsigmoid(baseline) - nn.functional.logsigmoid(baseline + 0.3 * noise + 2)
    margin = 1.96 * float(gaps.std()) / 2000**0.5
    assert result.differences["snapshot 1"]["nll"] == pytest.approx(
        [float(gaps.mean()) + k * margin for k in (0, -1, 1)], abs=margin / 6
    )
    assert (result.winner, result.greedy) == ("snapshot 1", [1])
    assert_near(result.best()(index), baseline + 0.3 * noise + 2, 1e-5)

    lucky = baseline.clone()
    lucky[0] += 1
    result = compared(Lookup(2000), [{"logits": lucky}, {"logits": baseline}], data(index, labels), "binary")
    assert result.rows["snapshot 1"]["nll"] < result.rows["snapshot 2"]["nll"]
    assert result.winner == "snapshot 2"


def test_a_real_run_is_compared_and_drawn():
    model, ema, cycles = Net(), EMACallback(), SnapshotEnsembleCallback(3)
    trainer(ema, cycles, max_epochs=3).fit(model)
    before = state_of(model)
    result = compare(model, cycles.snapshots, data(), task="multiclass", ema=ema, train_dataloader=loader())
    assert_same(state_of(model), before)
    souped = Net()
    souped.load_state_dict(soup(cycles.snapshots))
    recalibrate_batchnorm(souped, loader())
    assert_near(
        [result.rows[name]["nll"] for name in ("soup", "ema")],
        [cross_entropy(m.eval()(X), Y).item() for m in (souped, model)],
    )

    error, _, disagreement, reliability, _ = result.plot().axes
    classes = torch.stack(
        one_by_one(Net, [snapshot.state_dict() for snapshot in cycles.snapshots], lambda m: m(X).argmax(1))
    )
    assert list(error.lines[0].get_ydata()) == [
        result.rows[name]["error"] for name in ("snapshot 3", "last 2", "last 3")
    ]
    assert_near(torch.tensor(disagreement.images[0].get_array().data), (classes[:, None] != classes).double().mean(-1))
    assert reliability.lines[1].get_label() == "snapshot 3"
    assert list(plot_learning_rate(cycles).axes[0].lines[1].get_xdata()) == [4, 8, 12]


@pytest.mark.parametrize(
    ("task", "average"), [("multiclass", "softmax"), ("multiclass", "mean"), ("multilabel", "sigmoid")]
)
def test_a_temperature_is_recovered_and_kept_in_the_state(task, average):
    states, x = members_of(layers(), scale=1), torch.randn(20_000, 4)
    ensemble = SnapshotEnsembleModule(layers(), states, average=average)
    logits = ensemble(x) / 0.6
    labels = logits.softmax(1).multinomial(1)[:, 0] if task == "multiclass" else logits.sigmoid().bernoulli()
    temperature = fit_temperature(ensemble, [(x, labels)], task=task)
    assert temperature == pytest.approx(0.6, rel=0.04)
    restored = SnapshotEnsembleModule(layers(), states, average=average)
    restored.load_state_dict(ensemble.state_dict())
    expected = logits * 0.6 / temperature
    assert_near(restored.to_module()(x), expected.log_softmax(1) if average == "softmax" else expected, 1e-5)
