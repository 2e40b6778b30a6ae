"""Giving each member inputs of its own."""

import copy
import enum
import inspect
import re
import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_snapshot.base.structure import leaves, map_leaves, tensors_in
from lightning_snapshot.base.tensors import identity, is_fractional, is_tracing, same

_SAFE_TO_SHARE = (
    type(None),
    int,
    float,
    complex,
    str,
    bytes,
    slice,
    enum.Enum,
    torch.dtype,
    torch.device,
    torch.Generator,
)
_CACHE_NAME = re.compile("cache|past|kv|mem", re.IGNORECASE)


class Inputs(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Carried(NamedTuple):
    storage: weakref.ref[torch.UntypedStorage]
    key: Hashable
    average: Tensor
    members: list[Tensor]


class InputCopier:
    """Copies inputs for each member. A recurrent state that is passed back becomes each member's own again."""

    def __init__(self) -> None:
        self._carried: deque[_Carried] = deque(maxlen=64)

    def __reduce__(self) -> tuple[Any, ...]:
        return InputCopier, ()

    def copy_for(self, member: int, inputs: Inputs, device: torch.device | None) -> Inputs:
        """Inputs that `member` may change freely. Arguments that were one object still are."""
        copies: list[tuple[Any, Any]] = []

        def copied(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                for original, result in copies:
                    if original is leaf:
                        return result
                own = self._own_state(member, leaf) if not is_tracing() and self._carried else leaf
                copies.append((leaf, own.clone() if device is None else own.to(device, copy=True)))
                return copies[-1][1]
            return leaf if isinstance(leaf, _SAFE_TO_SHARE) or callable(leaf) else copy.deepcopy(leaf)

        return Inputs(map_leaves(copied, inputs.args), map_leaves(copied, inputs.kwargs))

    def remember(self, outputs: Sequence[Any], merged: Any) -> None:
        """Keep the members' values of every output but the first, for as long as the caller keeps their average."""
        alive = [carried for carried in self._carried if carried.storage() is not None]
        self._carried.clear()
        self._carried.extend(alive)
        members = [tensors_in(output) for output in outputs]
        for path, average in list(tensors_in(merged).items())[1:]:
            if is_fractional(average) and path in members[0] and members[0][path].shape == average.shape:
                storage, own = weakref.ref(average.untyped_storage()), [member[path].detach() for member in members]
                self._carried.append(_Carried(storage, identity(average), average.detach().clone(), own))

    def _own_state(self, member: int, tensor: Tensor) -> Tensor:
        key = identity(tensor)
        for carried in self._carried:
            if carried.key == key and carried.storage() is not None and same(tensor, carried.average):
                return carried.members[member]
        return tensor


def _reachable_tensors(value: Any, depth: int = 4) -> Iterator[Tensor]:
    for _, leaf in leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif depth and hasattr(leaf, "__dict__") and not callable(leaf):
            yield from _reachable_tensors(vars(leaf), depth - 1)


def refuse_caches(module: nn.Module, given: Inputs, used: Inputs) -> None:
    """Raise if a member wrote to its copy of a cache. The caller's own would stay empty, and be misread."""
    arguments = zip((*enumerate(given.args), *given.kwargs.items()), (*used.args, *used.kwargs.values()), strict=True)
    for (name, original), after in arguments:
        if isinstance(original, Tensor) or after is original:
            continue
        before, now = list(_reachable_tensors(original)), list(_reachable_tensors(after))
        if isinstance(name, int):
            name = [*inspect.signature(module.forward).parameters, *["*args"] * len(given.args)][name]
        is_cache = not before or _CACHE_NAME.search(f"{name} {type(original).__name__}")
        if is_cache and (len(before) != len(now) or not all(map(same, now, before, strict=True))):
            raise RuntimeError(
                f"`forward` writes to its argument `{name}`, a cache that members can neither share nor hand back. "
                "Call it without one: for Hugging Face models, `generate(..., use_cache=False)`."
            )
