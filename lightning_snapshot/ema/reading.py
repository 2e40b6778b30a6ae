"""A model's complete state dict with either set of weights in it, read without changing what the model holds."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_snapshot.base.modes import unmerged
from lightning_snapshot.base.names import clean, listed
from lightning_snapshot.base.structure import map_tensors
from lightning_snapshot.base.tensors import identity, is_plain, same
from lightning_snapshot.ema.average import Average, Which
from lightning_snapshot.ema.index import TensorIndex
from lightning_snapshot.ema.weights import Stored, WeightSet


def complete_state_dict(average: Average, which: Which, device: str | None = None) -> dict[str, Any]:
    """A copy of the state dict with the set `which` in it, at that set's precision. Collective if sharded."""
    average.pair_with_model()
    switch, shadow, is_average = average.switch, average.shadow, average.target(which) is average.shadow
    if average.model is None and average.remainder is not None and (is_average or switch.raw):
        values = switch.raw.overlaid(shadow.values.overlaid(shadow.refreshed) if is_average else WeightSet()).whole()
        return copy.deepcopy({key: values.get(clean(key), value) for key, value in average.remainder.items()})
    index = switch.index()
    if not is_average and (names := switch.lacking_raw(index)):
        raise RuntimeError(
            f"{listed(names)} has no raw value, since it was made while the model held other weights. "
            "Change the model's layers inside `raw_weights()`, or read the raw weights first."
        )
    with unmerged(index.layout.model):
        if is_average:
            average.repair()
        weights = switch.displaced_raw().overlaid(shadow.shipped(index) if is_average else WeightSet())
        stored = dict(weights.matched(index.weights))
        state = index.layout.whole_state_dict(every_rank=True)
        names_by_key = names_in(state, index)
        if {weight.name for weight in stored} <= set(names_by_key.values()):
            return _copy(
                state,
                {key: weights[name] for key, name in names_by_key.items() if index.by_name[name] in stored},
                device,
            )
        # Some saved tensors are computed from the weights, so the wanted weights have to be in the model.
        with switch.holding(average.target(which)):
            state = index.layout.whole_state_dict(every_rank=True)
            named = {key: weights[clean(key)] for key in state if clean(key) in weights}
            return _copy(state, {key: each for key, each in named.items() if same(state[key], each.whole())}, device)


def names_in(state: Mapping[str, Any], index: TensorIndex) -> dict[str, str]:
    """For each key of a state dict that holds one of the model's own tensors, the name of that weight."""
    if index.layout.model_is_sharded:
        return {key: index.by_name[clean(key)].name for key in state if clean(key) in index.by_name}
    names = {identity(weight.tensor): weight.name for weight in index.weights}
    return {key: names[identity(value)] for key, value in state.items() if is_plain(value) and identity(value) in names}


def _copy(state: dict[str, Any], replacements: Mapping[str, Stored], device: str | None) -> dict[str, Any]:
    """A copy of `state` that keeps its ties, and the versions that torch attaches to it."""
    result = copy.copy(state)
    copies: dict[Hashable, Tensor] = {}
    for key, value in state.items():
        if not is_plain(value):
            result[key] = copy.deepcopy(value)
            if device:
                result[key] = map_tensors(lambda tensor: tensor.to(device), result[key])
            continue
        if (tie := identity(value)) not in copies:
            source = replacements[key].whole() if key in replacements else value.detach()
            dtype = source.dtype if source.dtype == value.dtype else torch.promote_types(source.dtype, value.dtype)
            copies[tie] = source.to(device or value.device, dtype, copy=True)
        result[key] = copies[tie]
    return result
