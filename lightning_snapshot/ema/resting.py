"""The raw weights and their average outside training, when the user may do anything to the model."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_snapshot.base.tensors import same
from lightning_snapshot.base.undo import Undo
from lightning_snapshot.ema.census import Census, Selection, Weight
from lightning_snapshot.ema.swap import Which
from lightning_snapshot.training.parts import Part
from lightning_snapshot.training.strategies import Layout


class Kept(NamedTuple):
    """A stored tensor: whole, or this rank's share of it as `part` describes."""

    values: Tensor
    part: Part | None = None

    def whole(self) -> Tensor:
        """The whole tensor. Collective if it is sharded."""
        return self.part.gather(self.values) if self.part else self.values


class WeightSet(dict[str, Kept]):
    """Stored weights by name. Tied names share one value."""

    @classmethod
    def of(cls, parts: Iterable[tuple[Weight, Tensor]], *, apart: bool = True) -> WeightSet:
        """From this rank's parts of weights. With `apart`, on the host and in memory that is not the model's."""
        result = cls()
        for weight, values in parts:
            part = None if type(weight.part) is Part else weight.part.without_values()
            stored = values.to("cpu", copy=values is weight.part.live) if apart else values
            result.update(dict.fromkeys(weight.names, Kept(stored, part)))
        return result

    @classmethod
    def of_live(cls, weights: Iterable[Weight]) -> WeightSet:
        """A copy of weights as they are now."""
        return cls.of((weight, weight.part.live) for weight in weights)

    @classmethod
    def of_whole(cls, tensors: Mapping[str, Tensor]) -> WeightSet:
        """From whole tensors."""
        return cls({name: Kept(tensor) for name, tensor in tensors.items()})

    def weights_in(self, layout: Layout) -> list[Weight]:
        """The model's weights that have a value here."""
        return [weight for weight in Census(layout, Selection()).weights if weight.names[0] in self]

    def values_for(self, weight: Weight) -> Tensor | None:
        """The values for this rank's part of `weight`, if there are any of its shape."""
        kept = self.get(weight.names[0])
        if kept is None or (kept.part or kept.values).shape != weight.part.shape:
            return None
        if type(kept.part) is type(weight.part) and kept.values.shape == weight.part.live.shape:
            return kept.values
        return weight.part.cut(kept.whole())

    def matches(self, weight: Weight) -> bool:
        """Whether `weight` holds the values stored for it."""
        values = self.values_for(weight)
        return values is not None and same(weight.part.live, values)

    def write_to(self, layout: Layout) -> None:
        """Overwrite the model's weights."""
        for weight in self.weights_in(layout):
            values = self.values_for(weight)
            # A constant buffer may be an expanded view, which cannot be written.
            if values is not None and not (weight.is_buffer and same(weight.part.live, values)):
                with torch.inference_mode():
                    weight.part.live.copy_(values)
                    weight.part.spread()
        torch.clear_autocast_cache()


class Resting:
    """Both sets of weights, apart from the model, so that nothing done to the model can lose either.

    Attributes:
        holds: The set that was last put into the model.
    """

    def __init__(self, ema: WeightSet, raw: WeightSet, holds: Which) -> None:
        self.sets: dict[Which, WeightSet] = {"ema": ema, "raw": raw}
        self.holds = holds

    def found_in(self, layout: Layout) -> Which | None:
        """Which set the model holds, or ``None`` if the user has given it other parameters.

        Buffers do not count: one forward in training mode would change them.
        """
        parameters = [weight for weight in self.sets["ema"].weights_in(layout) if not weight.is_buffer]
        for which in sorted(self.sets, key=lambda which: which != self.holds):
            matches = [self.sets[which].matches(weight) for weight in parameters]
            if layout.all_agree(bool(matches) and all(matches)):
                return which
        return None

    def accept_changed_buffers(self, layout: Layout, found: Which) -> None:
        """Let stand, in both sets, the buffers that differ from the set `found` in the model."""
        buffers = [weight for weight in self.sets["ema"].weights_in(layout) if weight.is_buffer]
        changed = WeightSet.of_live(weight for weight in buffers if not self.sets[found].matches(weight))
        for weights in self.sets.values():
            weights.update(changed)

    def put(self, layout: Layout, which: Which) -> None:
        """Overwrite the model's weights with the set `which`."""
        self.sets[which].write_to(layout)
        self.holds = which

    def hold(self, layout: Layout, which: Which) -> Undo:
        """`put`, and return a function that brings back whatever the model held."""
        held, before = WeightSet.of_live(self.sets[which].weights_in(layout)), self.holds
        self.put(layout, which)

        def undo() -> None:
            held.write_to(layout)
            self.holds = before

        return undo
