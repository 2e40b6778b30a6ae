"""Facts about the model's modules that an ensemble needs. They are true of each replica too."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from lightning_snapshot.base import private
from lightning_snapshot.base.modes import overriding_train
from lightning_snapshot.base.names import STATISTICS, clean
from lightning_snapshot.base.replica import Layers, layers_of
from lightning_snapshot.ensemble.address import Address
from lightning_snapshot.ensemble.bytecode import assigned_from, used_only_outside
from lightning_snapshot.ensemble.entries import StateEntry, modules_but_metrics
from lightning_snapshot.ensemble.watch import Watch

_STATISTICS = ("num_batches_tracked", *STATISTICS)


class ModuleLayout:
    """The model's modules, by the keys that `Layers` has.

    Args:
        model: The model.
        differing: The parameters and buffers in which members differ.
        extra: The modules whose extra state the members bring, by its key in a state dict.

    Attributes:
        layers: The model's own modules.
        root: The key of the model itself.
        names: The name of each module but the metrics.
        overriding_train: The modules that override `train`.
        assigned_by_train: The names of the attributes that a change of mode may assign.
        assigned_by_forward: The names of the attributes that a call may assign.
    """

    def __init__(self, model: nn.Module, differing: Collection[StateEntry], extra: Mapping[str, nn.Module]) -> None:
        self.layers, self.root, self.differing, self.extra = layers_of(model), id(model), differing, extra
        self.names = {id(module): clean(name) for name, module in modules_but_metrics(model).items()}
        modules = [self.layers[key] for key in self.names]
        self.overriding_train = [id(module) for module in overriding_train(model) if id(module) in self.names]
        self.lazy = [id(module) for module in modules if isinstance(module, LazyModuleMixin)]
        self.recurrent = [id(module) for module in modules if isinstance(module, nn.RNNBase)]
        self.normalizing = [
            id(module)
            for module in modules
            if all(private.own_buffers(module).get(key) is not None for key in _STATISTICS)
        ]
        self.reacts_to_conversion = any(
            getattr(type(module), private.CONVERT) is not getattr(nn.Module, private.CONVERT)
            for module in self.layers.values()
        )
        classes = frozenset(map(type, modules))
        self.assigned_by_train = assigned_from(classes, ("train", "eval"))
        self.assigned_by_forward = assigned_from(classes, ("forward",))
        self._unread = used_only_outside(classes, "forward")
        self.device_and_dtype_attributes = [
            (id(module), name) for module in modules for name in (private.DEVICE, private.DTYPE) if name in vars(module)
        ]

    def watch(self, layers: Layers, skipped: Collection[str] = (), entries: Iterable[StateEntry] = ()) -> Watch:
        """A watch on the model or a replica, without these attributes and entries, and without the metrics."""
        slots: dict[int, set[str]] = {}
        for module, key in (slot for entry in entries for slot in entry.slots):
            slots.setdefault(id(module), set()).add(key)
        watched = {key: layers[key] for key in self.names}
        return Watch(watched, layers.values(), (*skipped, private.DEVICE, private.DTYPE), slots, self._unread)

    def set_device_and_dtype(self, layers: Layers, device: torch.device, dtype: torch.dtype) -> None:
        """Set `self.device` and `self.dtype` of the LightningModules among `layers`."""
        for key, name in self.device_and_dtype_attributes:
            vars(layers[key])[name] = device if name == private.DEVICE else dtype

    def name_of(self, address: Address) -> str:
        """The dotted name of the attribute that holds `address`."""
        return f"{self.names[address.layer]}.{address.attribute}".lstrip(".")
