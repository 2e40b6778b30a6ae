"""`compare`, on other people's modules."""

import pytest
import torch

from lightning_snapshot import compare
from tests.libraries.modules import MODULES, Task, build
from tests.libraries.test_ensembles import (
    detector,
    evaluated,
    forecaster,
    fresh,
    options_for,
    recipe,
    seeded,
    validated,
    varied,
)
from tests.support import assert_same, state_of


@pytest.mark.parametrize("name", MODULES)
def test_the_row_of_a_snapshot_is_its_own_validation(name):
    model, states = evaluated(name), varied(build(name), 2)
    # These validations use weights outside any call that could be averaged.
    before, options = (
        state_of(model),
        {"ensembles": False} if name in ("lora", "dora", "molecules") else options_for(name),
    )
    result = compare(model, states, monitor="val_loss", progress=False, **options)
    for row in ("snapshot 1", "snapshot 2", "soup"):
        state = states[int(row[-1]) - 1] if row != "soup" else result.state_dict(row)
        assert result.rows[row] == pytest.approx(validated(fresh(name, state)) | {"cost": 1}, rel=1e-5)
    assert_same(state_of(model), before)
    if "target" in options:
        assert result.rows["last 2"] == pytest.approx(validated(result.build("last 2")) | {"cost": 2})


def test_a_forecaster():
    model = seeded(forecaster)
    result = compare(model, states := varied(model), monitor="val_loss", target="net", progress=False)
    model.load_state_dict(states[0])
    assert result.rows["snapshot 1"]["val_loss"] == pytest.approx(validated(model)["val_loss"])
    singles = [result.rows[f"snapshot {cycle}"]["val_loss"] for cycle in (1, 2, 3)]
    assert result.rows["last 3"]["val_loss"] < sum(singles) / 3  # As for any mixture.


def test_a_detector():
    def confidence(net, images):
        return sum(found["scores"].max() for found in net(list(images)))

    model = Task(detector(), confidence, lambda: torch.rand(2, 3, 32, 32))
    options = {"target": "net", "average": recipe(), "mode": "max", "progress": False}
    result = compare(model, states := varied(model), monitor="val_loss", **options)
    model.load_state_dict(states[0])
    assert result.rows["snapshot 1"]["val_loss"] == pytest.approx(validated(model)["val_loss"])
    assert result.rows[result.winner]["val_loss"] == max(row["val_loss"] for row in result.rows.values())
