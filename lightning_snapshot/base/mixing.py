"""Weighted sums of state dicts."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lightning_snapshot.base.names import listed, renamed_like
from lightning_snapshot.base.tensors import identity, is_fractional, wide


def mix(newest: Mapping[str, Any], others: Iterable[tuple[str, Mapping[str, Any], float]]) -> dict[str, Any]:
    """A weighted sum whose coefficients add up to 1, with one of `others` in memory at a time.

    It is computed as ``newest + sum(c * (other - newest))``, so tensors equal in all come out exact.
    What cannot be summed (integers, extra state, elements that are not finite) is taken from `newest`.

    Args:
        newest: The state dict that takes the remaining share.
        others: A label for errors, a state dict and its coefficient.

    Example:
        >>> mix({"w": torch.tensor(4.0)}, [("old", {"w": torch.tensor(0.0)}, 0.25)])
        {'w': tensor(3.)}
    """
    first_names = {identity(value): key for key, value in reversed(list(newest.items())) if is_fractional(value)}
    sums = {key: torch.zeros_like(newest[key], dtype=wide(newest[key].dtype)) for key in first_names.values()}
    for label, state, coefficient in others:
        state = renamed_like(state, newest)
        misfits = sorted(state.keys() ^ newest.keys()) or [key for key in sums if state[key].shape != sums[key].shape]
        if misfits:
            raise ValueError(f"{label} differs from the newest weights in the names or shapes of {listed(misfits)}.")
        for key, total in sums.items() if coefficient else ():
            total.add_(state[key].detach().to(total) - newest[key].detach(), alpha=coefficient)
    for key, total in sums.items():
        sums[key] = total.nan_to_num_(0, 0, 0).add_(newest[key].detach()).to(newest[key].dtype)
    return {
        key: sums[first_names[identity(value)]] if is_fractional(value) else copy.deepcopy(value)
        for key, value in newest.items()
    }
