import pytest
import torch
from torch import nn

from lightning_snapshot import recalibrate_batchnorm, soup
from tests.support import Boom, assert_near, assert_same, state_of


def test_a_soup_is_the_weighted_mean_with_the_newest_of_what_cannot_be_averaged():
    constant = torch.tensor([0.1, -torch.inf])
    states = [{"w": torch.randn(5), "n": torch.tensor(index), "constant": constant} for index in range(3)]
    states[0] = {f"module.{key}": value for key, value in states[0].items()}
    result = soup(states, weights=[1, 2, 4])
    assert_near(result["w"], (states[0]["module.w"].double() + 2 * states[1]["w"] + 4 * states[2]["w"]) / 7)
    assert_same([result["n"], result["constant"]], [torch.tensor(2), constant])


def test_a_half_precision_soup_is_summed_in_float32():
    result = soup([{"w": torch.tensor(value, dtype=torch.bfloat16)} for value in (256, 1, 1, -256)])["w"]
    assert (result.item(), result.dtype) == (0.5, torch.bfloat16)


@pytest.mark.parametrize("odd", [{"v": torch.ones(2)}, {"w": torch.ones(1)}])
def test_snapshots_that_do_not_match_are_named(odd):
    with pytest.raises(ValueError, match=r"snapshots\[0\] differs.*w"):
        soup([odd, {"w": torch.ones(2)}])


def test_recalibration_weighs_batches_by_size_with_dropout_off():
    model, x = nn.Sequential(nn.Dropout(0.9), nn.BatchNorm1d(4, momentum=0.3)), 2 * torch.randn(110, 4) + 3
    model[1].running_mean.fill_(torch.nan)
    recalibrate_batchnorm(model, [x[:100], (x[100:], None), x[:1]])
    assert_near(
        [model[1].running_mean, model[1].running_var], [x.mean(0), (100 * x[:100].var(0) + 10 * x[100:].var(0)) / 110]
    )
    assert (model[1].momentum, model[0].training, model[1].training) == (0.3, True, True)


def test_a_failed_recalibration_keeps_the_old_statistics():
    def failing():
        yield torch.randn(8, 4)
        raise Boom

    model = nn.BatchNorm1d(4)
    model(torch.randn(8, 4))
    before = state_of(model)
    with pytest.raises(Boom):
        recalibrate_batchnorm(model, failing())
    assert_same(state_of(model), before)
