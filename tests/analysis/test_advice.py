"""`compare` by `task`, and `fit_temperature`, give the figures that the module's own validation would."""

import gc
import math

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torchmetrics.classification import MulticlassAccuracy, MultilabelAccuracy

from lightning_snapshot import SnapshotEnsembleModule, compare, fit_temperature, recalibrate_batchnorm
from lightning_snapshot.analysis import scoring
from tests.analysis.test_compare import X, Y, compared, data, shaped
from tests.ensemble.test_generation import gpt2, t5
from tests.support import (
    Net,
    assert_near,
    layers,
    loaded,
    loader,
    log_mean_softmax,
    members_of,
    one_by_one,
    state_of,
    trainer,
)


class Transferring(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.ones(4))

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return {"x": batch[0], "y": batch[1]}

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch["x"].to(device), batch["y"].to(device)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (batch[0] - self.centre) * (3 if self.trainer.training else 2), batch[1]

    def on_validation_model_eval(self):
        self.eval()
        self.net[3].train()

    def forward(self, x):
        return self.net(x) * (0.5 if self.net[3].training else 1)


class Shifting(L.LightningDataModule):
    def setup(self, stage):
        self.loader = loader()

    def val_dataloader(self):
        return self.loader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + self.trainer.validating, batch[1]


@pytest.mark.filterwarnings("ignore:You have overridden")
@pytest.mark.parametrize("source", [lambda: {"dataloaders": loader()}, lambda: {"datamodule": Shifting()}])
@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed"])
def test_batches_go_through_the_transfer_hooks_with_a_trainer_attached(source, precision):
    model, states, run = Transferring(), members_of(Transferring()), trainer(precision=precision)
    options = {key.removesuffix("s"): value for key, value in source().items()}
    result = compare(model, states, **options, task="multiclass", trainer=run, progress=False)
    (own,) = run.validate(loaded(Transferring(), states[0]), **source(), verbose=False)
    assert result.rows["snapshot 1"]["nll"] == pytest.approx(own["loss"], rel=1e-5)
    assert (model._trainer, model.training, model.dtype) == (None, True, torch.float32)


def test_a_plain_module_is_compared_through_a_datamodules_hooks():
    states, options = members_of(layers()), {"task": "multiclass", "train_dataloader": loader(2), "progress": False}
    found = compare(layers(), states, datamodule=Shifting(), **options)
    assert found.rows == compare(layers(), states, [(x + 1, y) for x, y in loader()], **options).rows


def test_the_temperature_and_the_statistics_see_the_same_batches():
    states, (x, y) = members_of(Transferring()), loader(20).dataset.tensors
    y = SnapshotEnsembleModule(Transferring(), states)(2 * (x - 1)).softmax(1).multinomial(1)[:, 0]
    plain = [{key: value for key, value in state.items() if key != "centre"} for state in states]
    expected = fit_temperature(SnapshotEnsembleModule(Net(), plain), [(2 * (x - 1), y)], task="multiclass")
    found = fit_temperature(SnapshotEnsembleModule(Transferring(), states), [(x, y)], task="multiclass")
    assert found == pytest.approx(expected / 2, rel=1e-4)
    recalibrate_batchnorm(model := Transferring(), [(x, y)])
    assert_near(model.net[1].running_mean, model.net[0](3 * (x - 1)).mean(0), 1e-5)


TOKENS = torch.randint(1, 20, (8, 9), generator=torch.Generator().manual_seed(0))
PADDED = TOKENS.masked_fill(torch.arange(9) < 3, -100)


@pytest.mark.parametrize(
    ("make", "batch", "own"),
    [
        (gpt2, {"input_ids": TOKENS, "labels": TOKENS}, None),
        (gpt2, {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS), "labels": PADDED}, None),
        (gpt2, {"input_ids": TOKENS, "labels": TOKENS.flip(0)}, None),
        (gpt2, (TOKENS, TOKENS), {"input_ids": TOKENS, "labels": TOKENS}),
        (gpt2, (TOKENS[:, :-1], TOKENS[:, 1:]), {"input_ids": TOKENS, "labels": TOKENS}),
        (t5, {"input_ids": TOKENS, "labels": PADDED.flip(1).contiguous()}, None),
    ],
)
def test_a_language_model_is_scored_on_the_tokens_that_its_own_loss_has(make, batch, own):
    states = members_of(make())
    losses = one_by_one(make, states, lambda member: member(**own or batch).loss.item())
    assert compared(make(), states, [batch], class_dim=-1).rows["snapshot 1"]["nll"] == pytest.approx(
        losses[0], rel=1e-5
    )


def test_labels_that_are_the_inputs_of_an_unknown_model_are_ambiguous():
    model = nn.Embedding(20, 20)
    with pytest.raises(ValueError, match="each token or the next"):
        compared(model, members_of(model), [(TOKENS, TOKENS)], class_dim=-1)
    result = compared(model, [state_of(model)], [TOKENS], class_dim=-1, unpack=lambda ids: (ids, ids))
    assert result.rows["snapshot 1"]["nll"] == pytest.approx(cross_entropy(model(TOKENS).mT, TOKENS).item())


@pytest.mark.parametrize(
    ("task", "missing"), [("regression", math.nan), ("multilabel", math.nan), ("multilabel", -100)]
)
def test_missing_labels_are_left_out(task, missing):
    model, states, outputs = shaped(lambda y: y[:, :4])
    labels, used = (X > 0).double(), torch.rand(200, 4) > 0.3
    used[:64] = False
    metrics = {"accuracy": MultilabelAccuracy(4, average="micro", ignore_index=-100)} if task == "multilabel" else {}
    row = compared(model, states, data(y=labels.masked_fill(~used, missing)), task, metrics=metrics).rows["snapshot 1"]
    values, truth = outputs[0, :, :4][used], labels[used]
    if task == "regression":
        assert row["rmse"] == pytest.approx((values - truth).square().mean().sqrt().item())
    else:
        assert row["nll"] == pytest.approx(binary_cross_entropy_with_logits(values, truth).item())
        assert row["accuracy"] == pytest.approx(((values > 0) == truth).double().mean().item())


def test_a_row_that_is_nan_never_wins_and_data_that_is_nan_is_refused():
    model, states, _ = shaped(lambda y: y[:, :3] + y[:, 3:4].sqrt())
    for state, bias in zip(states, (50, 50, -50), strict=True):
        state["layer.bias"][3] = bias
    result = compared(model, states)
    assert all(
        map(math.isnan, [result.rows[name][key] for name in ("snapshot 3", "last 2") for key in ("nll", "error")])
    )
    assert result.best()(X).isfinite().all()
    spoiled = data(X.masked_fill(torch.arange(200)[:, None] == 70, math.nan))
    with pytest.raises(ValueError, match="every candidate is NaN"):
        compared(model, states, spoiled)
    with pytest.raises(ValueError, match="NaN or not finite"):
        fit_temperature(result.best(), spoiled, task="multiclass")


def test_a_metric_cannot_take_the_name_of_a_figure():
    with pytest.raises(ValueError, match="figure of its own named 'nll'"):
        compared(Net(), members_of(Net()), metrics={"nll": MulticlassAccuracy(3)})


@pytest.mark.parametrize("scale", [0.02, 0.3, 1, 30])
def test_the_temperature_is_that_of_a_direct_search(scale):
    logits = torch.randn(500, 50) * 3
    logits[:, 0] = -torch.inf
    labels = logits.softmax(1).multinomial(1)[:, 0]
    ensemble = SnapshotEnsembleModule(nn.PReLU(init=1), [{"weight": torch.ones(1)}])
    found = fit_temperature(ensemble, data(scale * logits, labels), task="multiclass")
    nll = [cross_entropy(scale * logits.double() / (found * factor), labels) for factor in (0.999, 1, 1.001)]
    assert nll[1] == min(nll)


def test_batches_that_are_scored_as_they_come_give_the_same_figures(monkeypatch):
    states = members_of(Net(), 4)
    held = compared(Net(), states)
    monkeypatch.setattr(scoring, "_HELD_BYTES", 0)
    streamed = compared(Net(), states)
    for name in held.rows.keys() - {"greedy"}:
        assert streamed.rows[name] == pytest.approx(held.rows[name])
    assert streamed.greedy == held.greedy
    chosen = log_mean_softmax(one_by_one(Net, [states[index - 1] for index in held.greedy], lambda member: member(X)))
    assert streamed.rows["greedy"]["nll"] == pytest.approx(cross_entropy(chosen, Y).item(), abs=0.05)


@pytest.mark.parametrize("job", ["compare", "temperature"])
def test_memory_does_not_grow_with_the_logits_of_the_validation_set(job):
    model, held = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 4000)), []

    def batches():
        for index in range(60):
            if index in (12, 59):
                tensors = [
                    each for each in gc.get_objects() if type(each) is torch.Tensor and each.layout == torch.strided
                ]
                held.append(sum({each.data_ptr(): each.nbytes for each in tensors}.values()))
            yield TOKENS, TOKENS.flip(0)

    if job == "compare":
        compared(model, members_of(model), batches(), class_dim=-1)
    else:
        fit_temperature(SnapshotEnsembleModule(model, members_of(model), class_dim=-1), batches(), task="multiclass")
    assert held[1] - held[0] < TOKENS.numel() * 4000 * 4
