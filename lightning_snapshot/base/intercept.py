"""Running code around one object's method, where Lightning and torch offer no hook that will do."""

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

from lightning_snapshot.base.copier import NotCopied
from lightning_snapshot.base.undo import Undo


class _Interception(NotCopied):
    def __init__(self, target: object, name: str, around: Callable[..., Any]) -> None:
        self.target, self.name, self.original = target, name, getattr(target, name)
        self.around: Callable[..., Any] | None = around
        self.replaced = vars(target).get(name)
        is_a_method = getattr(self.original, "__self__", None) is target
        plain = getattr(type(target), name) or type(target).__call__  # `module.compile()` sets one that no class has.
        self.unbound = self.original.__func__ if is_a_method else plain

    def undo(self) -> None:
        """Remove the wrapper. If another was added around it, this one stays, inactive, until that one is removed."""
        self.around, attributes = None, vars(self.target)
        while (outermost := _interception_of(attributes.get(self.name))) and outermost.around is None:
            del attributes[self.name]
            if outermost.replaced is not None:
                attributes[self.name] = outermost.replaced


def _interception_of(method: object) -> _Interception | None:
    function = getattr(method, "__func__", None)
    marked, interception = getattr(function, "_intercepts", (None, None))
    return interception if marked is function else None  # `wraps` copies the mark to other functions.


def intercept(target: object, name: str, around: Callable[..., Any]) -> Undo:
    """Make ``target.name(...)`` call ``around(original, ...)``. Returns a function that undoes this.

    The replacement is a bound method: torch's schedulers need one to wrap in their turn, and it
    pickles as the plain method, so `target` stays picklable.
    """
    interception = _Interception(target, name, around)

    @wraps(getattr(type(target), name))
    def method(owner: object, /, *args: Any, **kwargs: Any) -> Any:
        if owner is not interception.target:  # A copy of the target gets the plain method.
            return interception.unbound(owner, *args, **kwargs)
        around, original = interception.around, interception.original
        return around(original, *args, **kwargs) if around else original(*args, **kwargs)

    vars(method).update(vars(interception.original))  # A scheduler looks for the mark that it left on `step`.
    vars(method)["_intercepts"] = method, interception
    setattr(target, name, MethodType(method, target))
    return interception.undo


def is_intercepted(target: object, name: str) -> bool:
    """Whether `intercept` has wrapped this method, even if others have wrapped it since with `functools.wraps`."""
    return hasattr(getattr(target, name), "_intercepts")
