import pytest
import torch
from torch import nn

from lightning_snapshot import EMA, EMACallback
from tests.support import Net, On, peak_bytes, trainer

WIDE_BYTES = 4 * 2 * 2000 * 2000


def wide():
    return nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 3))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize(("precision", "size"), [(torch.float32, 1), (torch.bfloat16, 0.5)])
def test_a_swap_takes_one_copy_of_the_raw_weights_once_and_nothing_else_takes_any(precision, size):
    ema, peaks = EMACallback(), {}

    def swap():
        with ema.averaged_weights():
            pass

    def measure(run, model):
        peaks["update"] = peak_bytes(EMA(model).update)
        peaks["first swap"], peaks["swap"] = peak_bytes(swap), peak_bytes(swap)
        peaks["save"] = peak_bytes(lambda: run.save_checkpoint("full.ckpt"))
        peaks["copy"] = peak_bytes(ema.averaged_state_dict)
        peaks["module"] = peak_bytes(lambda: ema.module)

    trainer(ema, On(train_batch_end=measure), max_steps=1).fit(Net(wide, lr=1e-4).to(precision))
    expected = {"update": 0, "first swap": size, "swap": 0, "save": 0, "copy": 1, "module": size % 1}
    assert {name: peak / WIDE_BYTES for name, peak in peaks.items()} == pytest.approx(expected, abs=0.1)
