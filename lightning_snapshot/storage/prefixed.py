"""An average that a module keeps under the prefix ``model_ema.``, paired by name with the weights that it averages."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_snapshot.base.names import clean, listed

KEY = "model_ema"
_COUNTERS = ("decay", "num_updates")  # What latent diffusion's `LitEma` keeps beside the tensors.


def split(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The entries under the prefix, without it, and the others."""
    average = {key.removeprefix(f"{KEY}."): value for key, value in state.items() if key.startswith(f"{KEY}.")}
    return average, {key: value for key, value in state.items() if not key.startswith(f"{KEY}.")}


def was_updated(average: Mapping[str, Any]) -> bool:
    """False if `average` counts its updates and has had none."""
    return "num_updates" not in average or bool(average["num_updates"])


def paired(average: Mapping[str, Any], raw: Mapping[str, Any]) -> dict[str, Any] | str:
    """`raw` with the average's tensors in place of its own, or an error message if they cannot be matched.

    The average may be of the whole module or of one submodule. It may be wrapped in a ``module``, as timm's is, and its
    names may have lost their dots, as in latent diffusion.

    >>> paired({"0weight": 2, "decay": 0.9}, {"model.0.weight": 1, "scale": 5})
    {'model.0.weight': 2, 'scale': 5}
    """
    average = {clean(key): value for key, value in average.items() if key not in _COUNTERS}
    unwrapped = {key.removeprefix("module."): value for key, value in average.items()}
    prefixes = {
        ".".join([*parts[:depth], ""]) for key in raw for parts in [key.split(".")] for depth in range(len(parts))
    }
    for tensors, spelled in ((average, clean), (unwrapped, clean), (average, lambda key: clean(key).replace(".", ""))):
        fits = {prefix: found for prefix in sorted(prefixes) if (found := _under(prefix, tensors, raw, spelled))}
        if len(fits) == 1 or "model." in fits:
            return {**raw, **(fits.get("model.") or next(iter(fits.values())))}
        if fits and len({frozenset(found) for found in fits.values()}) == 1:  # They differ only by a wrapper.
            return {**raw, **next(iter(fits.values()))}
        if fits:
            return (
                f"its `{KEY}` could be the average of any of {listed(map(repr, fits))}; take the tensors out yourself"
            )
    return (
        f"the names and shapes in its `{KEY}` ({listed(average, 2)}) are not those of any part of the model; "
        "take the tensors out yourself"
    )


def _under(
    prefix: str, tensors: Mapping[str, Any], raw: Mapping[str, Any], spelled: Callable[[str], str]
) -> dict[str, Any] | None:
    """`tensors` under the keys of `raw`, if each has exactly one there below `prefix`, of its own shape."""
    keys: dict[str, list[str]] = {}
    for key in raw:
        if key.startswith(prefix):
            keys.setdefault(spelled(key.removeprefix(prefix)), []).append(key)
    if not all(len(keys.get(name, ())) == 1 for name in tensors):
        return None
    found = {keys[name][0]: value for name, value in tensors.items()}
    return found if all(getattr(raw[key], "shape", ()) == getattr(found[key], "shape", ()) for key in found) else None
