"""Turning the arguments of the student's call into the ensemble's."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_snapshot.base.async_flag import AsyncFlag
from lightning_snapshot.base.structure import map_tensors, tensors_in
from lightning_snapshot.base.tensors import identity, is_float_or_complex
from lightning_snapshot.distillation.attributes import StepAttributes
from lightning_snapshot.distillation.graph import Edge, depends_on_a_parameter, edge_of
from lightning_snapshot.ensemble.address import Address
from lightning_snapshot.ensemble.carried import as_mean
from lightning_snapshot.ensemble.inputs import Inputs
from lightning_snapshot.ensemble.outputs import find_prediction
from lightning_snapshot.ensemble.per_member import PerMember

_COMPUTED = (
    "An argument of {} was computed by the student's own layers, so it would mean nothing to the ensemble. Set the "
    "ensemble's `target` to a module that takes the batch itself, and pass recurrent state back unchanged but for "
    "`detach()`."
)
_KEPT = (
    "The `forward` of {} keeps state on the module from one call to the next, and the ensemble would start afresh at "
    "each. Set the ensemble's `target` to the submodule that takes the state as an argument, and returns it."
)


class _State(NamedTuple):
    """An output of the student, and the ensemble's. The first is kept so that no tensor reuses its address."""

    student: Tensor
    teacher: Tensor
    edge: Edge | None


class TeacherInputs:
    """Gives the ensemble the student's inputs, with the ensemble's own recurrent state and features in them.

    Attributes:
        passed_on: The student's outputs that have gone into a later call of this step.
    """

    def __init__(self) -> None:
        self._states: dict[Hashable, _State] = {}
        self._earlier: dict[Hashable, _State] = {}
        self._predictions: set[Edge] = set()
        self._unchecked: list[tuple[str, AsyncFlag]] = []
        self.passed_on: set[Edge | None] = set()

    def end_step(self) -> None:
        """Keep this step's state for the next, as truncated backpropagation does, and let go of its graph."""
        self._earlier = {key: state._replace(edge=None) for key, state in self._states.items()}
        self._states, self._predictions, self.passed_on = {}, set(), set()

    def note(self, student: Any, teacher: Any) -> None:
        """Remember the outputs of a call, in case the step passes them to a later call."""
        theirs, prediction = tensors_in(teacher), find_prediction(student)
        for path, tensor in tensors_in(student).items():
            edge = edge_of(tensor) if tensor.requires_grad else None
            is_per_member = isinstance(theirs.get(path), PerMember)
            if is_per_member or (path in theirs and path != prediction and tensor.ndim):
                state = theirs[path] if is_per_member else as_mean(theirs[path])
                self._states[identity(tensor)] = _State(tensor.detach(), state, edge)
            elif path == prediction and edge:
                self._predictions.add(edge)

    def of(
        self,
        inputs: Inputs,
        attributes: StepAttributes,
        batch: Any,
        target: str,
        dtypes: tuple[torch.dtype, torch.dtype],
    ) -> tuple[Inputs, dict[Address, Any]]:
        """The ensemble's arguments, and the attributes to set on it. `dtypes` are the student's and the ensemble's."""
        others: list[Tensor] = []

        def converted(tensor: Tensor) -> Tensor:
            key = identity(tensor) if self._states or self._earlier else None
            if state := self._states.get(key) or self._earlier.get(key):
                self.passed_on.add(state.edge)
                return state.teacher
            others.append(tensor)
            return tensor.detach().to(dtypes[1]) if tensor.dtype == dtypes[0] else tensor.detach()

        result: tuple[Inputs, dict[Address, Any]] = map_tensors(converted, (inputs, attributes.given()))
        name = repr(target) if target else "the module"
        if depends_on_a_parameter(others, self._predictions):
            raise RuntimeError(_COMPUTED.format(name))
        self._refuse_unless_zero(self._shaped_like_state(inputs, others, batch), _COMPUTED.format(name))
        self._refuse_unless_zero(attributes.state(inputs), _KEPT.format(name))
        return result

    def finish_checks(self) -> None:
        """Raise for the last step's arguments on an accelerator, whose check would have made that step wait."""
        unchecked, self._unchecked = self._unchecked, []
        for error_text, is_nonzero in unchecked:
            if is_nonzero:
                raise RuntimeError(error_text)

    def _refuse_unless_zero(self, tensors: list[Tensor], error_text: str) -> None:
        """Only its values tell a fresh zero from state that the student has computed."""
        for tensor in tensors:
            if not tensor.is_cpu:
                self._unchecked.append((error_text, AsyncFlag(tensor.any())))
            elif tensor.any():
                raise RuntimeError(error_text)

    def _shaped_like_state(self, inputs: Inputs, others: list[Tensor], batch: Any) -> list[Tensor]:
        """The arguments after the first that have the shape of some state, and are not part of the batch."""
        shapes = {state.student.shape for state in (*self._states.values(), *self._earlier.values())}
        if not (suspects := [each for each in others if each.shape in shapes and is_float_or_complex(each)]):
            return []
        data = [*list(tensors_in(inputs).values())[:1], *tensors_in(batch).values()]
        memory = {tensor.untyped_storage().data_ptr() for tensor in data if tensor.layout == torch.strided}
        return [each for each in suspects if each.untyped_storage().data_ptr() not in memory]
