"""What `EMA` and `EMACallback` have in common for their users."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_snapshot.base import arguments
from lightning_snapshot.base.copier import NotCopied
from lightning_snapshot.ema.average import Average
from lightning_snapshot.ema.counters import UpdateRule
from lightning_snapshot.ema.reading import complete_state_dict
from lightning_snapshot.ema.selection import Selection
from lightning_snapshot.ema.shadow import Shadow


class Averaging(NotCopied, ABC):
    """The arguments of an average, and the ways to read it."""

    def __init__(
        self,
        decay: float | Callable[[int], float],
        warmup: Literal["step", "epoch"] | None,
        start_step: int | float,
        every_n_steps: int,
        buffers: Literal["average", "copy"],
        include: str | Sequence[str],
        exclude: str | Sequence[str],
        device: str | torch.device | None,
    ) -> None:
        super().__init__()
        if isinstance(decay, type):
            raise arguments.invalid("decay", decay, "a number in [0, 1) or an instance of a schedule")
        self.decay = decay if callable(decay) else arguments.number("decay", decay, "[0, 1)")
        self.warmup = arguments.choice("warmup", warmup, ("step", "epoch", None))
        self.start_step = arguments.steps_or_share("start_step", start_step)
        self.every_n_steps = arguments.count("every_n_steps", every_n_steps)
        self.buffers = arguments.choice("buffers", buffers, ("average", "copy"))
        self.include = arguments.strings("include", include)
        self.exclude = arguments.strings("exclude", exclude)
        self.device = None if device is None else arguments.device("device", device)

    @property
    def num_updates(self) -> int:
        """How many times the shadow has been updated."""
        return self._current().shadow.confirm_last_step().updates

    @property
    def num_averaged_steps(self) -> int:
        """How many steps have been applied since the shadow started."""
        return self._current().shadow.confirm_last_step().averaged_steps

    @property
    def current_decay(self) -> float:
        """The decay for the next step."""
        return self._update_rule().next_decay(self._current().shadow.confirm_last_step())

    @property
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def module(self) -> nn.Module:
        """The model as the average, to call beside the raw one. It may be kept, and follows every update."""
        return self._with_model().teacher()

    def averaged_state_dict(self) -> dict[str, Any]:
        """A copy of the model's complete state dict, with the average in at least float32."""
        return complete_state_dict(self._with_model(), "ema")

    def raw_state_dict(self) -> dict[str, Any]:
        """A copy of the model's complete state dict, with the weights that the optimizer updates."""
        return complete_state_dict(self._with_model(), "raw")

    def averaged_weights(self) -> AbstractContextManager[None]:
        """A block inside which the model holds the average. Edits to the averaged weights end with it."""
        return self._with_model().chosen("ema", in_a_step=self._is_in_a_step())

    def raw_weights(self) -> AbstractContextManager[None]:
        """A block inside which the model holds the raw weights. Edits to them are kept."""
        return self._with_model().chosen("raw", in_a_step=self._is_in_a_step())

    def set_average(self, state_dict: Mapping[str, Any], *, steps: int | None = None) -> None:
        """Go on from an average that was made elsewhere. This counts as an update, and ends the warm-up.

        Args:
            state_dict: The average, under the model's names.
            steps: How many steps it has averaged, which is the n of a schedule.
        """
        if not isinstance(state_dict, Mapping) or not any(isinstance(value, Tensor) for value in state_dict.values()):
            raise arguments.invalid("state_dict", type(state_dict), "a mapping from the model's names to tensors")
        average = self._with_model()
        before, steps = average.shadow.confirm_last_step(), arguments.optional_count("steps", steps, 0)
        counters = before._replace(
            updates=before.updates + 1,
            averaged_steps=before.averaged_steps if steps is None else steps,
            pending_decay=1.0,
            skips_warmup=True,
        )
        if steps is None and callable(self.decay) and self._update_rule().next_decay(counters) == 0:
            raise ValueError(
                f"{self.decay!r} starts with a decay of 0, so the next step would erase this average. "
                "Give `steps`, the number of steps that it has averaged."
            )
        average.set(state_dict, counters)

    @abstractmethod
    def _current(self) -> Average:
        """The average, after it has counted any step that has just ended."""

    @abstractmethod
    def _is_in_a_step(self) -> bool:
        """Whether a training step is under way."""

    def _with_model(self) -> Average:
        return self._current()

    def _update_rule(self) -> UpdateRule:
        return UpdateRule(self.decay, self.warmup, self.start_step, self.every_n_steps)

    def _new_shadow(self, *, shard: bool = False) -> Shadow:
        return Shadow(Selection(self.buffers == "average", self.include, self.exclude), self.device, shard)
