"""Giving each member inputs of its own."""

import copy
import enum
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_snapshot.base.copier import IMMUTABLE
from lightning_snapshot.base.structure import map_leaves
from lightning_snapshot.base.tensors import is_tracing
from lightning_snapshot.ensemble import caches
from lightning_snapshot.ensemble.carried import ChangedFeatures, as_mean
from lightning_snapshot.ensemble.per_member import MEMBER, PerMemberObject, is_per_member, members_of, own_value

_PLAIN = (type(None), int, float, complex, str, bytes, slice, enum.Enum, torch.dtype, torch.device, torch.Generator)
_CODE = (nn.Module, type, FunctionType, MethodType, BuiltinFunctionType, partial)


class Inputs(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def copy_for(
    inputs: Inputs, member: int, count: int, device: torch.device | None, rebind: Callable[[Any], Any]
) -> Inputs:
    """A copy of the inputs that one member may change freely. Two arguments that were one object stay one.

    Args:
        inputs: The caller's arguments.
        member: The member's position.
        count: How many members there are.
        device: The device to copy the tensors to, or ``None`` to leave them on theirs.
        rebind: Makes a module or a function refer to the member's layers.
    """
    copies: list[tuple[Any, Any]] = []

    def copied(leaf: Any) -> Any:
        if type(leaf) is not Tensor and isinstance(leaf, _PLAIN):
            return leaf
        for original, result in copies:
            if original is leaf:
                return result
        copies.append((leaf, new(leaf)))
        return copies[-1][1]

    def new(leaf: Any) -> Any:
        if type(leaf) is not Tensor:
            if caches.is_a_cache(leaf):
                if count == 1:
                    return leaf
                caches.divide(leaf, count)
            if is_per_member(leaf):
                own = members_of(leaf)[member]
                return own.to(device) if device and isinstance(own, Tensor) else own
            if isinstance(leaf, _CODE):
                return leaf if is_tracing() else rebind(leaf)
            if not isinstance(leaf, Tensor):
                return copy.deepcopy(leaf, {MEMBER: member})  # type: ignore[dict-item]
            leaf = as_mean(leaf) if isinstance(leaf, ChangedFeatures) else leaf
        return leaf.clone() if device is None else leaf.to(device, copy=True)

    def argument(value: Any) -> Any:
        """Copy one argument. The usual ones skip the search for containers, as this runs for each generated token."""
        kind = type(value)
        if kind is PerMemberObject:
            return members_of(value)[member]
        return value if kind in IMMUTABLE else copied(value) if kind is Tensor else map_leaves(copied, value)

    args = tuple([argument(value) for value in inputs.args])
    return Inputs(args, {name: argument(value) for name, value in inputs.kwargs.items()})


def refuse_lost_writes(module: nn.Module, member: int, given: Inputs, used: Inputs) -> None:
    """Raise if a member has filled its copy of an argument that is a cache."""
    named: list[tuple[int | str, Any]] = [*enumerate(given.args), *given.kwargs.items()]
    arguments = zip(named, (*used.args, *used.kwargs.values()), strict=True)
    for (name, original), after in arguments:
        if not (after is original or type(original) is PerMemberObject or isinstance(original, Tensor)):
            caches.refuse_lost_writes(module, name, own_value(original, member), after)
