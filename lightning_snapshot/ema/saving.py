"""Making every checkpoint hold the scored weights, and what it takes to restore both sets."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_snapshot.base.intercept import intercept
from lightning_snapshot.base.modes import unmerged
from lightning_snapshot.base.names import cleaned
from lightning_snapshot.base.tensors import same
from lightning_snapshot.ema.average import Average
from lightning_snapshot.ema.counters import Counters
from lightning_snapshot.ema.guards import OptimizerModes
from lightning_snapshot.ema.index import PRUNED
from lightning_snapshot.ema.reading import names_in
from lightning_snapshot.ema.shadow import Shadow
from lightning_snapshot.ema.state import Tensors, record
from lightning_snapshot.ema.switch import OTHER, Held, Switch
from lightning_snapshot.ema.weights import pruned_like
from lightning_snapshot.storage import files
from lightning_snapshot.storage.formats import FORMAT, HEADER


def save_checkpoint(trainer: Trainer, averages: list[Average], save: Callable[[], None]) -> None:
    """Run a Trainer's `save`, with the first of `averages` deciding which weights the model holds.

    No callback hook runs for a weights-only checkpoint, and the others run too late for a module whose
    `on_save_checkpoint` reads its own weights. So the model holds the scored weights for the whole save.
    """
    with ExitStack() as stack:
        for average in averages:
            average.attach_if_it_fits(trainer.lightning_module, trainer.strategy)
            stack.callback(setattr, average, "is_saving", average.is_saving)
            average.is_saving = True
        if averages := [average for average in averages if average.model is trainer.lightning_module]:
            held = stack.enter_context(_holding_the_scored_set(trainer, averages))
            stack.callback(intercept(trainer.strategy, "save_checkpoint", partial(_write, trainer, averages, held)))
            writer = trainer.strategy.checkpoint_io
            if type(writer).__name__ == "TorchCheckpointIO" and "save_checkpoint" not in vars(writer):
                stack.callback(intercept(writer, "save_checkpoint", _stream))
        save()


@contextmanager
def _holding_the_scored_set(trainer: Trainer, averages: list[Average]) -> Iterator[Held]:
    scored = averages[0]
    for average in averages:
        average.pair_with_model()
        average.repair()
    switch, target = scored.switch, scored.target(scored.use)
    with ExitStack() as stack:
        if scored.use == "ema":
            stack.enter_context(unmerged(trainer.lightning_module))
        swaps, outer = switch.must_swap_to(target), [each.optimizer_modes for each in averages if each.optimizer_modes]
        if swaps or outer:
            stack.callback(OptimizerModes(trainer.optimizers).restore)
        for modes in outer:
            modes.restore()
        if swaps:
            stack.enter_context(switch.holding(target))
        chosen = Switch.of_user_block(switch.model)
        yield chosen.holds if chosen else scored.detect_held()


def _write(
    trainer: Trainer, averages: list[Average], held: Held, write: Callable[..., None], /, *args: Any, **kwargs: Any
) -> None:
    """Add the averages' state to the checkpoint last, after every hook has edited the state dict."""
    checkpoint = args[0] if args else kwargs["checkpoint"]
    is_average = isinstance(held, Shadow) and held.counters.updates
    checkpoint[HEADER] = {"format": FORMAT, "weights": "ema" if is_average else "raw"}
    if "callbacks" in checkpoint:
        for average in averages:
            state_dict = checkpoint.get("state_dict", {})
            checkpoint["callbacks"][average.key] = _record(average, held, state_dict, trainer.is_global_zero)
    write(*args, **kwargs)


def _stream(write: Callable[..., None], /, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
    """Write straight to a local file. Lightning would first build all of it in memory, with both sets of weights."""
    if storage_options is None and files.is_local(path):
        files.write_whole(files.locate(path), partial(torch.save, checkpoint))
    else:
        write(checkpoint, path, storage_options=storage_options)


def _record(average: Average, held: Held, state_dict: Mapping[str, Any], is_writer: bool) -> dict[str, Any]:
    """The average's state for a checkpoint: only the tensors that `state_dict` lacks. Collective."""
    shadow, switch = average.shadow, average.switch
    if not shadow.values:
        return record(shadow.counters)
    if held is OTHER:
        return record(Counters())  # The user's own weights are being saved, from which an average would restart.
    index, saved = switch.index(), cleaned(state_dict)
    shadow.shipped(index)
    refreshed = shadow.refreshed.to_save(needed=is_writer)
    if held is not shadow or not shadow.counters.updates:
        values = with_permanent_pruning(shadow.values.to_save(needed=is_writer), saved)
        return record(shadow.counters, shadow=values, refreshed=refreshed)

    weights = [weight for weight in index.weights if weight.name in shadow.values]
    present = index.by_name.keys() if index.layout.model_is_sharded else set(names_in(state_dict, index).values())
    exact = {w.name for w in weights if w.name in present and w.tensor.dtype == shadow.values[w.name].values.dtype}
    lacking = [weight for weight in weights if weight.name not in exact]
    lacking += shadow.values.differing([weight for weight in weights if weight.name in exact])
    if shadow.is_sharded:  # Every rank must gather the same tensors.
        lacking = index.layout.on_any_rank(weights, lacking)
    values = with_permanent_pruning(shadow.values.only(lacking).to_save(needed=is_writer), saved)
    if not index.layout.model_is_sharded:  # A hook may have replaced a tensor by an equal copy.
        values = {name: tensor for name, tensor in values.items() if not _is_exactly(saved.get(name), tensor)}
    displaced = switch.raw.only(
        weight for weight in index.weights if weight.is_statistic or weight.name in shadow.values
    )
    raw = with_permanent_pruning(displaced.to_save(needed=is_writer), saved)
    return record(shadow.counters, "ema", shadow=values, raw=raw, refreshed=refreshed)


def _is_exactly(value: object, tensor: Tensor) -> bool:
    return isinstance(value, Tensor) and value.dtype == tensor.dtype and same(value, tensor)


def with_permanent_pruning(tensors: Tensors, saved: Mapping[str, Any]) -> Tensors:
    """`tensors`, pruned and renamed wherever a hook has made pruning permanent in the state dict `saved`."""
    result = {}
    for name, tensor in tensors.items():
        plain = name.removesuffix(PRUNED)
        is_pruned = name not in saved and plain in saved and isinstance(tensor, Tensor)
        result[plain if is_pruned else name] = pruned_like(tensor, saved[plain]) if is_pruned else tensor
    return result
