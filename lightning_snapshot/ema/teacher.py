"""`.module`: a replica of the model that reads the shadow."""

import weakref
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from lightning_snapshot.base import private
from lightning_snapshot.base.global_hooks import remove_with
from lightning_snapshot.ema.shadow import Shadow
from lightning_snapshot.ema.tracking import TrackingReplica
from lightning_snapshot.ema.weights import WeightSet


class _Placeholder(nn.Module):
    """The child that torch registers in place of the teacher, since its hook must return a module."""


class Teacher:
    """Keeps a replica equal to an average, and out of the model's state dict.

    Attributes:
        model: The model that it is a replica of.
    """

    def __init__(self, model: nn.Module, shadow: Shadow) -> None:
        self.model = model
        self._sets: tuple[WeightSet, ...] = ()
        self._sources: dict[str, Tensor] = {}
        self._placeholders: list[tuple[nn.Module, str]] = []
        self._replica, self._version = TrackingReplica(model, self._sources_in(shadow)), shadow.version
        on_assignment: Any = partial(_on_assignment, weakref.ref(self))
        remove_with(self, register_module_module_registration_hook(on_assignment))

    @property
    def module(self) -> nn.Module:
        """The replica."""
        return self._replica.module

    def is_outdated(self) -> bool:
        """Whether the model's layers or parameters have changed since the last `follow`."""
        return self._replica.is_outdated()

    def follow(self, shadow: Shadow, *, thoroughly: bool = False) -> None:
        """Bring the replica up to date with the shadow and the model."""
        while self._placeholders:
            parent, name = self._placeholders.pop()
            children = private.own_children(parent)
            if not isinstance(children.pop(name, None), _Placeholder):
                vars(parent).pop(name, None)  # It has been deleted, or set to None.
        before, self._version = self._version, shadow.version
        self._replica.follow(self._sources_in(shadow), has_moved=self._version != before, thoroughly=thoroughly)

    def _sources_in(self, shadow: Shadow) -> dict[str, Tensor]:
        sets = (shadow.values, shadow.refreshed) if shadow.counters.updates else ()
        if list(map(id, sets)) != list(map(id, self._sets)):
            self._sets, self._sources = sets, {name: stored.values for each in sets for name, stored in each.items()}
        return self._sources

    def _keep_apart(self, parent: nn.Module, name: str, child: nn.Module | None) -> nn.Module | None:
        ids = self._replica.ids
        if child is None or ids.isdisjoint(map(id, child.modules())) or id(parent) not in map(id, self.model.modules()):
            return None
        others = (layer for layer in child.modules() if id(layer) not in ids)
        has_own_weights = any(private.own_parameters(layer) or private.own_buffers(layer) for layer in others)
        if has_own_weights or isinstance(parent, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            raise ValueError(
                "Among the model's layers, `.module` would be trained and saved with them. "
                "Keep it as a plain attribute of its own, as in `self.teacher = ema.module`."
            )
        vars(parent)[name] = child  # Python looks here before torch looks among the children.
        self._placeholders.append((parent, name))
        return _Placeholder()


def _on_assignment(teacher: weakref.ref[Teacher], parent: nn.Module, name: str, child: nn.Module) -> nn.Module | None:
    return alive._keep_apart(parent, name, child) if (alive := teacher()) else None
