"""Detecting a hook's edits to the average during an evaluation, as opposed to a forward pass's writes."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.modes import unmerged
from lightning_snapshot.base.names import listed
from lightning_snapshot.ema.index import Weight
from lightning_snapshot.ema.kernels import checksum
from lightning_snapshot.ema.shadow import Shadow
from lightning_snapshot.ema.switch import Switch
from lightning_snapshot.ema.weights import WeightSet
from lightning_snapshot.training.callback import callbacks_of

# Classes whose hooks only read the model.
_READERS = frozenset({"ModelHooks", "DataHooks", "Callback", "ModelCheckpoint", "EarlyStopping", "Timer"})
_HOOKS = ("on_validation", "on_test", "on_predict", "on_before_batch", "on_after_batch", "transfer_batch")

type _Marks = dict[str, tuple[tuple[int, int], Tensor | None]]


def has_hooks(trainer: Trainer) -> bool:
    """Whether anything but the steps runs during an evaluation, and could change the model."""
    owners = [trainer.lightning_module, *callbacks_of(trainer)]
    classes = [kind for owner in owners for kind in type(owner).__mro__]
    writers = [kind for kind in classes if kind.__name__ not in _READERS and not kind.__name__.endswith("ProgressBar")]
    return any(name.startswith(_HOOKS) for owner in (*owners, *writers) for name in vars(owner))


class EditWatch:
    """Finds the edits that hooks make during one evaluation, in which the model holds `shadow`.

    Writes by a forward pass are allowed. A forward pass is an evaluation step, or a hook's call of a layer. Version
    counters show most of its writes. Those through `.data` need checksums, taken around the first pass of each kind.
    """

    def __init__(self, switch: Switch, shadow: Shadow) -> None:
        self._switch, self._shadow = switch, shadow
        layout = switch.index().layout
        self._model, self._is_sharded = layout.model, layout.model_is_sharded
        self._ids = set(map(id, self._model.modules()))
        self._is_compiled = any(type(module).__name__ == "OptimizedModule" for module in self._model.modules())
        self._seen: set[Hashable] = set()
        self._written: set[str] = set()
        self._checksums: list[tuple[str, Tensor, Tensor]] = []
        self._rounding = torch.float32
        self._note_rounding()
        self._call: tuple[nn.Module, ExitStack] | None = None
        self._hooks = ExitStack()

    @contextmanager
    def watching_calls(self) -> Iterator[None]:
        """A block in which hooks' calls of the model's layers count as forward passes."""
        self._watch_calls()
        try:
            yield
        finally:
            self._hooks.close()

    @contextmanager
    def step(self, kind: Hashable) -> Iterator[None]:
        """A block for one evaluation step."""
        self._hooks.close()
        with self._forward_pass(kind, self._model):
            yield
        self._watch_calls()

    def edits(self) -> WeightSet:
        """Raise if a hook has left an averaged parameter changed. Return the buffers that hooks have changed."""
        with unmerged(self._model):
            index = self._switch.index()
            weights = [weight for weight in index.weights if not weight.is_statistic]
            # A resized weight's shadow restarts in the new shape, so only the raw values show that it was resized.
            displaced = self._switch.raw
            resized = [w for w in weights if w.name in displaced and not displaced[w.name].fits(w)]
            changed = resized + self._shadow.shipped(index).differing(weights, self._rounding)
            if changed:
                self._written |= {name for name, before, after in self._checksums if before != after}
            edited = [weight for weight in changed if self._written.isdisjoint(weight.names)]
            if parameters := [weight.name for weight in edited if not weight.is_buffer]:
                raise RuntimeError(
                    f"A hook changed {listed(dict.fromkeys(parameters))} while the model held its average, and did "
                    "not change it back, so the edit would be lost. Make it inside `with ema.raw_weights():`, or "
                    "inside `with ema.averaged_weights():` if it is meant to be temporary. In a module, "
                    "`ema = EMACallback.find(self.trainer)`."
                )
            return WeightSet.copied_from(edited)

    def _watch_calls(self) -> None:
        # Hooks on the layers would be pickled and exported with them. torch.compile's wrapper warns of global ones.
        if not (self._is_sharded or self._is_compiled):
            hooks = nn.modules.module
            self._hooks.callback(hooks.register_module_forward_pre_hook(self._before_call).remove)
            self._hooks.callback(hooks.register_module_forward_hook(self._after_call, always_call=True).remove)

    def _before_call(self, module: nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling() and self._call is None and id(module) in self._ids:
            self._call = module, ExitStack()
            self._call[1].enter_context(self._forward_pass(id(module), module))

    def _after_call(self, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._call and self._call[0] is module:
            block, self._call = self._call[1], None
            block.close()

    @contextmanager
    def _forward_pass(self, kind: Hashable, module: nn.Module) -> Iterator[None]:
        if self._is_sharded:  # A forward pass writes to gathered copies, if at all.
            yield
            return
        is_first = kind not in self._seen
        self._seen.add(kind)
        reached = {id(tensor) for tensor in (*module.parameters(), *module.buffers())} if is_first else set()
        names = {weight.name for weight in self._averaged() if id(weight.tensor) in reached}
        before = self._marks(names)
        if is_first:
            self._note_rounding()
        yield
        for name, (marks, after) in self._marks(names).items():
            old_marks, old = before.get(name, (None, None))
            if marks != old_marks:
                self._written.add(name)
            elif old is not None and after is not None:
                self._checksums.append((name, old, after))

    def _averaged(self) -> list[Weight]:
        displaced = self._switch.raw
        return [
            weight for weight in self._switch.index().weights if weight.name in displaced and not weight.is_statistic
        ]

    def _note_rounding(self) -> None:
        """Note the lowest precision that the weights have had. A hook may convert them down and back, which rounds."""
        dtypes = {weight.tensor.dtype for weight in self._averaged() if weight.tensor.is_floating_point()}
        self._rounding = max({self._rounding, *dtypes}, key=lambda dtype: torch.finfo(dtype).eps)

    def _marks(self, summed: set[str]) -> _Marks:
        marks: _Marks = {}
        for weight in self._averaged():
            tensor, live = weight.tensor, weight.part.live
            version = 0 if tensor.is_inference() else private.version(tensor)
            marks[weight.name] = (live.data_ptr(), version), checksum(live) if weight.name in summed else None
        return marks
