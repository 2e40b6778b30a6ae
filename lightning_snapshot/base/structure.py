"""Walking nested tuples, lists, mappings and dataclasses.

torch's pytree is private, and takes a dataclass that nobody registered for a leaf.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

type Path = tuple[Any, ...]

# Most nodes are of these classes. Looking one up here is far quicker than asking whether it is a `Mapping`.
_LEAVES = frozenset({Tensor, nn.Parameter, type(None), bool, int, float, str})


def children(node: Any) -> dict[Any, Any] | None:
    """A new dict of a container's items by key, index or field name; ``None`` for anything else."""
    if type(node) in _LEAVES or isinstance(node, Tensor):
        return None
    if isinstance(node, (dict, Mapping)):
        return dict(node.items())
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True))
    if isinstance(node, tuple | list):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuild(node: Any, items: dict[Any, Any]) -> Any:
    """A new container like `node` that holds `items`."""
    if isinstance(node, tuple | list):
        values = list(items.values())
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if type(node) is dict:
        return items
    if isinstance(node, Mapping) and (dataclasses.is_dataclass(node) or not isinstance(node, MutableMapping)):
        return type(node)(**items)  # Hugging Face's outputs are both mappings and dataclasses.
    result = copy.copy(node)
    for key, value in items.items():
        if isinstance(node, Mapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)
    return result


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """`node` in new containers, with `function` applied to each leaf."""
    items = children(node)
    if items is None:
        return function(node)
    for key, item in items.items():
        items[key] = function(item) if type(item) in _LEAVES else map_leaves(function, item)
    return rebuild(node, items)


def map_tensors(function: Callable[[Tensor], Any], node: Any) -> Any:
    """`node` in new containers, with `function` applied to each tensor."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, node)


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf, with the keys that lead to it."""
    items = children(node)
    if items is None:
        yield path, node
    else:
        for key, item in items.items():
            yield from leaves(item, (*path, key))


def tensors_in(node: Any) -> dict[Path, Tensor]:
    """Each tensor, by the keys that lead to it."""
    if isinstance(node, Tensor):
        return {(): node}
    return {path: leaf for path, leaf in leaves(node) if isinstance(leaf, Tensor)}


def replaced(node: Any, path: Path, value: Any) -> Any:
    """`node` with `value` at `path`."""
    if not path:
        return value
    items = children(node) or {}
    return rebuild(node, {**items, path[0]: replaced(items.get(path[0]), path[1:], value)})


def reachable_tensors(node: Any, depth: int = 4) -> Iterator[Tensor]:
    """Each tensor, also among the attributes of objects, to a `depth` of that many objects."""
    for _, leaf in leaves(node):
        if isinstance(leaf, Tensor):
            yield leaf
        elif depth and hasattr(leaf, "__dict__") and not isinstance(leaf, nn.Module | type):
            yield from reachable_tensors(vars(leaf), depth - 1)
