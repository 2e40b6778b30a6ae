"""Weighted sums of state dicts."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lightning_snapshot.base.divergence import Divergence
from lightning_snapshot.base.names import STATISTICS, listed, renamed_like
from lightning_snapshot.base.tensors import identity, is_float_or_complex, sum_dtype

_WEIGHTS = ("weight", "bias", *STATISTICS)


def mix(
    newest: tuple[str, Mapping[str, Any]], others: Iterable[tuple[str, Mapping[str, Any], float]], way_out: str
) -> dict[str, Any]:
    """A weighted sum whose coefficients add up to 1, with one of `others` in memory at a time.

    It is computed as ``newest + sum(c * (other - newest))``, so tensors equal in all come out exact.
    What cannot be summed (integers, extra state, the infinities of a mask) is taken from `newest`.

    Args:
        newest: A label for errors, and the state dict that takes the remaining share.
        others: A label, a state dict and its coefficient.
        way_out: What to tell the user if one of them has diverged.

    Example:
        >>> mix(("new", {"w": torch.tensor(4.0)}), [("old", {"w": torch.tensor(0.0)}, 0.25)], "")
        {'w': tensor(3.)}
    """
    divergence = Divergence(way_out)
    _look_at(divergence, *newest)
    result = _mixed(newest[1], others, divergence)
    divergence.finish()
    return result


def _look_at(divergence: Divergence, label: str, state: Mapping[str, Any]) -> None:
    """Check one state for divergence. Weights are known by name; any other scalar may be an unset threshold."""
    weights = {key for key in state if any(word in key.rpartition(".")[2] for word in _WEIGHTS)}
    looked_at = {
        key: each for key, each in state.items() if key in weights or (is_float_or_complex(each) and each.numel() > 1)
    }
    divergence.add(label, looked_at, weights)


def _mixed(
    newest: Mapping[str, Any], others: Iterable[tuple[str, Mapping[str, Any], float]], divergence: Divergence
) -> dict[str, Any]:
    first_names = {identity(value): key for key, value in reversed(list(newest.items())) if is_float_or_complex(value)}
    sums = {key: torch.zeros_like(newest[key], dtype=sum_dtype(newest[key].dtype)) for key in first_names.values()}
    for label, state, coefficient in others:
        state = renamed_like(state, newest)
        misfits = sorted(state.keys() ^ newest.keys()) or [key for key in sums if state[key].shape != sums[key].shape]
        if misfits:
            raise ValueError(
                f"{label} differs from the newest weights in the names or shapes of {listed(misfits)}. Leave it out."
            )
        _look_at(divergence, label, state)
        for key, total in sums.items():
            if state[key] is not newest[key]:
                total.add_(state[key].detach().to(total) - newest[key].detach(), alpha=coefficient)
    for key, total in sums.items():
        sums[key] = total.nan_to_num_(0, 0, 0).add_(newest[key].detach()).to(newest[key].dtype)
    return {
        key: sums[first_names[identity(value)]] if is_float_or_complex(value) else copy.deepcopy(value)
        for key, value in newest.items()
    }
