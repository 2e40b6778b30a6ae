"""What reaches a target's `forward` through the student's attributes instead of its arguments."""

from typing import Any

from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.names import clean
from lightning_snapshot.base.structure import tensors_in
from lightning_snapshot.ensemble.address import Address
from lightning_snapshot.ensemble.bytecode import assigned_from, read_from
from lightning_snapshot.ensemble.inputs import Inputs

_HOOKS = ("on_train_batch_start", "on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end")


class StepAttributes:
    """Finds the attributes of a target's layers that `forward` uses and the student's other code sets.

    Args:
        student: The module that is trained.
        target: Its submodule that the ensemble runs beside.
        teachers_target: That submodule in the ensemble's model. Only layers of the same name and class are paired.
    """

    def __init__(self, student: nn.Module, target: nn.Module, teachers_target: nn.Module) -> None:
        classes = set(map(type, student.modules()))
        by_mode = assigned_from(classes, ["train", "eval"]) | private.MODULE_ATTRIBUTES
        by_step, by_forward = (assigned_from(classes, [name]) - by_mode for name in ("training_step", "forward"))
        # Unlike a cache, state that `forward` keeps is also reset or detached from outside.
        given, state = by_step - by_forward, by_forward & (by_step | assigned_from(classes, _HOOKS))
        theirs = {clean(name): layer for name, layer in teachers_target.named_modules()}
        self._given: list[tuple[nn.Module, Address]] = []
        self._state: list[tuple[nn.Module, str]] = []
        if not (given or state):
            return
        for name, layer in target.named_modules():
            if (counterpart := theirs.get(clean(name))) is not None and isinstance(layer, type(counterpart)):
                used = read_from({type(layer), type(target)}, ["forward"])
                self._given += [(layer, Address(id(counterpart), (), each)) for each in sorted(given & used)]
                self._state += [(layer, each) for each in state & used]

    def given(self) -> dict[Address, Any]:
        """The values that the step has set, such as a mask or a task, by their address in the ensemble's model."""
        return {address: vars(layer)[address.key] for layer, address in self._given if address.key in vars(layer)}

    def state(self, inputs: Inputs) -> list[Tensor]:
        """The tensors that `forward` has kept from earlier calls for each sample, unlike a running total."""
        if not self._state:
            return []
        batch_sizes = {*tensor.shape[:2] for tensor in list(tensors_in(inputs).values())[:1]}  # Time may come first.
        kept = (tensor for layer, name in self._state for tensor in tensors_in(getattr(layer, name, None)).values())
        return [tensor for tensor in kept if tensor.ndim > 1 and not batch_sizes.isdisjoint(tensor.shape[:2])]
