"""The student's training step, with the ensemble run beside each call of a target."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import NotCopied
from lightning_snapshot.base.intercept import intercept
from lightning_snapshot.base.names import listed
from lightning_snapshot.distillation import graph
from lightning_snapshot.distillation.attributes import StepAttributes
from lightning_snapshot.distillation.inputs import TeacherInputs
from lightning_snapshot.distillation.padding import MaskFunction, Padding
from lightning_snapshot.distillation.terms import Term, terms_of
from lightning_snapshot.ensemble.core import Ensemble
from lightning_snapshot.ensemble.inputs import Inputs

_CHECKED_STEPS = 3  # Looking for a negative variance waits for the device. In a later step, one gives a NaN loss.


class Settings(NamedTuple):
    """The callback's arguments, as they are at this step."""

    weight: float
    temperature: float
    mask: MaskFunction | None


class _Call(NamedTuple):
    target: str
    inputs: Inputs
    terms: list[Term]


class DistillingStep(NotCopied):
    """Called in place of the student's `training_step`.

    Args:
        student: The module that is trained.
        targets: Its submodules, by the names of the ensemble's targets.
        ensemble: The ensemble.
        settings: Gives the user's arguments, which a schedule may change.

    Attributes:
        divergence: The divergence at the last step.
    """

    def __init__(
        self,
        student: LightningModule,
        targets: Mapping[str, nn.Module],
        ensemble: Ensemble,
        settings: Callable[[], Settings],
    ) -> None:
        self._student, self._targets, self._ensemble, self._settings = student, targets, ensemble, settings
        self._padding = {name: Padding(target, settings().mask) for name, target in targets.items()}
        self._attributes = {
            name: StepAttributes(student, each, ensemble.targets[name]) for name, each in targets.items()
        }
        self._inputs, self._is_in_a_call, self._steps = TeacherInputs(), False, 0
        self._calls: list[_Call] = []
        self._batch: Any = None
        self.divergence: Tensor | None = None

    def __call__(self, training_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.finish_checks()
        self._batch = args[0] if args else None
        try:
            with ExitStack() as patches:
                for name, target in self._targets.items():
                    call = private.COMPILED_CALL if vars(target).get(private.COMPILED_CALL) else private.CALL
                    for method in ("forward", call):
                        patches.callback(intercept(target, method, partial(self._call, name)))
                output = training_step(*args, **kwargs)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if not isinstance(loss, Tensor):  # The step is skipped, or Lightning has an error for it.
                return output
            return {**output, "loss": self._loss(loss)} if isinstance(output, Mapping) else self._loss(loss)
        finally:
            self._calls, self._batch, self._steps = [], None, self._steps + 1
            self._inputs.end_step()

    def finish_checks(self) -> None:
        """Raise if the last step gave the ensemble state that the student had changed."""
        self._inputs.finish_checks()

    def _call(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_a_call or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        inputs, self._is_in_a_call = Inputs(args, kwargs), True
        try:
            taught = self._ask_ensemble(name, inputs)  # First, since the student may change its inputs in place.
            output = call(*args, **kwargs)
        finally:
            self._is_in_a_call = False
        self._note(name, inputs, output, taught)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _ask_ensemble(self, name: str, inputs: Inputs) -> Any:
        dtype, default = self._ensemble.device_and_dtype[1], torch.get_default_dtype()
        own_dtype: Any = self._student.dtype
        inputs, attributes = self._inputs.of(inputs, self._attributes[name], self._batch, name, (own_dtype, dtype))
        merger = self._ensemble.merger.for_teaching(checks_values=self._steps < _CHECKED_STEPS)
        torch.set_default_dtype(dtype if default == own_dtype != dtype else default)  # A "true" precision sets it.
        try:
            with torch.no_grad():
                return self._ensemble.target_output(name, inputs, attributes, merger)
        finally:
            torch.set_default_dtype(default)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note(self, name: str, inputs: Inputs, output: Any, taught: Any) -> None:
        self._inputs.note(output, taught)
        terms = terms_of(output, taught, self._ensemble.merger, self._settings().temperature)
        self._calls.append(_Call(name, inputs, list(terms)))

    def _loss(self, own: Tensor) -> Tensor:
        divergence, weight = self._divergence(own), self._settings().weight
        self.divergence = divergence.detach()
        if weight == 1:
            return divergence + graph.ignored(own)
        return weight * divergence + (1 - weight) * own

    def _divergence(self, own: Tensor) -> Tensor:
        """For each output, the mean over all samples and positions of all its calls. Those means are added."""
        outputs = {edge for call in self._calls for term in call.terms for edge in term.edges}
        wanted = {edge for call in self._calls for term in call.terms if term.is_wanted for edge in term.edges}
        wanted -= self._inputs.passed_on
        if wanted != outputs:  # Another output is a prediction too if the module's own loss reads it.
            wanted.update(outputs.intersection(graph.upstream([own], outputs)))
        sums: dict[tuple[str, int], tuple[Tensor, Tensor | int]] = {}
        for call in self._calls:
            for index, term in enumerate(call.terms):
                if not wanted.isdisjoint(term.edges):
                    values = term.values()
                    mask = self._padding[call.target].counted(
                        values,
                        over_classes=term.over_classes,
                        batch=self._batch,
                        inputs=call.inputs,
                        loss=own,
                        outputs=outputs,
                    )
                    total = (values if mask is None else values.where(mask, 0)).sum()
                    count = values.numel() if mask is None else mask.expand_as(values).sum()
                    before = sums.get((call.target, index))
                    sums[call.target, index] = (before[0] + total, before[1] + count) if before else (total, count)
        if not sums:
            names = listed(repr(name) if name else "the module's `forward`" for name in self._targets)
            raise RuntimeError(
                f"`training_step` got no prediction with a gradient from {names}, so there is nothing to distil. "
                "Build the ensemble with `target` set to the submodule whose predictions the step uses."
            )
        first, *rest = (total / _at_least_one(count) for total, count in sums.values())
        return sum(rest, first)


def _at_least_one(count: Tensor | int) -> Tensor | int:
    return count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
