"""Setting the optimizers' learning rates."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_snapshot.cycles.peaks import Peaks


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
