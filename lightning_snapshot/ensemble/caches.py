"""Key-value caches: objects that `forward` fills in place, and of which each member needs its own."""

import copy
import inspect
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lightning_snapshot.base.private import is_batched
from lightning_snapshot.base.structure import reachable_tensors
from lightning_snapshot.base.tensors import is_float_or_complex, same
from lightning_snapshot.ensemble.per_member import PerMemberObject

_CACHE_NAME = re.compile("cache|past|kv|mem", re.IGNORECASE)
_ERROR = (
    "Each member has its own values in this cache, so it can be passed back, reordered and cropped, but nothing can "
    "be computed from it. Call the model without a cache: for Hugging Face models, with `use_cache=False`."
)


def is_a_cache(value: Any) -> bool:
    """Whether `value` is an object of one of Hugging Face's cache classes, or of another that is named like them."""
    is_an_object = hasattr(value, "__dict__") and not isinstance(value, nn.Module | Tensor | type)
    return is_an_object and any(kind.__name__.endswith("Cache") for kind in type(value).__mro__)


def joined(caches: Sequence[Any]) -> Any:
    """The members' caches as one object."""
    return caches[0] if all(cache is caches[0] for cache in caches) else PerMemberObject(caches, _ERROR)


def refuse_filled(cache: Any) -> None:
    """Raise if the caller's cache holds one model's values."""
    if any(is_float_or_complex(tensor) and tensor.any() for tensor in reachable_tensors(cache)):
        raise RuntimeError(
            f"This {type(cache).__name__} was filled by one model, and each member needs its own. Pass an empty cache, "
            "or one that the ensemble has filled."
        )


def divide(cache: Any, count: int) -> None:
    """Turn the user's empty cache, in place, into a proxy for one copy for each member."""
    refuse_filled(cache)
    copies = [copy.deepcopy(cache) for _ in range(count)]
    vars(cache).clear()
    object.__setattr__(cache, "__class__", PerMemberObject)
    PerMemberObject.__init__(cache, copies, _ERROR)


def refuse_lost_writes(module: nn.Module, name: int | str, given: Any, used: Any) -> None:
    """Raise if a member has filled its copy of an argument that looks like a cache. The caller's would stay empty.

    Args:
        module: The module that was called.
        name: The argument's name or position.
        given: The caller's argument.
        used: The member's copy.
    """
    before, now = list(reachable_tensors(given)), list(reachable_tensors(used))
    if not (before or now):
        return
    if isinstance(name, int):
        parameters = list(inspect.signature(module.forward).parameters)
        name = parameters[name] if name < len(parameters) else "*args"
    is_suspect = not before or _CACHE_NAME.search(f"{name} {type(given).__name__}")
    if is_suspect and (len(before) != len(now) or not all(map(_is_unchanged, now, before, strict=True))):
        raise RuntimeError(
            f"`forward` writes to its argument `{name}`, a cache that members can neither share nor hand back. "
            "Have `forward` return the cache beside its output, or call it without one."
        )


def _is_unchanged(now: Tensor, before: Tensor) -> bool:
    """Whether a tensor is unchanged. One that was batched already is an earlier call's output, not a cache."""
    return is_batched(before) or (not is_batched(now) and same(now, before))
