"""Where a model keeps its state, and matching a snapshot to those places."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from lightning_snapshot.base import private
from lightning_snapshot.base.names import listed, renamed_like
from lightning_snapshot.base.tensors import fingerprint, same
from lightning_snapshot.storage.sources import Loaded


def modules_but_metrics(model: nn.Module) -> dict[str, nn.Module]:
    """Each submodule once, by name. Metrics are left out: they score the ensemble and belong to no member."""
    inside_metrics = {inner for module in model.modules() if isinstance(module, Metric) for inner in module.modules()}
    return {name: module for name, module in model.named_modules() if module not in inside_metrics}


@dataclass(eq=False)
class Place:
    """A parameter or buffer of the model.

    Attributes:
        name: Its first name.
        tensor: The model's own value.
        slots: Each module that holds it, with its key there. A tied weight has several.
        keys: Its keys in the state dict; none for a buffer that is not saved.
    """

    name: str
    tensor: Tensor | None
    is_buffer: bool
    slots: list[tuple[nn.Module, str]] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)

    def holders(self) -> Iterator[tuple[dict[str, Any], str]]:
        """Each dict that holds it, with its key there."""
        for module, key in self.slots:
            yield (private.own_buffers if self.is_buffer else private.own_parameters)(module), key

    def converted(self, value: Tensor) -> Tensor:
        """`value` in the dtype and on the device of the model's own tensor."""
        like = self.tensor
        if like is None or is_lazy(like) or like.is_meta:
            return value.detach()
        return value.detach().to(like.device, like.dtype)


class Places:
    """All of a model's places.

    Attributes:
        tensors: The parameters and buffers.
        extra: The modules that define `get_extra_state`, by state dict key.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        modules = modules_but_metrics(model)
        places: dict[object, Place] = {}
        for path, module in modules.items():
            for is_buffer, holder in ((False, private.own_parameters), (True, private.own_buffers)):
                for key, tensor in holder(module).items():
                    name = f"{path}.{key}" if path else key
                    if tensor is not None or is_buffer:
                        place = places.setdefault(
                            name if tensor is None else id(tensor), Place(name, tensor, is_buffer)
                        )
                        place.slots.append((module, key))
        self.tensors = list(places.values())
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
            elif (value := given[0] if given else place.tensor) is not None:
                values[place] = place.converted(value)
        extra = {key: state.get(key) for key in self.extra}
        return values, extra, [f"{kind} {listed(keys)}" for kind, keys in faults.items() if keys]

    @staticmethod
    def _fault_in(place: Place, given: list[Any]) -> tuple[str, str] | None:
        first, own = given[0], place.tensor
        if not isinstance(first, Tensor):
            return "not a tensor:", place.name
        if own is not None and not (place.is_buffer or is_lazy(own)) and first.shape != own.shape:
            return "wrong shape of", f"{place.name} ({tuple(first.shape)}, not {tuple(own.shape)})"
        if not all(other is first or same(first, other) for other in given[1:]):
            return "different values for the tied", " = ".join(place.keys)
        return None

    def _fault_in_absence(self, place: Place, frozen: Mapping[str, tuple[Any, int]]) -> tuple[str, str] | None:
        if not place.keys or place.tensor is None:
            return None
        if mark := next((frozen[key] for key in place.keys if key in frozen), None):
            dtype, checksum = mark
            if place.tensor.is_meta or fingerprint(place.tensor, dtype) != checksum:
                return f"it was trained on another frozen base (in {dtype}), which differs in", place.name
            return None
        may_be_absent = getattr(self._model, "strict_loading", True) is False and not place.tensor.requires_grad
        return None if may_be_absent else ("missing", place.name)
