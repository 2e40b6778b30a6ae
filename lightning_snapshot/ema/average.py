"""One average of one model, during training and between runs. This does not depend on a Trainer."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from lightning_snapshot.base.copier import NotCopied
from lightning_snapshot.base.names import cleaned
from lightning_snapshot.base.structure import map_tensors
from lightning_snapshot.base.tensors import is_float_or_complex
from lightning_snapshot.ema.counters import Counters, UpdateRule
from lightning_snapshot.ema.given import paired_by_name, refuse_foreign_shadow
from lightning_snapshot.ema.guards import OptimizerModes, restoring_buffers, without_gradients_to
from lightning_snapshot.ema.shadow import Shadow
from lightning_snapshot.ema.switch import OTHER, RAW, Held, Switch
from lightning_snapshot.ema.teacher import Teacher
from lightning_snapshot.ema.weights import WeightSet
from lightning_snapshot.training.strategies import RankLayout

type Which = Literal["ema", "raw"]


class Average(NotCopied):
    """A shadow, the switch that puts it into the model, and the teacher that reads it.

    Attributes:
        use: The set that is scored and shipped.
        key: Its name in checkpoints.
        is_set_by_user: Whether the user gave the shadow's values. If so, new weights in the model do not restart it.
        given: The state dict that `set_average` was given, kept until there is a model to match it to.
        remainder: In a process that has no model, the model's state dict with ``None`` for each averaged tensor.
        optimizer_modes: During an evaluation of the average, the optimizers' flags from before it began.
        is_saving: Whether a Trainer is writing a checkpoint.
    """

    def __init__(self, shadow: Shadow, use: Which = "raw", key: str = "") -> None:
        self.shadow, self.use, self.key, self.switch = shadow, use, key, Switch()
        self.is_set_by_user = self.is_saving = False
        self.given: dict[str, Any] | None = None
        self.remainder: dict[str, Any] | None = None
        self.optimizer_modes: OptimizerModes | None = None
        self._teacher: Teacher | None = None

    @property
    def model(self) -> nn.Module | None:
        """The model, or ``None`` until one is attached."""
        return self.switch.model

    def target(self, which: Which) -> Held:
        """The set to put into the model. Before the first update, the average is the raw weights."""
        return self.shadow if which == "ema" and self.shadow.counters.updates else RAW

    # Finding the model

    def attach(self, model: nn.Module, strategy: Any = None) -> None:
        """Make `model` the one whose weights are averaged."""
        if model is not self.model:
            self.switch = Switch(model, strategy, self.switch.raw, self.switch.holds)
        self.switch.strategy = strategy or self.switch.strategy

    def attach_if_it_fits(self, model: nn.Module | None, strategy: Any = None) -> None:
        """`attach`, unless the shadow belongs to another model or has none of this model's names."""
        if model is None or model is self.model or (self.model is not None and self.shadow.values):
            return
        index = Switch(model, strategy).index()
        if self.given or not self.shadow.values or not self.shadow.values.keys().isdisjoint(index.by_name):
            self.attach(model, strategy)
            self.switch.raw, self.shadow.values = self.switch.raw.linked(index), self.shadow.values.linked(index)

    def pair_with_model(self) -> None:
        """Match a shadow that the user gave to the model's names, and find out which set the model holds.

        If the model holds neither the raw weights nor the average, its weights become the raw ones.
        """
        if self.model is not None and self.given is not None and next(self.model.parameters(), None) is not None:
            values = paired_by_name(self.given, RankLayout(self.model, self.switch.strategy), self.shadow.selection)
            self.shadow.load(self.shadow.counters, values)
            self.given = None
        if self.model is not None and self.is_set_by_user:
            found = self.switch.detect_held(self.shadow)
            if found is OTHER:
                self.switch = Switch(self.model, self.switch.strategy)
            else:
                self.switch.holds = found

    def continue_from(self, other: Average) -> None:
        """Take the state of another average, whose run has ended."""
        self.shadow.load(other.shadow.counters, other.shadow.values, other.shadow.refreshed)
        holds = self.shadow if other.switch.holds is other.shadow else other.switch.holds
        self.switch = Switch(other.model, other.switch.strategy, other.switch.raw, holds)
        self.is_set_by_user, self.given = other.is_set_by_user, other.given
        self._teacher, other._teacher = other._teacher, None

    def set(self, state: Mapping[str, Any], counters: Counters) -> None:
        """Start from an average that was made elsewhere."""
        given = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), dict(state))
        if self.model is None or next(self.model.parameters(), None) is None:
            self.given, self.remainder = given, {key: None if is_float_or_complex(v) else v for key, v in given.items()}
            values = WeightSet.of_whole({name: v for name, v in cleaned(given).items() if is_float_or_complex(v)})
        else:
            values = paired_by_name(given, RankLayout(self.model, self.switch.strategy), self.shadow.selection)
            if self.switch.detect_held() is not self.switch.holds:
                self.switch = Switch(self.model, self.switch.strategy)
        self.shadow.load(counters, values)
        self.is_set_by_user = not self.switch.is_training
        if self.model is not None:
            self.switch.reload(self.shadow)
        if self.switch.is_training:
            self.start()
        self.update_teacher()

    # Training

    def detect_held(self) -> Held:
        """Which set the model holds. With ``use="raw"``, a model that holds the average counts as `OTHER`."""
        return self.switch.detect_held(self.shadow) if self.use == "ema" else self.switch.detect_held()

    def return_to_raw(self) -> bool:
        """Between runs, put the raw weights back to train on. Returns False if the user has loaded others."""
        self.pair_with_model()
        switch, found = self.switch, self.detect_held()
        if isinstance(found, Shadow) and not switch.is_training:
            index = switch.index()
            buffers = [weight for weight in index.weights if weight.is_buffer]
            changed = WeightSet.copied_from(switch.raw.overlaid(found.shipped(index)).differing(buffers))
            switch.raw, switch.holds = switch.raw.overlaid(changed), found
            found.overwrite(changed)
            switch.put(RAW)
        elif found is RAW:
            switch.holds = RAW
        return found is not OTHER

    def begin_training(self) -> None:
        """Put the raw weights into the model, and use the one switch that all the run's averages share."""
        assert self.model is not None
        if not self.switch.is_training and not self.return_to_raw():
            rank_zero_info("The model has been given other weights. They are kept, and the average restarts from them.")
            self.shadow.load(Counters(), WeightSet())
        if self.is_set_by_user:
            index = self.switch.index()
            refuse_foreign_shadow(self.shadow.values.following(index), index)
        self.switch, self.is_set_by_user = Switch.for_training(self.model, self.switch.strategy), False

    def start(self) -> None:
        """Start updating the shadow after each step."""
        assert self.model is not None
        self.shadow.follow(RankLayout(self.model, self.switch.strategy, shard=self.shadow.shard))
        self.update_teacher()

    @contextmanager
    def restarting(self) -> Iterator[None]:
        """A block in which the raw weights are replaced. An average that had started restarts from the new ones."""
        had_started = self.shadow.is_following
        self.shadow.forget()
        yield
        if had_started:
            self.start()

    def before_step(self) -> None:
        """Check that the model holds the raw weights, and start a shadow for each weight that has begun to train."""
        if self.switch.holds is not RAW:
            raise RuntimeError(
                "An optimizer stepped while the model held its average. Step outside `averaged_weights()`."
            )
        self.shadow.start_new_weights()

    def take_step(self, rule: UpdateRule) -> None:
        """Count the step that the optimizer has taken, and update if that is due."""
        if self.shadow.take_step(rule) and self._teacher:
            self._teacher.follow(self.shadow)

    def repair(self) -> None:
        """Replace the shadow's values that are not finite by the raw weights'."""
        self.shadow.confirm_last_step()  # This waits for the device anyway.
        if self.model is not None and self.shadow.values:
            self.shadow.repair(self.switch.index(), self.switch.displaced_raw())

    # Reading

    @contextmanager
    def chosen(self, which: Which, *, in_a_step: bool) -> Iterator[None]:
        """A block in which the model holds the set `which`, even for a Trainer that scores or saves it."""
        self.pair_with_model()
        switch, layout = self.switch, self.switch.index().layout
        if in_a_step and which == "ema" and layout.has_flat_parameters:
            raise RuntimeError("FSDP1 cannot change its weights inside a training step. Shard with `fully_shard`.")
        with ExitStack() as stack:
            if which == "ema" and in_a_step:
                stack.enter_context(restoring_buffers(layout.model))
            elif which == "ema":
                self.repair()  # It waits for the device, which a step must not.
            stack.enter_context(switch.holding(self.shadow if which == "ema" else RAW, is_user_block=True))
            if which == "ema" and switch.is_training and torch.is_grad_enabled():
                stack.enter_context(without_gradients_to(layout.model))
            yield

    def teacher(self) -> nn.Module:
        """The replica that `.module` returns, brought up to date."""
        if self._teacher is None or self._teacher.model is not self.model:
            self.pair_with_model()
            self.repair()
            self._teacher = Teacher(self._unsharded_model(), self.shadow)
        elif self._teacher.is_outdated():
            self.update_teacher()
        elif not (self.shadow.is_following and self.shadow.counters.updates):  # Otherwise the last step has done it.
            self._teacher.follow(self.shadow)
        return self._teacher.module

    def update_teacher(self) -> None:
        """Bring the teacher, if there is one, up to date with the shadow and with every attribute of the model."""
        if self._teacher and self._teacher.model is self.model:
            self._unsharded_model()
            self._teacher.follow(self.shadow, thoroughly=True)

    def _unsharded_model(self) -> nn.Module:
        index = self.switch.index()
        if RankLayout(index.layout.model, self.switch.strategy, shard=self.shadow.shard).is_sharded:
            raise RuntimeError(
                "`.module` needs the whole average on each rank, which FSDP and `shard=True` do not keep. "
                "Use DDP with `shard=False`, or call the model inside `averaged_weights()`."
            )
        self.shadow.shipped(index)
        return index.layout.model


def end_training(averages: list[Average], *, has_failed: bool) -> None:
    """Move both sets of each average to the host, and leave the scored set in the model.

    After a failure the raw weights stay in the model, and nothing here waits for another rank.
    """
    for average in averages:
        average.shadow.has_step = False
        if not has_failed:
            average.shadow.adopt_rank_zero_buffers()
        average.repair()
        average.shadow.stop()
    for average in averages:
        average.switch.end_training([other.shadow for other in averages])
    if has_failed:
        return
    for average in averages:
        average.pair_with_model()
        if (target := average.target(average.use)) is not RAW and average.switch.detect_held() is RAW:
            average.switch.holds = RAW
            average.switch.put(target)
        average.update_teacher()
