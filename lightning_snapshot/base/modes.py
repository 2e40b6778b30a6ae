"""Changing the weights of a model whose layers merge or cache something in `train()` and `eval()`."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


def overriding_train(model: nn.Module) -> list[nn.Module]:
    """The modules that do more on a change of mode than set a flag, parents first."""
    return [module for module in model.modules() if type(module).train is not nn.Module.train]


def set_modes(modes: dict[nn.Module, bool]) -> None:
    """Give each module its mode. `modes` lists parents first."""
    for module, mode in modes.items():
        if type(module).train is not nn.Module.train and module.training != mode:
            module.train(mode)
    for module, mode in modes.items():
        if module.training != mode:
            module.training = mode


def unmerge(model: nn.Module) -> dict[nn.Module, bool]:
    """Have each layer drop what it has derived from the weights for evaluation. Returns the modes that this changed.

    Such layers are taken to training mode. Their `training` flags cannot tell whether that is needed, because
    Lightning ends an evaluation by setting the flags, with no call of `train()`.
    """
    modes: dict[nn.Module, bool] = {}
    for module in overriding_train(model):
        if module not in modes:
            modes |= {inner: inner.training for inner in module.modules()}
            module.train(True)
        elif not module.training:  # Its parent keeps it in evaluation mode.
            module.train(True)
    return modes


@contextmanager
def unmerged(model: nn.Module) -> Iterator[None]:
    """A block that begins with `unmerge`, and ends with the layers in the modes that they had."""
    modes = unmerge(model)
    try:
        yield
    finally:
        set_modes(modes)
