"""Values for a model's weights, stored apart from it."""

from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_snapshot.base.atomic import Calls
from lightning_snapshot.base.tensors import can_be_written, compact, identity
from lightning_snapshot.ema import kernels
from lightning_snapshot.ema.index import PRUNED, TensorIndex, Weight
from lightning_snapshot.ema.kernels import Pair
from lightning_snapshot.training.parts import Part, PartValues
from lightning_snapshot.training.sharded_saves import is_saving_in_parts


class Stored(NamedTuple):
    """The values for one weight.

    Attributes:
        values: The whole tensor, or this rank's part of it.
        part: Which part that is, or ``None`` for the whole tensor.
        parameter: The model's parameter, so that these values can be found again if it is renamed.
    """

    values: Tensor
    part: Part | None = None
    parameter: Tensor | None = None

    @classmethod
    def of(cls, weight: Weight, values: Tensor) -> Stored:
        """Values for this rank's part of `weight`."""
        return cls(values, weight.part.spec, None if weight.is_buffer else weight.tensor)

    def whole(self) -> Tensor:
        """The whole tensor. Every rank must call this if it is sharded."""
        return self.part.gather(self.values) if self.part else self.values

    def fits(self, weight: Weight) -> bool:
        """Whether the whole tensors have the same shape."""
        return (self.part or self.values).shape == weight.part.shape

    def for_part(self, weight: Weight) -> Tensor:
        """The values for this rank's part of `weight`. Collective if they are stored in other parts."""
        if type(self.part) is type(weight.part) and self.values.shape == weight.part.live.shape:
            return self.values
        return weight.part.cut(self.whole())

    def own_part(self, weight: Weight) -> Tensor:
        """`for_part` on the host, in memory that holds nothing else."""
        return compact(self.for_part(weight).cpu())

    def pair(self, weight: Weight, live: Tensor | None = None) -> Pair:
        """The stored and the live values of the elements that this rank has of both. `live` replaces the model's."""
        live = weight.part.live if live is None else live
        if self.part and not weight.part.spec:
            return Pair(self.values, self.part.cut(live))
        return Pair(self.for_part(weight), live)


class WeightSet(dict[str, Stored]):
    """Stored values by name. Tied names share one entry. Each change makes a new set."""

    @classmethod
    def of(cls, entries: Iterable[tuple[Weight, Tensor]]) -> WeightSet:
        """A set with these values for this rank's parts of these weights."""
        stored = [(weight, Stored.of(weight, values)) for weight, values in entries]
        return cls({name: entry for weight, entry in stored for name in weight.names})

    @classmethod
    def copied_from(cls, weights: Iterable[Weight], device: str | None = "cpu") -> WeightSet:
        """A copy of weights as they are now."""
        return cls.of((weight, weight.part.live.to(device, copy=True)) for weight in weights)

    @classmethod
    def of_whole(cls, tensors: Mapping[str, Tensor | PartValues]) -> WeightSet:
        """A set of whole tensors by name, or of this rank's parts from a sharded checkpoint."""
        ties: dict[Hashable, Stored] = {}
        return cls(
            {
                name: ties.setdefault(id(each), Stored(each.values, each.part))
                if isinstance(each, PartValues)
                else ties.setdefault(identity(each), Stored(each))
                for name, each in tensors.items()
            }
        )

    def overlaid(self, other: WeightSet) -> WeightSet:
        """This set, with the entries of `other` in place of its own."""
        return WeightSet(self | other) if other else self

    def only(self, weights: Iterable[Weight]) -> WeightSet:
        """The entries for these weights."""
        return WeightSet({name: self[name] for weight in weights for name in weight.names if name in self})

    def on_host(self) -> WeightSet:
        """The same values in host memory."""
        moved = {key: stored._replace(values=stored.values.cpu()) for key, stored in self._distinct().items()}
        return WeightSet({name: moved[id(stored)] for name, stored in self.items()})

    def whole(self, *, copied: bool = False, needed: bool = True) -> dict[str, Tensor]:
        """Whole tensors, gathered to the host one at a time. A rank where they are not `needed` only takes part."""
        tensors = {}
        for key, stored in self._distinct().items():
            whole = stored.whole()
            if needed:
                tensors[key] = compact(whole.to("cpu", copy=copied) if stored.part or copied else whole)
        return {name: tensors[id(stored)] for name, stored in self.items()} if needed else {}

    def to_save(self, *, needed: bool = True) -> dict[str, Any]:
        """The tensors for a checkpoint: as from `whole`, but a sharded checkpoint gets `PartValues` ungathered."""
        if not is_saving_in_parts():
            return self.whole(needed=needed)
        distinct = self._distinct().items()
        saved = {
            key: PartValues(each.values, each.part) if each.part else compact(each.values) for key, each in distinct
        }
        return {name: saved[id(stored)] for name, stored in self.items()}

    def following(self, index: TensorIndex) -> WeightSet:
        """This set under the names that its parameters have now, pruned where pruning has been made permanent."""
        if self.keys() <= index.by_name.keys():
            return self
        weights, result = {id(weight.tensor): weight for weight in index.weights}, WeightSet(self)
        for name, stored in self.items():
            weight = None if name in index.by_name else weights.get(id(stored.parameter))
            # A parametrization that is removed leaves its result in the parameter that held its input.
            if (
                weight
                and stored.fits(weight)
                and name.count("parametrizations.") <= weight.name.count("parametrizations.")
            ):
                if name.removesuffix(PRUNED) in weight.names:
                    values, live = stored.pair(weight)
                    stored = Stored(pruned_like(values, live), stored.part or weight.part.spec, weight.tensor)
                del result[name]
                result.update(dict.fromkeys(weight.names, stored))
        return self if result.keys() == self.keys() else result

    def linked(self, index: TensorIndex) -> WeightSet:
        """This set, tied as the model's weights are, and with each entry's `parameter` set."""
        result = WeightSet(self)
        for weight in index.weights:
            if stored := next(filter(None, map(self.get, weight.names)), None):
                stored = stored._replace(parameter=None if weight.is_buffer else weight.tensor)
                result.update(dict.fromkeys(weight.names, stored))
        return result

    def matched(self, weights: Iterable[Weight]) -> list[tuple[Weight, Stored]]:
        """Those of `weights` that have an entry of their shape, each with its entry."""
        return [(weight, stored) for weight in weights if (stored := self.get(weight.name)) and stored.fits(weight)]

    def differing(self, weights: Iterable[Weight], rounding: torch.dtype | None = None) -> list[Weight]:
        """Those of `weights` that have an entry, and on this rank hold other values."""
        weights = [weight for weight in weights if weight.name in self]
        matched = self.matched(weights)
        findings = kernels.differ((stored.pair(weight) for weight, stored in matched), rounding)
        equal = {weight for (weight, _), differs in zip(matched, findings, strict=True) if not differs}
        return [weight for weight in weights if weight not in equal]

    def write_calls(self, index: TensorIndex) -> Calls:
        """The calls that copy these values into the model. Every rank must make them if the set is sharded."""
        pairs: list[Pair] = []
        gathering: Calls = []
        for weight, stored in self.matched(index.weights):
            if stored.part and not weight.part.spec:
                gathering.append(partial(_gather_into, weight.part.live, stored))
            elif not weight.is_buffer or can_be_written(weight.part.live):
                pairs.append(stored.pair(weight))
        return [*kernels.copy_calls(pairs, to_live=True), *gathering, torch.clear_autocast_cache]

    def _distinct(self) -> dict[int, Stored]:
        return {id(stored): stored for stored in self.values()}


def _gather_into(live: Tensor, stored: Stored) -> None:
    live.copy_(stored.whole())


def pruned_like(values: Tensor, pruned: Tensor) -> Tensor:
    """`values` with zeros wherever `pruned` has them. Once pruning is permanent, those are the only record of it."""
    return values.masked_fill(pruned.to(values.device) == 0, 0)
