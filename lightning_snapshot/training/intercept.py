"""Running code around one object's method, where Lightning and torch offer no hook that will do."""

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any


def intercept(target: object, name: str, around: Callable[..., Any]) -> None:
    """Make ``target.name(...)`` call ``around(original, ...)``.

    The replacement is a bound method: torch's schedulers need one to wrap in their turn, and it
    pickles as the plain method, so `target` stays picklable.
    """
    original = getattr(target, name)

    @wraps(getattr(type(target), name))
    def method(_: object, *args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    vars(method).update(vars(original))  # A scheduler looks for the mark that it left on `step`.
    setattr(target, name, MethodType(method, target))
