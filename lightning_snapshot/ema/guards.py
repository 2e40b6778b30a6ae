"""Blocks that keep a use of the average from affecting training."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_snapshot.base.slots import slots_of
from lightning_snapshot.base.tensors import can_be_written, is_plain


@contextmanager
def restoring_buffers(model: nn.Module) -> Iterator[None]:
    """A block after which each buffer is the tensor that it was, with the values that it had."""
    buffers = [(slot, slot.tensor) for slot in slots_of(model) if slot.is_buffer]
    tensors = {id(tensor): tensor for _, tensor in buffers if is_plain(tensor) and can_be_written(tensor)}
    copies = [(tensor, tensor.detach().clone()) for tensor in tensors.values()]
    try:
        yield
    finally:
        for tensor, values in copies:
            if tensor.shape == values.shape:
                with torch.inference_mode():
                    tensor.data.copy_(values)  # Through `.data`, since a graph from before the block may hold it.
            else:
                tensor.data = values
        for slot, tensor in buffers:
            if slot.key in slot.holder:
                slot.holder[slot.key] = tensor


@contextmanager
def without_gradients_to(model: nn.Module) -> Iterator[None]:
    """A block whose graphs reach no parameter, and cannot be differentiated once the weights have been put back."""
    is_open = True

    def unpack(tensor: Tensor) -> Tensor:
        if not is_open:
            raise RuntimeError(
                "A gradient is wanted through something computed in `averaged_weights()`, but the block has ended "
                "and the model holds other weights. Call `ema.module` instead, or use `torch.no_grad()` in the block."
            )
        return tensor

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad and parameter.is_leaf]
    for parameter in trained:
        parameter.requires_grad = False
    try:
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, unpack):
            yield
    finally:
        is_open = False
        for parameter in trained:
            parameter.requires_grad = True


class OptimizerModes:
    """The flags in optimizers' param groups, as they were when the raw weights were set aside.

    A schedule-free optimizer changes the weights for evaluation, and records that in a flag. If it changed the
    average instead, the flag must be reset before the raw weights are saved or trained.
    """

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._flags = [(group, {key: flag for key, flag in group.items() if type(flag) is bool}) for group in groups]

    def restore(self) -> None:
        """Reset the flags to their recorded values."""
        for group, flags in self._flags:
            group.update(flags)
