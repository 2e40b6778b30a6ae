"""The stored average, and its update."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_snapshot.base.async_flag import AsyncFlag
from lightning_snapshot.base.atomic import Calls, assignment, atomically, new_token
from lightning_snapshot.base.tensors import is_float_or_complex, sum_dtype
from lightning_snapshot.ema import kernels
from lightning_snapshot.ema.counters import Counters, UpdateRule
from lightning_snapshot.ema.index import TensorIndex, Weight
from lightning_snapshot.ema.kernels import Pair
from lightning_snapshot.ema.selection import Selection
from lightning_snapshot.ema.weights import WeightSet
from lightning_snapshot.training.strategies import RankLayout


@dataclass(frozen=True)
class _Plan:
    """The prepared update. It is valid until `index` is outdated."""

    index: TensorIndex
    lerp: kernels.Lerp
    frozen: list[Weight]
    masks: list[Pair]  # These began with values that are not finite, as an additive mask does.


class Shadow:
    """A tensor of at least float32 for each weight that has trained. Its memory is never swapped with the model's.

    A signal handler may read it between any two lines, which finishes the current step. So each change is planned
    first and then made atomically, unless a handler has made a change meanwhile. `_token` detects that.

    Attributes:
        values: The tensors.
        refreshed: Normalization statistics that were made for a validation since the last update.
        has_step: Whether the optimizer has taken a step that `counters` does not count yet.
        counters: The counters. Until `confirm_last_step`, they include a last step that the device may have skipped.
        version: Goes up with each step and each load.
    """

    def __init__(self, selection: Selection, device: torch.device | None, shard: bool) -> None:
        self.selection, self.device, self.shard = selection, device, shard
        self.counters, self.values, self.refreshed, self.has_step = Counters(), WeightSet(), WeightSet(), False
        self.version = 0
        self._overflow: Tensor | None = None
        self._unconfirmed: tuple[AsyncFlag, Counters] | None = None
        self._layout: RankLayout | None = None
        self._plan: _Plan | None = None
        self._token = new_token()

    @property
    def is_following(self) -> bool:
        """Whether it is updated after each step."""
        return self._layout is not None

    @property
    def is_sharded(self) -> bool:
        """Whether this rank holds only a part of it."""
        return any(stored.part for stored in self.values.values())

    def load(self, counters: Counters, values: WeightSet, refreshed: WeightSet | None = None) -> None:
        """Replace the values and the counters. The given tensors are copied before the first update writes to them."""
        sets, version = {"values": values, "refreshed": refreshed or WeightSet()}, self.version + 1
        self._change(counters=counters, **sets, has_step=False, version=version, _plan=None, _unconfirmed=None)

    def overwrite(self, buffers: WeightSet) -> None:
        """Replace the averages of these buffers. A buffer that is not averaged is ignored."""
        if buffers:
            averaged = WeightSet({name: stored for name, stored in buffers.items() if name in self.values})
            refreshed = WeightSet({name: stored for name, stored in self.refreshed.items() if name not in buffers})
            self._change(values=self.values.overlaid(averaged), refreshed=refreshed, _plan=None)

    # Training

    def follow(self, layout: RankLayout) -> None:
        """Update after each step from now on. A weight that has no shadow yet starts from its present value."""
        self._change(_layout=layout)
        self._current_plan()

    def stop(self) -> None:
        """Stop updating, and move the values to the host."""
        self._change(values=self.values.on_host(), refreshed=self.refreshed.on_host(), _layout=None, _plan=None)

    def forget(self) -> None:
        """Stop updating, and drop the average. The count of steps toward `start_step` is kept."""
        before = self.confirm_last_step()
        self._change(_layout=None)
        self.load(Counters(before.steps, before.start_at, trainer_epoch=before.trainer_epoch), WeightSet())

    def start_new_weights(self) -> None:
        """Start the shadows of newly unfrozen or materialized weights. Call it before a step changes them."""
        plan = self._plan
        if plan and (plan.index.has_new_parameters() or any(weight.trains for weight in plan.frozen)):
            self._replan(self._token)

    def note_step(self, overflow: Tensor | None) -> None:
        """Note an optimizer's step. `overflow` is a flag on the device, if it may have been skipped there."""
        if self.has_step and overflow is not None:  # The optimizers that share a step must all have skipped it.
            overflow = None if self._overflow is None else overflow.minimum(self._overflow.to(overflow))
        self._overflow, self.has_step = overflow, True

    def take_step(self, rule: UpdateRule) -> bool:
        """Count the step that the optimizer has taken, if any. Returns whether there was one.

        If the optimizer may have skipped it, the device decides whether the shadow moves. `confirm_last_step` later
        corrects the counters.
        """
        overflow, had_step = self._overflow, self.has_step
        before = self.confirm_last_step() if had_step else self.counters
        changes_the_shipped_set = self.refreshed or (self.is_following and not before.updates)
        if had_step and overflow is not None and changes_the_shipped_set:
            overflow, self.has_step = None, self.has_step and not overflow
        while (token := self._token) and self.has_step:
            counters, decay = rule.step(self.counters, is_averaging=self.is_following)
            unconfirmed = None if overflow is None else (AsyncFlag(overflow), self.counters)
            done = {"counters": counters, "has_step": False, "version": self.version + 1, "_unconfirmed": unconfirmed}
            if decay is None:
                self._commit(token, [], **done)
                continue
            plan, refreshed = self._current_plan(), self.refreshed and WeightSet()
            self._commit(token, plan.lerp.calls(1 - decay, unless=overflow), refreshed=refreshed, **done)
            for pair in plan.masks:
                kernels.repair(pair)
        return had_step

    def confirm_last_step(self) -> Counters:
        """Wait to learn whether the device skipped the last step, and return the corrected counters."""
        token, unconfirmed = self._token, self._unconfirmed
        if unconfirmed:
            was_skipped, before = unconfirmed
            self._commit(
                token,
                [],
                _unconfirmed=None,
                counters=self.counters.with_steps_of(before) if was_skipped else self.counters,
            )
        return self.counters

    def adopt_rank_zero_buffers(self) -> None:
        """During training, make every rank's averaged buffers the ones that get saved. Collective."""
        if self._layout and self._layout.has_other_ranks:
            buffers = self.values.matched(weight for weight in self._current_plan().index.weights if weight.is_buffer)
            self._layout.copy_from_rank_zero([stored.values for _, stored in buffers if not stored.part])

    # Reading

    def shipped(self, index: TensorIndex) -> WeightSet:
        """The average, under the names in `index`. It is empty before the first update."""
        if self.is_following:
            self._current_plan()
        else:
            self.values = self.values.following(index)
        return self.values.overlaid(self.refreshed) if self.counters.updates else WeightSet()

    def repair(self, index: TensorIndex, raw: WeightSet) -> None:
        """Give the elements that are not finite their raw values: those in `raw`, or else the model's."""
        self.shipped(index)
        matched = [
            (weight, stored)
            for weight, stored in self.values.matched(index.weights)
            if is_float_or_complex(stored.values)
        ]
        faulty = set(map(id, kernels.maybe_not_finite([stored.values for _, stored in matched])))
        for weight, stored in matched:
            if id(stored.values) in faulty:
                aside = raw.matched([weight])
                kernels.repair(stored.pair(weight, aside[0][1].for_part(weight) if aside else None))

    # Changing

    def _commit(self, token: Iterable[bool], calls: Calls, **attributes: Any) -> None:
        atomically([*calls, assignment(self, _token=new_token(), **attributes)], token)

    def _change(self, **attributes: Any) -> None:
        self._commit(self._token, [], **attributes)

    def _current_plan(self) -> _Plan:
        while True:
            token, plan = self._token, self._plan
            if plan and not plan.index.is_outdated():
                return plan
            self._replan(token)

    @torch.inference_mode(False)  # Replicas share these tensors, and autograd refuses those of inference mode.
    def _replan(self, token: Iterable[bool]) -> None:
        assert self._layout
        index = TensorIndex(self._layout.renewed(), self.selection)
        earlier = dict(self.values.following(index).matched(index.weights))
        reusable = {id(stored.values) for stored in self.values.values()} if self._plan else set()
        pairs, frozen = {}, []
        for weight in index.weights:
            live = weight.part.live
            if weight not in earlier and not weight.trains:
                frozen.append(weight)
                continue
            start = earlier[weight].for_part(weight) if weight in earlier else live
            kind = (self.device or live.device).type, sum_dtype(live.dtype)
            is_in_place = (start.device.type, start.dtype) == kind and (self.device or start.device == live.device)
            if id(start) in reusable and is_in_place and not kernels.is_packed(live):
                reusable.remove(id(start))  # Weights that were tied may have come apart.
            else:
                start = torch.empty_like(live, dtype=sum_dtype(live.dtype), device=self.device).copy_(start)
            pairs[weight] = Pair(start, live)
        lerp = kernels.Lerp(pairs.values())
        masks = set(map(id, kernels.maybe_not_finite([pair.stored for pair in pairs.values()])))
        plan = _Plan(index, lerp, frozen, [pair for pair in pairs.values() if id(pair.stored) in masks])
        self._commit(
            token, [], _plan=plan, values=WeightSet.of((weight, pair.stored) for weight, pair in pairs.items())
        )
