"""Where a model keeps its state, and matching a snapshot to those places."""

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
    """Each submodule once, by name. Metrics are left out: they score the ensemble, and no snapshot speaks for them."""
    metrics = [module for module in model.modules() if isinstance(module, Metric)]
    inside_metrics = {id(inner) for metric in metrics for inner in metric.modules()}
    return {name: module for name, module in model.named_modules() if id(module) not in inside_metrics}


@dataclass(eq=False)
class Place:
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
        """Each dict that holds it in the model or a replica, with its key there."""
        holder_of = private.own_buffers if self.is_buffer else private.own_parameters
        return [(holder_of(layers[id(module)]), key) for module, key in self.slots]

    def read(self, layers: Layers) -> Any:
        """The tensor that the model or a replica has there."""
        module, key = self.slots[0]
        return (private.own_buffers if self.is_buffer else private.own_parameters)(layers[id(module)]).get(key)

    def write(self, layers: Layers, tensor: Tensor) -> None:
        """Put `tensor` there."""
        for holder, key in self.holders(layers):
            holder[key] = tensor


class Places:
    """All of a model's places.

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
        places: dict[object, Place] = {}
        for path, module in modules.items():
            for is_buffer, holder in ((False, private.own_parameters), (True, private.own_buffers)):
                for key, tensor in holder(module).items():
                    name = f"{path}.{key}" if path else key
                    if tensor is not None or is_buffer:
                        place = places.setdefault(name if tensor is None else id(tensor), Place(name, is_buffer))
                        place.slots.append((module, key))
        self.tensors = list(places.values())
        self._own: dict[Place, Tensor | None] = {place: place.read(template) for place in self.tensors}
        self._frozen = {place for place in self.tensors if not getattr(place.read(layers), "requires_grad", False)}
        self.extra: dict[str, nn.Module] = {}
        self._metrics = tuple(
            f"{name}." for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, Metric)
        )
        for key, value in model.state_dict(keep_vars=True).items():
            path, _, last = key.rpartition(".")
            if id(value) in places:
                places[id(value)].keys.append(key)
            elif last == "_extra_state" and not key.startswith(self._metrics):
                self.extra[key] = model.get_submodule(path)
            elif not key.startswith(self._metrics):
                raise ValueError(
                    f"The model's state dict computes {key!r} instead of holding a parameter or buffer, so members "
                    "cannot be put in its place. Ensemble the model before quantizing or converting it."
                )
        for place, tensor in self._own.items():
            if tensor is None:  # It may have been given a value by the time of a snapshot.
                place.keys.append(place.name)

    def converted(self, place: Place, value: Tensor) -> Tensor:
        """`value` in the dtype and on the device of the model's own tensor."""
        like = self._own[place]
        if like is None or is_lazy(like) or like.is_meta:
            return value.detach()
        return value.detach().to(like.device, like.dtype)

    def match(self, loaded: Loaded) -> tuple[dict[Place, Tensor], dict[str, Any]]:
        """A snapshot's value for each place that it or the model has one for, and its extra state."""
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

    def _pair(self, loaded: Loaded, state: Mapping[str, Any]) -> tuple[dict[Place, Tensor], dict[str, Any], list[str]]:
        expected = [key for place in self.tensors for key in place.keys or [place.name]] + list(self.extra)
        state, frozen = renamed_like(state, expected), renamed_like(loaded.frozen, expected)
        unexpected = [key for key in state.keys() - set(expected) if not key.startswith(self._metrics)]
        faults: dict[str, list[str]] = {
            "missing": [key for key in self.extra if key not in state],
            "unexpected": sorted(unexpected),
        }
        values: dict[Place, Tensor] = {}
        for place in self.tensors:
            given = [state[key] for key in place.keys or [place.name] if key in state]
            fault = self._fault_in(place, given) if given else self._fault_in_absence(place, frozen)
            if fault:
                faults.setdefault(fault[0], []).append(fault[1])
            elif (value := given[0] if given else self._own[place]) is not None:
                values[place] = self.converted(place, value)
        extra = {key: state.get(key) for key in self.extra}
        return values, extra, [f"{kind} {listed(keys)}" for kind, keys in faults.items() if keys]

    def _fault_in(self, place: Place, given: list[Any]) -> tuple[str, str] | None:
        first, own = given[0], self._own[place]
        if not isinstance(first, Tensor):
            return "not a tensor:", place.name
        if own is not None and not (place.is_buffer or is_lazy(own)) and first.shape != own.shape:
            return "wrong shape of", f"{place.name} ({tuple(first.shape)}, not {tuple(own.shape)})"
        if not all(other is first or same(first, other) for other in given[1:]):
            return "different values for the tied", " = ".join(place.keys)
        return None

    def _fault_in_absence(self, place: Place, frozen: Mapping[str, tuple[Any, int]]) -> tuple[str, str] | None:
        if not place.keys or (own := self._own[place]) is None:
            return None
        if mark := next((frozen[key] for key in place.keys if key in frozen), None):
            dtype, checksum = mark
            if own.is_meta or fingerprint(own, dtype) != checksum:
                return f"it was trained on another frozen base (in {dtype}), which differs in", place.name
            return None
        may_be_absent = getattr(self._model, "strict_loading", True) is False and place in self._frozen
        return None if may_be_absent else ("missing", place.name)
