"""Tensors that hold a value for each member, and look like one member's to the code that `torch.func.vmap` runs.

Such a tensor stays valid in any outermost `vmap` of the same size. So a replica and a key-value cache can keep theirs
from call to call, and the weights are wrapped only once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import IMMUTABLE, Copier
from lightning_snapshot.base.intercept import intercept
from lightning_snapshot.base.structure import leaves, map_leaves, reachable_tensors
from lightning_snapshot.ensemble import caches

_TAKEN = "_holds_each_members_values"


def batched[T](count: int, function: Callable[..., T], stacks: Sequence[Tensor] = ()) -> T:
    """Call `function` inside `vmap`, on one batched tensor for each of `stacks`. Its result may keep them."""
    results: list[T] = []

    def run(index: Tensor, *tensors: Tensor) -> Tensor:
        results.append(function(*tensors))
        return index

    torch.func.vmap(run)(torch.empty(count, device="cpu"), *stacks)
    return results[0]


def member_outputs_of(count: int, function: Callable[..., Any], stacks: Sequence[Tensor]) -> Callable[[int], Any]:
    """Call `function` as `batched` does. Returns a function from a member's index to its part of the output."""
    outputs: list[tuple[Any, list[Tensor]]] = []

    def run(index: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        output = function(*tensors)
        found = [output] if type(output) is Tensor else _tensors_of(output, count)
        outputs.append((output, found))
        return index, *found

    private.warn_of_looping_operators(False)  # Attention on a CPU is such an operator, and hardly slower.
    try:
        _, *stacked = torch.func.vmap(run)(torch.empty(count, device="cpu"), *stacks)
    finally:
        private.warn_of_looping_operators(True)
    output, found = outputs[0]
    if type(output) is Tensor:
        return stacked[0].unbind().__getitem__
    by_id = dict(zip(map(id, found), stacked, strict=True))

    def own(member: int, leaf: Any) -> Any:
        if type(leaf) in IMMUTABLE or caches.is_a_cache(leaf):
            return leaf
        if isinstance(leaf, Tensor):
            return by_id[id(leaf)][member]
        return Copier({}, partial(own, member), lambda _: None)(leaf)  # Such as a distribution.

    return lambda member: map_leaves(partial(own, member), output)


def _tensors_of(output: Any, count: int) -> list[Tensor]:
    """The output's tensors, except those in a cache, which keeps its batched tensors for the next call."""
    found: list[Tensor] = []
    for _, leaf in leaves(output):
        if caches.is_a_cache(leaf):
            _take_cache(leaf, count)
        else:
            found += reachable_tensors(leaf)
    return found


def take_empty_cache(cache: Any, count: int) -> None:
    """Prepare the caller's cache for batched tensors, unless it has them already."""
    if _TAKEN not in vars(cache):
        caches.refuse_filled(cache)
        _take_cache(cache, count)


def _take_cache(cache: Any, count: int) -> None:
    """Make the methods that change a cache run inside `vmap`, so that beam search can call them between calls."""
    if _TAKEN not in vars(cache):
        vars(cache)[_TAKEN] = True
        for name in dir(type(cache)):
            if not name.startswith(("_", "get_", "update")) and callable(getattr(type(cache), name)):
                intercept(cache, name, partial(_inside_vmap, count))


def _inside_vmap(count: int, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = partial(method, *args, **kwargs)
    return call() if private.is_inside_a_transform() else batched(count, call)
