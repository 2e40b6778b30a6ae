"""What the user is told about the cycles."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.optim import Optimizer

from lightning_snapshot.base.names import is_a, listed
from lightning_snapshot.cycles.schedule import Cycles
from lightning_snapshot.training.callback import callbacks_of

_DEFAULT_MAX_EPOCHS = 1000


def announce(
    trainer: Trainer, cycles: Cycles, total: int | None, lrs: tuple[float, float] | None, rewind: float, folder: str
) -> None:
    """Print the plan, and warn of what could cut it short. `lrs` is the peak and the floor, if the rate is driven."""
    if total is None:
        when = f"every {cycles.span / cycles.count:g} steps from step {cycles.end(1)} on"
    else:
        count = cycles.finished(total)
        when = f"after steps {listed(map(cycles.end, range(1, count + 1)), 10)} ({count} cycles in {total} steps)"
    rate = f"the LR falling from {lrs[0]:g} to {lrs[1]:g} in each cycle" if lrs else "the module's own LR"
    rewinding = f" and a rewind of {rewind:g}" if rewind else ""
    rank_zero_info(f"Snapshots {when}, with {rate}{rewinding}, into {folder}")
    if (lrs or rewind) and any(is_a(callback, "EarlyStopping") for callback in callbacks_of(trainer)):
        rank_zero_warn(
            "EarlyStopping may end this run when a cycle restarts, because scores then get worse by design. "
            "Remove it, or give it a patience longer than a cycle."
        )
    # Lightning has replaced a missing limit with its default by now.
    if trainer.max_epochs == _DEFAULT_MAX_EPOCHS and trainer.max_steps == -1 and cycles.count > 1:
        rank_zero_warn(
            f"The cycles are spread over {_DEFAULT_MAX_EPOCHS} epochs, Lightning's default when no limit is set. "
            "If you mean to stop sooner, set `max_epochs` or `max_steps`."
        )


def announce_ignored(planned_with: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Say which changes since the checkpoint have no effect."""
    if changes := [f"{name} from {was} to {now[name]}" for name, was in planned_with.items() if was != now[name]]:
        rank_zero_warn(
            f"The resumed run keeps the cycles that it planned, so this change does not move them: {listed(changes)}. "
            "For other cycles, load only the weights and start a new run."
        )


def announce_override(trainer: Trainer, optimizers: Sequence[Optimizer], cycles: Cycles) -> None:
    """Say that the module's schedulers no longer decide the learning rate."""
    schedulers = [each.scheduler for each in trainer.lr_scheduler_configs if each.scheduler.optimizer in optimizers]
    if schedulers:
        names = listed(type(scheduler).__name__ for scheduler in schedulers)
        rank_zero_warn(f"SnapshotEnsembleCallback overrides the module's {names} from step {cycles.start} on.")


def report(cycles: Cycles, total: int | None, done: int, kept: int) -> None:
    """Say how many snapshots the run has, if it stopped before its last cycle was over."""
    finished = cycles.finished(done)
    planned = cycles.planned(total)
    outcome = f"Training ended at step {done} with {finished}{f' of {planned}' if planned else ''} cycles finished"
    message = f"{outcome} and {kept} snapshot{'' if kept == 1 else 's'} kept. An unfinished cycle gives none."
    if finished < (planned or 1):
        rank_zero_warn(message)
    elif done != cycles.end(finished) or not planned:
        rank_zero_info(message)
