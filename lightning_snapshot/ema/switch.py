"""The switch: the one object that knows which set of weights a model holds, and keeps the raw ones meanwhile."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_snapshot.base.atomic import Calls, assignment, atomically
from lightning_snapshot.base.modes import unmerged
from lightning_snapshot.ema.index import TensorIndex, Weight
from lightning_snapshot.ema.kernels import Pair, copy_calls
from lightning_snapshot.ema.shadow import Shadow
from lightning_snapshot.ema.weights import WeightSet
from lightning_snapshot.training.strategies import RankLayout

RAW = sentinel("RAW")
OTHER = sentinel("OTHER")  # Weights that the user has loaded or edited between runs.
type Held = Shadow | RAW | OTHER

_SWITCHES: weakref.WeakSet[Switch] = weakref.WeakSet()


@dataclass(eq=False)
class _Block:
    """What the model held before a block. If `saved` is ``None``, the block ends by writing `previous` anew."""

    previous: Held
    saved: WeightSet | None
    is_user_block: bool


class Switch:
    """Puts sets of weights into one model, for all the averages of one run and for the time after it.

    Values are copied in place. Re-pointing a parameter would be ignored by FSDP2, corrupt FSDP1, and leave cuDNN and
    CUDA graphs with the old memory.

    Attributes:
        holds: The set that was last put into the model. Between runs the user may replace it: ask `detect_held`.
        raw: During training, the raw values of the weights that another set has replaced in the model. Between
            runs, a copy on the host of the raw values of all averaged weights, since the user may change the model.
    """

    def __init__(
        self, model: nn.Module | None = None, strategy: Any = None, raw: WeightSet | None = None, holds: Held = RAW
    ) -> None:
        self.model, self.strategy, self.raw, self.holds = model, strategy, raw or WeightSet(), holds
        self.is_training = False
        self._blocks: list[_Block] = []
        self._index: TensorIndex | None = None
        self._spare: dict[str, Tensor] = {}
        _SWITCHES.add(self)

    @classmethod
    def for_training(cls, model: nn.Module, strategy: Any) -> Switch:
        """The switch of the run that is training `model`, or a new one that takes its present weights as raw."""
        switch = next((switch for switch in _SWITCHES if switch.model is model and switch.is_training), None)
        switch = switch or cls(model)
        switch.strategy, switch.is_training, switch._index = strategy or switch.strategy, True, None
        return switch

    @staticmethod
    def of_user_block(model: nn.Module | None) -> Switch | None:
        """The model's switch that is inside `raw_weights()` or `averaged_weights()`, if there is one."""
        switches = (switch for switch in _SWITCHES if switch.model is model)
        return next((switch for switch in switches if any(block.is_user_block for block in switch._blocks)), None)

    def index(self) -> TensorIndex:
        """The model's weights. Between runs the index is not kept, since it would keep their old memory alive."""
        if self.model is None:
            raise RuntimeError("This EMACallback has no model yet. Run it in a Trainer first.")
        index = self._index
        if index is None or index.is_outdated():
            index = TensorIndex(RankLayout(self.model, self.strategy))
            self.raw = self.raw.following(index)
        self._index = index if self.is_training or self._blocks else None
        return index

    def displaced_raw(self) -> WeightSet:
        """The raw values that the model does not hold now."""
        return WeightSet() if self.holds is RAW and self._blocks else self.raw

    def detect_held(self, *candidates: Shadow, alone: bool = False) -> Held:
        """Find out which set the model holds. If it is sharded every rank must call this, unless `alone` is set.

        Buffers do not count, since one forward pass in training mode would change them.
        """
        if self.is_training or self._blocks or not self.raw:
            return self.holds
        index = self.index()
        if self.lacking_raw(index):
            return OTHER
        parameters = [weight for weight in index.weights if not weight.is_buffer]
        with unmerged(index.layout.model):
            for held in dict.fromkeys([self.holds, RAW, *candidates]):
                expected = self._values_of(held, index)
                differs = expected.keys().isdisjoint(index.by_name) or bool(
                    expected.differing(parameters, torch.float32)
                )
                if not alone and (index.layout.is_sharded or any(stored.part for stored in expected.values())):
                    differs = bool(index.layout.on_any_rank([held], [held] if differs else []))
                if not differs:
                    return held
        return OTHER

    def lacking_raw(self, index: TensorIndex) -> list[str]:
        """The names of parameters with no raw value: they replaced others while the raw weights were set aside."""
        gone = self.raw.keys() - index.by_name.keys()
        new = [weight.name for weight in index.weights if not weight.is_buffer and weight.name not in self.raw]
        layers = {name.partition("parametrizations.")[0].rpartition(".")[0] for name in gone}
        return [name for name in new if name.rpartition(".")[0] in layers and index.by_name[name].trains]

    def must_swap_to(self, target: Held) -> bool:
        """Whether scoring or saving must first put `target` in. Weights that the user chose or loaded are kept."""
        return self.holds is not target and not self.of_user_block(self.model) and self.detect_held() is self.holds

    @contextmanager
    def holding(self, target: Held, *, is_user_block: bool = False) -> Iterator[None]:
        """A block in which the model holds `target`. Edits to the raw weights are kept, and others are dropped."""
        block = self._enter(target, is_user_block)
        try:
            yield
        finally:
            self._leave(block)

    def put(self, target: Held, values: WeightSet | None = None) -> None:
        """Make the model hold `target`, with these `values` if they are given."""
        assert self.model is not None
        with unmerged(self.model):
            index = self.index()
            if values is None:
                values = target.shipped(index) if isinstance(target, Shadow) else WeightSet()
            self._put(index, target, values.following(index))

    def reload(self, shadow: Shadow) -> None:
        """After `shadow` has got new values, put them in the model now or when a block ends, if it holds that set."""
        for block in self._blocks:
            if block.previous is shadow:
                block.saved = None
        if self.holds is shadow:
            self.put(shadow)

    def adopt_checkpoint(self, raw: WeightSet, holds: Held) -> None:
        """Inside a block, take the raw weights of a checkpoint whose set `holds` has been loaded into the model."""
        chosen, self.raw, self.holds = self.holds, raw, OTHER
        for block in self._blocks:
            block.saved = None
        self._blocks[0].previous = holds
        self.put(chosen)

    def end_training(self, shadows: list[Shadow]) -> None:
        """Leave the raw weights in the model, and keep a copy of them. This needs no other rank."""
        if self.is_training:
            self._blocks.clear()
            if self.holds is not RAW:
                self.put(RAW)
            index, self._spare = self.index(), {}
            averaged = {*shadow.values for shadow in shadows}
            with unmerged(index.layout.model):
                weights = [weight for weight in index.weights if weight.name in averaged or weight.is_statistic]
                self.raw = WeightSet.copied_from(weights if averaged else ())
            self.is_training, self._index = False, None

    def _values_of(self, held: Held, index: TensorIndex) -> WeightSet:
        return held.shipped(index) if isinstance(held, Shadow) else self.raw if held is RAW else WeightSet()

    def _enter(self, target: Held, is_user_block: bool) -> _Block:
        with unmerged(self.index().layout.model):
            is_known = self.is_training or bool(self._blocks)
            block = _Block(self.holds, WeightSet(), is_user_block)
            if self.holds is RAW and self.detect_held() is OTHER:
                self.holds = OTHER
            self._blocks.append(block)
            index = self.index()
            if self.holds is not RAW:
                block.saved = WeightSet.copied_from(weight for weight in index.weights if weight.name in self.raw)
            if not (is_known and self.holds is target):  # Writing again could undo half of a module's paired edit.
                self.put(target)
        return block

    def _leave(self, block: _Block) -> None:
        if block not in self._blocks:
            return
        was_other = block.previous is RAW and bool(block.saved)
        self.put(OTHER if was_other else block.previous, block.saved)
        self.holds = block.previous
        del self._blocks[self._blocks.index(block) :]
        if not (self.is_training or self._blocks):
            # A graph that was made in the block must not be differentiated with the weights that follow it.
            index = self.index()
            torch.autograd.graph.increment_version([weight.tensor for weight, _ in self.raw.matched(index.weights)])

    def _put(self, index: TensorIndex, target: Held, values: WeightSet) -> None:
        raw = displaced = self.raw
        if self.holds is RAW:
            raw, displaced = raw.overlaid(WeightSet.copied_from(raw.differing(index.weights))), WeightSet()
        affected = [w for w in index.weights if w.name in values or w.is_statistic] if target is not RAW else []
        aside, copies = self._set_aside([weight for weight in affected if weight.name not in raw], target)
        raw = raw.overlaid(aside)
        # Gathering a sharded average can fail halfway, so the raw weights are marked as set aside before it starts.
        meanwhile = assignment(self, raw=raw, holds=self.holds if target is RAW else target)
        afterwards = assignment(self, raw=raw.only(affected) if self.is_training else raw, holds=target)
        atomically([*copies, meanwhile, *displaced.overlaid(values).write_calls(index), afterwards])

    def _set_aside(self, weights: list[Weight], target: Held) -> tuple[WeightSet, Calls]:
        device = "cpu" if not self.is_training else target.device if isinstance(target, Shadow) else None
        # Reuse host memory, as allocating costs more than the copy. A device's allocator reuses memory by itself.
        spare = self._spare if self.is_training and self.holds is RAW else {}
        pairs = []
        for weight in weights:
            live, destination = weight.part.live, spare.get(weight.name)
            if destination is None or (destination.shape, destination.dtype) != (live.shape, live.dtype):
                destination = torch.empty_like(live, device=device)
                if destination.is_cpu:
                    spare[weight.name] = destination
            pairs.append(Pair(destination, live))
        aside = WeightSet.of(zip(weights, (pair.stored for pair in pairs), strict=True))
        return aside, copy_calls(pairs, to_live=False)
