"""Reading an average back from a checkpoint whose `state_dict` Lightning has just loaded into the model."""

import copy
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_snapshot.base.names import clean, cleaned
from lightning_snapshot.base.tensors import same
from lightning_snapshot.ema.average import Average
from lightning_snapshot.ema.census import Census, Selection, Weight
from lightning_snapshot.ema.resting import Resting, WeightSet
from lightning_snapshot.ema.state import record
from lightning_snapshot.ema.swap import Which
from lightning_snapshot.ema.tally import Tally
from lightning_snapshot.storage.formats import average_states, check_format, lightning_average_count

Checkpoint = dict[str, Any]


def shallow_copy(checkpoint: Checkpoint) -> Checkpoint:
    """A copy that a hook's edits to the checkpoint and its top-level dicts do not reach."""
    return {key: copy.copy(value) if isinstance(value, dict) else value for key, value in checkpoint.items()}


class Restoration:
    """One checkpoint, on its way into a model.

    Args:
        average: The average to restore; it is attached to `model`.
        model: The module, which holds the checkpoint's `state_dict`.
        as_read: The checkpoint before the module's `on_load_checkpoint`.
        as_loaded: The checkpoint after it.
    """

    def __init__(self, average: Average, model: LightningModule, as_read: Checkpoint, as_loaded: Checkpoint) -> None:
        self._average, self._model, self._as_read = average, model, as_read
        self._read = cleaned(as_read.get("state_dict", {}))  # FSDP has taken it out by now.
        self._loaded = cleaned(as_loaded.get("state_dict", {}))
        self._weights = Census(average.layout, Selection()).weights
        self._lightning_count = lightning_average_count(as_read)
        stored: dict[str, Tensor]
        if self._lightning_count is None:
            stored = next((state["raw"] for state in average_states(as_read).values() if state["raw"]), {})
        else:
            stored = cleaned(as_read["current_model_state"])
        self._raw = self._migrated(stored)

    def restore(self, state_key: str, *, holds: Which | None, takes_over: bool) -> None:
        """Give the average what the checkpoint has of it.

        Args:
            state_key: Where the checkpoint has its state.
            holds: The set that the model will be given, if any.
            takes_over: Whether it continues an average of Lightning's own callback.
        """
        state = self._as_read["callbacks"].get(state_key)
        if state is None and takes_over and self._lightning_count:
            state = self._from_lightning(self._lightning_count)
        if state is None:
            return
        check_format(state, "The checkpoint's EMACallback state")
        shadow = self._migrated(state["shadow"])
        names = shadow.keys() | (self._migrated_names(state["raw"]) if state["holds"] == "ema" else ())
        weights = [weight for weight in self._weights if weight.names[0] in names]
        ema = self._with_the_rest(weights, {**self._loaded, **shadow})
        raw = self._with_the_rest(weights, {**self._loaded, **self._raw})
        self._average.reset(Tally(**state["tally"]), Resting(ema, raw, holds or state["holds"]) if weights else None)

    def put_raw_weights(self) -> None:
        """Give the model the raw weights, whichever callback stored them."""
        if self._lightning_count is not None:  # That callback averages integer buffers too.
            for name, buffer in cleaned(dict(self._model.named_buffers())).items():
                if name in self._raw:
                    buffer.copy_(self._raw[name])
        WeightSet.of_whole(self._raw).write_to(self._average.layout)

    def _with_the_rest(self, weights: list[Weight], tensors: Mapping[str, Tensor]) -> WeightSet:
        """The values of `weights`: from `tensors`, or else from the model."""
        known = {name: tensors[name] for weight in weights for name in weight.names if name in tensors}
        ties = {name: weight.names[0] for weight in weights for name in weight.names}
        result = WeightSet.of_whole(known)
        result.update(WeightSet.of_live(weight for weight in weights if weight.names[0] not in known))
        return WeightSet({name: result[first] for name, first in ties.items()})

    def _from_lightning(self, count: int) -> dict[str, Any]:
        tally = Tally(
            steps=self._as_read["global_step"], averaged_steps=count, updates=count, epochs=self._as_read["epoch"]
        )
        tally.trainer_epoch = tally.epochs
        trained = {name for weight in self._weights if weight.trains for name in weight.names}
        return record(tally, {}, {name: self._raw[name] for name in trained & self._raw.keys()}, "ema")

    def _migrated_names(self, raw: Mapping[str, Tensor]) -> set[str]:
        return set(self._raw if self._needs_migration(raw) else raw)

    def _needs_migration(self, tensors: Mapping[str, Tensor]) -> bool:
        names = cleaned(dict.fromkeys(self._model.state_dict())) if self._read else {}
        shared = tensors.keys() & self._read.keys()
        return any(name not in names or self._loaded.get(name) is not self._read[name] for name in shared)

    def _migrated(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """`tensors` as the module would load them, if it renames or rewrites what is in `state_dict`."""
        if not self._needs_migration(tensors):
            return tensors
        model, checkpoint = self._model, shallow_copy(self._as_read)
        for key in checkpoint["state_dict"]:
            checkpoint["state_dict"][key] = tensors.get(clean(key), checkpoint["state_dict"][key])
        before = copy.deepcopy(model.state_dict())
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"], strict=model.strict_loading)
        given, result = cleaned(checkpoint["state_dict"]), {}
        for name, value in cleaned(model.state_dict()).items():
            if isinstance(value, Tensor):  # The model may have rounded what it was given.
                result[name] = given[name] if name in given and same(value, given[name]) else value.clone()
        model.load_state_dict(before)
        unaffected = {name for weight in self._weights if not weight.trains for name in weight.names} - tensors.keys()
        return {name: value for name, value in result.items() if name not in unaffected}
