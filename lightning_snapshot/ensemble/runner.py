"""The two ways in which the members are run: by a direct call, and by the model inside `applied()`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from lightning_snapshot.base import private
from lightning_snapshot.base.copier import NotCopied
from lightning_snapshot.base.replica import Layers
from lightning_snapshot.ensemble.caller import Caller
from lightning_snapshot.ensemble.calls import Calls, ensemble_applied_to, mark_applied
from lightning_snapshot.ensemble.layout import ModuleLayout
from lightning_snapshot.ensemble.member import Member, realias
from lightning_snapshot.ensemble.settings import Settings
from lightning_snapshot.ensemble.stores import Conversion
from lightning_snapshot.ensemble.submodules import SubmoduleRecord

type DeviceAndDtype = tuple[torch.device, torch.dtype]


class Runner(NotCopied):
    """Runs each series of calls: one direct call, or one `applied()` block. Each starts with no state.

    Attributes:
        device_and_dtype: The ensemble's device and dtype.
        settings: Finds what the user has changed on the model.
        for_graphs: The plain replicas that torch.compile traces. They are dropped when the members change.
        may_write: Whether the code of `forward` assigns any attribute.
    """

    def __init__(
        self,
        layout: ModuleLayout,
        calls: Calls,
        submodules: SubmoduleRecord,
        device_and_dtype: DeviceAndDtype,
        *,
        guards: bool,
    ) -> None:
        self.device_and_dtype, self._layout, self._submodules = device_and_dtype, layout, submodules
        self._calls, self._group, self._model, self._guards = calls, calls.group, layout.layers[layout.root], guards
        self.settings = Settings(layout, calls.group.members[0].sources)
        self._caller_replica: tuple[Member, Caller] | None = None
        self._block: ExitStack | None = None
        self._running, self._count_lock, self._state_lock = 0, threading.Lock(), threading.RLock()
        self.for_graphs: tuple[Calls, Layers] | None = None
        self._follows_the_model = True
        self.may_write = bool(layout.assigned_by_forward)

    def direct[T](self, action: Callable[[Layers], T], *, with_a_caller: bool) -> T:
        """Call `action` with the caller's modules: inside the open `applied()` block, or else as a new series."""
        if self._block:
            return action(self._layout.layers)
        if self._group.written or self._group.offload_device or self.may_write:
            with self._state_lock:  # Threads would share the state that `forward` keeps on the members.
                return self._counted(action, with_a_caller)
        return self._counted(action, with_a_caller)

    def _counted[T](self, action: Callable[[Layers], T], with_a_caller: bool) -> T:
        with self._count_lock:
            if not self._running:
                self.catch_up()
            if with_a_caller and not self._caller_replica:
                self._caller_replica = self.replica_caller(self._calls)
            replica, caller = self._caller_replica or (None, None)
            if not self._running:
                self._group.begin(caller, replica.baseline if replica else None)
            self._running += 1
        try:
            return action(replica.layers if replica else {})
        finally:
            with self._count_lock:
                self._running -= 1
                if not self._running:
                    self._group.end()
                    if replica:
                        replica.reset()

    def catch_up(self) -> None:
        """Pass the model's new settings to the members, and keep the user's edits to them."""
        group = self._group
        if not group.is_unexposed or group.fatal_error:
            group.keep_changes()
        if self._follows_the_model and self.settings.have_changed() and ensemble_applied_to(self._model) is None:
            self._submodules.check()
            if self.settings.pass_on(group.members, group.written):
                self._caller_replica = self.for_graphs = None

    @contextmanager
    def ignoring_the_model(self) -> Iterator[None]:
        """A block in which the members keep the settings that the model has now."""
        self.catch_up()
        before, self._follows_the_model = self._follows_the_model, False
        try:
            yield
        finally:
            self._follows_the_model = before

    @property
    def is_applied(self) -> bool:
        """Whether an `applied()` block is open."""
        return self._block is not None

    @contextmanager
    def applied(self, convert: Callable[[Conversion], object]) -> Iterator[None]:
        """A block in which the model is the caller. `convert` is called in place of a conversion of the model."""
        if self._block:
            yield
            return
        if ensemble_applied_to(self._model) is not None:
            raise RuntimeError("The model is already inside another ensemble's `applied()` block. Leave that first.")
        self._convert = convert
        self._open()
        try:
            yield
        finally:
            self._close()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """A block in which the members' tensors are replaced. What `forward` stored on them is lost."""
        was_applied, self._caller_replica, self.for_graphs = self.is_applied, None, None
        self._close()
        self.catch_up()
        try:
            yield
        finally:
            if was_applied:
                self._open()

    def _open(self) -> None:
        self.catch_up()
        layers, targets = self._layout.layers, set(self._calls.targets)
        with ExitStack() as block:
            block.callback(mark_applied(self._model, self))
            caller = self._caller(layers, self._calls)
            block.callback(caller.close)
            self._calls.redirect_targets(caller)
            for key, layer in layers.items():
                if not targets.isdisjoint(map(id, layer.modules())):
                    caller.intercept(key, private.CONVERT, partial(self._converted, layer))
            self._group.begin(caller, self._layout.watch(layers))
            block.callback(self._group.end)
            self._block = block.pop_all()

    def _close(self) -> None:
        block, self._block = self._block, None
        if block:
            block.close()

    def _converted(self, layer: nn.Module, _: object, /, fn: Conversion, recurse: bool = True) -> nn.Module:
        self._convert(fn)
        return layer

    def _caller(self, layers: Layers, calls: Calls) -> Caller:
        device_and_dtype = self._group.fixed_devices[0] or self.device_and_dtype[0], self.device_and_dtype[1]
        return Caller(self._layout, layers, calls.group.members, device_and_dtype, guards=self._guards)

    def replica_caller(self, calls: Calls) -> tuple[Member, Caller]:
        """A replica for the code around the targets, so that a direct call leaves the user's model alone."""
        replica = calls.group.members[-1].copy(realias)
        calls.redirect_targets(caller := self._caller(replica.layers, calls))
        return replica, caller
