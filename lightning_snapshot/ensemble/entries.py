"""A model's parameters and buffers, and matching a snapshot's keys to them."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from lightning_snapshot.base import private
from lightning_snapshot.base.names import listed, renamed_like
from lightning_snapshot.base.replica import Layers, layers_of
from lightning_snapshot.base.tensors import fingerprint, same
from lightning_snapshot.storage.sources import Loaded


def modules_but_metrics(model: nn.Module) -> dict[str, nn.Module]:
    """Each submodule once, by name, except for metrics. Those score the ensemble, and belong to no member."""
    metrics = [module for module in model.modules() if isinstance(module, Metric)]
    inside_metrics = {id(inner) for metric in metrics for inner in metric.modules()}
    return {name: module for name, module in model.named_modules() if id(module) not in inside_metrics}


@dataclass(eq=False)
class StateEntry:
    """A parameter or buffer of the model.

    Attributes:
        name: Its first name.
        slots: Each of the model's modules that holds it, with its key there. A tied weight has several.
        keys: Its keys in a snapshot; none for a buffer that is not saved.
    """

    name: str
    is_buffer: bool
    slots: list[tuple[nn.Module, str]] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)

    def holders(self, layers: Layers) -> list[tuple[dict[str, Any], str]]:
        """Each dict that holds this tensor in the model or a replica, with its key there."""
        holder_of = private.own_buffers if self.is_buffer else private.own_parameters
        return [(holder_of(layers[id(module)]), key) for module, key in self.slots]

    def read(self, layers: Layers) -> Any:
        """This entry's tensor in the model or a replica."""
        module, key = self.slots[0]
        return (private.own_buffers if self.is_buffer else private.own_parameters)(layers[id(module)]).get(key)

    def write(self, layers: Layers, tensor: Tensor) -> None:
        """Set this entry's tensor in the model or a replica."""
        for holder, key in self.holders(layers):
            holder[key] = tensor


class StateEntries:
    """All of a model's parameters and buffers.

    Args:
        model: The model.
        template: A replica of it, which has the values for what snapshots leave out.

    Attributes:
        tensors: The parameters and buffers.
        extra: The modules that define `get_extra_state`, by state dict key.
    """

    def __init__(self, model: nn.Module, template: Layers) -> None:
        self._model = model
        modules, layers = modules_but_metrics(model), layers_of(model)
        entries: dict[object, StateEntry] = {}
        for path, module in modules.items():
            for is_buffer, holder in ((False, private.own_parameters), (True, private.own_buffers)):
                for key, tensor in holder(module).items():
                    name = f"{path}.{key}" if path else key
                    if tensor is not None or is_buffer:
                        entry = entries.setdefault(name if tensor is None else id(tensor), StateEntry(name, is_buffer))
                        entry.slots.append((module, key))
        self.tensors = list(entries.values())
        self._own: dict[StateEntry, Tensor | None] = {entry: entry.read(template) for entry in self.tensors}
        self._frozen = {entry for entry in self.tensors if not getattr(entry.read(layers), "requires_grad", False)}
        self.extra: dict[str, nn.Module] = {}
        self._metrics = tuple(
            f"{name}." for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, Metric)
        )
        for key, value in model.state_dict(keep_vars=True).items():
            path, _, last = key.rpartition(".")
            if id(value) in entries:
                entries[id(value)].keys.append(key)
            elif last == "_extra_state" and not key.startswith(self._metrics):
                self.extra[key] = model.get_submodule(path)
            elif not key.startswith(self._metrics):
                raise ValueError(
                    f"The model's state dict computes {key!r} instead of holding a parameter or buffer, so members "
                    "cannot be put in its place. Ensemble the model before quantizing or converting it."
                )
        for entry, tensor in self._own.items():
            if tensor is None:  # It may have been given a value by the time of a snapshot.
                entry.keys.append(entry.name)

    def converted(self, entry: StateEntry, value: Tensor) -> Tensor:
        """`value` in the dtype and on the device of the model's own tensor."""
        like = self._own[entry]
        if like is None or is_lazy(like) or like.is_meta:
            return value.detach()
        return value.detach().to(like.device, like.dtype)

    def match(self, loaded: Loaded) -> tuple[dict[StateEntry, Tensor], dict[str, Any]]:
        """The snapshot's tensor for each entry, or the model's where the snapshot has none, and its extra state."""
        values, extra, faults = self._pair(loaded, loaded.state)
        hook = getattr(self._model, "on_load_checkpoint", None)
        if faults and hook and "pytorch-lightning_version" in loaded.checkpoint:
            checkpoint = {**loaded.checkpoint, "state_dict": copy.copy(loaded.state)}
            hook(checkpoint)  # The module may rename what it saved.
            values, extra, faults = self._pair(loaded, checkpoint["state_dict"])
        if faults:
            raise ValueError(
                f"{loaded.label} does not fit {type(self._model).__name__}: {'; '.join(faults)}. "
                "Pass a model built as it was for training."
            )
        return values, extra

    def _pair(
        self, loaded: Loaded, state: Mapping[str, Any]
    ) -> tuple[dict[StateEntry, Tensor], dict[str, Any], list[str]]:
        expected = [key for entry in self.tensors for key in entry.keys or [entry.name]] + list(self.extra)
        state, frozen = renamed_like(state, expected), renamed_like(loaded.frozen, expected)
        unexpected = [key for key in state.keys() - set(expected) if not key.startswith(self._metrics)]
        faults: dict[str, list[str]] = {
            "missing": [key for key in self.extra if key not in state],
            "unexpected": sorted(unexpected),
        }
        values: dict[StateEntry, Tensor] = {}
        for entry in self.tensors:
            given = [state[key] for key in entry.keys or [entry.name] if key in state]
            fault = self._fault_in(entry, given) if given else self._fault_in_absence(entry, frozen)
            if fault:
                faults.setdefault(fault[0], []).append(fault[1])
            elif (value := given[0] if given else self._own[entry]) is not None:
                values[entry] = self.converted(entry, value)
        extra = {key: state.get(key) for key in self.extra}
        return values, extra, [f"{kind} {listed(keys)}" for kind, keys in faults.items() if keys]

    def _fault_in(self, entry: StateEntry, given: list[Any]) -> tuple[str, str] | None:
        first, own = given[0], self._own[entry]
        if not isinstance(first, Tensor):
            return "not a tensor:", entry.name
        if own is not None and not (entry.is_buffer or is_lazy(own)) and first.shape != own.shape:
            return "wrong shape of", f"{entry.name} ({tuple(first.shape)}, not {tuple(own.shape)})"
        if not all(other is first or same(first, other) for other in given[1:]):
            return "different values for the tied", " = ".join(entry.keys)
        return None

    def _fault_in_absence(self, entry: StateEntry, frozen: Mapping[str, tuple[Any, int]]) -> tuple[str, str] | None:
        if not entry.keys or (own := self._own[entry]) is None:
            return None
        if mark := next((frozen[key] for key in entry.keys if key in frozen), None):
            dtype, checksum = mark
            if own.is_meta or fingerprint(own, dtype) != checksum:
                return f"it was trained on another frozen base (in {dtype}), which differs in", entry.name
            return None
        may_be_absent = getattr(self._model, "strict_loading", True) is False and entry in self._frozen
        return None if may_be_absent else ("missing", entry.name)
