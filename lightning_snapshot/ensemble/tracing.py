"""A call of the ensemble while torch.compile or torch.export records it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_snapshot.base import private
from lightning_snapshot.base.replica import Layers
from lightning_snapshot.base.structure import children, map_leaves, map_tensors, tensors_in
from lightning_snapshot.ensemble.calls import Calls
from lightning_snapshot.ensemble.entries import StateEntry
from lightning_snapshot.ensemble.inputs import Inputs
from lightning_snapshot.ensemble.runner import Runner

_PLAIN = (Tensor, type(None), bool, int, float, str)


def _run_once[F](function: F) -> F:
    """Have torch.compile run `function` as plain Python with real tensors, and take its result for a constant."""
    return torch.compiler.assume_constant_result(function)  # type: ignore[no-any-return]


class Tracing:
    """Runs a call inside a graph only if the members need no checks between calls, which a graph cannot make.

    Args:
        runner: The ensemble's runner.
        calls: The ensemble's averaged calls.
        output: Computes the ensemble's output from the inputs, the calls, and the caller's modules.
        with_a_caller: Whether any code runs around the targets.
    """

    def __init__(
        self, runner: Runner, calls: Calls, output: Callable[[Inputs, Calls, Layers], Any], *, with_a_caller: bool
    ) -> None:
        self._runner, self._calls, self._output, self._with_a_caller = runner, calls, output, with_a_caller

    def compiled(self, inputs: Inputs) -> Any:
        """The output inside torch.compile, which is computed outside the graph if `forward` writes to the model."""
        args, kwargs = inputs
        if self._needs_a_trial() and _is_plain((args, kwargs)):
            self._try(map_tensors(lambda _: ..., (args, kwargs)), *tensors_in((args, kwargs)).values())
        if self._is_exact() and self._settings.holds():
            calls, caller = self._runner.for_graphs  # type: ignore[misc]
            return self._output(inputs, calls, caller)
        return torch.compiler.disable(self._directly)(inputs)

    def exported(self, inputs: Inputs, sources: Sequence[Mapping[StateEntry, Tensor]]) -> Any:
        """The output from replicas of the members that read `sources`, which torch.export has made placeholders."""
        group, shared = self._calls.group, list[Tensor]()
        if len(self._calls.targets) > 1 and (self._calls.passes_features or not group.audited):
            raise RuntimeError(
                "An export cannot keep each member's features on their way from one target to the next. Set `target` "
                "to their common parent. If no features pass between them, call the ensemble once before exporting."
            )
        with private.unobserved():
            self._runner.catch_up()
        calls, caller = self._plain(sources, shared)
        versions = list(map(private.version, shared))
        output = self._output(inputs, calls, caller)
        if list(map(private.version, shared)) != versions:
            raise RuntimeError("`forward` writes to a tensor of the model. Call the ensemble once before exporting it.")
        return output

    def _plain(self, sources: Sequence[Mapping[StateEntry, Tensor]], shared: list[Tensor]) -> tuple[Calls, Layers]:
        """Replicas of the members and the caller with plain tensors, since torch's compilers do not take aliases."""
        group = self._calls.group
        members = [each.plain(own, group.written, shared) for each, own in zip(group.members, sources, strict=True)]
        calls = self._calls.with_group(group.with_members(members))
        replica, caller = self._runner.replica_caller(calls) if self._with_a_caller else (None, None)
        calls.group.begin(caller, replica.baseline if replica else None)
        return calls, replica.layers if replica else {}

    def _directly(self, inputs: Inputs) -> Any:
        return self._runner.direct(partial(self._output, inputs, self._calls), with_a_caller=self._with_a_caller)

    @_run_once
    def _needs_a_trial(self) -> bool:
        return not self._calls.group.audited

    @_run_once
    def _try(self, structure: Any, *tensors: Tensor) -> bool:
        values = iter(tensors)
        with torch.no_grad():
            self._directly(Inputs(*map_leaves(lambda leaf: next(values) if leaf is ... else leaf, structure)))
        return True

    @_run_once
    def _is_exact(self) -> bool:
        runner, group = self._runner, self._calls.group
        if (
            runner.is_applied
            or not group.audited
            or group.written
            or group.offload_device
            or len(self._calls.targets) > 1
        ):
            return False
        runner.catch_up()
        self._settings = runner.settings.plain_state()
        runner.for_graphs = runner.for_graphs or self._plain([member.sources for member in group.members], [])
        return not (self._with_a_caller and runner.may_write)


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(_is_plain(item) for item in (children(value) or {}).values())
    return type(value) in _PLAIN
