"""Checks of users' arguments. Each error gives the name, the value and what is allowed."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any

import torch


def invalid(name: str, value: object, allowed: str) -> ValueError:
    """The error to raise for a bad argument."""
    return ValueError(f"`{name}` must be {allowed}, but it is {value!r}.")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def number(name: str, value: Any, interval: str) -> float:
    """Check that `value` is a finite number in an interval such as ``"[0, 1)"``, and return it as a float."""
    low, high = map(float, interval[1:-1].split(","))
    if _is_number(value):
        above = value >= low if interval[0] == "[" else value > low
        below = value <= high if interval[-1] == "]" else value < high
        if above and below:
            return float(value)
    raise invalid(name, value, f"a number in {interval}")


def count(name: str, value: Any, minimum: int = 1) -> int:
    """Check that `value` is a whole number, which may be typed as ``1e3``, and return it as an int."""
    if not _is_number(value) or value != int(value) or value < minimum:
        raise invalid(name, value, f"a whole number of at least {minimum}")
    return int(value)


def optional_count(name: str, value: Any, minimum: int = 1) -> int | None:
    """Like `count`, but ``None`` is allowed."""
    return None if value is None else count(name, value, minimum)


def steps_or_share(name: str, value: Any) -> int | float:
    """Check that `value` is a number of steps (an int) or a share of the run (a float between 0 and 1)."""
    if _is_number(value) and 0 < value < 1:
        return float(value)
    could_mean_the_whole_run = isinstance(value, float) and value == 1
    if not _is_number(value) or value < 0 or value != int(value) or could_mean_the_whole_run:
        raise invalid(name, value, "a whole number of steps, or a float below 1 (a share of the run)")
    return int(value)


def to_steps(name: str, value: int | float, total: int | None) -> int:
    """Resolve the result of `steps_or_share` for a run of `total` steps, rounding down."""
    if isinstance(value, int):
        return value
    if total is None:
        raise ValueError(
            f"`{name}={value}` is a share of the run, but the length of this run is unknown. "
            f"Give `{name}` in steps, or set the Trainer's `max_steps`."
        )
    return int(Fraction(str(value)) * total)  # In floating point, 0.29 * 100 is below 29.


def choice[T](name: str, value: T, options: Sequence[object]) -> T:
    """Check that `value` is one of `options`, and return it."""
    if value not in options:
        raise invalid(name, value, "one of " + ", ".join(map(repr, options)))
    return value


def flag(name: str, value: object) -> bool:
    """Check that `value` is a bool. The string ``"false"`` would otherwise count as true."""
    if not isinstance(value, bool):
        raise invalid(name, value, "True or False")
    return value


def strings(name: str, value: str | Iterable[str]) -> tuple[str, ...]:
    """Check that `value` is one string or several, and return them as a tuple."""
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in items):
        raise invalid(name, value, "a string or a list of strings")
    return items


def shares(weights: Iterable[float] | None, n: int) -> list[float]:
    """Check that there is a weight for each of `n` snapshots, and scale them to sum to 1. ``None`` means equal."""
    if weights is None:
        return [1 / n] * n
    values = [number("weights", float(weight), "[0, inf)") for weight in weights]
    total = sum(values)
    if len(values) != n or total == 0:
        raise invalid("weights", values, f"{n} numbers, one for each snapshot in use, not all zero")
    return [value / total for value in values]


def device(name: str, value: Any) -> torch.device:
    """Check that `value` names a torch device, and return that."""
    try:
        return torch.device(value)
    except RuntimeError, TypeError:
        raise invalid(name, value, 'a device, such as "cpu" or "cuda:0"') from None
