"""The promises of an average, on other people's modules."""

import argparse

import diffusers
import pytest
import timm.utils
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_snapshot import EMA, InversePower, load_weights
from tests.libraries.modules import MODULES, Task, adapted, build, gpt2, next_token, t5, tokens, unet
from tests.support import (
    On,
    Trace,
    assert_near,
    assert_same,
    average_of,
    layers,
    loaded,
    state_of,
    steady,
    trainer,
)

# Merging and unmerging rounds the weights that it passes through, and the average passes through in place of the raw.
ROUNDS = ("lora", "dora", "lora_layers", "schedule_free")
EACH_MODULE = pytest.mark.parametrize("name", MODULES)


def fit(model, *callbacks, path=None, **options):
    reseed = On(train_batch_start=lambda run, _: torch.manual_seed(run.global_step))
    run = trainer(reseed, *callbacks, max_epochs=3, **options)
    run.fit(model, ckpt_path=path, weights_only=False if path else None)
    return run


def by_hand(model, states):
    """Trained parameters and normalization statistics are averaged, and everything else is the last state's."""
    trained = {name for name, value in model.named_parameters(remove_duplicate=False) if value.requires_grad}
    average = average_of(states, 0.7)
    averaged = [key for key in average if key in trained or key.endswith(("running_mean", "running_var"))]
    return states[-1] | {key: average[key] for key in averaged}


def score(name, state):
    return trainer().validate(loaded(build(name), state).train(), verbose=False)[0]["val_loss"]


@EACH_MODULE
def test_it_only_watches_and_scores_and_ships_the_average(name):
    fit(build(name), alone := Trace())
    model, ema, saving = build(name), steady(validate_both=True), ModelCheckpoint(".", "last")
    logged = fit(model, ema, trace := Trace(), saving).callback_metrics
    assert_near(trace.states, alone.states, 1e-4 if name in ROUNDS else 0)
    average, raw = by_hand(model, trace.states), trace.states[-1]
    shipped = torch.load("last.ckpt", weights_only=False)["state_dict"]
    assert_near(
        [state_of(model), ema.averaged_state_dict(), shipped, ema.raw_state_dict()], [*[average] * 3, raw], 1e-5
    )
    if name != "schedule_free":  # Its score depends on the optimizer's state too.
        found = [logged["val_loss"].item(), logged["val_loss_raw"].item()]
        assert_near(found, [score(name, average), score(name, raw)], 1e-5)


@pytest.mark.parametrize("name", [name for name in MODULES if name != "moco"])  # lightly does not save its queue.
def test_a_resumed_run_ends_the_same(name):
    fit(build(name), whole := steady(), ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    fit(build(name), resumed := steady(), path="epoch=0.ckpt")
    sets = [[ema.averaged_state_dict(), ema.raw_state_dict()] for ema in (resumed, whole)]
    assert_near(*sets, 1e-4 if name in ROUNDS else 0)


@EACH_MODULE
def test_the_module_is_a_new_model_with_the_average_and_using_it_changes_nothing(name):
    fit(build(name), alone := steady())
    model, ema, trace, found = build(name), steady(), Trace(), []

    def loss(module):
        batch = next(iter(model.val_dataloader()))
        with torch.no_grad():
            return module.loss(module.net, batch) if isinstance(module, Task) else module(batch.bmg)

    def teach(run, _):
        if run.global_step in (1, 2, 5, 12):
            found.append([loss(ema.module), loss(loaded(build(name), by_hand(model, trace.states)))])

    fit(model, ema, trace, On(train_batch_end=teach))
    assert_near(*zip(*found, strict=True), 1e-4)
    assert_same(*([each.averaged_state_dict(), each.raw_state_dict()] for each in (ema, alone)))


def test_a_schedule_free_optimizer_scores_its_own_view_of_the_average():
    model, ema, trace, seen = build("schedule_free"), steady(), Trace(), []
    run = fit(model, ema, trace, On(validation_epoch_end=lambda *_: seen.append(state_of(model))))
    average, z = by_hand(model, trace.states)["net.3.weight"], run.optimizers[0].state[model.net[3].weight]["z"]
    assert_near(seen[-1]["net.3.weight"], average + (1 - 1 / 0.9) * (z - average))


@pytest.mark.parametrize("make", [gpt2, t5, adapted])
def test_the_module_generates(make):
    model, ema, trace, prompt = Task(make(), next_token, tokens), steady(), Trace(), tokens()
    fit(model, ema, trace)
    reference = loaded(Task(make(), next_token, tokens), by_hand(model, trace.states))
    options = {"max_new_tokens": 5, "num_beams": 2, "output_logits": True, "return_dict_in_generate": True}
    with ema.raw_weights():
        found, expected = (each.net.generate(input_ids=prompt, **options) for each in (ema.module, reference))
    assert_near([found.sequences, found.logits], [expected.sequences, expected.logits], 1e-5)


@pytest.mark.parametrize("make", [gpt2, adapted, lambda: adapted(modules_to_save=["lm_head"])])
def test_the_module_can_be_merged_and_saved_after_each_step(make):
    ema, prompt = EMA(model := make().eval(), 0.5, warmup=None), tokens()
    states, reference = [state_of(model)], make()
    for _ in range(2):
        shake(model)
        ema.update()
        states.append(state_of(model))
        expected = loaded(reference, average_of(states, 0.5))(prompt).logits
        (ema.module if make is gpt2 else ema.module.merge_and_unload()).save_pretrained("saved")
        saved = transformers.AutoModelForCausalLM.from_pretrained("saved")
        assert_near([saved(prompt).logits, ema.module(prompt).logits], [expected] * 2, 1e-5)
        assert_same(state_of(model), states[-1])


def shake(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)


def test_a_diffusers_average_is_continued_as_diffusers_would_and_samples():
    model, other = unet(), unet()
    theirs = diffusers.EMAModel(model.parameters(), use_ema_warmup=True)
    ours = EMA(model, InversePower())
    for step in range(6):
        shake(model)
        theirs.step(model.parameters())
        theirs.copy_to(other.parameters())
        if step == 2:
            ours.set_average(other.state_dict(), steps=theirs.optimization_step)
        elif step > 2:
            ours.update()
    assert_near(ours.averaged_state_dict(), other.state_dict())

    def sample(net):
        pipeline = diffusers.DDPMPipeline(net, diffusers.DDPMScheduler(3, beta_schedule="linear"))
        pipeline.scheduler.set_timesteps = lambda _: setattr(pipeline.scheduler, "timesteps", torch.tensor([2, 1]))
        return pipeline(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images

    assert_near(sample(ours.module), sample(other.eval()), 1e-4)


def test_a_timm_checkpoint_is_read_and_its_average_continued():
    model = layers()
    theirs = timm.utils.ModelEmaV3(model, decay=0.5)
    shake(model)
    theirs.update(model)
    optimizer, options = torch.optim.SGD(model.parameters()), argparse.Namespace(model="x")
    timm.utils.CheckpointSaver(model, optimizer, options, theirs, checkpoint_dir=".").save_checkpoint(0, 1.0)
    with pytest.raises(ValueError, match=r"argparse\.Namespace"):
        load_weights("last.pth.tar")
    assert_same(load_weights("last.pth.tar", "raw", weights_only=False), model.state_dict())
    ours = EMA(model, 0.5)
    ours.set_average(load_weights("last.pth.tar", weights_only=False))
    shake(model)
    theirs.update(model)
    ours.update()
    assert_near(ours.averaged_state_dict(), theirs.module.state_dict())
