"""Detecting diverged weights, without mistaking a mask that is infinite on purpose for one."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from lightning_snapshot.base.names import listed
from lightning_snapshot.base.tensors import is_float_or_complex, is_plain


def not_finite(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors that have a NaN or an infinity. torch cannot add up those of 8 bits, which are never trained."""
    tensors = {
        key: each.detach()
        for key, each in state.items()
        if is_plain(each) and is_float_or_complex(each) and each.itemsize > 1 and not each.is_meta
    }
    # The sum is the quick test, but it can overflow.
    return {key: each for key, each in tensors.items() if not (math.isfinite(abs(each.sum())) or each.isfinite().all())}


def diverged(label: str, names: Collection[str]) -> str:
    """The start of the message for a set of weights that has diverged."""
    return f"{label} has diverged: {listed(names)} has values that are NaN or not finite."


class Divergence:
    """Finds the diverged ones among several snapshots of one model, which it is given one at a time.

    A snapshot has diverged if a weight has a NaN, or if a tensor has more values that are not finite than in another.

    >>> import torch
    >>> mask = torch.tensor([0, -torch.inf])
    >>> check = Divergence("Leave it out.")
    >>> check.add("first", {"mask": mask, "w": torch.ones(2)}, weights=["w"])
    >>> check.add("second", {"mask": mask, "w": mask}, weights=["w"])
    >>> check.finish()
    Traceback (most recent call last):
    ValueError: second has diverged: w has values that are NaN or not finite. Leave it out.
    """

    def __init__(self, way_out: str) -> None:
        self._way_out = way_out
        self._counts: list[tuple[str, dict[str, int]]] = []

    def add(self, label: str, state: Mapping[str, Any], weights: Collection[str]) -> None:
        """Check one snapshot. `weights` are the keys that are known to be trained."""
        found = not_finite(state)
        self._refuse(label, [key for key, tensor in found.items() if key in weights and tensor.isnan().any()])
        self._counts.append((label, {key: int(tensor.isfinite().logical_not().sum()) for key, tensor in found.items()}))

    def finish(self) -> None:
        """Raise if a snapshot has more values that are not finite than another has in the same tensor."""
        for label, counts in self._counts:
            fewest = {key: min(others.get(key, 0) for _, others in self._counts) for key in counts}
            self._refuse(label, [key for key, count in counts.items() if count > fewest[key]])

    def _refuse(self, label: str, names: list[str]) -> None:
        if names:
            raise ValueError(f"{diverged(label, names)} {self._way_out}")
