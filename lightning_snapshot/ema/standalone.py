"""`EMA`: the average for Fabric and plain loops."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from lightning_snapshot.base import arguments, private
from lightning_snapshot.base.global_hooks import remove_with
from lightning_snapshot.base.intercept import intercept, is_intercepted
from lightning_snapshot.base.names import is_a
from lightning_snapshot.base.undo import Undo, nothing_to_undo, until_undone
from lightning_snapshot.ema import state
from lightning_snapshot.ema.average import Average
from lightning_snapshot.ema.interface import Averaging
from lightning_snapshot.ema.switch import RAW, Switch
from lightning_snapshot.ema.weights import WeightSet
from lightning_snapshot.training.strategies import remember_buffer_sync, unwrap


class EMA(Averaging):
    """A moving average of a model's weights, with no Trainer. Call `update` after each optimizer step.

    Under Fabric, give it the module that `fabric.setup` returns. The other arguments are those of `EMACallback`.

    Args:
        model: The model, which may be wrapped by Fabric, DDP or torch.compile. Names are the unwrapped model's.
        start_step: Steps to let pass first.

    Example:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.zeros_(model.weight)
        >>> ema = EMA(model, decay=0.75, warmup=None)
        >>> _ = nn.init.constant_(model.weight, 4)  # In place of an optimizer's step.
        >>> ema.update()
        >>> ema.module(torch.ones(1))
        tensor([1.])
    """

    _remove_load_hook: Undo

    def __init__(
        self,
        model: nn.Module,
        decay: float | Callable[[int], float] = 0.999,
        *,
        warmup: Literal["step"] | None = "step",
        start_step: int = 0,
        every_n_steps: int = 1,
        buffers: Literal["average", "copy"] = "average",
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        device: str | torch.device | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise arguments.invalid("model", type(model), "an nn.Module")
        # With no Trainer there are no epochs, and the length of the run is unknown.
        warmup = arguments.choice("warmup", warmup, ("step", None))
        start_step = arguments.count("start_step", start_step, 0)
        super().__init__(decay, warmup, start_step, every_n_steps, buffers, include, exclude, device)
        self._model, self._ddp = unwrap(model)
        self._prepare()
        self._average.shadow.selection.check(self._model)
        self._average.switch.index()  # This refuses a way of sharding that cannot be followed.
        self._current()
        strategy = private.fabric_strategy(model)
        if is_a(strategy, "ModelParallelStrategy") and not is_intercepted(strategy, "load_checkpoint"):
            intercept(strategy, "load_checkpoint", _load_sharded)

    def update(self) -> None:
        """Count one step of the optimizer, and move the shadow if that is due."""
        average = self._current()
        self._remove_load_hook()
        self._remove_step_hook()
        average.before_step()
        average.shadow.has_step = True
        self._current()

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """A block inside which the model holds the average. Edits to the averaged weights end with it."""
        with until_undone(remember_buffer_sync(self._ddp)), super().averaged_weights():
            yield

    def state_dict(self) -> dict[str, Any]:
        """A copy of the shadow and the counters. Inside `averaged_weights()` it has the raw weights too."""
        return state.standalone(self._current(), with_raw=False)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`. The model's own may be loaded before or after."""
        average = self._current()
        raw = state.load_shadow(average, state_dict)
        self._remove_load_hook()
        average.shadow.stop()
        average.switch.reload(average.shadow)
        if state_dict["holds"] == "ema" and raw and not self._restore_raw(raw):
            hook = self._model.register_load_state_dict_post_hook(partial(_after_loading, self, raw))
            self._remove_load_hook = hook.remove
        average.update_teacher()

    def __getstate__(self) -> dict[str, Any]:
        transient = dict.fromkeys(("_average", "_remove_load_hook", "_remove_step_hook", "_ddp"))
        return {**vars(self), **transient, "_unloaded": self.state_dict()}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._prepare(attributes["_unloaded"])

    def _prepare(self, unloaded: dict[str, Any] | None = None) -> None:
        self._average = Average(self._new_shadow())
        self._average.switch = Switch.for_training(self._model, None)
        self._unloaded = unloaded  # Loaded at first use, since a model that holds this object is still being unpickled.
        self._remove_load_hook, self._has_seen_a_step = nothing_to_undo, False
        hook = register_optimizer_step_pre_hook(partial(_before_a_step, weakref.ref(self)))
        self._remove_step_hook = remove_with(self, hook)

    def _restart_at_the_first_step(self, optimizer: Optimizer) -> None:
        """Restart from the weights at the first step, which may have been loaded or broadcast since `__init__`."""
        trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if self._has_seen_a_step or trained.isdisjoint(map(id, self._model.parameters())):
            return
        self._has_seen_a_step = True
        shadow, weights = self._current().shadow, self._average.switch.index().weights
        has_begun = shadow.counters.averaged_steps or shadow.counters.updates
        if not has_begun and shadow.values.differing(weight for weight in weights if not weight.is_buffer):
            shadow.load(shadow.counters, WeightSet())
            self._average.start()

    def _restore_raw(self, raw: WeightSet) -> bool:
        """If the model has loaded a save from inside `averaged_weights()`, give it the raw weights of that time."""
        shadow = self._average.shadow
        saved = Switch(self._model, None, raw, shadow)
        if is_loaded := self._average.switch.holds is RAW and saved.detect_held() is shadow:
            saved.put(RAW)
        return is_loaded

    def _current(self) -> Average:
        average = self._average
        if unloaded := self._unloaded:
            self._unloaded = None
            self.load_state_dict(unloaded)
        if not average.switch.is_training:  # A Trainer's run on the same model has ended.
            average.switch = Switch.for_training(self._model, None)
        average.take_step(self._update_rule())
        shadow = average.shadow
        if not shadow.is_following and (shadow.values or (shadow.counters.steps or 0) >= self.start_step):
            average.start()
        return average

    def _is_in_a_step(self) -> bool:
        return self._model.training


def _after_loading(ema: EMA, raw: WeightSet, *_: object) -> None:
    ema._restore_raw(raw)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_a_step(ema: weakref.ref[EMA], optimizer: Optimizer, *_: object) -> None:
    if alive := ema():
        alive._restart_at_the_first_step(optimizer)


def _load_sharded(load: Callable[..., Any], /, path: Any, state: Any = None, **options: Any) -> Any:
    """Load each `EMA` from a sharded checkpoint. Fabric would replace the object by its saved state."""
    emas = {key: value for key, value in state.items() if isinstance(value, EMA)} if isinstance(state, dict) else {}
    remainder = load(path, state, **options)
    for key, ema in emas.items():
        if state[key] is not ema:
            ema.load_state_dict(state[key])
            state[key] = ema
    return remainder
