"""Intercepting optimizers' steps, and telling which of them changed the weights."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_snapshot.base.arguments import invalid
from lightning_snapshot.base.intercept import intercept
from lightning_snapshot.training.callback import callbacks_of


def chosen_optimizers(trainer: Trainer, index: int | None) -> Sequence[Optimizer]:
    """All of the Trainer's optimizers, or the one at `index`."""
    if index is None:
        return trainer.optimizers
    if index >= len(trainer.optimizers):
        raise invalid("optimizer_idx", index, f"below the number of optimizers, {len(trainer.optimizers)}")
    return [trainer.optimizers[index]]


class StepWrapper:
    """Calls ``around(optimizer, step, ...)`` in place of each optimizer's `step`, on behalf of a callback.

    torch's step hooks would fire twice for a subclass that calls ``super().step()``, and cannot be
    registered on a wrapper that skips ``Optimizer.__init__``.
    """

    def __init__(self, trainer: Trainer, callback: object, around: Callable[..., Any]) -> None:
        self._trainer, self._callback, self._around = trainer, callback, around
        self._wrapped: list[Optimizer] = []
        self._patches, self._is_stepping = ExitStack(), False

    def refresh(self) -> None:
        """Wrap any optimizer that is new to the Trainer."""
        for optimizer in self._trainer.optimizers:
            if optimizer not in self._wrapped:
                self._wrapped.append(optimizer)
                # A wrapper such as SAM steps the optimizer inside it from methods other than `step`.
                for stepper in (optimizer, *(part for part in vars(optimizer).values() if isinstance(part, Optimizer))):
                    self._patches.callback(intercept(stepper, "step", partial(self._step, optimizer)))

    def stop(self) -> None:
        """Restore each optimizer's own `step`."""
        self._patches.close()

    def _step(self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # The Tuner takes the callbacks away for its trial steps, but keeps the optimizer.
        if self._is_stepping or self._callback not in callbacks_of(self._trainer):
            return step(*args, **kwargs)
        self._is_stepping = True
        try:
            return self._around(optimizer, step, *args, **kwargs)
        finally:
            self._is_stepping = False


def step_after(action: Callable[[], None], step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an optimizer's `step`, with `action` run after the backward pass and before the weights change."""

    def then_action(closure: Callable[[], Any]) -> Any:
        loss = closure()
        action()
        return loss

    # Under automatic optimization, forward and backward run inside `step`.
    if kwargs.get("closure"):
        kwargs["closure"] = partial(then_action, kwargs["closure"])
    elif args and callable(args[0]):
        args = (partial(then_action, args[0]), *args[1:])
    else:
        action()
    return step(*args, **kwargs)


class AppliedSteps:
    """Reports each step that changed the weights.

    Optimizers that step one after another share a step. It ends when one of them steps again or
    the batch does, so that it includes whatever the module does next, such as clipping weights.

    Args:
        trainer: The Trainer.
        callback: The callback on whose behalf the steps are followed.
        optimizer_idx: The one optimizer to follow, if not all.
        before: Called before any optimizer changes the weights.
        applied: Called when a step is under way. It gets ``None``, or a flag on the device that is not 0 if the
            optimizer has skipped the step after all.
        ended: Called when it has ended. A signal handler may cause a second call for the same step.
    """

    def __init__(
        self,
        trainer: Trainer,
        callback: object,
        optimizer_idx: int | None,
        *,
        before: Callable[[], None],
        applied: Callable[[Tensor | None], None],
        ended: Callable[[], None],
    ) -> None:
        self.wrapper = StepWrapper(trainer, callback, self._step)
        self._followed = partial(chosen_optimizers, trainer, optimizer_idx)
        self._before, self._applied, self._ended = before, applied, ended
        self._batches: Any = trainer.fit_loop.epoch_loop.batch_progress
        self._stepped: list[Optimizer] = []
        self._followed()

    @property
    def is_in_a_batch(self) -> bool:
        """Whether `training_step` or the optimization that belongs to it is running."""
        return bool(self._batches.current.started > self._batches.current.processed)

    def end_step(self) -> None:
        """End the step under way, if there is one."""
        if self._stepped:
            self._ended()
            self._stepped = []

    def end_complete_step(self) -> None:
        """End the step under way if no optimizer can still join it."""
        if not self.is_in_a_batch or len(self._stepped) == len(self._followed()):
            self.end_step()

    def _step(self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if optimizer in self._stepped:
            self.end_step()
        has_gradients = False

        def prepare() -> None:
            nonlocal has_gradients
            has_gradients = _has_gradients(optimizer)
            self._before()

        result = step_after(prepare, step, *args, **kwargs)
        # The gradient scaler calls a fused optimizer even on overflow, and leaves the skipping to it.
        overflow = getattr(optimizer, "found_inf", None)
        on_device = overflow if isinstance(overflow, Tensor) and not overflow.is_cpu else None
        if has_gradients and (on_device is not None or not overflow) and optimizer in self._followed():
            self._applied(on_device)
            self._stepped.append(optimizer)
        return result


def _has_gradients(optimizer: Optimizer) -> bool:
    parameters = [group["params"] for group in optimizer.param_groups]
    if any(parameter.grad is not None for group in parameters for parameter in group):
        return True
    # Under FSDP1 a rank may hold no part of any trained parameter. It must count with the others.
    return any(parameter.requires_grad and not parameter.numel() for group in parameters for parameter in group)
