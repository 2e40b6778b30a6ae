"""Running the members, and passing changes between them and the caller."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import NotCopied
from lightning_snapshot.base.names import listed
from lightning_snapshot.base.replica import Layers, alias_of
from lightning_snapshot.base.structure import map_tensors, tensors_in
from lightning_snapshot.base.tensors import is_tracing
from lightning_snapshot.ensemble.address import Address
from lightning_snapshot.ensemble.audit import MODEL, Audit, SharedWrite, noticing_randomness
from lightning_snapshot.ensemble.caller import Caller
from lightning_snapshot.ensemble.carried import Origin
from lightning_snapshot.ensemble.inputs import Inputs, copy_for, refuse_lost_writes
from lightning_snapshot.ensemble.layout import ModuleLayout
from lightning_snapshot.ensemble.member import Member
from lightning_snapshot.ensemble.per_member import is_per_member
from lightning_snapshot.ensemble.watch import Watch


class MemberGroup(NotCopied):
    """Runs the members one at a time, and tracks what they write between `begin` and `end`.

    Args:
        layout: The model's layout.
        members: The members, oldest first.
        fixed_devices: For each member, the device that it stays on, or ``None``.

    Attributes:
        offload_device: With `offload`, the device to which each member goes for its run.
        written: The attributes, each with its module's key, that the members' own code has been seen to write.
        is_unexposed: True until the user reads `.members`, after which they may be edited at any time.
        audited: For each kind of call, the shapes with which it has passed an audit.
        fatal_error: The error that every call raises, once a member has written to memory that it shares.
        fed_back: See `refuse_changed_features`.
    """

    def __init__(
        self, layout: ModuleLayout, members: list[Member], fixed_devices: Sequence[torch.device | None]
    ) -> None:
        self.members, self._layout, self.fixed_devices = members, layout, fixed_devices
        self.offload_device: torch.device | None = None
        self.written: set[tuple[int, str]] = set()
        self.fed_back: set[Origin] = set()
        self.is_unexposed = True
        self.fatal_error: str | None = None
        self.audited: dict[Hashable, set[Hashable]] = {}
        self._caller: Caller | None = None
        self._has_changed = False

    @property
    def caller_layers(self) -> Layers:
        """The caller's modules. A function or a module among a call's arguments refers to these."""
        return self._caller.layers if self._caller else self._layout.layers

    @property
    def newest_watch(self) -> Watch:
        """The newest member's watch. It is replaced by a new object whenever that member changes."""
        return self._watch

    def with_members(self, members: list[Member]) -> MemberGroup:
        """A group of other members, with the same devices."""
        group = MemberGroup(self._layout, members, self.fixed_devices)
        group.offload_device = self.offload_device
        return group

    def begin(self, caller: Caller | None, watch: Watch | None) -> None:
        """Start a series of calls. Until `end`, changes to `caller` and to the members reach each other."""
        for member in self.members:
            member.prepare()
        self._caller, self._caller_watch, self._watch = caller, watch, self.members[-1].baseline
        self._has_changed = False

    def end(self) -> None:
        """End the series of calls, and undo what was written to the members during it."""
        is_known = self._has_changed or self.written or not self.is_unexposed
        if is_known or (self._caller and self._watch.has_changed()):
            for member in self.members:
                member.reset()
        self._caller = self._caller_watch = None
        self.fed_back.clear()

    def refuse_shared_writes(self, addresses: Sequence[Address]) -> None:
        """Raise, now and from now on, if a member has written to memory that it shares."""
        if addresses:
            self.fatal_error = (
                f"{listed(map(self._layout.name_of, addresses))} was changed through a view or a function of `torch`, "
                "and so were the ensemble's own tensors. Write through `.data` or an in-place method, which copy it "
                "first, and build the ensemble again."
            )
        if self.fatal_error:
            raise RuntimeError(self.fatal_error)

    def keep_changes(self) -> None:
        """Keep the user's edits to the members, so that a reset does not undo them."""
        self.refuse_shared_writes([address for member in self.members for address in member.shared_writes()])
        for member in self.members:
            member.keep_changes()

    def before_call(self) -> None:
        """Pass on to the members what the caller's code has changed."""
        caller, watch = self._caller, self._caller_watch
        if caller and watch and watch.has_changed():
            changes = watch.changes()
            # An alias cannot catch every write, so each member gets a real copy of what `forward` may write.
            is_state = any(
                (each.layer, each.attribute) in self.written or each.path == (private.BUFFERS,) for each in changes
            )
            for index, member in enumerate(self.members):
                member.take(changes, caller.layers, index, Tensor.clone if is_state else alias_of)
            self._caller_watch, self._watch, self._has_changed = watch.renewed(), self._watch.renewed(), True

    def assign(self, attributes: Mapping[Address, Any]) -> None:
        """Give each member its own copy of these values, until `end`."""
        self._has_changed = True
        for index, member in enumerate(self.members):
            values = self._inputs_for(Inputs(tuple(attributes.values()), {}), index).args
            for address, value in zip(attributes, values, strict=True):
                address.write(member.layers, value)
        self._watch = self._watch.renewed()

    def after_failure(self) -> None:
        """Note that a call failed part way, so that `end` resets all members."""
        self._has_changed = True

    def after_call(self) -> None:
        """Copy to the caller what the members have written. They run the same code, so only the newest is checked."""
        watch = self._watch
        if watch.has_changed():
            self._has_changed = True
            self.refuse_shared_writes(watch.shared_writes())
            changes = watch.changes()
            self.written.update((each.layer, each.attribute) for each in changes if each.attribute != "training")
            if self._caller and self._caller_watch:
                self._caller.copy_from_members(address for address in changes if not address.is_structure)
                self._caller_watch, self._watch = self._caller_watch.renewed(), watch.renewed()

    def set_mode(self, key: int, mode: bool) -> None:
        """Call `train` on each member's module, which may merge or clear something, in place of the caller's."""
        self.before_call()
        for member in self.members:
            member.layers[key].train(mode)
        self.after_call()

    def mark_audited(self, first: FirstCall) -> None:
        """Note that no further call of this kind and shape needs an audit."""
        self.audited.setdefault(first.signature, set()).add(first.shape)

    def run(self, key: int, inputs: Inputs, first: FirstCall | None, index: int) -> Any:
        """One member's output from the module with this key."""
        member, fixed_device = self.members[index], self.fixed_devices[index]
        layer, (args, kwargs) = member.layers[key], inputs
        if len(args) == 1 and type(args[0]) is Tensor and not (kwargs or fixed_device or self.offload_device or first):
            return layer(args[0].clone())  # The common call, kept as short as possible.
        if first and len(first.done) < 2:
            return self._run_audited(key, inputs, index, first)
        own = self._inputs_for(inputs, index)
        with member.moved_to(self.offload_device) if self.offload_device else nullcontext():
            return self._delivered(layer, inputs, own, index, layer(*own.args, **own.kwargs))

    def _run_audited(self, key: int, inputs: Inputs, index: int, first: FirstCall) -> Any:
        member = self.members[index]
        layer = member.layers[key]
        while True:
            before, own = self._layout.watch(member.layers), self._inputs_for(inputs, index)
            device = next((tensor.device for tensor in tensors_in(own).values()), torch.device("cpu"))
            try:
                with member.moved_to(self.offload_device) if self.offload_device else nullcontext():
                    first.audit.label(
                        index, {entry.name: entry.read(member.layers) for entry in self._layout.differing}
                    )
                    with noticing_randomness(device) if not first.done and len(self.members) > 1 else nullcontext():
                        output = first.audit.run(index, partial(layer, *own.args, **own.kwargs), before.tensors())
            except SharedWrite as write:
                before.restored()
                self.written.add((write.address.layer, write.address.attribute))
                for each in self.members:
                    each.expect_writes(write.address)
                self._has_changed = True
            else:
                first.done.append(index)
                return self._delivered(layer, inputs, own, index, output)

    def _inputs_for(self, inputs: Inputs, index: int) -> Inputs:
        def rebind(code: Any) -> Any:
            return self.members[index].copier(self.caller_layers, index, alias_of).rebound(code)

        return copy_for(inputs, index, len(self.members), self.fixed_devices[index], rebind)

    def _delivered(self, layer: Any, given: Inputs, used: Inputs, index: int, output: Any) -> Any:
        if not is_tracing():
            refuse_lost_writes(layer, index, given, used)
        if self.fixed_devices[index] is None:
            return output
        tensors = (tensor for tensor in tensors_in(given).values() if not is_per_member(tensor))
        device = next((tensor.device for tensor in tensors), self.fixed_devices[0])
        return map_tensors(lambda tensor: tensor.to(device), output)


class FirstCall:
    """The audit of one call. It covers two members, which is enough to show one using another's leftovers.

    Args:
        signature: What kind of call it is.
        shape: The shape of its first tensor.
        own: By name, the model's own tensors.
    """

    def __init__(self, signature: Hashable, shape: Hashable, own: Mapping[str, Tensor]) -> None:
        self.audit, self.done, self.signature, self.shape = Audit(), list[int](), signature, shape
        self.audit.label(MODEL, own)
