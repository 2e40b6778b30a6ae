"""Building a replica: a copy of a model's modules that has other tensors. Each module's copy is its twin."""

from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache

from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import IMMUTABLE, LRU_CACHE, Copier
from lightning_snapshot.base.copy_on_write import alias_class
from lightning_snapshot.base.tensors import is_plain, is_recording_python

type Layers = dict[int, nn.Module]  # By the `id` of the model's module, as the hash of a `Metric` changes.

_USUALLY_EMPTY = private.MODULE_ATTRIBUTES - {*private.FORWARD_HOOKS}


def layers_of(model: nn.Module) -> Layers:
    """The model's modules, each under its `id`."""
    return {id(layer): layer for layer in model.modules()}


def blank(layer: nn.Module) -> nn.Module:
    """An object of the layer's class, with no attributes yet."""
    return object.__new__(type(layer))


def alias_of(tensor: Tensor) -> Tensor:
    """An `Alias` of `tensor`, or `tensor` itself if it can have none, as inside torch.export."""
    return alias_class(tensor).of(tensor) if is_plain(tensor) and not is_recording_python() else tensor


class TensorMap:
    """Gives the tensor that a replica has in place of one of the model's.

    Args:
        pairs: Each parameter and buffer of the model, with the replica's.
        otherwise: Copies a tensor that is neither one of those nor a view of one.
    """

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]], otherwise: Callable[[Tensor], Tensor]) -> None:
        self._pairs, self._otherwise = list(pairs), otherwise
        self.by_id = {id(original): twin for original, twin in self._pairs}

    def __call__(self, tensor: Tensor) -> Tensor:
        return self._otherwise(tensor) if (view := self.view_of(tensor)) is None else view

    def view_of(self, tensor: Tensor) -> Tensor | None:
        """If `tensor` is a view of one of the model's, the same view of the replica's."""
        if not is_plain(tensor):
            return None
        for original, twin in self._by_storage.get(tensor.untyped_storage().data_ptr(), ()):
            offset = tensor.storage_offset() - original.storage_offset()
            if 0 <= offset < original.numel() and (tensor.dtype, twin.stride()) == (original.dtype, original.stride()):
                return Tensor.detach(twin).as_strided(tensor.shape, tensor.stride(), twin.storage_offset() + offset)
        return None

    @cached_property
    def _by_storage(self) -> dict[int, list[tuple[Tensor, Tensor]]]:
        found: dict[int, list[tuple[Tensor, Tensor]]] = {}
        for original, twin in self._pairs:
            if is_plain(original) and original.data_ptr():
                found.setdefault(original.untyped_storage().data_ptr(), []).append((original, twin))
        return found


def known_copies(layers: Layers, twins: Layers, tensors: TensorMap) -> dict[int, object]:
    """What a `Copier` needs to know so that its copies refer to `twins`, where the originals refer to `layers`."""
    return {**{id(layers[key]): twin for key, twin in twins.items()}, **tensors.by_id}


def is_cached_property(layer: nn.Module, name: str) -> bool:
    """Whether this attribute is a `functools.cached_property`, which each replica computes for itself."""
    return name in _cached_properties(type(layer))  # type: ignore[arg-type]


@lru_cache(1024)
def _cached_properties(kind: type) -> frozenset[str]:
    attributes = (item for base in kind.__mro__ for item in vars(base).items())
    return frozenset(name for name, value in attributes if isinstance(value, cached_property))


def clear_function_caches(layer: nn.Module) -> None:
    """Empty the `functools.cache` of each method and attribute, which may hold something of the layer's weights."""
    for value in (*_cached_methods(type(layer)), *vars(layer).values()):  # type: ignore[arg-type]
        if type(value) is LRU_CACHE:
            value.cache_clear()


@lru_cache(1024)
def _cached_methods(kind: type) -> list[object]:
    return [value for base in kind.__mro__ for value in vars(base).values() if type(value) is LRU_CACHE]


@lru_cache(1024)
def _class_containers(kind: type) -> tuple[str, ...]:
    names = {name for base in kind.__mro__ for name, value in vars(base).items() if type(value) in (dict, list, set)}
    return tuple(name for name in names if not name.startswith("__") and type(getattr(kind, name)) in (dict, list, set))


def replicate(layers: Layers, tensors: TensorMap) -> Layers:
    """A tree of modules like `layers`, with attributes, caches and hooks of its own.

    A hook that records results still writes them to the user's list.
    """
    twins = {key: blank(layer) for key, layer in layers.items()}
    hooks = [
        (vars(layer)[name], vars(twins[key]), name) for key, layer in layers.items() for name in private.FORWARD_HOOKS
    ]
    known = known_copies(layers, twins, tensors)
    for originals, attributes, name in hooks:  # A hook's handle must find the twin's dict, though that is filled last.
        attributes[name] = known[id(originals)] = type(originals)()
    copier = Copier(known, tensors, tensors.view_of)
    for key, layer in layers.items():
        own = vars(twins[key])
        for name in _class_containers(type(layer)):  # type: ignore[arg-type]
            own[name] = copier(getattr(layer, name))
        for name, value in list(vars(layer).items()):
            if type(value) in IMMUTABLE:
                own[name] = value
            elif name in _USUALLY_EMPTY and not value:  # Most attributes are these, so they must be quick.
                own[name] = type(value)()
            else:
                own[name] = copier(value)
        for name in _cached_properties(type(layer)):  # type: ignore[arg-type]
            own.pop(name, None)
    for originals, attributes, name in hooks:
        for number, hook in originals.items():
            attributes[name][number] = copier.rebound(hook)
    return twins
