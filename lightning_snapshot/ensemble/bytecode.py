"""Reading from a model's bytecode which attributes its methods assign and use."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType

from torch import nn

from lightning_snapshot.base import private

_NOT_THE_MODELS = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
_READING = frozenset({"LOAD_ATTR", "getattr", "hasattr", "vars"})
_ASSIGNING = frozenset(
    {"STORE_ATTR", "DELETE_ATTR", "setattr", "delattr", "register_buffer", "register_parameter", "add_module"}
)


def assigned_from(classes: Iterable[type], methods: Iterable[str]) -> frozenset[str]:
    """The attributes that these methods of `classes` assign, or any method of theirs that those mention.

    `forward` counts only if it is among `methods`.

    >>> class Doubling:
    ...     def forward(self, x):
    ...         return x * self.table()
    ...     def table(self):
    ...         self.cache = self.scale * 2
    ...     def configure(self, scale):
    ...         self.scale = scale
    >>> assigned_from([Doubling], ["forward"])
    frozenset({'cache'})
    """
    bases = {base for base in _bases(classes) if not base.__module__.startswith(_NOT_THE_MODELS)}
    return frozenset({*_names_in(code, _ASSIGNING) for code in _reachable(bases, methods)})


def read_from(classes: Iterable[type], methods: Iterable[str]) -> frozenset[str]:
    """Like `assigned_from`, for the attributes that are read. Lightning's own methods count, such as `hparams`."""
    return frozenset({*_names_in(code, _READING) for code in _reachable(_bases(classes), methods)})


@lru_cache(64)
def used_only_outside(classes: frozenset[type], method: str) -> frozenset[str]:
    """The names that some method of `classes` uses, but that `method` does not read, even through other methods.

    `__init__` does not count, so an attribute that only an outside function reads is not among them.
    """
    methods = (value for base in _bases(classes) for name, value in vars(base).items() if name != "__init__")
    used = {*code.co_names for value in methods for code in _code_of(value)}
    return frozenset(used - read_from(classes, [method]) - private.MODULE_ATTRIBUTES)


def _bases(classes: Iterable[type]) -> set[type]:
    return {*kind.__mro__ for kind in classes} - {nn.Module, object}


def _reachable(bases: set[type], methods: Iterable[str]) -> Iterator[CodeType]:
    seen, pending = {"__init__", "forward", *methods}, list(methods)
    while pending:
        name = pending.pop()
        for code in (code for base in bases if name in vars(base) for code in _code_of(vars(base)[name])):
            yield code
            pending += set(code.co_names) - seen
            seen.update(code.co_names)


def _code_of(method: object) -> Iterator[CodeType]:
    function = method.fget if isinstance(method, property) else method
    pending = [getattr(inspect.unwrap(function), "__code__", None)] if callable(function) else []
    while pending:
        if isinstance(code := pending.pop(), CodeType):
            yield code
            pending += code.co_consts


@lru_cache(4096)
def _names_in(code: CodeType, ways: frozenset[str]) -> frozenset[str]:
    """The attributes that `code` reaches by one of these instructions, or names to one of these functions."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname in ways}
    if not ways.isdisjoint(code.co_names):
        names.update(constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier())
    return frozenset(names)
