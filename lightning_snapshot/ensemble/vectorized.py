"""`vectorize=True`: one replica that computes all members' outputs in one call."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import IMMUTABLE, NotCopied
from lightning_snapshot.base.names import listed
from lightning_snapshot.base.replica import alias_of
from lightning_snapshot.base.structure import leaves, map_leaves
from lightning_snapshot.base.tensors import is_float_or_complex
from lightning_snapshot.ensemble import batching, caches
from lightning_snapshot.ensemble.address import ABSENT, Address
from lightning_snapshot.ensemble.audit import SharedWrite
from lightning_snapshot.ensemble.entries import StateEntry
from lightning_snapshot.ensemble.group import FirstCall, MemberGroup
from lightning_snapshot.ensemble.inputs import Inputs, copy_for, refuse_lost_writes
from lightning_snapshot.ensemble.layout import ModuleLayout
from lightning_snapshot.ensemble.member import Member, realias
from lightning_snapshot.ensemble.per_member import is_per_member, members_of
from lightning_snapshot.ensemble.sums import copied
from lightning_snapshot.ensemble.vectorizable import agree, refuse, refuse_unlike_members
from lightning_snapshot.ensemble.watch import Watch

type MemberOutputs = Callable[[int], Any]


class Vectorized(NotCopied):
    """Runs a copy of the newest member whose differing tensors are batched views of `stacks`.

    Attributes:
        stacks: For each tensor in which members differ, all members' values. The members read this memory too.
    """

    _replica: Member
    _watch: Watch
    _newest: Watch

    def __init__(self, layout: ModuleLayout, group: MemberGroup, stacks: Mapping[StateEntry, Tensor]) -> None:
        self.stacks, self._layout, self._group, self._count = stacks, layout, group, len(group.members)
        self._copied_from: list[object] = []
        self._batches_inputs, self._lock = False, threading.Lock()

    def run(self, key: int, inputs: Inputs, first: FirstCall | None) -> MemberOutputs:
        """Call the module with this key. Returns a function from a member's index to its output."""
        self._refuse_writes()
        self._catch_up()
        try:
            outputs = self._checked(key, inputs, first) if first else self._call(key, inputs)
        except NotImplementedError as error:
            refuse(str(error))
        if self._watch.has_changed():
            self._copied_from = []
            refuse(f"`forward` writes to {listed(map(self._layout.name_of, self._watch.changes()))}")
        if list(map(private.version, self.stacks.values())) != self._versions:
            self._group.fatal_error = (
                "`forward` has written to the members' weights. Build again with `vectorize=False`."
            )
            raise RuntimeError(self._group.fatal_error)
        return outputs

    def _checked(self, key: int, inputs: Inputs, first: FirstCall) -> MemberOutputs:
        """Make a first call: audit it, and compare it with the loop unless it fills a cache."""
        expected = None
        if not any(caches.is_a_cache(leaf) for _, leaf in leaves(inputs)):
            expected = [copied(self._group.run(key, inputs, first, index)) for index in range(self._count)]
            self._group.after_call()
            self._refuse_writes()
        protected = list(self._group.members[-1].baseline.tensors())
        first.audit.label(0, {entry.name: stack for entry, stack in self.stacks.items()})

        def call() -> MemberOutputs:
            return first.audit.run(0, partial(self._call, key, inputs), protected)  # type: ignore[no-any-return]

        try:
            outputs = self._retrying_with_batched_inputs(call) if expected else call()
        except SharedWrite as write:
            refuse(f"`forward` writes to {self._layout.name_of(write.address)}")
        except RuntimeError as error:
            if expected is None and "vmap" not in str(error).lower() and "batch" not in str(error).lower():
                raise
            refuse(f"torch's `vmap` says: {str(error).partition('\n')[0]}")
        first.audit.run(0, partial(outputs, 0))
        if expected is not None and not all(map(agree, expected, map(outputs, range(self._count)), strict=True)):
            refuse("its output under torch's `vmap` is not the loop's, as when a layer takes another path for speed")
        return outputs

    def _retrying_with_batched_inputs(self, call: Callable[[], MemberOutputs]) -> MemberOutputs:
        """Call, and on failure batch the inputs too: `shared += adapter(x)` needs `shared` to be batched."""
        try:
            return call()
        except RuntimeError:
            self._batches_inputs = True
            return call()

    def _refuse_writes(self) -> None:
        if written := [self._layout.name_of(Address(layer, (), name)) for layer, name in self._group.written]:
            refuse(f"`forward` writes to {listed(sorted(written))}")

    def _call(self, key: int, inputs: Inputs) -> MemberOutputs:
        layer, (args, kwargs) = self._replica.layers[key], inputs
        if len(args) == 1 and type(args[0]) is Tensor and not (kwargs or self._batches_inputs):
            return batching.member_outputs_of(self._count, lambda: layer(args[0].clone()), ())
        stacks: dict[int, Tensor] = {}
        for _, leaf in leaves(inputs):
            if is_per_member(leaf):
                if not isinstance(leaf, Tensor):
                    refuse("an argument was filled by members that ran one at a time")
                stacks[id(leaf)] = torch.stack(list(members_of(leaf)))
            elif caches.is_a_cache(leaf):
                batching.take_empty_cache(leaf, self._count)
            elif self._batches_inputs and is_float_or_complex(leaf):
                stacks[id(leaf)] = leaf.expand(self._count, *leaf.shape)

        def call(*tensors: Tensor) -> Any:
            by_id = dict(zip(stacks, tensors, strict=True))
            given = map_leaves(lambda leaf: by_id.get(id(leaf), leaf), inputs) if by_id else inputs
            own = copy_for(given, 0, 1, None, self._rebound)
            output = layer(*own.args, **own.kwargs)
            refuse_lost_writes(layer, 0, given, own)
            return output

        return batching.member_outputs_of(self._count, call, list(stacks.values()))

    def _rebound(self, code: Any) -> Any:
        return self._replica.copier(self._group.caller_layers, 0, alias_of).rebound(code)

    def _catch_up(self) -> None:
        """Bring the replica up to date with the members. Changed settings are copied; other changes rebuild it."""
        group = self._group
        now: list[object] = [group.newest_watch, *(member.baseline for member in group.members)]
        if len(now) == len(self._copied_from) and all(map(is_, now, self._copied_from, strict=True)):
            return
        with self._lock:
            newest = group.members[-1]
            if not (
                self._copied_from and all(map(is_, now[1:], self._copied_from[1:], strict=True)) and self._follow()
            ):
                refuse_unlike_members(self._layout, group.members, self.stacks)
                with torch.inference_mode(False):
                    self._replica = batching.batched(self._count, self._copy_newest, list(self.stacks.values()))
                self._watch, self._newest = (self._layout.watch(each.layers) for each in (self._replica, newest))
                self._versions = list(map(private.version, self.stacks.values()))
            self._copied_from = now

    def _follow(self) -> bool:
        """Copy the newest member's changes if they are all to immutable values. Returns whether they were."""
        values = {address: address.read(self._group.members[-1].layers) for address in self._newest.changes()}
        if not all(not at.path and (type(value) in IMMUTABLE or value is ABSENT) for at, value in values.items()):
            return False
        for address, value in values.items():
            address.write(self._replica.layers, value)
        self._watch = self._watch.renewed()
        self._newest = self._newest.renewed()
        return True

    def _copy_newest(self, *tensors: Tensor) -> Member:
        newest = self._group.members[-1]
        by_id = {id(entry.read(newest.layers)): tensor for entry, tensor in zip(self.stacks, tensors, strict=True)}
        return newest.copy(lambda tensor: by_id[id(tensor)] if id(tensor) in by_id else realias(tensor))
