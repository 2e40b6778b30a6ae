"""The user's own steps and hooks, on real architectures."""

from functools import partial

import lightning as L
import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics import Accuracy, MaxMetric, MeanMetric

from lightning_snapshot import SnapshotEnsembleCallback, SnapshotEnsembleModule
from tests.support import (
    Boom,
    Net,
    On,
    assert_near,
    assert_same,
    batch_of,
    fail_at,
    fit,
    layers,
    loaded,
    loader,
    log_mean_softmax,
    mean_of,
    members_of,
    one_by_one,
    state_of,
    steady,
    trainer,
)

X, Y = loader().dataset.tensors


def truth_of(states, make=Net):
    return log_mean_softmax(one_by_one(make, states, lambda model: model(X)))


class Templated(L.LightningModule):
    """In the manner of lightning-hydra-template."""

    def __init__(self, net, optimizer):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net, self.events = net, []
        self.accuracy, self.mean_loss, self.best = Accuracy("multiclass", num_classes=3), MeanMetric(), MaxMetric()
        self.accuracy.persistent(True)

    def setup(self, stage):
        self.events.append(stage)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return cross_entropy(self.forward(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        logits = self.forward(batch[0])
        self.mean_loss(cross_entropy(logits, batch[1]))
        self.accuracy(logits, batch[1])
        self.log_dict({"loss": self.mean_loss, "accuracy": self.accuracy})

    def on_validation_epoch_end(self):
        self.best(self.accuracy.compute())
        self.log("best", self.best.compute())
        self.events.append(self.trainer.state.fn)

    def configure_optimizers(self):
        return self.hparams.optimizer(params=self.parameters())


@pytest.mark.filterwarnings("ignore:Attribute 'net' is an instance")
def test_metrics_logging_and_hooks_run_on_the_ensembles_output():
    def make():
        return Templated(layers(), partial(torch.optim.Adam, lr=0.1))

    cycles, model = SnapshotEnsembleCallback(3), make()
    trainer(cycles, max_epochs=3).fit(make(), loader())
    (result,) = trainer().validate(
        SnapshotEnsembleModule(model, cycles.snapshots, average="softmax"), loader(), verbose=False
    )
    truth = truth_of([snapshot.state_dict() for snapshot in cycles.snapshots], make)
    accuracy = (truth.argmax(1) == Y).double().mean().item()
    assert result == pytest.approx({"loss": cross_entropy(truth, Y).item(), "accuracy": accuracy, "best": accuracy})
    assert model.events == ["validate", "validate"]
    assert model._trainer is None


class Data(L.LightningDataModule):
    def test_dataloader(self):
        return [loader(), loader()]


class SelfContained(Net):
    def test_dataloader(self):
        return Data().test_dataloader()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0], (batch[1] + dataloader_idx) % 3

    def test_step(self, batch, batch_idx, dataloader_idx):
        self.log("loss", cross_entropy(self(batch[0]), batch[1]))


@pytest.mark.filterwarnings("ignore:You have overridden `on_after_batch_transfer`")
@pytest.mark.parametrize("datamodule", [None, Data()])
def test_several_dataloaders_from_the_module_or_a_datamodule(datamodule):
    states = members_of(Net())
    results = trainer().test(
        SnapshotEnsembleModule(SelfContained(), states, average="softmax"), datamodule=datamodule, verbose=False
    )
    expected = [cross_entropy(truth_of(states), (Y + shift) % 3).item() for shift in (0, 1)]
    assert [result[f"loss/dataloader_idx_{index}"] for index, result in enumerate(results)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("32-true", 1e-5), ("64-true", 1e-5), ("bf16-mixed", 0.05), ("bf16-true", 0.05), ("16-true", 0.01)],
)
def test_every_precision_reaches_the_members_and_not_the_model(precision, tolerance):
    class Casting(Net):
        def predict_step(self, batch):
            return self(batch[0].to(self.dtype))

    model = Casting()
    before, states = state_of(model), members_of(model)
    outputs = torch.cat(
        trainer(precision=precision).predict(SnapshotEnsembleModule(model, states, average="softmax"), loader())
    )
    assert_near(outputs, truth_of(states), tolerance)
    assert outputs.dtype == {"64-true": torch.float64, "bf16-true": torch.bfloat16, "16-true": torch.float16}.get(
        precision, torch.float32
    )
    torch.testing.assert_close(state_of(model), before, rtol=0, atol=0)


def test_a_plain_module_predicts_and_a_missing_step_is_lightnings_error():
    states = members_of(layers())
    ensemble = SnapshotEnsembleModule(layers(), states, average="softmax")
    assert_near(torch.cat(trainer().predict(ensemble, torch.utils.data.DataLoader(X, 8))), truth_of(states, layers))
    with pytest.raises(Exception, match="No `test_step"):
        trainer().test(ensemble, loader())


def test_a_subclass_is_still_a_lightning_module():
    class Doubling(SnapshotEnsembleModule):
        def forward(self, x):
            return 2 * super().forward(x)

    states = members_of(layers())
    (output,) = trainer().predict(Doubling(layers(), states, average="softmax"), torch.utils.data.DataLoader(X, 32))
    assert_near(output, 2 * truth_of(states, layers))


@pytest.mark.parametrize("rebuild", [lambda _: layers(), lambda net: torch.compile(net, backend="eager")])
def test_a_module_that_rebuilds_or_wraps_its_layers_in_setup_still_runs_the_members(rebuild):
    class Rebuilding(Net):
        def setup(self, stage):
            self.net = rebuild(self.net)

    model, states = Rebuilding(), members_of(Net())
    before = list(model.parameters())
    outputs = trainer().predict(SnapshotEnsembleModule(model, states, average="softmax"), loader())
    assert_near(torch.cat(outputs), truth_of(states))
    assert_same(list(model.parameters()), before)


def test_a_submodule_that_was_replaced_afterwards_is_an_error():
    model = Net()
    ensemble = SnapshotEnsembleModule(model, members_of(model))
    model.net[3] = nn.Linear(6, 3)
    with pytest.raises(RuntimeError, match=r"net\.3 has been replaced"):
        ensemble(X)


def stepping(step):
    class Model(Net):
        def predict_step(self, batch):
            return step(self, batch[0])

    return Model()


@pytest.mark.parametrize(
    "step",
    [
        lambda self, x: self.net(x),
        lambda self, x: self.net.forward(x),
        lambda self, x: self(x) + self.net[3](torch.ones(6)),
        lambda self, x: self(x) + self.net[3].weight.data.T[0],
        lambda self, x: self(x) + torch.cat([parameter.flatten() for parameter in self.parameters()]).sum(),
    ],
)
def test_a_step_that_bypasses_the_averaged_call_is_an_error(step):
    with pytest.raises(RuntimeError, match=r'differs between members.*`target="net"`'):
        trainer().predict(SnapshotEnsembleModule(stepping(step), members_of(Net())), loader())


def test_a_value_that_forward_stashes_is_not_one_members_in_silence():
    class Stashing(Net):
        def forward(self, x):
            self.penalty = self.net(x).square().mean()
            return self.net(x)

        def predict_step(self, batch):
            return self(batch[0]) + self.penalty

    with pytest.raises(RuntimeError, match="used penalty, which differs"):
        trainer().predict(SnapshotEnsembleModule(Stashing(), members_of(Net())), loader())


@pytest.mark.parametrize(
    "call", [lambda self, x: self.net(x), lambda self, x: self.net.forward(x), lambda self, x: self(x)]
)
def test_a_target_is_averaged_however_it_is_called(call):
    def step(self, x):
        weight = next(self.parameters())
        return call(self, x.to(weight).to(weight.device, weight.dtype)) + weight.new_zeros(len(weight) // 2)

    states = members_of(Net())
    ensemble = SnapshotEnsembleModule(stepping(step), states, average="softmax", target="net")
    assert_near(torch.cat(trainer().predict(ensemble, loader())), truth_of(states))


def test_a_harmless_use_of_the_weights_has_a_way_out():
    states, model = members_of(Net()), stepping(lambda self, x: (self(x), self.net[0].weight.norm()))
    (output, norm), *_ = trainer().predict(
        SnapshotEnsembleModule(model, states, average="softmax", outside_target="newest"), loader()
    )
    assert_near([output, norm], [truth_of(states)[:8], states[-1]["net.0.weight"].norm()])


class Diffusion(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.denoiser, self.decoder = nn.Sequential(nn.Linear(3, 8), nn.SiLU(), nn.Linear(8, 2)), nn.Linear(2, 2)
        self.register_buffer("noise", torch.linspace(1, 0.1, 4))

    def sample(self, denoiser=None, decoder=None):
        torch.manual_seed(3)
        x = torch.randn(5, 2)
        for level in self.noise:
            x = x - 0.3 * (denoiser or self.denoiser)(torch.cat([x, level.expand(5, 1)], 1)) + level * torch.randn(5, 2)
        return (decoder or self.decoder)(x)


def test_a_sampler_runs_on_the_averaged_denoiser():
    model = Diffusion()
    states = members_of(model)
    members = one_by_one(Diffusion, states, lambda member: member)
    with SnapshotEnsembleModule(model, states, target=["denoiser", model.decoder]).applied():
        result = model.sample()
    parts = [
        lambda x, name=name: mean_of(getattr(m, name)(x) for m in members).float() for name in ("denoiser", "decoder")
    ]
    assert_near(result, model.sample(*parts))


def bert():
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, num_labels=3
    )
    return transformers.BertForSequenceClassification(config)


TOKENS = torch.randint(1, 20, (8, 5), generator=torch.Generator().manual_seed(0))


def test_a_hugging_face_classifier_with_labels():
    states, labels = members_of(bert()), batch_of(0)[1]
    with pytest.raises(ValueError, match="loss_fn"):
        SnapshotEnsembleModule(bert(), states, average="softmax")(TOKENS, labels=labels)
    ensemble = SnapshotEnsembleModule(
        bert(), states, average="softmax", loss_fn=lambda output, _, labels, **__: cross_entropy(output.logits, labels)
    )
    truth = log_mean_softmax(one_by_one(bert, states, lambda model: model(TOKENS).logits))
    output = ensemble(TOKENS, labels=labels, output_hidden_states=True)
    assert type(output) is transformers.modeling_outputs.SequenceClassifierOutput
    assert_near(
        [output.logits, output["logits"], output.loss, output[0]], [truth] * 2 + [cross_entropy(truth, labels)] * 2
    )
    assert_near(ensemble(TOKENS, labels=labels, return_dict=True).logits, truth)
    assert_near(
        output.hidden_states[1],
        mean_of(one_by_one(bert, states, lambda m: m(TOKENS, output_hidden_states=True).hidden_states[1])),
    )


def validated(model, *callbacks):
    return trainer(*callbacks).validate(model, loader(), verbose=False)[0]


class Switching(Net):
    """In training mode, its last layer gives outputs in other units."""

    def __init__(self, switch):
        super().__init__()
        self.switch = switch

    def forward(self, x):
        return self.net(x) * (1 if self.net[3].training else 10)

    def on_validation_model_eval(self):
        self.switch(self)


@pytest.mark.parametrize(
    "switch",
    [
        lambda self: (self.eval(), self.net[3].train()),
        lambda self: (L.LightningModule.on_validation_model_eval(self), self.net[3].train()),
        lambda self: self.net[3].eval(),
        lambda self: None,
    ],
)
@pytest.mark.parametrize("target", [None, "net"])
def test_the_models_own_switch_to_evaluation_reaches_the_members_for_that_run(switch, target):
    model, (state,) = Switching(switch), members_of(Net(), 1)
    ensemble = SnapshotEnsembleModule(model, [state, state], target=target)
    assert validated(ensemble) == pytest.approx(validated(loaded(Switching(switch), state).train()))
    assert_near(ensemble(X), loaded(Switching(switch), state)(X), 1e-5)
    assert all(module.training for module in model.modules())


class Accounting(L.Callback):
    """In the manner of libraries that keep their metrics in a callback."""

    def setup(self, trainer, model, stage):
        assert (type(model), model.trainer) == (Configuring, trainer)
        model.factor = 3

    def on_validation_batch_end(self, trainer, model, outputs, batch, batch_idx):
        model.accuracy(outputs, batch[1])
        model.log("accuracy", model.accuracy)
        self.log("size", outputs.abs().mean())


class Configuring(Net):
    factor = 1

    def __init__(self):
        super().__init__()
        self.accuracy, self.callback = Accuracy("multiclass", num_classes=3), Accounting()

    def configure_callbacks(self):
        return self.callback

    def forward(self, x):
        return self.factor * self.net(x)

    def validation_step(self, batch):
        return self(batch[0])


def test_the_callbacks_that_the_model_configures_get_the_model():
    model, states = Configuring(), members_of(Net())
    truth = 3 * mean_of(one_by_one(Net, states, lambda member: member(X)))
    expected = {"accuracy": (truth.argmax(1) == Y).double().mean().item(), "size": truth.abs().mean().item()}
    ensemble = SnapshotEnsembleModule(model, states)
    assert [validated(ensemble), validated(ensemble)] == [pytest.approx(expected)] * 2
    assert not {"setup", "on_validation_batch_end"} & vars(model.callback).keys()


def test_an_average_that_the_model_configures_does_not_take_the_members_place():
    model, ema, states = Net(), steady(), members_of(Net())
    model.configure_callbacks = lambda: [ema]
    run = fit(model)
    ensemble = SnapshotEnsembleModule(model, states, average="softmax")
    expected = pytest.approx(cross_entropy(truth_of(states), Y).item())
    assert [validated(ensemble)["loss"], run.validate(ensemble, loader(), verbose=False)[0]["loss"]] == [expected] * 2


def test_a_name_that_both_the_model_and_the_ensemble_log_is_refused():
    ensemble = SnapshotEnsembleModule(Net(), members_of(Net()))
    assert set(validated(ensemble, On(validation_batch_end=lambda _, module: module.log("other", 1.0)))) == {
        "loss",
        "other",
    }
    with pytest.raises(RuntimeError, match="Both the model and the ensemble log 'loss'"):
        validated(ensemble, On(validation_batch_end=lambda _, module: module.log("loss", 1.0)))


@pytest.mark.parametrize("hook", ["validation_start", "validation_batch_end", "validation_end"])
def test_a_run_that_fails_leaves_the_model_and_the_trainer_as_they_were(hook):
    model, run = Net(), trainer(fail_at(0, hook))
    before, attributes, states = state_of(model), dict(vars(model)), members_of(model)
    ensemble = SnapshotEnsembleModule(model, states, average="softmax")
    with pytest.raises(Boom):
        run.validate(ensemble, loader())
    assert (vars(model), {type(each) for each in model.parameters()}) == (attributes, {nn.Parameter})
    assert not {"teardown", "on_exception"} & vars(run.strategy).keys()
    assert_same(state_of(model), before)
    assert validated(ensemble)["loss"] == pytest.approx(cross_entropy(truth_of(states), Y).item())


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
@pytest.mark.parametrize("target", [None, "net"])
def test_the_model_can_be_moved_or_given_to_a_trainer_inside_applied(precision, target):
    model, states = Net(), members_of(Net())
    ensemble = SnapshotEnsembleModule(model, states, average="softmax", target=target)
    with ensemble.applied():
        outputs = [torch.cat(trainer(precision=precision).predict(model, loader()))]
        model.net[0].to("cpu")
        outputs.append(model.double()(X.double()))
        assert model.dtype == ensemble.dtype == outputs[1].dtype == torch.float64
    assert_near(outputs, [truth_of(states)] * 2)
    torch.testing.assert_close(state_of(model), state_of(Net()), rtol=0, atol=0)
    assert model.dtype == torch.float32


def test_a_step_that_reaches_the_models_own_weights_through_a_list_is_an_error():
    model = stepping(lambda self, x: self(x) + self.kept[0])
    model.kept = [model.net[3].bias]
    with pytest.raises(RuntimeError, match=r"used net\.3\.bias, which differs"):
        trainer().predict(SnapshotEnsembleModule(model, members_of(model)), loader())


@pytest.mark.parametrize("wrap", [lambda model: model, partial(torch.compile, backend="eager")])
def test_a_compiled_model_keeps_its_steps_decorated_or_not(wrap):
    class Decorated(Net):
        @torch.no_grad()
        def predict_step(self, batch):
            return self(batch[0])

    states = members_of(Net())
    outputs = trainer().predict(SnapshotEnsembleModule(wrap(Decorated()), states, average="softmax"), loader())
    assert_near(torch.cat(outputs), truth_of(states))


class Collating(Net):
    def collate(self, items):
        return torch.stack(items)

    def predict_dataloader(self):
        return [torch.utils.data.DataLoader(X, batch_size=32, collate_fn=self.collate, num_workers=1)] * 2

    def predict_step(self, batch, batch_idx, dataloader_idx):
        return self(batch)


def test_workers_can_take_the_model_along_during_a_run():
    states = members_of(Net())
    outputs = trainer().predict(SnapshotEnsembleModule(Collating(), states, average="softmax"))
    assert_near(outputs, [[truth_of(states)]] * 2)
