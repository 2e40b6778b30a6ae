"""Running the user's model with each member's tensors in place of its own."""

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.structure import map_tensors, tensors_in
from lightning_snapshot.base.tensors import is_recording_python, is_tracing
from lightning_snapshot.base.undo import Undo
from lightning_snapshot.ensemble.banks import Assignment, Bank
from lightning_snapshot.ensemble.guard import Guard
from lightning_snapshot.ensemble.inputs import InputCopier, Inputs, refuse_caches
from lightning_snapshot.ensemble.places import modules_but_metrics
from lightning_snapshot.ensemble.scratch import Scratch
from lightning_snapshot.ensemble.skeleton import Skeleton


class Loan:
    """The state of a borrowed model, common to all ensembles of it.

    Attributes:
        lock: Held while the model has tensors that are not its own.
        in_member: Whether a member is running, so that a target must do its own work.
    """

    _of_model: ClassVar[weakref.WeakKeyDictionary[nn.Module, Loan]] = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        self.lock, self.in_member = threading.RLock(), False

    @classmethod
    def of(cls, model: nn.Module) -> Loan:
        """The one loan of `model`."""
        return cls._of_model.setdefault(model, cls())


def _set(module: nn.Module, key: str, value: Any) -> None:
    # torch.compile would not see a write to `vars(module)`, and a module's own `__setattr__` is slow.
    (object.__setattr__ if key in vars(module) else setattr)(module, key, value)


def fill(assignments: list[Assignment]) -> None:
    """Make the assignments."""
    for holder, key, store, name in assignments:
        holder[key] = store[name]


class Members:
    """Lends a model the members' tensors by writing into its modules' dicts.

    This costs nanoseconds a tensor, where `functional_call` costs microseconds; and unlike copies of
    the model, it holds for closures, hooks and compiled forwards that refer to the original.

    Args:
        model: The model.
        shared: The tensors equal in all members: one bank, and one more for each further device.
        own: Each member's other tensors.
        extra: For each module whose extra state the members bring, every member's.
        kind: The ensemble's present `private.DEVICE` and `private.DTYPE`; kept up to date by the caller.
    """

    def __init__(
        self,
        model: nn.Module,
        shared: Sequence[Bank],
        own: Sequence[Bank],
        extra: dict[nn.Module, list[Any]],
        kind: dict[str, Any],
        *,
        offload: bool,
    ) -> None:
        modules = modules_but_metrics(model)
        self.loan, self.inputs, self._scratch = Loan.of(model), InputCopier(), Scratch(modules)
        self.skeleton = Skeleton(model, modules)
        self._extra, self._kind, self._offload = extra, kind, offload
        self._homes = [None if offload else bank.home for bank in own]
        replicas = {bank.home: bank.assignments() for bank in shared} if len(shared) > 1 else {}
        self._own = [replicas.get(bank.home, []) + bank.assignments() for bank in own]
        self._own_with_attributes = [bank.assignments() + bank.attribute_assignments() for bank in own]
        self._attributes = own[-1].attribute_assignments()
        self._varying, self._labels = own[-1].assignments(), [p.name for p in own[-1].places for _ in p.slots]
        self._modules = list(modules.values())
        self._kinds = [(module, key) for module in self._modules for key in kind if key in vars(module)]
        self._common = shared[0].assignments()
        self._slots = [(holder, key) for holder, key, _, _ in self._common + self._varying]
        self._is_plain = not (extra or offload or any(self._homes))
        self._watched: set[Hashable] = set()
        self._stand_ins: list[Assignment] | None = None
        self._guarding = False
        self.renew_guards()

    def __len__(self) -> int:
        return len(self._own)

    def renew_guards(self) -> None:
        """Match the guards to the members' device and dtype. They cannot be made later, while a graph is traced."""
        self._guards = self._standing(Guard.like)

    def run(self, module: nn.Module, inputs: Inputs, order: Sequence[int]) -> list[Any]:
        """The outputs of `module`, which is the model or a part of it, for the members in `order`."""
        if is_tracing():
            return self._run_traced(module, inputs, order)
        with self.loan.lock:
            self.skeleton.check()
            signature = (id(module), len(inputs.args), *inputs.kwargs)
            outputs = self._borrowing(module, inputs, order, watch=signature not in self._watched)
            self._watched.add(signature)
            return outputs

    def stand_in(self, *, guarding: bool, afresh: bool) -> Undo:
        """Give the model the shared tensors, and guards or the newest member's for the others. Returns the undoing."""
        stand_ins, is_eager = self._guards if guarding else self._newest(), not torch.compiler.is_compiling()
        if is_eager:
            self.loan.lock.acquire()
        before, outer = self._borrow(), (self._stand_ins, self._guarding)
        self._stand_ins, self._guarding = stand_ins, guarding
        fill(stand_ins)
        if outer[0] is None:
            self._scratch.enter(afresh=afresh)

        def undo() -> None:
            self._stand_ins, self._guarding = outer
            if outer[0] is None:
                self._scratch.notice_resets()
                self._scratch.leave()
            self._give_back(*before)
            if is_eager:
                self.loan.lock.release()

        return undo

    def _run_traced(self, module: nn.Module, inputs: Inputs, order: Sequence[int]) -> list[Any]:
        """A graph's tensors have no values to watch, and torch.compile cannot follow the lending of caches."""
        # After a graph break this may run eagerly, between compiled calls, so ask for what is not torch.compile.
        if (self._scratch.slots or self._extra) and not is_recording_python():
            return torch.compiler.disable(self.run)(module, inputs, order)  # type: ignore[no-any-return]
        refuse_new_caches = self._scratch.note_blanks()
        outputs = self._borrowing(module, inputs, order, watch=False)
        refuse_new_caches()
        return outputs

    def _borrowing(self, module: nn.Module, inputs: Inputs, order: Sequence[int], *, watch: bool) -> list[Any]:
        loan, scratch, (args, kwargs) = self.loan, self._scratch, inputs
        if scratch.slots and self._stand_ins is not None:
            scratch.notice_resets()
        before = self._borrow()
        was_in_member, loan.in_member = loan.in_member, True
        try:
            if self._is_plain and not (watch or scratch.slots or kwargs) and len(args) == 1 and type(args[0]) is Tensor:
                return self._run_quickly(module, args[0], order)
            with self._own_state():
                return [self._run_one(m, module, inputs, watch=watch and m == order[0]) for m in order]
        finally:
            loan.in_member = was_in_member
            self._give_back(*before)
            if scratch.slots and self._stand_ins is not None:
                scratch.show(Guard.like if self._guarding else lambda tensor, _: tensor)

    def _run_quickly(self, module: nn.Module, x: Tensor, order: Sequence[int]) -> list[Any]:
        """The common call, in which microseconds show. Skipping `nn.Module.__getattr__` pays for all the lending."""
        is_eager = not is_tracing()
        outputs = []
        try:
            for member in order:
                fill(self._own_with_attributes[member] if is_eager else self._own[member])
                outputs.append(module(x.clone()))
        finally:
            for holder, key, _, _ in self._attributes if is_eager else ():
                holder.pop(key, None)
        return outputs

    @contextmanager
    def _own_state(self) -> Iterator[None]:
        """A block in which members may bring extra state, and write on the modules."""
        extra = {module: module.get_extra_state() for module in self._extra}
        if self._stand_ins is None:
            self._scratch.enter(afresh=True)
        try:
            yield
        finally:
            if self._stand_ins is None:
                self._scratch.leave()
            for module, state in extra.items():
                module.set_extra_state(state)

    def _run_one(self, member: int, module: nn.Module, inputs: Inputs, *, watch: bool) -> Any:
        home = self._homes[member]
        fill(self._own[member])
        for holder, key, store, name in self._own[member] if self._offload else ():
            holder[key] = store[name].to(self._kind[private.DEVICE])
        for owner, states in self._extra.items():
            owner.set_extra_state(states[member])
        own = self.inputs.copy_for(member, inputs, home)
        self._scratch.lend(member)
        if watch:
            take_over = self._scratch.watch(member, ((holder, key) for holder, key, _, _ in self._varying))
            with _noticing_randomness(home or self._kind[private.DEVICE]):
                try:
                    output = module(*own.args, **own.kwargs)
                finally:
                    take_over()
        else:
            output = module(*own.args, **own.kwargs)
            self._scratch.take_back(member)
        if not torch.compiler.is_compiling():
            refuse_caches(module, inputs, own)
        if home is None:
            return output
        device = next((tensor.device for tensor in tensors_in(inputs).values()), self._homes[0])
        return map_tensors(lambda tensor: tensor.to(device), output)

    def _borrow(self) -> tuple[list[Any], list[tuple[nn.Module, str, Any]]]:
        """Put in what all members have in common, and return what `_give_back` needs."""
        tensors = [holder[key] for holder, key in self._slots]
        attributes: list[tuple[nn.Module, str, Any]] = [(m, "training", True) for m in self._modules if m.training]
        for module, key, _ in attributes:
            _set(module, key, False)
        for module, key in self._kinds:
            if (value := getattr(module, key)) != self._kind[key]:
                attributes.append((module, key, value))
                _set(module, key, self._kind[key])
        fill(self._common)
        return tensors, attributes

    def _give_back(self, tensors: list[Any], attributes: list[tuple[nn.Module, str, Any]]) -> None:
        for (holder, key), value in zip(self._slots, tensors, strict=True):
            holder[key] = value
        for module, key, value in attributes:
            _set(module, key, value)

    def _newest(self) -> list[Assignment]:
        return self._standing(lambda tensor, _, device: tensor.to(device))

    def _standing(self, make: Callable[[Tensor, str, torch.device], Tensor]) -> list[Assignment]:
        device = self._homes[0] or self._kind[private.DEVICE]
        pairs = list(zip(self._varying, self._labels, strict=True))
        made = {label: make(store[name], label, device) for (_, _, store, name), label in pairs}
        return [(holder, key, made, label) for (holder, key, _, _), label in pairs]


@contextmanager
def _noticing_randomness(device: torch.device) -> Iterator[None]:
    def state() -> list[Tensor]:
        on_device = [] if device.type in ("cpu", "meta") else [torch.get_device_module(device).get_rng_state(device)]
        return [torch.get_rng_state(), *on_device]

    before = state()
    yield
    if not all(map(torch.equal, before, state(), strict=True)):
        warnings.warn(
            "The averaged call draws random numbers, so each member sees other ones and their mean is a blur. "
            "Set `target` to the deterministic submodule inside it, such as a sampler's denoiser.",
            stacklevel=2,
        )
