"""Reading the averages back from a checkpoint whose `state_dict` Lightning loads into the model."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_snapshot.base.atomic import atomically
from lightning_snapshot.base.names import cleaned
from lightning_snapshot.base.tensors import is_plain
from lightning_snapshot.ema.average import Average
from lightning_snapshot.ema.counters import Counters
from lightning_snapshot.ema.load_hooks import Checkpoint, LoadHooks
from lightning_snapshot.ema.saving import with_permanent_pruning
from lightning_snapshot.ema.state import Tensors, counters_in, record
from lightning_snapshot.ema.switch import OTHER, RAW, Held, Switch
from lightning_snapshot.ema.weights import WeightSet
from lightning_snapshot.storage.formats import HEADER, average_states, lightning_average_count


class Restoration:
    """Restores the averages from one checkpoint. It is made as soon as the Trainer has read that.

    Args:
        trainer: The Trainer that is loading it.
        averages: The Trainer's averages, the scored one first.
        checkpoint: The checkpoint, before the module has seen it.
    """

    def __init__(self, trainer: Trainer, averages: list[Average], checkpoint: Checkpoint) -> None:
        self._trainer, self._averages, self._model = trainer, averages, trainer.lightning_module
        self._states = average_states(checkpoint)
        if (count := lightning_average_count(checkpoint)) is not None:
            key = averages[0].key if count and averages[0].use == "ema" else ""
            self._states.setdefault(key, _from_lightning(checkpoint, count))
        self._shipped = next((key for key, state in self._states.items() if state["holds"] == "ema"), None)
        self._block = Switch.of_user_block(self._model)
        self._refuse_a_set_that_it_lacks(checkpoint)
        names = {*state[part] for state in self._states.values() for part in ("shadow", "raw")}
        self._hooks = LoadHooks(self._model, checkpoint, names)

    def restore(self, checkpoint: Checkpoint) -> WeightSet:
        """Once the model is loaded, give the averages their state, and for `fit` put the raw weights in.

        Returns the raw weights that lost precision, because the model does not have its final dtype yet.
        """
        rounded = WeightSet()
        trainer, is_fitting = self._trainer, self._trainer.state.fn == "fit"
        restored = [average for average in self._averages if average.key in self._states]
        if not (is_fitting or restored or self._block):
            return rounded
        switch = Switch(self._model, trainer.strategy)
        index, loaded = switch.index(), cleaned(checkpoint.get("state_dict", {}))
        sets = self._sets_in_checkpoint(loaded, switch)
        names = {*tensors for tensors in sets.values()}
        weights = [weight for weight in index.weights if weight.name in names]
        # What the model has loaded, at the precision of the file, since Lightning converts the model only later.
        exact = WeightSet.of_whole({name: loaded[name] for name in names & loaded.keys() if is_plain(loaded[name])})
        rest = WeightSet.copied_from([w for w in weights if w.name not in exact] + exact.differing(weights))
        held = exact.only(weights).overlaid(rest)

        def complete(tensors: Tensors, names: Mapping[str, Any]) -> WeightSet:
            return held.overlaid(WeightSet.of_whole(tensors)).only(w for w in weights if w.name in names).linked(index)

        raw = complete(sets["raw", ""], held)
        for average in self._averages:
            if state := self._states.get(average.key):
                shadow, refreshed = sets["shadow", average.key], sets["refreshed", average.key]
                values = complete(shadow, shadow | sets["raw", ""] if average.key == self._shipped else shadow)
                average.shadow.load(
                    counters_in(state, "The checkpoint's average"), values, complete(refreshed, refreshed)
                )
                average.is_set_by_user, average.given = False, None
                checkpoint["callbacks"].pop(average.key, None)  # Or Lightning would copy it for `load_state_dict`.
            elif not average.is_set_by_user:
                average.shadow.load(Counters(), WeightSet())
        holds: Held = RAW if self._shipped is None else OTHER
        holds = next((average.shadow for average in restored if average.key == self._shipped), holds)
        if self._block:
            switch = self._block
            if self._states:
                switch.adopt_checkpoint(raw, holds)
        elif is_fitting:
            atomically(raw.write_calls(index))
            switch = Switch.for_training(self._model, trainer.strategy)
            rounded = raw.only(w for w, stored in raw.matched(weights) if stored.values.dtype != w.tensor.dtype)
        else:
            switch.raw, switch.holds = raw, holds
        for average in self._averages:
            average.switch = switch
            average.update_teacher()
        return rounded

    def _sets_in_checkpoint(self, loaded: dict[str, Any], switch: Switch) -> dict[tuple[str, str], Tensors]:
        """The raw weights, and each state's shadow and refreshed statistics, as the module would load them."""
        hooks, index = self._hooks, switch.index()
        shipped = self._states[self._shipped] if self._shipped is not None else record(Counters())
        stored = {("raw", ""): shipped["raw"]}
        stored |= {
            (part, key): state.get(part, {}) for key, state in self._states.items() for part in ("shadow", "refreshed")
        }
        sets = {key: with_permanent_pruning(tensors, hooks.saved) for key, tensors in stored.items()}
        names = {*tensors for tensors in sets.values()}
        if not hooks.have_changed(loaded, index, names, shipped["shadow"]):
            return sets
        # A renamed weight cannot be matched to its old name, so each set takes all weights that have new names.
        new = {weight.name for weight in index.weights if weight.name not in hooks.saved and weight.trains}
        for key, tensors in sets.items():
            if tensors:
                kept = tensors.keys() | (new if tensors.keys() - index.by_name.keys() else set())
                sets[key] = {name: value for name, value in hooks.applied_to(tensors).items() if name in kept}
        return sets

    def _refuse_a_set_that_it_lacks(self, checkpoint: Checkpoint) -> None:
        if self._block is None:
            return
        has_average = checkpoint.get(HEADER, {}).get("weights") == "ema"
        if self._block.holds is RAW:
            wanted, block, is_there = "raw weights", "raw_weights", bool(self._states) or not has_average
        else:
            keys = [average.key for average in self._averages if average.shadow is self._block.holds]
            wanted, block, is_there = "average", "averaged_weights", bool(self._states.keys() & keys) or has_average
        if not is_there:
            raise RuntimeError(
                f"This checkpoint has no {wanted} to score inside `{block}()`. Load it outside the block, or use a "
                "full checkpoint that was written with the EMACallback."
            )


def _from_lightning(checkpoint: Checkpoint, count: int) -> dict[str, Any]:
    """The state of Lightning's own `WeightAveraging`, converted to our stored form."""
    epoch, step = checkpoint["epoch"], checkpoint["global_step"]
    counters = Counters(steps=step, averaged_steps=count, updates=count, epochs=epoch, trainer_epoch=epoch)
    raw = {name: value for name, value in cleaned(checkpoint["current_model_state"]).items() if is_plain(value)}
    return record(counters, "ema", raw=raw)
