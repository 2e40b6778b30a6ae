"""Each param group's peak, and setting the optimizers' learning rates."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR

type Peaks = list[list[float]]


def _members(scheduler: Any) -> list[Any]:
    """A scheduler, and all that it chains."""
    parts = [part for value in vars(scheduler).values() if isinstance(value, list | tuple) for part in value]
    return [scheduler, *(member for part in parts if hasattr(part, "optimizer") for member in _members(part))]


def intended_peaks(optimizers: Sequence[Optimizer], schedulers: Sequence[Any], max_lr: float | None) -> Peaks:
    """The top learning rate of each group. By now a scheduler may have scaled ``"lr"`` down for its warm-up."""
    peaks = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:  # As torch's schedulers do, in case the optimizer is used again.
            group.setdefault("initial_lr", float(group["lr"] or 0))
        tops = [float(group.get("max_lr", group["initial_lr"])) for group in optimizer.param_groups]
        for scheduler in (part for outer in schedulers if outer.optimizer is optimizer for part in _members(outer)):
            if isinstance(scheduler, CyclicLR):
                tops[: len(scheduler.max_lrs)] = map(float, scheduler.max_lrs)
            if isinstance(scheduler, LambdaLR) and tops[0] == 1 and max_lr is None:
                raise ValueError(
                    "The optimizer has `lr=1` and a LambdaLR gives the real learning rate, so its peak is unknown. "
                    "Give SnapshotEnsembleCallback a `max_lr`."
                )
        peaks.append(tops)
    first = peaks[0][0]
    if first > 0:
        return peaks if max_lr is None else [[max_lr * (top / first) for top in tops] for tops in peaks]
    if max_lr is None or any(map(any, peaks)):
        raise ValueError(
            "The first param group has no learning rate above 0 to take the cycles' peak or the other groups' "
            "ratios from. Set its `lr` in `configure_optimizers`."
        )
    return [[max_lr] * len(tops) for tops in peaks]


class Rates:
    """The learning rates of some optimizers' groups, as one share of their peaks.

    Attributes:
        peaks: For each optimizer, each group's peak. The list is kept up to date in place.
        share: The share for the step under way; ``None`` while the module's own scheduler rules.
    """

    def __init__(self, peaks: Peaks) -> None:
        self.peaks = peaks
        self.share: float | None = None

    def apply(self, optimizers: Sequence[Optimizer]) -> None:
        """Set the rates. This runs several times in a step."""
        share = self.share
        for index, optimizer in enumerate(optimizers):
            groups = optimizer.param_groups
            if index >= len(self.peaks) or len(groups) != len(self.peaks[index]):
                self._note_groups(index, groups)
            if share is not None:
                for group, top in zip(groups, self.peaks[index], strict=True):
                    if type(group["lr"]) is Tensor:  # A compiled or captured step reads this very tensor.
                        group["lr"].fill_(top * share)
                    else:
                        group["lr"] = top * share

    def _note_groups(self, index: int, groups: list[dict[str, Any]]) -> None:
        """A group that has been added peaks at the rate it came with."""
        known = self.peaks[index][: len(groups)] if index < len(self.peaks) else []
        self.peaks[index : index + 1] = [known + [float(group["lr"]) for group in groups[len(known) :]]]
