"""The cyclic cosine, as a pure function of the step."""

import math
from dataclasses import dataclass

from lightning_snapshot.base.arguments import to_steps


@dataclass(frozen=True)
class Cycles:
    """`count` cycles in every `span` steps from `start` on. They repeat without end.

    Example:
        >>> cycles = Cycles(start=0, span=10, count=3, warmup=0)
        >>> [cycles.end(cycle) for cycle in (1, 2, 3, 4)]
        [3, 6, 10, 13]
        >>> [round(cycles.share_of_peak(step), 2) for step in range(4)]
        [1.0, 0.75, 0.25, 1.0]
    """

    start: int
    span: int
    count: int
    warmup: int

    def end(self, cycle: int) -> int:
        """The number of steps done when `cycle`, counted from 1, is over."""
        return self.start + cycle * self.span // self.count

    def finished(self, steps: int) -> int:
        """The number of cycles that are over after `steps` steps."""
        return max(((steps - self.start + 1) * self.count - 1) // self.span, 0)

    def planned(self, total: int | None) -> int | None:
        """The number of cycles that a run of `total` steps is meant to have, if its length is known."""
        return max(self.count, self.finished(total)) if total else None

    def share_of_peak(self, step: int, floor: float = 0.0) -> float:
        """The learning rate at the 0-based `step` as a share of the peak, where ``floor = min_lr / peak``."""
        if step < self.start + self.warmup:
            return (step - self.start + 1) / self.warmup
        finished = self.finished(step)
        first = self.end(finished) if finished else self.start + self.warmup
        return floor + (1 - floor) * (1 + math.cos(math.pi * (step - first) / (self.end(finished + 1) - first))) / 2


def plan_cycles(
    *,
    total: int | None,
    done: int,
    n_cycles: int,
    cycle_steps: int | None,
    start_step: int | float,
    warmup_steps: int | float,
) -> Cycles:
    """The cycles for a run of `total` steps, of which `done` were taken without them."""
    if cycle_steps is None and total is None:
        raise ValueError(
            "The length of this run is unknown (the data has no length, or only time limits it), so it cannot be "
            "cut into `n_cycles`. Give `cycle_steps`, or set the Trainer's `max_steps`."
        )
    start = max(to_steps("start_step", start_step, total), done)
    warmup = to_steps("warmup_steps", warmup_steps, total)
    left = math.inf if total is None else total - start
    if left < (cycle_steps or n_cycles):
        name, value = ("cycle_steps", cycle_steps) if cycle_steps else ("n_cycles", n_cycles)
        raise ValueError(
            f"The run has {total} steps and the cycles start after {start}, which leaves too few for "
            f"`{name}={value}`. Train for longer, or lower `{name}` or `start_step`."
        )
    cycles = Cycles(start, cycle_steps, 1, warmup) if cycle_steps else Cycles(start, int(left), n_cycles, warmup)
    if start + warmup >= cycles.end(1):
        raise ValueError(
            f"`warmup_steps={warmup_steps}` takes {warmup} steps, and the first cycle has only "
            f"{cycles.end(1) - start}. Shorten the warm-up or lengthen the cycles."
        )
    return cycles
