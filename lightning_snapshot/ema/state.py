"""An average as plain data, for `state_dict()` and for pickling."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_snapshot.base.modes import unmerged
from lightning_snapshot.base.names import clean
from lightning_snapshot.ema.average import Average, Which
from lightning_snapshot.ema.counters import Counters
from lightning_snapshot.ema.given import refuse_foreign_shadow
from lightning_snapshot.ema.switch import RAW, Switch
from lightning_snapshot.ema.weights import WeightSet
from lightning_snapshot.storage.formats import FORMAT, check_format, is_average_state

type Tensors = dict[str, Tensor]


def record(counters: Counters, holds: Which = "raw", **sets: Tensors) -> dict[str, Any]:
    """An average's state as it is stored. `holds` says which set the model's state dict had at the time."""
    return {
        "format": FORMAT,
        "tally": counters._asdict(),
        "holds": holds,
        "shadow": {},
        "raw": {},
        "refreshed": {},
    } | sets


def counters_in(state: Mapping[str, Any], what: str) -> Counters:
    """The counters of a record, whose format is checked."""
    check_format(state, what)
    return Counters(**state["tally"])


def standalone(average: Average, *, with_raw: bool = True) -> dict[str, Any]:
    """A complete copy of the state. Without `with_raw`, raw values are left out while the model holds them."""
    shadow, switch = average.shadow, average.switch
    average.repair()
    raw = switch.displaced_raw()
    if switch.model is not None and shadow.values and with_raw:
        with unmerged(switch.model):
            weights = [weight for weight in switch.index().weights if weight.name in shadow.values]
            raw = WeightSet.of((weight, weight.part.live) for weight in weights).overlaid(raw)
            copied = raw.whole(copied=True)
    else:
        copied = raw.whole(copied=True)
    values, refreshed = (weights.whole(copied=True) for weights in (shadow.values, shadow.refreshed))
    holds: Which = "ema" if switch.holds is shadow else "raw"
    return record(shadow.counters, holds, shadow=values, raw=copied, refreshed=refreshed)


def load_shadow(average: Average, state: Mapping[str, Any]) -> WeightSet:
    """Load the shadow from a state that `standalone` made, and return a copy of that state's raw weights."""
    if not is_average_state(state):
        raise ValueError(
            "`load_state_dict` takes an average's `state_dict()`. Give a model's weights to `set_average`."
        )
    counters = counters_in(state, "The average's state")
    values, refreshed, raw = (
        WeightSet.of_whole(WeightSet.of_whole(state.get(key, {})).whole(copied=True))
        for key in ("shadow", "refreshed", "raw")
    )
    if average.switch.is_training:
        refuse_foreign_shadow(values, average.switch.index())
    average.shadow.load(counters, values, refreshed)
    average.given = None
    return raw


def load_standalone(average: Average, state: Mapping[str, Any], *, set_by_user: bool) -> None:
    """Load a state that `standalone` made. With `set_by_user`, it does not restart if the weights differ."""
    raw, switch = load_shadow(average, state), average.switch
    if switch.is_training or Switch.of_user_block(switch.model):
        switch.reload(average.shadow)
    else:
        holds = average.shadow if state["holds"] == "ema" and raw else RAW
        average.switch, average.is_set_by_user = Switch(switch.model, switch.strategy, raw, holds), set_by_user
    average.update_teacher()


def portable(average: Average) -> dict[str, Any]:
    """`standalone`, and the rest of the model's state dict, for a process that may not have the model."""
    rest = average.remainder
    if average.model is not None and average.shadow.values:
        with unmerged(average.model):
            state = average.switch.index().layout.whole_state_dict(every_rank=True)
            rest = {key: None if clean(key) in average.shadow.values else value for key, value in state.items()}
    return {**standalone(average), "remainder": rest, "set_by_user": average.is_set_by_user, "given": average.given}


def load_portable(average: Average, state: Mapping[str, Any]) -> None:
    """Load a state that `portable` made."""
    load_standalone(average, state, set_by_user=state["set_by_user"])
    average.remainder, average.given = state["remainder"], state["given"]
