"""Applying the module's load hooks to a checkpoint's other sets of weights, as to its `state_dict`."""

import copy
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_snapshot.base import private
from lightning_snapshot.base.names import clean, cleaned
from lightning_snapshot.base.tensors import is_plain, same
from lightning_snapshot.ema.index import TensorIndex
from lightning_snapshot.ema.state import Tensors
from lightning_snapshot.ema.weights import WeightSet

type Checkpoint = dict[str, Any]


def shallow_copy(checkpoint: Checkpoint) -> Checkpoint:
    """A copy that a hook's edits to the checkpoint and its top-level dicts do not reach."""
    return {key: copy.copy(value) if isinstance(value, dict) else value for key, value in checkpoint.items()}


class LoadHooks:
    """Runs a module's `on_load_checkpoint` and `load_state_dict` on each set of weights in one checkpoint.

    Args:
        model: The module.
        checkpoint: The checkpoint as read. If the module has a hook, the tensors in `names` are replaced by copies.
        names: The weights of which the checkpoint has a second set.

    Attributes:
        as_read: The checkpoint before the module saw it.
        saved: Its state dict under clean names. Under FSDP it is empty.
    """

    def __init__(self, model: LightningModule, checkpoint: Checkpoint, names: set[str]) -> None:
        self._model, self.as_read = model, shallow_copy(checkpoint)
        self.saved = cleaned(self.as_read.get("state_dict", {}))
        state = checkpoint.get("state_dict", {})
        if not model.on_load_checkpoint.__qualname__.startswith("CheckpointHooks."):
            state.update(
                {key: value.clone() for key, value in state.items() if clean(key) in names and is_plain(value)}
            )
        self._handed = {
            name: (value, private.version(value)) for name, value in cleaned(state).items() if is_plain(value)
        }

    def have_changed(self, loaded: dict[str, Any], index: TensorIndex, names: set[str], shadow: Tensors) -> bool:
        """Whether the module's hooks changed any of the weights `names` while loading them.

        Args:
            loaded: The state dict after `on_load_checkpoint`, under clean names.
            index: The model's weights, as loaded.
            names: The weights to look at.
            shadow: The values that the model had, for the weights that a save hook rewrote.
        """
        names = names & self._handed.keys()
        undone = WeightSet.of_whole({n: shadow[n] for n in names & shadow.keys() if not same(self.saved[n], shadow[n])})
        names -= {weight.name for weight, _ in undone.matched(index.weights)} - {
            weight.name for weight in undone.differing(index.weights)
        }
        touched = any(
            name not in index.by_name or loaded.get(name) is not tensor or private.version(tensor) != version
            for name in names
            for tensor, version in [self._handed[name]]
        )
        return touched or bool(WeightSet.of_whole({name: self.saved[name] for name in names}).differing(index.weights))

    def applied_to(self, tensors: Tensors) -> Tensors:
        """The model's state if `tensors` had been in the checkpoint's state dict. The model is left as it is."""
        given, result = self._load(tensors), {}
        for name, value in cleaned(self._model.state_dict()).items():
            if isinstance(value, Tensor):  # The model may have rounded what it was given.
                result[name] = given[name] if name in given and same(value, given[name]) else value.clone()
        self._load({})
        return result

    def _load(self, tensors: Tensors) -> dict[str, Any]:
        """Load the checkpoint with `tensors` in it, and return the state dict that the hook made of that."""
        model, checkpoint = self._model, shallow_copy(self.as_read)
        for key, value in checkpoint["state_dict"].items():
            checkpoint["state_dict"][key] = copy.deepcopy(tensors.get(clean(key), value))
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"], strict=model.strict_loading)
        return cleaned(checkpoint["state_dict"])
