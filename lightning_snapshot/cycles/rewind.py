"""Moving the weights back toward their starting values between cycles."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_snapshot.base.atomic import assignment, atomically
from lightning_snapshot.base.names import clean
from lightning_snapshot.cycles.position import Position
from lightning_snapshot.ema import kernels
from lightning_snapshot.ema.callback import averages_in_trainer
from lightning_snapshot.ema.index import TensorIndex, Weight
from lightning_snapshot.ema.weights import WeightSet
from lightning_snapshot.training.steps import StepWrapper, chosen_optimizers, step_after
from lightning_snapshot.training.strategies import RankLayout


class StartingWeights:
    """The state that rewinding needs, which goes into checkpoints.

    Attributes:
        values: On the host, each trained parameter as it was when the first cycle began.
        rewinds: The number of cycles that were over at the last rewind.
        toggled: The parameters that the module has unfrozen within a step of this cycle, as a GAN does.
    """

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self.values = WeightSet.of_whole(state["values"]) if state else WeightSet()
        self.rewinds: int = state["rewinds"] if state else 0
        self.toggled: set[str] = set(state["toggled"] if state else ())

    def state(self) -> dict[str, Any]:
        """This state as plain data. Every rank must call this if the weights are sharded."""
        return {"values": self.values.to_save(), "rewinds": self.rewinds, "toggled": sorted(self.toggled)}

    def __reduce__(self) -> tuple[Any, ...]:
        return StartingWeights, (self.state(),)


class Rewinder:
    """Notes each parameter's value before it is first trained, and rewinds as each later cycle begins.

    A frozen parameter does not change, so its starting value is taken only when it is unfrozen.
    """

    def __init__(
        self,
        trainer: Trainer,
        callback: object,
        starts: StartingWeights,
        position: Position,
        share: float,
        optimizer_idx: int | None,
    ) -> None:
        self._trainer, self._starts, self._position, self._share = trainer, starts, position, share
        self._optimizer_idx = optimizer_idx
        self._wrapper = StepWrapper(trainer, callback, self._around_step)
        self._noted: dict[Tensor, torch.Size] = {}
        self._frozen: list[Tensor] = []

    def start_batch(self) -> None:
        """Rewind if a cycle has ended. By now its validation and its checkpoint are done."""
        if self._position.step >= self._position.cycles.start:
            self._wrapper.refresh()
            self._note_new_parameters()
            if self._starts.rewinds < self._position.finished:
                self._rewind()
            self._frozen = [parameter for parameter in self._parameters() if not parameter.requires_grad]

    def stop(self) -> None:
        """Stop intercepting the optimizers' steps."""
        self._wrapper.stop()

    def _around_step(self, _: Optimizer, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return step_after(self._before_update, step, *args, **kwargs)

    def _before_update(self) -> None:
        self._note_new_parameters()
        if toggled := [parameter for parameter in self._frozen if _trains(parameter)]:
            names = {id(each): clean(name) for name, each in self._trainer.lightning_module.named_parameters()}
            self._starts.toggled |= {names[id(parameter)] for parameter in toggled}

    def _parameters(self) -> Iterator[Tensor]:
        for optimizer in chosen_optimizers(self._trainer, self._optimizer_idx):
            for group in optimizer.param_groups:
                yield from group["params"]

    def _note_new_parameters(self) -> None:
        noted = self._noted
        if new := [each for each in self._parameters() if _trains(each) and noted.get(each) != each.shape]:
            index = self._index()
            weights, values = self._weights_of(new, index), self._starts.values.following(index)
            known = dict(values.matched(weights))
            # A checkpoint may have brought whole tensors, of which this rank keeps only its part.
            kept = WeightSet.of((weight, stored.own_part(weight)) for weight, stored in known.items())
            first = WeightSet.copied_from(weight for weight in weights if weight not in known)
            self._starts.values = values.overlaid(kept).overlaid(first)
            noted.update((parameter, parameter.shape) for parameter in new)

    def _index(self) -> TensorIndex:
        return TensorIndex(RankLayout(self._trainer.lightning_module, self._trainer.strategy))

    def _weights_of(self, parameters: list[Tensor], index: TensorIndex) -> list[Weight]:
        named = index.layout.model.named_parameters(remove_duplicate=False)
        weights = {id(each): index.by_name[clean(name)] for name, each in named if clean(name) in index.by_name}
        if any(id(parameter) not in weights for parameter in parameters):
            raise RuntimeError(
                "The optimizer trains a tensor that is not one of the module's parameters, so `rewind` cannot reach "
                "it. Register it on the module, or use `rewind=0`."
            )
        return list(dict.fromkeys(weights[id(parameter)] for parameter in parameters))

    def _rewind(self) -> None:
        """Move the trained parameters toward their starting values. A frozen one stays, as it could not recover."""
        starts, index = self._starts, self._index()
        trained = set(self._weights_of(list(filter(_trains, self._parameters())), index))
        weights = [each for each in index.weights if each in trained or not starts.toggled.isdisjoint(each.names)]
        pairs = [stored.pair(weight) for weight, stored in starts.values.following(index).matched(weights)]
        moves = [kernels.Pair(live, start) for start, live in pairs]  # Here it is the model's tensor that moves.
        masks = set(map(id, kernels.maybe_not_finite([start for start, _ in pairs])))
        with ExitStack() as stack:
            for average in averages_in_trainer(self._trainer):
                stack.enter_context(average.restarting())
            done = assignment(starts, rewinds=self._position.finished, toggled=set())
            atomically([*kernels.Lerp(moves, packing=False).calls(self._share), done])
            for move in (move for move in moves if id(move.live) in masks):
                kernels.repair(move)


def _trains(parameter: Tensor) -> bool:
    return parameter.requires_grad and not is_lazy(parameter)
