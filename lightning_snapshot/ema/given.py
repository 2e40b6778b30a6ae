"""Pairing an average that was made elsewhere with a model's weights."""

from collections.abc import Mapping
from typing import Any

from lightning_snapshot.base.names import clean, listed, renamed_like
from lightning_snapshot.base.slots import slots_of
from lightning_snapshot.base.tensors import is_float_or_complex
from lightning_snapshot.ema.index import TensorIndex
from lightning_snapshot.ema.selection import Selection
from lightning_snapshot.ema.weights import WeightSet
from lightning_snapshot.training.strategies import RankLayout


def paired_by_name(state: Mapping[str, Any], layout: RankLayout, selection: Selection) -> WeightSet:
    """The tensors of `state` that belong in the shadow. Raises unless every trained parameter is there."""
    index, names = TensorIndex(layout, selection), [slot.name for slot in slots_of(layout.model)]
    tensors = {clean(name): value for name, value in renamed_like(state, names).items() if is_float_or_complex(value)}
    given = WeightSet.of_whole(tensors).linked(index)
    faults = {
        "lacks": [w.name for w in index.weights if w.name not in given and w.trains and not w.is_buffer],
        "has the unknown": sorted(name for name in tensors.keys() - set(names) if not name.endswith("_extra_state")),
        "has the wrong shape for": [w.name for w in index.weights if w.name in given and not given[w.name].fits(w)],
    }
    if any(faults.values()):
        found = "; ".join(f"it {fault} {listed(keys)}" for fault, keys in faults.items() if keys)
        raise ValueError(
            f"The average given to `set_average` does not fit {type(layout.model).__name__}: {found}. Give it the "
            "names that the model's `state_dict()` has, and `exclude` what has no average."
        )
    # A frozen parameter needs a shadow only if its average is not what the model holds.
    frozen = [weight for weight in index.weights if not weight.trains]
    changed = layout.on_any_rank(frozen, given.differing(frozen)) if layout.is_sharded else given.differing(frozen)
    return given.only([*(weight for weight in index.weights if weight.trains), *changed])


def refuse_foreign_shadow(shadow: WeightSet, index: TensorIndex) -> None:
    """Raise if no tensor of a loaded shadow fits the model. The average would otherwise restart silently."""
    if shadow and index.weights and not shadow.matched(index.weights):
        raise ValueError(
            f"The loaded average does not fit {type(index.layout.model).__name__}: it has {listed(shadow)}, and the "
            f"model has {listed(index.by_name)}. Load it for the model that it was made with, or use a new average."
        )
