"""Making sure that the model is still made of the modules that the members were copied from."""

from itertools import chain
from typing import Any

from torch import nn

from lightning_snapshot.base import private
from lightning_snapshot.base.names import listed


def _has_tensors(module: nn.Module) -> bool:
    return next(chain(module.parameters(), module.buffers()), None) is not None


class SubmoduleRecord:
    """Records where each submodule with parameters or buffers was when the ensemble was built.

    The snapshots have no weights for one that has been replaced since.
    """

    def __init__(self, model: nn.Module, modules: dict[str, nn.Module]) -> None:
        self._model = model
        weighted = {id(module) for module in modules.values() if _has_tensors(module)}
        links: list[tuple[Any, ...]] = [
            (f"{path}.{key}".lstrip("."), private.own_children(parent), key, child)
            for path, parent in modules.items()
            for key, child in private.own_children(parent).items()
            if id(child) in weighted
        ]
        self._names, self._holders, self._keys, self._children = ([link[index] for link in links] for index in range(4))

    def check(self) -> None:
        """Raise if a submodule has been replaced. A wrapper around it, such as torch.compile's, does no harm."""
        if lost := self._lost():
            raise RuntimeError(
                f"The model's {listed(self._names[index] for index in lost)} has been replaced since the ensemble "
                "was built. Build the ensemble again."
            )

    def restore(self) -> None:
        """Put the replaced submodules back."""
        for index in self._lost():
            self._holders[index][self._keys[index]] = self._children[index]

    def _lost(self) -> list[int]:
        present = set(map(id, self._model.modules()))
        return [index for index, child in enumerate(self._children) if id(child) not in present]
