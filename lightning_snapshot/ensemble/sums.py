"""The average of one part of the members' outputs, built up as each member finishes.

`add` keeps no reference to a value, since under CUDA graphs the next member overwrites it.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_snapshot.base.private import assert_async
from lightning_snapshot.base.structure import Path, map_tensors, rebuild, replaced, tensors_in
from lightning_snapshot.base.tensors import sum_dtype
from lightning_snapshot.ensemble import averaging
from lightning_snapshot.ensemble.carried import Carried, Origin
from lightning_snapshot.ensemble.outputs import NAME_A_TARGET, cast_back, gaussian_pair, items_like, where
from lightning_snapshot.ensemble.per_member import Guard


class Sum(Protocol):
    """Takes each member's value, oldest first. A share may be 0."""

    def add(self, value: Any, share: float) -> None: ...

    def result(self) -> Any: ...


def copied(output: Any) -> Any:
    """`output` in memory that no member will write to."""
    return map_tensors(Tensor.clone, output)


class Dropped:
    """A part of the output that is replaced by ``None``."""

    def add(self, value: Any, share: float) -> None:
        pass

    def result(self) -> None:
        return None


class Collected:
    """A part whose average needs all values at once. `finish` gets those and the shares."""

    def __init__(self, finish: Callable[[list[Any], list[float]], Any]) -> None:
        self._finish = finish
        self._values: list[Any] = []
        self._shares: list[float] = []

    def add(self, value: Any, share: float) -> None:
        self._values.append(copied(value))
        self._shares.append(share)

    def result(self) -> Any:
        return self._finish(self._values, self._shares)


class Container:
    """A container with a sum for each item. It gets `count` values, and the result has the class of the last."""

    def __init__(self, sums: dict[Any, Sum], count: int, path: Path) -> None:
        self._sums, self._remaining, self._path = sums, count, path

    def add(self, value: Any, share: float) -> None:
        for key, item in items_like(value, self._sums, self._path).items():
            self._sums[key].add(item, share)
        self._remaining -= 1
        if not self._remaining:
            self._last = value

    def result(self) -> Any:
        return rebuild(self._last, {key: each.result() for key, each in self._sums.items()})


def _mismatch(value: Any, shape: torch.Size, path: Path) -> ValueError:
    found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
    return ValueError(f"The members' {where(path)} cannot be paired: {tuple(shape)} and {found}. {NAME_A_TARGET}")


class FloatingPoint:
    """A floating-point tensor like `first`, which is averaged in at least float32."""

    def __init__(self, first: Tensor, running: averaging.Running[Tensor], path: Path) -> None:
        self._shape, self._dtype, self._running, self._path = first.shape, first.dtype, running, path
        self._wide = sum_dtype(first.dtype)

    def add(self, value: Any, share: float) -> None:
        if not isinstance(value, Tensor) or value.shape != self._shape:
            raise _mismatch(value, self._shape, self._path)
        if share:
            self._running.add(value if value.dtype is self._wide else value.to(self._wide), share)

    def result(self) -> Tensor:
        return cast_back(self._running.result(), self._dtype)


class Median:
    """`averaging.median`, which needs all values, in the form of a running average."""

    def __init__(self) -> None:
        self._collected = Collected(
            lambda values, shares: averaging.median(torch.stack(values), averaging.unless_even(shares))
        )

    def add(self, value: Tensor, share: float) -> None:
        self._collected.add(value, share)

    def result(self) -> Tensor:
        return self._collected.result()  # type: ignore[no-any-return]


class Agreed:
    """An integer tensor like `first`. It has no average unless all members agree on it."""

    def __init__(self, first: Tensor, path: Path) -> None:
        self._first, self._path = first.clone(), path

    def add(self, value: Any, share: float) -> None:
        if not isinstance(value, Tensor) or value.shape != self._first.shape:
            raise _mismatch(value, self._first.shape, self._path)
        if torch.compiler.is_compiling():
            assert_async((value == self._first).all(), f"The members disagree on an integer output. {NAME_A_TARGET}")
        elif not torch.equal(value, self._first):
            raise ValueError(
                f"The members' {where(self._path)} is {value.dtype} and they disagree on it, so it has no average. "
                f"{NAME_A_TARGET} Or give its key a callable in `average`."
            )

    def result(self) -> Tensor:
        return self._first


class MeanAndVariance:
    """Averages a container's mean and variance as a mixture. `rest` averages its other items."""

    def __init__(self, rest: Sum, is_kept: Callable[[Path], bool], *, checks_values: bool) -> None:
        self._checks_values = checks_values
        self._rest, self._is_kept, self._gaussian = rest, is_kept, averaging.Gaussian()

    def add(self, value: Any, share: float) -> None:
        self._rest.add(value, share)
        tensors = {path: tensor for path, tensor in tensors_in(value).items() if self._is_kept(path)}
        mean, variance = gaussian_pair(tensors, checks_values=self._checks_values)
        self._path, self._dtype = variance, tensors[variance].dtype
        if share:
            self._gaussian.add(
                (tensors[mean].to(sum_dtype(self._dtype)), tensors[variance].to(sum_dtype(self._dtype))), share
            )

    def result(self) -> Any:
        return replaced(self._rest.result(), self._path, cast_back(self._gaussian.result()[1], self._dtype))


def carrying(make: Callable[[Tensor], Sum], origins: frozenset[Origin]) -> Sum:
    """A sum whose result also holds each member's own value. `make` gives the ordinary sum for the first value.

    Features that have no average can still go on to the next target, so their error waits until they are used.
    """

    def finish(values: list[Tensor], shares: list[float]) -> Tensor:
        try:
            total = make(values[0])
            for value, share in zip(values, shares, strict=True):
                total.add(value, share)
        except ValueError as error:
            if not origins:
                raise
            return Guard.of(values, str(error))
        mean: Tensor = total.result()
        return Carried.of(mean, values, origins) if mean.is_floating_point() or mean.is_complex() else mean

    return Collected(finish)
