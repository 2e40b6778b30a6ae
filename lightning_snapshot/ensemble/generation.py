"""Hugging Face's own `generate`, on the members' mean distribution of the next token."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import nn

from lightning_snapshot.base.names import is_a, listed
from lightning_snapshot.base.structure import replaced
from lightning_snapshot.base.tensors import is_tracing, sum_dtype
from lightning_snapshot.ensemble.caller import Caller
from lightning_snapshot.ensemble.inputs import Inputs
from lightning_snapshot.ensemble.layout import ModuleLayout
from lightning_snapshot.ensemble.merging import Carry, Merger

type Merge = Callable[[Callable[[int], Any], Inputs], Any]
type Averaged = Callable[[int, Inputs, Merge], Any]

_generating: ContextVar[nn.Module | None] = ContextVar("generating", default=None)


def can_generate(module: nn.Module) -> bool:
    """Whether `module` is one of Hugging Face's models that have `generate`."""
    return is_a(module, "GenerationMixin")


def find_generator(layout: ModuleLayout, targets: Sequence[int]) -> int:
    """The key of the module whose `generate` is the ensemble's: the model, a target, or else the only one."""
    names = {key: name for key, name in layout.names.items() if callable(getattr(layout.layers[key], "generate", None))}
    outermost = [key for key, name in names.items() if not any(name.startswith(f"{each}.") for each in names.values())]
    for candidates in ([layout.root], targets, outermost):
        if len(keys := [key for key in candidates if key in names]) == 1:
            return keys[0]
    raise TypeError(
        f"{type(layout.layers[layout.root]).__name__} has no `generate`. Set `target` to the one Hugging Face model "
        "inside it, or call its own sampling method inside `with ensemble.applied():`."
    )


def make_generate(caller: Caller, key: int, merger: Merger, averaged: Averaged) -> None:
    """Patch a module of the caller so that, during its `generate`, all members run with a cache each.

    Args:
        caller: The caller.
        key: The module's key.
        merger: The ensemble's merger, for its shares and temperature.
        averaged: Runs each member's module with a given key, and merges their outputs in a given way.
    """
    model: Any = caller.layers[key]

    def generate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _generating.set(model):
            return original(*args, **kwargs)

    def call(key: int, merge: Merge, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing() or _generating.get() is not model:
            return original(*args, **kwargs)
        return averaged(key, Inputs(args, kwargs), merge)

    caller.intercept(key, "generate", generate)
    caller.redirect(key, partial(call, key, partial(_next_token, merger)))
    if model.config.is_encoder_decoder:
        encoder = next(key for key, layer in caller.layers.items() if layer is model.get_encoder())
        caller.redirect(encoder, partial(call, encoder, partial(_encoded, merger)))


def _encoded(rules: Merger, run: Callable[[int], Any], inputs: Inputs) -> Any:
    return Merger("mean", rules.shares, None, None)(run, inputs, Carry(prediction=True))


def _next_token(rules: Merger, run: Callable[[int], Any], inputs: Inputs) -> Any:
    merger, keys = Merger("softmax", rules.shares, -1, None), set[str]()
    merger.temperature = rules.temperature

    def run_in_float32(member: int) -> Any:
        """A member's output with float32 logits. In half precision, many tokens would tie in the mean."""
        output = run(member)
        keys.update(output)
        logits = output["logits"]
        return output if logits.dtype is sum_dtype(logits.dtype) else replaced(output, ("logits",), logits.float())

    merged = merger(run_in_float32, inputs, Carry())
    if lost := sorted(key for key in keys if merged.get(key) is None):
        raise RuntimeError(f"The model's {listed(lost)} cannot be kept for each member. Pass `use_cache=False`.")
    return merged
