import copy
import csv
import functools
import pickle

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

from lightning_snapshot import DistillationCallback, SnapshotEnsembleCallback, SnapshotEnsembleModule
from tests.cycles.test_rewind import ByStep, by_hand, members
from tests.distillation.support import kl
from tests.support import (
    Boom,
    Gan,
    Net,
    NetCode,
    On,
    assert_near,
    assert_same,
    average_of,
    batch_of,
    fail_at,
    fit,
    loaded,
    members_of,
    read,
    score,
    state_of,
    steady,
    trainer,
)

X = batch_of(7)[0]


class HandDistilled(ByStep):
    def __init__(self, states):
        super().__init__()
        self.teachers = [loaded(Net(), state).requires_grad_(False) for state in states]

    def loss_at(self, step):
        x = batch_of(step)[0]
        return kl([teacher(x) for teacher in self.teachers], self(x)).mean()


def distilling(model, states=None):
    return DistillationCallback(SnapshotEnsembleModule(model, states or members_of(Net()), average="softmax"))


def test_it_composes_with_an_average_and_with_cycles_and_resumes():
    def run(path=None):
        model, ema, cycles = ByStep(), steady(), SnapshotEnsembleCallback(2, rewind=0.5)
        saving = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
        fit(model, distilling(model, teachers), ema, cycles, saving, path=path)
        return [members(cycles), state_of(model)]

    teachers = members_of(Net())
    states, beginnings = by_hand(HandDistilled(teachers), [4, 4], 0.5)
    assert_near(whole := run(), [states[4::4], average_of([beginnings[1], *states[5:]], 0.7)])
    assert_same([run("step=3.ckpt"), run("step=6.ckpt")], [whole] * 2)


def test_the_usual_way_from_cycles_to_one_model():
    model, cycles = ByStep(), SnapshotEnsembleCallback(2)
    fit(model, cycles)
    twin, callback = (
        loaded(HandDistilled(members(cycles)), state_of(model)).train(),
        distilling(model, cycles.snapshots),
    )
    before, attributes = callback.ensemble(X), [set(vars(module)) for module in model.modules()]
    run = fit(model, callback, SnapshotEnsembleCallback(1))
    assert_near(state_of(model), by_hand(twin, [8], 0)[0][-1])
    assert run.callback_metrics["loss"].item() == pytest.approx(score(loaded(Net(), state_of(model))))
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert_same(callback.ensemble(X), before)


def test_nothing_of_the_ensemble_is_saved():
    for name, callbacks in {"with": [distilling(Net())], "without": []}.items():
        fit(Net(), *callbacks).save_checkpoint(name)
    assert read("with").keys() == read("without").keys()
    assert read("with")["state_dict"].keys() == read("without")["state_dict"].keys()
    assert read("with")["callbacks"] == {}


def test_copies_that_the_step_makes_are_plain_models():
    class Copying(ByStep):
        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                twin, teacher = copy.deepcopy(self.net).eval(), ema.module
                twin[3].bias.data += 1
                seen.extend([twin(X) - 1, loaded(Net(), state_of(self))(X)])
                seen.extend([teacher(X), loaded(Net(), ema.averaged_state_dict())(X)])
            return super().training_step(batch, batch_idx)

    for target in (None, "net"):
        model, ema, seen, states = Copying(), steady(use="raw"), [], members_of(Net())
        callback = DistillationCallback(SnapshotEnsembleModule(model, states, average="softmax", target=target))
        trainer(ema, callback, SnapshotEnsembleCallback(1), max_epochs=1).fit(model)
        assert_near([seen[::2], state_of(model)], [seen[1::2], by_hand(HandDistilled(states), [4], 0)[0][-1]])


def test_the_divergence_is_logged():
    states = members_of(Net())
    fit(ByStep(), distilling(Net(), states), logger=(logger := CSVLogger(".")), log_every_n_steps=1)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        first = next(csv.DictReader(file))["distillation_divergence"]
    assert float(first) == pytest.approx(HandDistilled(states).loss_at(0).item(), 1e-5)


def test_a_failed_run_leaves_nothing_behind_and_the_callback_pickles_at_any_time():
    model, copies = Net(), []
    callback = distilling(model)
    with pytest.raises(Boom):
        fit(model, callback, On(train_start=lambda *_: copies.append(pickle.dumps(callback))), fail_at(2))
    assert not {"training_step", "forward"} & vars(model).keys()
    results = [Net(), Net()]
    for result, each in zip(results, (callback, pickle.loads(copies[0])), strict=True):
        fit(result, each)
    assert_same(*map(state_of, results))


@pytest.mark.filterwarnings("ignore")
def test_the_tuner_leaves_it_working():
    model, states = ByStep(), members_of(Net())
    run = trainer(distilling(model, states), SnapshotEnsembleCallback(1), max_steps=4)
    Tuner(run).lr_find(model, num_training=5, update_attr=False)
    run.fit(model)
    assert_near(state_of(model), by_hand(HandDistilled(states), [4], 0)[0][-1])


class Bypassing(Net):
    def training_step(self, batch, batch_idx):
        return self.net(batch[0]).sum()


class Skipping(Net):
    def training_step(self, batch, batch_idx):
        return None


def test_a_step_may_be_skipped():
    with pytest.warns(UserWarning, match="returned `None`"):
        fit(model := Skipping(), distilling(Net()))
    assert_same(state_of(model), state_of(Net()))


def test_what_cannot_be_distilled_is_refused():
    callback, deeper = distilling(Net()), SnapshotEnsembleModule(Net(), members_of(Net()), target="net.3")
    cases = {
        "manual optimization": lambda: fit(Gan(), callback),
        "no prediction.*`target`": lambda: fit(Bypassing(), callback),
        r"shape \(8, 3\).*\(8, 5\)": lambda: fit(Net(lambda: torch.nn.Linear(4, 5)), callback),
        "no such submodule": lambda: fit(Net(lambda: torch.nn.Linear(4, 3)), DistillationCallback(deeper)),
        "part of the ensemble": lambda: fit(callback.ensemble.members[-1], callback),
        "only one": lambda: fit(Net(), callback, distilling(Net())),
        "must be a SnapshotEnsembleModule": lambda: DistillationCallback(Net()),
        "weight": lambda: DistillationCallback(deeper, weight=1.5),
        "temperature": lambda: DistillationCallback(deeper, temperature=0),
        "mask": lambda: DistillationCallback(deeper, mask="attention_mask"),
    }
    for message, action in cases.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            action()


def passed_through(step):
    return functools.wraps(step)(lambda *args: step(*args))


class Decorated(ByStep):
    @passed_through
    def training_step(self, batch):
        return self.loss(0)


class FromAnIterator(ByStep):
    def training_step(self, dataloader_iter):
        next(dataloader_iter)
        return self.loss(0)


class BuiltLate(ByStep):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        self.net = self.net or Net().net


class Legacy(NetCode, pytorch_lightning.LightningModule):
    def loss(self, batch_idx):
        return ByStep.loss_at(self, self.global_step)


@pytest.mark.filterwarnings("ignore:Found `dataloader_iter`")
@pytest.mark.parametrize("kind", [Decorated, FromAnIterator, BuiltLate, Legacy])
def test_modules_that_are_written_in_other_ways(kind):
    model, states, namespace = kind(), members_of(Net()), pytorch_lightning if kind is Legacy else lightning
    trainer(distilling(Net(), states), SnapshotEnsembleCallback(2, rewind=0.5), namespace=namespace, max_steps=4).fit(
        model
    )
    assert_near(state_of(model), by_hand(HandDistilled(states), [2, 2], 0.5)[0][-1])
