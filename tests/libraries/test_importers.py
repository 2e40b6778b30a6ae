"""Files that other tools write themselves."""

import argparse
import shutil
from pathlib import Path

import diffusers
import pytest
import timm.utils
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_snapshot import load_weights
from lightning_snapshot.cli.main import main
from tests.libraries.modules import unet
from tests.libraries.test_migrating import nemos_callback
from tests.storage.test_importers import assert_holds, moved, saved
from tests.support import Net, Trace, assert_near, assert_same, average_of, layers, read, state_of, trainer


@pytest.mark.parametrize("layout", ["one file", "parts", "bin"])
def test_a_diffusers_folder(layout):
    model = unet()
    ema = diffusers.EMAModel(model.parameters(), 0.5, model_cls=type(model), model_config=model.config)
    ema.save_pretrained("unused_ema")
    assert_holds("unused_ema")
    moved(model, lambda: ema.step(model.parameters()))
    ema.save_pretrained("checkpoint-3/unet_ema")
    model.save_pretrained(
        "checkpoint-3/unet",
        **{"parts": {"max_shard_size": "8KB"}, "bin": {"safe_serialization": False}}.get(layout, {}),
    )
    raw = state_of(model)
    ema.copy_to(model.parameters())
    for folder in ("checkpoint-3", "checkpoint-3/unet_ema/"):
        assert_holds(folder, state_of(model), raw)
    assert_holds("checkpoint-3/unet", raw=raw)
    assert [main(["inspect", "checkpoint-3"]), main(["export", "checkpoint-3", "ema.pt"])] == [0, 0]
    assert_same(read("ema.pt"), state_of(model))
    with pytest.raises(ValueError, match="without names"):
        load_weights(saved(ema.state_dict()))
    if layout == "parts":
        next(Path("checkpoint-3/unet").glob("*00002-of*")).unlink()
        with pytest.raises(FileNotFoundError, match=r"lacks .*00002-of"):
            load_weights("checkpoint-3/unet", "raw")


class WithBuffers(diffusers.ModelMixin, diffusers.ConfigMixin):
    @diffusers.configuration_utils.register_to_config
    def __init__(self, draws=False):
        super().__init__()
        self.net, self.table = layers(), torch.nn.Parameter(torch.randn(64))
        self.register_buffer("latents_std", torch.ones(4))
        self.register_buffer("frequencies", torch.randn(64) if draws else torch.arange(64.0))


def trained_with_buffers(**config):
    """The model with the average in it, once both are saved."""
    model = WithBuffers(**config)
    ema = diffusers.EMAModel(model.parameters(), 0.5, model_cls=WithBuffers, model_config=model.config)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        (model.net(torch.randn(8, 4)).mean() + model.table.sin().mean()).backward()
        optimizer.step()
        ema.step(model.parameters())
        model.latents_std *= 0.9
    ema.save_pretrained("unet_ema")
    model.save_pretrained("unet")
    ema.copy_to(model.parameters())
    return model


def test_a_diffusers_average_has_the_trained_models_buffers():
    model = trained_with_buffers()
    assert_same(load_weights("unet_ema"), state_of(model))
    shutil.rmtree("unet")
    with pytest.raises(ValueError, match=r"did not save the trained values of .*running_mean"):
        load_weights("unet_ema")


def test_a_diffusers_average_with_a_buffer_that_was_drawn_anew_is_refused():
    trained_with_buffers(draws=True)
    with pytest.raises(ValueError, match=r"frequencies is nothing like the model's.*copy_to"):
        load_weights("unet_ema")


@pytest.mark.parametrize("kind", [timm.utils.ModelEmaV2, timm.utils.ModelEmaV3])
def test_timms_average_in_its_own_checkpoint_and_inside_a_module(kind):
    model = layers()
    ema = kind(model, 0.5)
    moved(model, lambda: ema.update(model))
    optimizer, settings = torch.optim.SGD(model.parameters()), argparse.Namespace(model="layers")
    timm.utils.CheckpointSaver(model, optimizer, settings, ema, checkpoint_dir=".").save_checkpoint(0, 1.0)
    found = [load_weights("last.pth.tar", which, weights_only=False) for which in ("ema", "raw")]
    assert_same(found, [state_of(ema.module), state_of(model)])
    module = torch.nn.ModuleDict({"model": model, "model_ema": ema})
    expected = [state_of(torch.nn.ModuleDict({"model": each})) for each in (ema.module, model)]
    assert_holds(saved({"state_dict": module.state_dict()}), *expected)


def test_nemos_pair_of_checkpoints():
    model, trace, ema = Net(lambda: layers(norm=False)), Trace(), nemos_callback()
    run = trainer(ema, trace, ModelCheckpoint(".", "last"), max_epochs=1)
    run.fit(model)
    with ema.save_ema_model(run):  # As NeMo's own checkpoint callback does.
        run.save_checkpoint("last-EMA.ckpt")
    with pytest.raises(ValueError, match=r"without names.*-EMA\.ckpt"):
        load_weights("last.ckpt")
    found = [load_weights(path, "raw") for path in ("last.ckpt", "last-EMA.ckpt")]
    assert_near(found, [trace.states[-1], average_of(trace.states, 0.7)])
