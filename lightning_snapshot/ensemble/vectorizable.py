"""Checking that one batched call computes what the members compute one by one."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_snapshot.base.copier import IMMUTABLE
from lightning_snapshot.base.names import listed
from lightning_snapshot.base.structure import tensors_in
from lightning_snapshot.base.tensors import is_float_or_complex, same
from lightning_snapshot.ensemble.address import ABSENT
from lightning_snapshot.ensemble.entries import StateEntry
from lightning_snapshot.ensemble.layout import ModuleLayout
from lightning_snapshot.ensemble.member import Member


def refuse(cause: str) -> NoReturn:
    """Raise the error for a model that cannot be vectorized."""
    raise RuntimeError(f"`vectorize=True` cannot run this model: {cause.rstrip('.')}. Use `vectorize=False`.")


def refuse_unlike_members(layout: ModuleLayout, members: Sequence[Member], stacks: Mapping[StateEntry, Tensor]) -> None:
    """Raise unless the members differ only in `stacks`. Otherwise one replica cannot compute for all."""
    *older, newest = members
    if owned := [entry.name for entry in newest.sources if any(member.owns(entry) for member in members)]:
        refuse(f"its members have changed their own {listed(owned)}, as layers do that merge in `eval()`")
    theirs = dict(layout.watch(newest.layers, entries=newest.sources).entries())
    for member in older:
        ours = dict(layout.watch(member.layers, entries=member.sources).entries())
        own = {id(entry.read(member.layers)) for entry in member.sources}
        for address in theirs | ours:
            value = ours.get(address, ABSENT)
            if id(value) not in own and not _are_alike(value, theirs.get(address, ABSENT), stacks):
                refuse(f"its members differ in {layout.name_of(address)}, which is no parameter or buffer")


def _are_alike(one: Any, other: Any, stacks: Mapping[StateEntry, Tensor]) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor):
        memory = one.untyped_storage().data_ptr()
        is_a_view = any(memory == stack.untyped_storage().data_ptr() for stack in stacks.values())
        return one.data_ptr() == other.data_ptr() or is_a_view or same(one, other)
    return type(one) not in IMMUTABLE or one is other or bool(one == other)


def agree(expected: Any, found: Any) -> bool:
    """Whether two outputs differ by no more than another order of summation could make them."""
    ours, theirs = tensors_in(found), tensors_in(expected)
    return ours.keys() == theirs.keys() and all(_is_near(theirs[path], ours[path]) for path in ours)


def _is_near(expected: Tensor, found: Tensor) -> bool:
    if expected.shape != found.shape or not expected.numel():
        return expected.shape == found.shape
    is_rounded = (is_float_or_complex(expected) and expected.itemsize < 4) or torch.is_autocast_enabled(
        expected.device.type
    )
    tolerance = 0.2 if is_rounded else 0.01
    if not is_float_or_complex(expected):  # Rounding can tip a near tie, so a few decisions may differ.
        return int((expected != found).sum()) <= tolerance * expected.numel()
    allowance = tolerance * float(expected.detach().abs().nan_to_num(0, 0).max())
    return bool(torch.isclose(found.to(expected.dtype), expected, rtol=0, atol=allowance, equal_nan=True).all())
