"""The counters of an average."""

from dataclasses import dataclass


@dataclass
class Tally:
    """How far an average has come. All of it is saved in checkpoints.

    Attributes:
        steps: Applied steps, those before `start_step` included; ``None`` until training starts.
        start_at: The attempted step that a fractional `start_step` stands for.
        averaged_steps: Applied steps since the shadow started.
        updates: Times that the shadow has moved.
        pending_decay: The product of the decays of the steps since then.
        epochs: Epochs finished since the shadow started.
        trainer_epoch: The Trainer's epoch when `epochs` was last brought up to date.
    """

    steps: int | None = None
    start_at: int | None = None
    averaged_steps: int = 0
    updates: int = 0
    pending_decay: float = 1.0
    epochs: int = 0
    trainer_epoch: int = 0

    def average_step(self, decay: float, every_n_steps: int) -> float | None:
        """Count a step, and return the decay to update with if an update is due.

        >>> tally = Tally()
        >>> tally.average_step(0.5, every_n_steps=2), tally.average_step(0.25, every_n_steps=2)
        (None, 0.125)
        """
        self.averaged_steps += 1
        self.pending_decay *= decay
        if self.averaged_steps % every_n_steps:
            return None
        decay, self.pending_decay = self.pending_decay, 1.0
        self.updates += 1
        return decay

    def see_epoch(self, trainer_epoch: int, *, averaging: bool) -> None:
        """Follow the Trainer's epoch counter. Epoch hooks will not do: a resume can drop or repeat them."""
        if averaging:
            self.epochs += max(trainer_epoch - self.trainer_epoch, 0)
        self.trainer_epoch = trainer_epoch
