"""Setting the optimizers' learning rates.

A run's `plan` holds ``peaks``, each param group's peak for each optimizer, and ``ranges``, the first group's
``(step, peak, floor)`` from each step on at which a run or a resume began.
"""

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_snapshot.base import arguments
from lightning_snapshot.cycles import peaks
from lightning_snapshot.cycles.position import Position
from lightning_snapshot.cycles.schedule import Cycles
from lightning_snapshot.training.steps import StepWrapper, chosen_optimizers


def set_range(plan: dict[str, Any], step: int, max_lr: float | None, min_lr: float) -> None:
    """Make `max_lr` and `min_lr` apply from this step on."""
    before, earlier = plan["peaks"][0][0], _ranges(plan, min_lr)
    peak: float | None = max_lr or plan.get("own_peak", before)  # 0.1.0 kept only the peak in use.
    if peak is None:
        raise ValueError(
            "The optimizer has `lr=1` and a LambdaLR gives the real learning rate, so its peak is unknown. "
            "Give SnapshotEnsembleCallback a `max_lr`."
        )
    if peak != before or not peak:
        plan["peaks"] = peaks.scaled(plan["peaks"], peak)
    arguments.number("min_lr", min_lr, f"[0, {peak})")
    plan["ranges"] = [*earlier, (step if earlier else 0, peak, min_lr)]


def applied_rates(plan: Mapping[str, Any], end: int, min_lr: float) -> list[float]:
    """The first param group's rate at each step of the cycles before `end`."""
    cycles, ranges, rates = Cycles(**plan["cycles"]), _ranges(plan, min_lr), list[float]()
    for step in range(cycles.start, end):
        _, peak, floor = next(each for each in reversed(ranges) if each[0] <= step)
        rates.append(peak * cycles.share_of_peak(step, floor / peak))
    return rates


def _ranges(plan: Mapping[str, Any], min_lr: float) -> list[tuple[int, float, float]]:
    return list(plan.get("ranges", [(0, plan["peaks"][0][0], min_lr)]))  # 0.1.0 stored none.


class LRController:
    """Gives the optimizers each step's learning rate through one `fit`.

    The rate is set as a batch starts, for loggers and the module to read, and again in the optimizer's
    `step`, since the module may have run a scheduler or set it by hand in between.
    """

    def __init__(
        self, trainer: Trainer, callback: object, plan: Mapping[str, Any], position: Position, optimizer_idx: int | None
    ) -> None:
        self._trainer, self._position, self._optimizer_idx = trainer, position, optimizer_idx
        self._peaks: peaks.Peaks = plan["peaks"]  # Groups that are added go into the plan's own list.
        _, peak, floor = plan["ranges"][-1]
        self._floor = floor / peak
        self._wrapper = StepWrapper(trainer, callback, self._around_step)
        self.set_rates()

    def set_rates(self) -> None:
        """Give the optimizers the rate of the step under way, unless the cycles have not begun."""
        cycles, step = self._position.cycles, self._position.step
        self._share = cycles.share_of_peak(step, self._floor) if step >= cycles.start else None
        self._optimizers = chosen_optimizers(self._trainer, self._optimizer_idx)
        self._apply()

    def start_batch(self) -> None:
        """Wrap any optimizer that has been added, and set the rates."""
        self._wrapper.refresh()
        self.set_rates()

    def stop(self) -> None:
        """Stop setting the optimizers' rates."""
        self._wrapper.stop()

    def _around_step(self, _: Optimizer, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._apply()
        return step(*args, **kwargs)

    def _apply(self) -> None:
        share = self._share
        for index, optimizer in enumerate(self._optimizers):
            groups = optimizer.param_groups
            if index >= len(self._peaks) or len(groups) != len(self._peaks[index]):
                self._note_groups(index, groups)
            if share is not None:
                for group, top in zip(groups, self._peaks[index], strict=True):
                    if type(group["lr"]) is Tensor:  # A compiled or captured step reads this very tensor.
                        group["lr"].fill_(top * share)
                    else:
                        group["lr"] = top * share

    def _note_groups(self, index: int, groups: list[dict[str, Any]]) -> None:
        """Note new param groups. Each peaks at the rate that it was added with."""
        known = self._peaks[index][: len(groups)] if index < len(self._peaks) else []
        self._peaks[index : index + 1] = [known + [float(group["lr"]) for group in groups[len(known) :]]]
