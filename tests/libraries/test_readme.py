"""What the README's table says of Lightning's own callback. Our side of each row has tests of its own."""

import threading

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from tests.support import Net, Trace, assert_same, fit, read, state_of, trainer


def test_a_weights_only_checkpoint_has_the_raw_weights_and_a_save_after_fit_loses_them():
    saving, trace = ModelCheckpoint(".", "weights", save_weights_only=True), Trace()
    fit(model := Net(), EMAWeightAveraging(decay=0.5), saving, trace).save_checkpoint("after.ckpt")
    assert_same(read("weights.ckpt")["state_dict"], trace.states[-1])
    assert_same([read("after.ckpt")[key] for key in ("state_dict", "current_model_state")], [state_of(model)] * 2)


def test_a_start_that_is_never_reached_leaves_the_untrained_weights():
    fit(model := Net(), EMAWeightAveraging(update_starting_at_step=100))
    assert_same(state_of(model), state_of(Net()))


def test_skipped_steps_count_and_bfloat16_is_averaged_in_bfloat16():
    scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**60))
    trainer(theirs := EMAWeightAveraging(), max_steps=3, plugins=scaling).fit(model := Net())
    assert_same([theirs._average_model.n_averaged.item(), model.net[0].bias], [3, Net().net[0].bias])
    trainer(theirs := EMAWeightAveraging(), max_steps=3).fit(Net().to(torch.bfloat16))
    assert theirs._average_model.module.net[0].weight.dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore")
def test_lazy_layers_and_locks_raise():
    locked = Net()
    locked.lock = threading.Lock()
    for model, error in ((Net(lambda: nn.LazyLinear(3)), "ninitialized"), (locked, "cannot pickle")):
        with pytest.raises((ValueError, RuntimeError, TypeError), match=error):
            fit(model, EMAWeightAveraging())
