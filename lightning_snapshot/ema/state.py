"""An average as plain data: for checkpoints, for pickling, and as complete state dicts."""

import copy
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from lightning_snapshot.base.names import clean, cleaned
from lightning_snapshot.base.tensors import compact
from lightning_snapshot.base.undo import until_undone
from lightning_snapshot.ema.average import Average
from lightning_snapshot.ema.resting import Resting, WeightSet
from lightning_snapshot.ema.swap import Which
from lightning_snapshot.ema.tally import Tally
from lightning_snapshot.storage.formats import FORMAT, check_format


def record(tally: Tally, shadow: dict[str, Tensor], raw: dict[str, Tensor], holds: Which) -> dict[str, Any]:
    """The stored form. `holds` says which set the model's own state dict had at the time."""
    return {"format": FORMAT, "tally": asdict(tally), "shadow": shadow, "raw": raw, "holds": holds}


def _whole(weights: WeightSet, *, needed: bool = True, copied: bool = False) -> dict[str, Tensor]:
    """Whole tensors, gathered one at a time; a rank where they are not `needed` only takes part."""
    tensors: dict[int, Tensor | None] = {}
    for kept in weights.values():
        if id(kept) not in tensors:
            whole = kept.whole()
            tensors[id(kept)] = (
                compact(whole.to("cpu", copy=copied) if kept.part or copied else whole) if needed else None
            )
    return {name: tensor for name, kept in weights.items() if (tensor := tensors[id(kept)]) is not None}


def standalone(average: Average) -> dict[str, Any]:
    """A copy of both sets, which needs no checkpoint around it."""
    holds = average.weights.holds if average.weights else "raw"
    if isinstance(average.weights, Resting):
        sets = {which: _whole(weights) for which, weights in average.sets().items()}
    else:
        with until_undone(average.hold("raw")):
            sets = {which: _whole(weights, copied=True) for which, weights in average.sets().items()}
    return record(average.tally, sets["ema"], sets["raw"], holds)


def load_standalone(average: Average, state: Mapping[str, Any], *, by_hand: bool) -> None:
    """The inverse of `standalone`. A shadow that the user loads `by_hand` is kept whatever the model holds."""
    check_format(state, "The EMACallback's state")
    ema, raw = WeightSet.of_whole(state["shadow"]), WeightSet.of_whole(state["raw"])
    average.reset(Tally(**state["tally"]), Resting(ema, raw, state["holds"]) if ema else None)
    average.awaits_model = by_hand and bool(ema)


def for_checkpoint(average: Average, state_dict: Mapping[str, Any], *, is_writer: bool) -> dict[str, Any]:
    """What a checkpoint needs beside its `state_dict` to restore both sets, and no more."""
    if average.weights is None:
        return record(average.tally, {}, {}, "raw")
    if not any(peer.found() for peer in average.peers):
        return record(Tally(), {}, {}, "raw")  # The user's own weights are being saved; an average would restart.
    sets = average.sets()
    if not average.tally.updates or average.found() != "ema":
        return record(average.tally, _whole(sets["ema"], needed=is_writer), {}, "raw")
    dtypes = {name: getattr(value, "dtype", None) for name, value in cleaned(state_dict).items()}
    if average.layout.model_is_sharded:  # Only one rank may have the state dict, yet all must gather alike.
        dtypes = {name: kept.values.dtype for name, kept in sets["raw"].items()}
    missing = WeightSet({name: kept for name, kept in sets["ema"].items() if dtypes.get(name) != kept.values.dtype})
    return record(average.tally, _whole(missing, needed=is_writer), _whole(sets["raw"], needed=is_writer), "ema")


def complete_state_dict(average: Average, which: Which) -> dict[str, Any]:
    """A copy of the model's state dict with the set `which` in it, at the precision in which that set is kept."""
    if average.model is None and average.remainder is not None:
        stored = _whole(average.sets()[which if average.tally.updates else "raw"])
        return copy.deepcopy({key: stored.get(clean(key), value) for key, value in average.remainder.items()})
    with until_undone(average.hold(which)):
        state = copy.deepcopy(average.layout.whole_state_dict(every_rank=True))
        weights = average.sets()[which if average.tally.updates else "raw"]
        rounded = {
            name: weights[name]
            for name, value in cleaned(state).items()
            if name in weights and weights[name].values.itemsize > value.itemsize
        }
        precise = _whole(WeightSet(rounded), copied=True)
    for key, value in state.items():
        if (tensor := precise.get(clean(key))) is not None and tensor.shape == value.shape:
            state[key] = tensor.to(value.device)
    return state


def portable(average: Average) -> dict[str, Any]:
    """`standalone`, and the rest of the model's state dict, for a process that may not have the model."""
    rest = average.remainder
    if average.model is not None and average.weights:
        averaged, state = average.sets()["ema"], average.layout.whole_state_dict(every_rank=True)
        rest = {key: None if clean(key) in averaged else value for key, value in state.items()}
    return {**standalone(average), "remainder": rest, "by_hand": average.awaits_model}


def load_portable(average: Average, state: Mapping[str, Any]) -> None:
    """The inverse of `portable`."""
    load_standalone(average, state, by_hand=state["by_hand"])
    average.remainder = state["remainder"]
