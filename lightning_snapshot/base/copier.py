"""Copying what a module holds, so that the copy refers to other layers and tensors."""

import copy
import dis
import functools
import sys
import weakref
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import pairwise
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_snapshot.base import private

IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_CONTAINERS = frozenset({dict, OrderedDict, list, set})

# Objects of these classes are shared, not copied. They are matched by name, as Lightning has two of each.
_NOT_PART_OF_A_MODEL = (
    *("Trainer", "Fabric", "Strategy", "Callback", "Logger", "LightningDataModule"),
    *("Optimizer", "LRScheduler", "Dataset", "DataLoader", "Sampler", "NotCopied"),
)
_STORING = frozenset({"append", "extend", "add", "update", "put", "setattr", "__setitem__"})
LRU_CACHE = type(functools.cache(len))


class NotCopied:
    """The base of the package's own objects that a model may hold, and that its replicas share."""


class Copier:
    """Like `copy.deepcopy`, but it also rebinds functions, and shares what cannot or should not be copied.

    Args:
        known: The copies that are decided already, by the `id` of the original.
        copy_tensor: Copies any other tensor.
        view_of: Gives the counterpart of a view of one of the known tensors, and otherwise ``None``.
    """

    def __init__(
        self, known: dict[int, Any], copy_tensor: Callable[[Tensor], Tensor], view_of: Callable[[Tensor], Tensor | None]
    ) -> None:
        self._known, self._copy_tensor, self._view_of = known, copy_tensor, view_of
        self._copies = dict(known)
        self._originals: list[Any] = []  # Kept alive, so that no other object takes their ids.
        self._copies_found: int | None = None  # Within `rebound`, how often a copied object has been met.
        self._hook_returns_nothing = False

    def __call__(self, value: Any) -> Any:
        if type(value) in IMMUTABLE:
            return value
        if id(value) in self._copies:
            result = self._copies[id(value)]
            if self._copies_found is not None and result is not value:
                self._copies_found += 1
            return result
        before = self._copies_found
        result = type(value)() if type(value) in _CONTAINERS and not value else self._copy(value)
        holds_the_hooks_results = (
            before is not None and before == self._copies_found and (self._hook_returns_nothing or type(value) is list)
        )
        return self._remember(value, value if holds_the_hooks_results else result)

    def rebound(self, function: Any) -> Any:
        """A copy of a hook that still records its results in the user's own lists.

        The hook's lists are shared with the copy. If it returns nothing, so are its other objects. An object that
        refers to a copied layer or tensor is always copied.
        """
        self._copies_found, self._hook_returns_nothing = 0, _returns_nothing(function)
        result = self(function)
        self._copies_found, self._hook_returns_nothing = None, False
        return result

    def _remember[T](self, original: object, result: T) -> T:
        self._originals.append(original)
        self._copies[id(original)] = result
        return result

    def _copy(self, value: Any) -> Any:
        if type(value) in weakref.ProxyTypes:  # First, since a proxy passes for an instance of any class.
            return weakref.proxy(self(value.__repr__.__self__)) if self._is_known(value.__repr__.__self__) else value
        match value:
            case dict() if type(value) is dict:  # Each module has several plain dicts, so they must be quick.
                items = self._remember(value, dict[Any, Any]())
                items.update({self(key): self(item) for key, item in value.items()})
                return items
            case Tensor():
                return value if self._hook_returns_nothing else self._copy_tensor(value)
            case weakref.ref():
                return weakref.ref(self(value())) if self._is_known(value()) else value
            case FunctionType():
                return self._function(value)
            case MethodType():
                return MethodType(self(value.__func__), self(value.__self__))
            case BuiltinMethodType() if isinstance(value.__self__, Tensor | list | dict | set):
                return getattr(self(value.__self__), value.__name__)
            case functools.partial():
                result = type(value)(self(value.func), *self(value.args), **self(value.keywords))
                return self._with_attributes(value, result)
            case tuple() if type(value) is not torch.Size:
                parts = list(map(self, value))
                return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
            case torch.Generator():
                return value.clone_state()
            case np.ndarray() if type(value) is np.ndarray:
                return self._array(value)
        if type(value) is LRU_CACHE:
            return functools.lru_cache(**value.cache_parameters())(self(value.__wrapped__))
        return value if is_shared(value) else self._object(value)

    def _is_known(self, value: object) -> bool:
        return id(value) in self._known

    def _function(self, function: FunctionType) -> Any:
        if (uncompiled := private.uncompiled(function)) is not function:
            return self(uncompiled)  # A compiled function always runs the original.
        names = function.__globals__
        rebound = {name: self(names[name]) for name in function.__code__.co_names if self._is_known(names.get(name))}
        if not (rebound or function.__closure__ or function.__defaults__ or function.__kwdefaults__):
            return function
        originals = function.__closure__ or ()
        cells = [self._cell(cell) for cell in originals]
        result = FunctionType(
            function.__code__, names | rebound if rebound else names, function.__name__, None, (*cells,)
        )
        self._remember(function, result)
        for original, cell in zip(originals, cells, strict=True):
            if cell is not original and original != CellType():  # An empty cell has no contents.
                cell.cell_contents = self(original.cell_contents)
        result.__defaults__, result.__kwdefaults__ = self(function.__defaults__), self(function.__kwdefaults__)
        return self._with_attributes(function, result)

    def _array(self, array: np.ndarray) -> np.ndarray:
        owner: Any = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, Tensor) and owner.itemsize == array.itemsize and min(array.strides, default=0) >= 0:
            start = owner.storage_offset() + (array.ctypes.data - owner.data_ptr()) // array.itemsize
            view = self._view_of(
                owner.as_strided(array.shape, [each // array.itemsize for each in array.strides], start)
            )
            if view is not None:
                return view.numpy(force=True)
        return array.copy()

    def _cell(self, cell: CellType) -> Any:
        is_a_count = self._hook_returns_nothing and cell != CellType() and type(cell.cell_contents) in IMMUTABLE
        return self._copies.get(id(cell)) or (cell if is_a_count else self._remember(cell, CellType()))

    def _object(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self._with_attributes(value, object.__new__(type(value)))
        try:
            result = copy.copy(value)
        except Exception:  # Classes refuse to be copied with exceptions of every kind.
            return value
        if result is value:
            return value
        self._remember(value, result)
        if isinstance(value, dict):
            items = [(self(key), self(item)) for key, item in dict.items(value)]
            if any(key not in value for key, _ in items):
                result.clear()
            for key, item in items:
                if dict.get(result, key, result) is not item:
                    result[key] = item
        elif isinstance(value, list | deque):
            for index, item in enumerate(value):
                result[index] = self(item)
        elif isinstance(value, set):
            result.clear()
            result.update(map(self, value))
        return self._with_attributes(value, result)

    def _with_attributes(self, original: Any, result: Any) -> Any:
        self._remember(original, result)
        for name, item in list(getattr(original, "__dict__", {}).items()):
            vars(result)[name] = self(item)
        for name in _slots(type(original)):
            if hasattr(original, name):
                object.__setattr__(result, name, self(getattr(original, name)))
        return result


def _returns_nothing(function: Any) -> bool:
    """Whether the code of a callable returns only ``None``, or is a lambda that ends by storing something."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:
        return True
    last = [before for before, each in pairwise(dis.get_instructions(code)) if each.opname == "RETURN_VALUE"]
    if code.co_name == "<lambda>" and not _STORING.isdisjoint(code.co_names):
        return all(each.opname.startswith("CALL") for each in last)
    return all("CONST" in each.opname and each.argrepr == "None" for each in last)


def _slots(kind: type) -> list[str]:
    members = [item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).values()]
    return [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]


def is_shared(value: object) -> bool:
    """Whether replicas share `value`: a class, a lock, a file, or an object that has no attributes to copy."""
    return _is_shared_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _is_shared_class(kind: type) -> bool:
    if issubclass(kind, type) or any(base.__name__ in _NOT_PART_OF_A_MODEL for base in kind.__mro__):
        return True
    if issubclass(kind, nn.Module | dict | list | set | deque | SimpleNamespace | Namespace):
        return False
    is_a_resource = hasattr(kind, "__del__") or kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return is_a_resource or not (kind.__dictoffset__ or _slots(kind))
