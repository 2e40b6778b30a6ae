"""Objects that hold one value for each member, for code that runs once for all members."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from multiprocessing.reduction import ForkingPickler
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from lightning_snapshot.base.copier import IMMUTABLE
from lightning_snapshot.base.private import unobserved, without_subclass_dispatch
from lightning_snapshot.base.structure import children, map_leaves, rebuild
from lightning_snapshot.base.tensors import is_recording_python, same

MEMBER = "lightning_snapshot.member"  # In the memo of `copy.deepcopy`, the member for which to copy.

_DESCRIPTIONS = frozenset(
    "__len__ __hash__ size dim numel nelement element_size is_floating_point is_complex get_device "  # noqa: SIM905
    "stride storage_offset untyped_storage is_contiguous is_inference is_conj is_neg _is_view "  # torch.compile asks.
    "_has_compatible_shallow_copy_type new new_empty new_zeros new_ones new_full new_tensor "
    "empty_like zeros_like ones_like rand_like randn_like full_like".split()
)
_VIEWS = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_LIKE_ANOTHER = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
_MOVES = _LIKE_ANOTHER | frozenset(
    "detach clone contiguous cpu cuda pin_memory type float double half bfloat16 "  # noqa: SIM905
    "__getitem__ index_select gather take_along_dim select narrow masked_select flip roll "
    "view reshape flatten unflatten ravel squeeze unsqueeze t transpose permute movedim moveaxis swapaxes swapdims "
    "expand broadcast_to repeat tile repeat_interleave split split_with_sizes tensor_split chunk unbind "
    "cat concat concatenate stack".split()
)
_WRITES = frozenset(
    "__setitem__ copy_ zero_ fill_ masked_fill_ index_fill_ index_copy_ "  # noqa: SIM905
    "detach_ requires_grad_ squeeze_ unsqueeze_".split()
)


class PerMember(Tensor):
    """A tensor that keeps each member's own value through detaching, indexing, reshaping and moves.

    Each subclass defines what other functions do with it.

    Attributes:
        members: Each member's value, oldest first.
    """

    members: Sequence[Any]

    def single(self) -> Any:
        """The single value that arithmetic on this tensor uses."""
        raise NotImplementedError

    def moved(self, members: Sequence[Tensor], single: Tensor | None) -> PerMember:
        """A tensor of the same class, with these values."""
        raise NotImplementedError

    def shared_part(self) -> Tensor | None:
        """A value that must be moved and written along with the members'."""
        return None

    @classmethod
    def compute(cls, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        """The result of a function that does more than move, index or reshape."""
        args, kwargs = map_leaves(lambda leaf: leaf.single() if isinstance(leaf, PerMember) else leaf, (args, kwargs))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        return copy.deepcopy(self.members[memo[MEMBER]].detach()) if MEMBER in memo else self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.single().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = getattr(getattr(func, "__self__", None), "__name__", "") if name in ("__get__", "__set__") else ""
        first = args[0] if args else None
        subjects = [each for each in (first if isinstance(first, list | tuple) else [first]) if isinstance(each, cls)]
        if name in _DESCRIPTIONS or (attribute and attribute not in _VIEWS) or (name in _LIKE_ANOTHER and not subjects):
            with without_subclass_dispatch():
                return func(*args, **kwargs)
        if subjects and (set(types) <= {cls, Tensor} or name in _LIKE_ANOTHER):
            if name in _WRITES or name == "__set__":
                return _write(subjects[0], name, args[1:], kwargs)
            if attribute or name in _MOVES:
                return _move(subjects[0], func, args, kwargs)
        return cls.compute(func, name, args, kwargs)


def own_value(value: Any, member: int) -> Any:
    """`value`, with each per-member object in it replaced by this member's value."""
    return map_leaves(lambda leaf: members_of(leaf)[member] if is_per_member(leaf) else leaf, value)


def is_per_member(value: Any) -> bool:
    """Whether `value` holds one value for each member."""
    return type(value) is PerMemberObject or isinstance(value, PerMember)


def members_of(value: Any) -> Sequence[Any]:
    """The values that a per-member object holds, oldest member first."""
    return value.members  # type: ignore[no-any-return]


def _shared_parts(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.shared_part() if isinstance(leaf, PerMember) else leaf, value)


def _move(subject: PerMember, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def apply(args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    results = [apply(*own_value((args, kwargs), member)) for member in range(len(subject.members))]
    if all(result is before for result, before in zip(results, subject.members, strict=True)):
        return subject
    single = None if subject.shared_part() is None else apply(*_shared_parts((args, kwargs)))
    if isinstance(results[0], tuple):
        parts = zip(zip(*results, strict=True), single or [None] * len(results[0]), strict=True)
        return tuple(subject.moved(*part) for part in parts)
    return subject.moved(results, single) if isinstance(results[0], Tensor) else results[0]


def _write(subject: PerMember, name: str, args: Any, kwargs: Any) -> Any:
    def apply(tensor: Tensor, args: Any, kwargs: Any) -> None:
        if name == "__set__":
            tensor.data = args[0]
        else:
            getattr(tensor, name)(*args, **kwargs)  # By name, so that an alias takes its copy.

    if name != "__set__" or args[0] is not subject:
        for member, tensor in enumerate(subject.members):
            apply(tensor, *own_value((args, kwargs), member))
        if subject.shared_part() is not None:
            with without_subclass_dispatch():
                apply(subject, *_shared_parts((args, kwargs)))
    return None if name.startswith("__") else subject


class Guard(PerMember):
    """Has a member's shape, dtype and device, but arithmetic on it is an error unless all members' values are equal.

    Attributes:
        error_text: The error's text, or ``None`` if arithmetic may have the newest member's value.
    """

    error_text: str | None

    @staticmethod
    def of(members: Sequence[Any], error_text: str | None, device: torch.device | None = None) -> Guard:
        """A guard for tensors, or for numbers."""
        like = members[-1] if isinstance(members[-1], Tensor) else torch.empty(())
        with torch.inference_mode(False), unobserved() if is_recording_python() else nullcontext():
            guard = (
                torch.empty((), dtype=like.dtype, device=device or like.device).expand(like.shape).as_subclass(Guard)
            )
        guard.members, guard.error_text = members, error_text
        return guard

    def single(self) -> Any:
        *older, newest = self.members
        is_a_tensor = isinstance(newest, Tensor)
        if self.error_text and not (
            is_a_tensor and all(isinstance(each, Tensor) and same(each, newest) for each in older)
        ):
            raise RuntimeError(self.error_text)
        return newest.to(self.device) if is_a_tensor else torch.tensor(newest)

    def moved(self, members: Sequence[Tensor], single: Tensor | None) -> Guard:
        return Guard.of(
            members, self.error_text, self.device if members[-1].device == self.members[-1].device else None
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a tensor of shape {tuple(self.shape)} that differs between members>"


def _in_a_worker(shape: torch.Size, dtype: torch.dtype) -> Guard:
    like = torch.empty((), dtype=dtype).expand(shape)
    error_text = (
        "A data loader's worker used weights that differ between members. Use them in the step instead, or set "
        "`num_workers=0` and `target` to the submodule that the loader calls."
    )
    return Guard.of([None, like], error_text)


# A `collate_fn` that is a method takes the whole model to each worker.
ForkingPickler.register(Guard, lambda guard: (_in_a_worker, (guard.shape, guard.dtype)))


class RedirectedParameter(nn.Parameter):
    """A parameter of the model inside `applied()`. A list or a closure that holds it computes with `replacement`."""

    replacement: Tensor

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = map_leaves(lambda leaf: leaf.replacement if type(leaf) is cls else leaf, (args, kwargs or {}))
        return func(*args, **kwargs)


def used_outside(name: str) -> str:
    """The error for a value of the model's that differs between members."""
    owner = name.split(".")[0] if "." in name else "..."
    return (
        f"The model used {name}, which differs between members, outside the call that is averaged. That "
        "would score one member in place of the ensemble. Set `target` to the submodule or submodules that it calls, "
        f'such as `target="{owner}"`. If the use is harmless, such as a logged L2 term, `outside_target="newest"` '
        "gives it the newest member's values."
    )


class PerMemberObject:
    """A proxy for an object of which each member has its own. Reads, writes and calls go to all of them."""

    def __init__(self, members: Sequence[Any], error_text: str | None) -> None:
        vars(self).update(members=members, error_text=error_text)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(members_of(self)[-1])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "members":
            raise AttributeError(name)
        return self._each(lambda own, _: getattr(own, name))

    def __setattr__(self, name: str, value: Any) -> None:
        self._each(lambda own, member: setattr(own, name, own_value(value, member)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._each(lambda own, member: own(*own_value(args, member), **own_value(kwargs, member)))

    def __getitem__(self, key: Any) -> Any:
        return self._each(lambda own, _: own[key])

    def __iter__(self) -> Any:
        items = self._each(lambda own, _: list(own))
        if type(items) is PerMemberObject:
            raise RuntimeError(vars(self)["error_text"])
        return iter(items)

    def __len__(self) -> int:
        return int(self._each(lambda own, _: len(own)))

    def __bool__(self) -> bool:
        return bool(self._each(lambda own, _: bool(own)))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return PerMemberObject, (members_of(self), vars(self)["error_text"])

    def _each(self, function: Callable[[Any, int], Any]) -> Any:
        return combined(
            [function(own, member) for member, own in enumerate(members_of(self))], vars(self)["error_text"]
        )


def combined(values: Sequence[Any], error_text: str | None) -> Any:
    """The members' `values` as one object. Using a part in which they differ raises `error_text`."""
    newest = values[-1]
    if all(value is newest or (type(value) is type(newest) in IMMUTABLE and value == newest) for value in values):
        return newest
    if isinstance(newest, Tensor | int | float):
        return Guard.of(values, error_text)
    items = [children(value) for value in values]
    if items[-1] is not None and all(each is not None and each.keys() == items[-1].keys() for each in items):
        return rebuild(newest, {key: combined([each[key] for each in items if each], error_text) for key in items[-1]})
    return Guard.of(values, error_text) if type(newest) in IMMUTABLE else PerMemberObject(values, error_text)
