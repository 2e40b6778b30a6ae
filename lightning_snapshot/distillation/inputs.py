"""Turning the arguments of the student's call into the ensemble's."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_snapshot.base.structure import map_tensors, tensors_in
from lightning_snapshot.base.tensors import identity, is_fractional
from lightning_snapshot.distillation.graph import Edge, depends_on_a_parameter, edge_of
from lightning_snapshot.ensemble.carried import as_mean
from lightning_snapshot.ensemble.inputs import Inputs
from lightning_snapshot.ensemble.outputs import find_prediction
from lightning_snapshot.ensemble.per_member import PerMember


class _State(NamedTuple):
    """One of the student's outputs, which is kept so that no other tensor takes its memory, and the ensemble's."""

    student: Tensor
    teacher: Tensor
    edge: Edge | None


class TeacherInputs:
    """The ensemble gets the student's inputs, but its own recurrent state and features in place of the student's.

    Attributes:
        passed_on: The student's outputs that have gone into a later call of this step.
    """

    def __init__(self) -> None:
        self._states: dict[Hashable, _State] = {}
        self._earlier: dict[Hashable, _State] = {}
        self._predictions: set[Edge] = set()
        self.passed_on: set[Edge | None] = set()

    def end_step(self) -> None:
        """Keep this step's state for the next, as truncated backpropagation does, and let go of its graph."""
        self._earlier = {key: state._replace(edge=None) for key, state in self._states.items()}
        self._states, self._predictions, self.passed_on = {}, set(), set()

    def note(self, student: Any, teacher: Any) -> None:
        """Remember the outputs of a call, in case that they are passed back."""
        theirs, prediction = tensors_in(teacher), find_prediction(student)
        for path, tensor in tensors_in(student).items():
            edge = edge_of(tensor) if tensor.requires_grad else None
            if isinstance(theirs.get(path), PerMember):
                self._states[identity(tensor)] = _State(tensor.detach(), theirs[path], edge)
            elif path == prediction and edge:
                self._predictions.add(edge)
            elif path in theirs and path != prediction and tensor.ndim:
                self._states[identity(tensor)] = _State(tensor.detach(), as_mean(theirs[path]), edge)

    def of(
        self, inputs: Inputs, batch: Any, target: str, dtypes: tuple[torch.dtype, torch.dtype], *, checks_values: bool
    ) -> Inputs:
        """The ensemble's arguments. `dtypes` are the student's and the ensemble's."""
        others: list[Tensor] = []

        def converted(tensor: Tensor) -> Tensor:
            key = identity(tensor) if self._states or self._earlier else None
            if state := self._states.get(key) or self._earlier.get(key):
                self.passed_on.add(state.edge)
                return state.teacher
            others.append(tensor)
            return tensor.detach().to(dtypes[1]) if tensor.dtype == dtypes[0] else tensor.detach()

        result: Inputs = map_tensors(converted, inputs)
        is_changed_state = checks_values and self._hold_changed_state(inputs, others, batch)
        if is_changed_state or depends_on_a_parameter(others, self._predictions):
            raise RuntimeError(
                f"An argument of {repr(target) if target else 'the module'} was computed by the student's own layers, "
                "so it would mean nothing to the ensemble. Set the ensemble's `target` to a module that takes the "
                "batch itself, and pass recurrent state back unchanged but for `detach()`."
            )
        return result

    def _hold_changed_state(self, inputs: Inputs, others: list[Tensor], batch: Any) -> bool:
        """Whether an argument after the first is shaped like state, and is neither the batch's nor a fresh zero."""
        shapes = {state.student.shape for state in (*self._states.values(), *self._earlier.values())}
        if not (suspects := [each for each in others if each.shape in shapes and is_fractional(each)]):
            return False
        data = [next(iter(tensors_in(inputs).values())), *tensors_in(batch).values()]
        memory = {tensor.untyped_storage().data_ptr() for tensor in data if tensor.layout == torch.strided}
        return any(each.untyped_storage().data_ptr() not in memory and bool(each.any()) for each in suspects)
