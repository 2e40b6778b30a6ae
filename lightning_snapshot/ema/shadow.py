"""The stored average, and its update."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_snapshot.base.atomic import Calls, assignment, atomically, new_ticket
from lightning_snapshot.base.later import LaterFlag
from lightning_snapshot.base.tensors import is_fractional, wide
from lightning_snapshot.ema import kernels
from lightning_snapshot.ema.counters import Counters, UpdateRule
from lightning_snapshot.ema.index import TensorIndex, Weight
from lightning_snapshot.ema.kernels import Pair
from lightning_snapshot.ema.selection import Selection
from lightning_snapshot.ema.weights import WeightSet
from lightning_snapshot.training.strategies import RankLayout


@dataclass(frozen=True)
class _Plan:
    """How to update, for as long as the model stays as `index` found it."""

    index: TensorIndex
    lerp: kernels.Lerp
    frozen: list[Weight]
    masks: list[Pair]  # These began with values that are not finite, as an additive mask does.


class Shadow:
    """A tensor of at least float32 for each weight that has trained. Its memory is never swapped with the model's.

    A signal handler may read it, and so finish a step, between any two lines. Each change is therefore planned
    first, and made at once with the ticket that was current when the planning began.

    Attributes:
        values: The tensors.
        refreshed: Normalization statistics that were made for a validation since the last update.
        has_step: Whether the optimizer has taken a step that `counters` does not count yet.
        counters: Until `confirm_last_step`, they count a last step that the optimizer may have skipped on the device.
        version: Goes up with each step and each load.
    """

    def __init__(self, selection: Selection, device: torch.device | None, shard: bool) -> None:
        self.selection, self.device, self.shard = selection, device, shard
        self.counters, self.values, self.refreshed, self.has_step = Counters(), WeightSet(), WeightSet(), False
        self.version = 0
        self._overflow: Tensor | None = None
        self._unconfirmed: tuple[LaterFlag, Counters] | None = None
        self._layout: RankLayout | None = None
        self._plan: _Plan | None = None
        self._ticket = new_ticket()

    @property
    def is_following(self) -> bool:
        """Whether steps move it."""
        return self._layout is not None

    @property
    def is_sharded(self) -> bool:
        """Whether this rank has only a share of it."""
        return any(stored.part for stored in self.values.values())

    def load(self, counters: Counters, values: WeightSet, refreshed: WeightSet | None = None) -> None:
        """Replace everything. The tensors are copied before they are first updated."""
        sets, version = {"values": values, "refreshed": refreshed or WeightSet()}, self.version + 1
        self._change(counters=counters, **sets, has_step=False, version=version, _plan=None, _unconfirmed=None)

    def overwrite(self, buffers: WeightSet) -> None:
        """Take new values for those of these buffers that are averaged."""
        if buffers:
            averaged = WeightSet({name: stored for name, stored in buffers.items() if name in self.values})
            refreshed = WeightSet({name: stored for name, stored in self.refreshed.items() if name not in buffers})
            self._change(values=self.values.overlaid(averaged), refreshed=refreshed, _plan=None)

    # Training

    def follow(self, layout: RankLayout) -> None:
        """Move with the steps from now on. Weights that have no shadow yet start from their present values."""
        self._change(_layout=layout)
        self._current_plan()

    def stop(self) -> None:
        """Stop following, and go to the host."""
        self._change(values=self.values.on_host(), refreshed=self.refreshed.on_host(), _layout=None, _plan=None)

    def forget(self) -> None:
        """Stop following, and drop the average. The steps that count toward `start_step` are kept."""
        before = self.confirm_last_step()
        self._change(_layout=None)
        self.load(Counters(before.steps, before.start_at, trainer_epoch=before.trainer_epoch), WeightSet())

    def admit_new_weights(self) -> None:
        """Start the shadows of newly unfrozen or materialized weights. Call it before a step changes them."""
        plan = self._plan
        if plan and (plan.index.has_new_parameters() or any(weight.trains for weight in plan.frozen)):
            self._replan(self._ticket)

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
        while (ticket := self._ticket) and self.has_step:
            counters, decay = rule.step(self.counters, is_averaging=self.is_following)
            unconfirmed = None if overflow is None else (LaterFlag(overflow), self.counters)
            done = {"counters": counters, "has_step": False, "version": self.version + 1, "_unconfirmed": unconfirmed}
            if decay is None:
                self._commit(ticket, [], **done)
                continue
            plan, refreshed = self._current_plan(), self.refreshed and WeightSet()
            self._commit(ticket, plan.lerp.calls(1 - decay, unless=overflow), refreshed=refreshed, **done)
            for pair in plan.masks:
                kernels.repair(pair)
        return had_step

    def confirm_last_step(self) -> Counters:
        """The counters, without a last step that the optimizer has skipped."""
        ticket, unconfirmed = self._ticket, self._unconfirmed
        if unconfirmed:
            was_skipped, before = unconfirmed
            self._commit(
                ticket,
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
            (weight, stored) for weight, stored in self.values.matched(index.weights) if is_fractional(stored.values)
        ]
        faulty = set(map(id, kernels.maybe_not_finite([stored.values for _, stored in matched])))
        for weight, stored in matched:
            if id(stored.values) in faulty:
                aside = raw.matched([weight])
                kernels.repair(stored.pair(weight, aside[0][1].for_part(weight) if aside else None))

    # Changing

    def _commit(self, ticket: Iterable[bool], calls: Calls, **attributes: Any) -> None:
        atomically([*calls, assignment(self, _ticket=new_ticket(), **attributes)], ticket)

    def _change(self, **attributes: Any) -> None:
        self._commit(self._ticket, [], **attributes)

    def _current_plan(self) -> _Plan:
        while True:
            ticket, plan = self._ticket, self._plan
            if plan and not plan.index.is_outdated():
                return plan
            self._replan(ticket)

    @torch.inference_mode(False)  # Replicas share these tensors, and autograd refuses those of inference mode.
    def _replan(self, ticket: Iterable[bool]) -> None:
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
            kind = (self.device or live.device).type, wide(live.dtype)
            is_in_place = (start.device.type, start.dtype) == kind and (self.device or start.device == live.device)
            if id(start) in reusable and is_in_place and not kernels.is_packed(live):
                reusable.remove(id(start))  # Weights that were tied may have come apart.
            else:
                start = torch.empty_like(live, dtype=wide(live.dtype), device=self.device).copy_(start)
            pairs[weight] = Pair(start, live)
        lerp = kernels.Lerp(pairs.values())
        masks = set(map(id, kernels.maybe_not_finite([pair.stored for pair in pairs.values()])))
        plan = _Plan(index, lerp, frozen, [pair for pair in pairs.values() if id(pair.stored) in masks])
        self._commit(
            ticket, [], _plan=plan, values=WeightSet.of((weight, pair.stored) for weight, pair in pairs.items())
        )
