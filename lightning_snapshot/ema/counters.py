"""The counters of an average, and the rule that gives each step's decay."""

from typing import NamedTuple

from lightning_snapshot.base.arguments import number
from lightning_snapshot.ema.decay import Schedule, warmed_up


class Counters(NamedTuple):
    """The counters of an average. All of them are saved in checkpoints.

    Attributes:
        steps: Applied steps, those before `start_step` included; ``None`` until training starts.
        start_at: The attempted step that a fractional `start_step` stands for.
        averaged_steps: Applied steps since the shadow started.
        updates: How many times the shadow has been updated.
        pending_decay: The product of the decays of the steps since the last update.
        epochs: Epochs finished since the shadow started.
        trainer_epoch: The Trainer's epoch when `epochs` was last brought up to date.
        skips_warmup: Whether the average was given by `set_average`.
    """

    steps: int | None = None
    start_at: int | None = None
    averaged_steps: int = 0
    updates: int = 0
    pending_decay: float = 1.0
    epochs: int = 0
    trainer_epoch: int = 0
    skips_warmup: bool = False

    def with_steps_of(self, other: Counters) -> Counters:
        """These counters, with all that a step changes taken from `other`."""
        return other._replace(start_at=self.start_at, epochs=self.epochs, trainer_epoch=self.trainer_epoch)


class UpdateRule(NamedTuple):
    """Decides when the shadow is updated, and with which decay. The fields are the user's arguments."""

    decay: float | Schedule
    warmup: str | None
    start_step: int | float
    every_n_steps: int

    def next_decay(self, counters: Counters) -> float:
        """The decay for the next step."""
        n = counters.averaged_steps
        if callable(self.decay):
            return number(f"decay({n})", float(self.decay(n)), "[0, 1]")
        if self.warmup is None or counters.skips_warmup:
            return self.decay
        return warmed_up(self.decay, n if self.warmup == "step" else counters.epochs)

    def step(self, counters: Counters, *, is_averaging: bool) -> tuple[Counters, float | None]:
        """The counters after one more step, and the decay to update with if an update is due.

        >>> rule = UpdateRule(0.5, None, start_step=0, every_n_steps=2)
        >>> counters, first = rule.step(Counters(), is_averaging=True)
        >>> first, rule.step(counters, is_averaging=True)[1]
        (None, 0.25)
        """
        steps = (counters.steps or 0) + 1
        if not is_averaging:
            return counters._replace(steps=steps), None
        n, decay = counters.averaged_steps + 1, counters.pending_decay * self.next_decay(counters)
        if n % self.every_n_steps:
            return counters._replace(steps=steps, averaged_steps=n, pending_decay=decay), None
        return counters._replace(steps=steps, averaged_steps=n, pending_decay=1.0, updates=counters.updates + 1), decay
