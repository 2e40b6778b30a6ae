"""Decay schedules: functions of n, the number of steps averaged so far."""

from collections.abc import Callable
from typing import final

import numpy as np

from lightning_snapshot.base.arguments import number

type Schedule = Callable[[int], float]


def warmed_up(decay: float, n: int) -> float:
    """``min(decay, (1 + n) / (10 + n))``, so that the starting weights are soon forgotten.

    >>> warmed_up(0.99, 0), warmed_up(0.99, 10_000)
    (0.1, 0.99)
    """
    return min(decay, (1 + n) / (10 + n))


def power_exponent(sigma_rel: float) -> float:
    """The g that solves ``sigma_rel^2 = (g + 1) / ((g + 2)^2 (g + 3))``.

    >>> round(power_exponent(0.05), 4), round(power_exponent(0.10), 4)
    (16.9722, 6.9372)
    """
    # The plain mean of the whole run, g = 0, has the width 12^-0.5 = 0.28868.
    precision = number("sigma_rel", sigma_rel, "(0, 0.2887)") ** -2
    return float(np.roots([1, 7, 16 - precision, 12 - precision]).real.max())


class _Named:
    """A schedule that prints and compares by its arguments. LightningCLI cannot take a dataclass by class path."""

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({arguments})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(repr(self))


@final
class HalfLife(_Named):
    """A constant decay under which a step's share of the average halves every `steps` steps.

    >>> HalfLife(1)(0), round(HalfLife(693)(0), 4)
    (0.5, 0.999)
    """

    def __init__(self, steps: float) -> None:
        self.steps = number("steps", steps, "(0, inf)")

    def __call__(self, n: int) -> float:
        return float(0.5 ** (1 / self.steps))


@final
class InversePower(_Named):
    """``1 - (1 + n / inv_gamma)^-power``, kept between `min_decay` and `max_decay`.

    With the defaults it passes 0.999 after 31,600 steps and stays at 0.9999 from a million on.

    >>> InversePower(power=1)(3)
    0.75
    """

    def __init__(
        self, *, inv_gamma: float = 1.0, power: float = 2 / 3, min_decay: float = 0.0, max_decay: float = 0.9999
    ) -> None:
        self.inv_gamma = number("inv_gamma", inv_gamma, "(0, inf)")
        self.power = number("power", power, "(0, inf)")
        self.max_decay = number("max_decay", max_decay, "[0, 1)")
        self.min_decay = number("min_decay", min_decay, f"[0, {self.max_decay}]")

    def __call__(self, n: int) -> float:
        decay = float(1 - (1 + n / self.inv_gamma) ** -self.power)
        return min(max(decay, self.min_decay), self.max_decay)


@final
class PowerFunction(_Named):
    """``(1 - 1 / t)^(g + 1)`` at step ``t = n + 1``: an average whose width is always `sigma_rel` of the run so far.

    See Karras et al. 2024, arXiv 2312.02696.

    >>> round(PowerFunction(sigma_rel=0.10)(99), 4)
    0.9233
    """

    def __init__(self, sigma_rel: float) -> None:
        self._exponent = power_exponent(sigma_rel)
        self.sigma_rel = float(sigma_rel)

    def __call__(self, n: int) -> float:
        return float((n / (n + 1)) ** (self._exponent + 1))


@final
class Uniform(_Named):
    """``n / (n + 1)``: the plain mean of the steps since `start_step`, as in stochastic weight averaging.

    See Izmailov et al. 2018, arXiv 1803.05407.

    >>> Uniform()(0), Uniform()(3)
    (0.0, 0.75)
    """

    def __call__(self, n: int) -> float:
        return n / (n + 1)
