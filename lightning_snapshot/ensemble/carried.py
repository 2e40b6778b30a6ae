"""Outputs that act as the members' mean in arithmetic, but give each member its own value when passed back."""

from collections.abc import Callable, Hashable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, SupportsIndex

from torch import Tensor

from lightning_snapshot.base.private import without_subclass_dispatch
from lightning_snapshot.base.structure import leaves, map_tensors, replaced, tensors_in
from lightning_snapshot.base.tensors import is_float_or_complex
from lightning_snapshot.ensemble.outputs import find_prediction
from lightning_snapshot.ensemble.per_member import PerMember

_IN_PLACE_OPERATORS = frozenset({"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"})


class Origin(NamedTuple):
    """Names one output of one target, in an ensemble that has several targets."""

    target: str
    path: Hashable


def _plain(tensor: Tensor) -> Tensor:
    with without_subclass_dispatch():
        return tensor.as_subclass(Tensor)


class Carried(PerMember):
    """The members' mean of a recurrent state or of features, which also holds each member's own value.

    Attributes:
        origins: Where it came from, if the ensemble has several targets.
    """

    origins: frozenset[Origin]

    @staticmethod
    def of(mean: Tensor, members: Sequence[Tensor], origins: frozenset[Origin]) -> Carried:
        """A `Carried` with this mean and these members' values."""
        result = mean.as_subclass(Carried)
        result.members, result.origins = members, origins
        return result

    def single(self) -> Tensor:
        return ChangedFeatures.of(_plain(self), self.origins)

    def shared_part(self) -> Tensor:
        return _plain(self)

    def moved(self, members: Sequence[Tensor], single: Tensor | None) -> Carried:
        return Carried.of(members[-1] if single is None else single, members, self.origins)

    @classmethod
    def compute(cls, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        result = super().compute(func, name, args, kwargs)
        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        written = args[0] if args and (is_in_place or kwargs.get("inplace")) else kwargs.get("out")
        if not isinstance(written, Carried):
            return result
        for own in written.members:  # Its views read these too.
            own.copy_(_plain(written))
        if written.origins:
            written.__class__ = ChangedFeatures  # type: ignore[assignment]
        return written

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_plain(self))


class ChangedFeatures(Tensor):
    """The result of arithmetic on the mean of some features. It is marked so that the next target can refuse it."""

    origins: frozenset[Origin]

    @staticmethod
    def of(tensor: Tensor, origins: frozenset[Origin]) -> Tensor:
        """`tensor`, marked with `origins`. Integers, such as chosen tokens, are not marked."""
        if not (origins and is_float_or_complex(tensor)):
            return tensor
        result = tensor.as_subclass(ChangedFeatures)
        result.origins = origins
        return result

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(issubclass(kind, PerMember) for kind in types):
            return NotImplemented
        with without_subclass_dispatch():
            result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name.startswith("new_") or name.endswith("_like") or (name in ("to", "type_as") and type(args[0]) is Tensor):
            return result
        origins = frozenset().union(
            *(leaf.origins for _, leaf in leaves((args, kwargs)) if isinstance(leaf, ChangedFeatures))
        )
        return map_tensors(lambda tensor: ChangedFeatures.of(tensor, origins), result) if tensors_in(result) else result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_plain(self))


def as_mean(tensor: Tensor) -> Tensor:
    """`tensor` as a plain tensor: the members' mean, if it holds a value for each."""
    tensor = tensor.single() if isinstance(tensor, PerMember) else tensor
    return _plain(tensor) if isinstance(tensor, ChangedFeatures) else tensor


def as_means(output: Any, *, keeping_state: bool) -> Any:
    """`output` with `as_mean` applied to each tensor. With `keeping_state`, only the prediction is converted."""
    if type(output) is Tensor:
        return output
    tensors = tensors_in(output)
    prediction = find_prediction(output) if keeping_state else None
    for path, tensor in tensors.items():
        is_state = keeping_state and isinstance(tensor, PerMember) and path != prediction
        if isinstance(tensor, PerMember | ChangedFeatures) and not is_state:
            output = replaced(output, path, as_mean(tensor))
    return output


def refuse_changed_features(inputs: Any, target: str, fed_back: set[Origin]) -> None:
    """Raise if `inputs` hold features that came from another target and were changed on the way.

    Args:
        inputs: The arguments of the call.
        target: The name of the target that is called.
        fed_back: The outputs that were changed and passed back to their own target, as a sampler does with its
            denoiser's. There the mean is intended, so any target may take them. This function adds to the set.
    """
    origins = {
        origin
        for tensor in tensors_in(inputs).values()
        if isinstance(tensor, ChangedFeatures)
        for origin in tensor.origins
    }
    fed_back.update(origin for origin in origins if origin.target == target)
    if sources := sorted({origin.target for origin in origins - fed_back}):
        levels = zip(*(name.split(".") for name in (*sources, target)), strict=False)
        parent = ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
        way_out = f'Set `target="{parent}"`' if parent else "Leave out `target`, so that it is the model itself"
        raise RuntimeError(
            f"The output of {sources[0]!r} was changed on its way to {target!r}, which would mix the members' "
            f"features. {way_out}, their common parent."
        )
