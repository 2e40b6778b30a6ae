"""Putting the average into the model during training, and owning the raw weights meanwhile."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_snapshot.base.undo import Undo
from lightning_snapshot.ema.census import Weight
from lightning_snapshot.ema.kernels import exchange_calls, uninterrupted
from lightning_snapshot.ema.shadow import Entry, Shadow

Which = Literal["ema", "raw"]


class _Away(NamedTuple):
    """Where the raw weights are while the model holds the average."""

    exchanged: set[Entry]  # These have traded places with their shadows, which takes no memory.
    aside: dict[Entry, Tensor]  # These are copied, since the model cannot be trusted with their only shadow.


class Swap:
    """Switches a model between its raw weights and their average.

    Values are copied in place. Re-pointing a parameter would be ignored by FSDP2, corrupt FSDP1,
    and leave cuDNN and CUDA graphs with the old memory.
    """

    def __init__(self, shadow: Shadow) -> None:
        self.shadow = shadow
        self._away: _Away | None = None
        self._planned_for: list[Entry] | None = None

    @property
    def holds(self) -> Which:
        """Which weights are in the model."""
        return "ema" if self._away else "raw"

    def hold(self, which: Which) -> Undo:
        """Make the model hold `which` weights, and return a function that takes that back."""
        before = self.holds
        if which != before:
            self.shadow.refresh()
            uninterrupted(self._calls_to_swap_out(self._away) if self._away else self._calls_to_swap_in())
            for entry in self.shadow.entries if self.shadow.layout.is_sharded else ():
                entry.weight.part.spread()
            torch.clear_autocast_cache()
        return partial(self.hold, before)

    def parts(self, which: Which) -> list[tuple[Weight, Tensor]]:
        """This rank's part of each averaged weight in the set `which`, wherever it now is. Nothing is copied."""
        exchanged, aside = self._away or _Away(set(), {})

        def find(entry: Entry) -> Tensor:
            if entry in exchanged:
                return entry.live if which == "ema" else entry.shadow
            return entry.shadow if which == "ema" else aside.get(entry, entry.live)

        return [(entry.weight, find(entry)) for entry in self.shadow.entries]

    def _calls_to_swap_in(self) -> list[Callable[[], Any]]:
        if self._planned_for is not self.shadow.entries:
            self._exchangeable = _exchangeable(self.shadow.entries)
            self._exchange = exchange_calls(entry.pair for entry in self.shadow.entries if entry in self._exchangeable)
            self._planned_for = self.shadow.entries
        copied = [entry for entry in self.shadow.entries if entry not in self._exchangeable and not _is_idle(entry)]
        aside = {entry: entry.live.to(entry.shadow.device, copy=True) for entry in copied}
        copies = [partial(entry.live.copy_, entry.shadow) for entry in copied]
        return [*self._exchange, *copies, partial(setattr, self, "_away", _Away(self._exchangeable, aside))]

    def _calls_to_swap_out(self, away: _Away) -> list[Callable[[], Any]]:
        entries = self.shadow.entries
        unchanged = self._planned_for is entries
        calls = list(self._exchange) if unchanged else exchange_calls(e.pair for e in entries if e in away.exchanged)
        for entry in entries:
            if entry in away.aside:
                calls.append(partial(entry.live.copy_, away.aside[entry]))
            elif entry not in away.exchanged:
                calls.append(partial(entry.shadow.copy_, entry.live))
        return [*calls, partial(setattr, self, "_away", None)]


def _is_idle(entry: Entry) -> bool:
    """Whether this is a buffer that training leaves alone. What validation writes to one, such as a score, stands."""
    return entry.weight.is_buffer and torch.equal(entry.live.to(entry.shadow), entry.shadow)


def _exchangeable(entries: list[Entry]) -> set[Entry]:
    """The parameters that can hold their shadow exactly, and share memory with no other weight."""
    result = {entry for entry in entries if not entry.weight.is_buffer and entry.live.dtype == entry.shadow.dtype}
    end, furthest = 0, None
    for entry in sorted((entry for entry in entries if entry.live.numel()), key=lambda entry: entry.live.data_ptr()):
        live = entry.live
        if live.data_ptr() < end:
            result -= {entry, furthest}
        reach = 1 + sum((size - 1) * stride for size, stride in zip(live.shape, live.stride(), strict=True))
        if (last := live.data_ptr() + reach * live.element_size()) > end:
            end, furthest = last, entry
    return result
