"""Rewinding and distilling, on other people's modules."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.functional import mse_loss

from lightning_snapshot import DistillationCallback, EMACallback, SnapshotEnsembleCallback, SnapshotEnsembleModule
from tests.distillation.support import gradients_of
from tests.libraries.modules import MODULES, build
from tests.libraries.test_ensembles import TARGETS, fresh, varied
from tests.support import On, assert_near, mean_of, trainer


def first_gradients(model, *callbacks):
    seen = []
    look = On(
        train_batch_start=lambda *_: torch.manual_seed(1),
        before_optimizer_step=lambda *_: seen.append(gradients_of(model)),
    )
    trainer(*callbacks, look, max_steps=1, limit_val_batches=0).fit(model)
    return seen[0]


def distilled_by_hand(name, states, target):
    def prediction(output):
        return output if torch.is_tensor(output) else output.get("logits", output.get("sample"))

    def ask(_, args, kwargs):
        with torch.no_grad():
            taught.append(mean_of(prediction(member(*args, **kwargs)) for member in members).float())

    def training_step(*args):
        own = step(*args[: step.__code__.co_argcount - 1])
        return (sum(map(mse_loss, outputs, taught, strict=True)) / len(outputs) + own) / 2

    model, members = build(name), [fresh(name, state).eval().get_submodule(target) for state in states]
    step, taught, outputs, model.training_step = model.training_step, [], [], training_step
    model.get_submodule(target).register_forward_pre_hook(ask, with_kwargs=True)
    model.get_submodule(target).register_forward_hook(lambda *call: outputs.append(prediction(call[2])))
    return model


@pytest.mark.parametrize("name", MODULES)
def test_the_gradient_is_that_of_a_distillation_written_by_hand(name):
    model, target = build(name), TARGETS.get(name, ["net"])[0]
    ensemble = SnapshotEnsembleModule(model, states := varied(model), target=target)
    if name == "molecules":  # chemprop's training step goes around `forward`.
        with pytest.raises(RuntimeError, match="no prediction"):
            first_gradients(model, DistillationCallback(ensemble))
        return
    found = first_gradients(model, DistillationCallback(ensemble, weight=0.5))
    assert_near(found, first_gradients(distilled_by_hand(name, states, target)), 1e-4)


@pytest.mark.parametrize("name", MODULES)
def test_the_second_cycle_begins_halfway_back(name):
    def trained(*_):
        seen.append({key: each.detach().clone() for key, each in model.named_parameters() if each.requires_grad})

    model, seen = build(name), []
    look = On(train_start=trained, train_batch_start=trained, train_batch_end=trained)
    with pytest.warns(UserWarning, match="overrides") if name == "molecules" else nullcontext():
        trainer(SnapshotEnsembleCallback(2, rewind=0.5), EMACallback(), look, max_epochs=2).fit(model)
    first, end, begun = seen[0], seen[8], seen[9]
    assert_near(begun, {key: (first[key] + end[key]) / 2 for key in first}, 1e-5)
