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
from lightning_snapshot.ensemble.banks import Conversion
from lightning_snapshot.ensemble.calls import Calls, applier_of, mark_applied
from lightning_snapshot.ensemble.following import Settings
from lightning_snapshot.ensemble.front import Front
from lightning_snapshot.ensemble.layout import Layout
from lightning_snapshot.ensemble.member import Member, another_alias
from lightning_snapshot.ensemble.skeleton import Skeleton

type Kind = tuple[torch.device, torch.dtype]


class Runner(NotCopied):
    """Begins and ends each series of calls. A series starts from the model's present settings, with no state.

    Attributes:
        kind: The ensemble's device and dtype.
        for_graphs: What torch.compile runs, until the members change.
        may_write: Whether the code of `forward` assigns any attribute.
    """

    def __init__(self, layout: Layout, calls: Calls, skeleton: Skeleton, kind: Kind, *, guarding: bool) -> None:
        self.kind, self._layout, self._calls, self._team, self._skeleton = kind, layout, calls, calls.team, skeleton
        self._model, self._guarding, self._settings = (
            layout.layers[layout.root],
            guarding,
            Settings(layout, calls.team.members[0].sources),
        )
        self._spare: tuple[Member, Front] | None = None
        self._block: ExitStack | None = None
        self._running, self._counting, self._turn = 0, threading.Lock(), threading.RLock()
        self.for_graphs: tuple[Calls, Layers] | None = None
        self._follows_the_model = True
        self.may_write = bool(layout.assigned_by_forward)

    def direct[T](self, action: Callable[[Layers], T], *, with_a_front: bool) -> T:
        """Run `action` as a series of its own, or as part of the open block. It gets the front's modules."""
        if self._block:
            return action(self._layout.layers)
        if self._team.written or self._team.visited or self.may_write:
            with self._turn:  # Threads would share the state that `forward` keeps on the members.
                return self._counted(action, with_a_front)
        return self._counted(action, with_a_front)

    def _counted[T](self, action: Callable[[Layers], T], with_a_front: bool) -> T:
        with self._counting:
            if not self._running:
                self.catch_up()
            if with_a_front and not self._spare:
                self._spare = self.spare_front(self._calls)
            spare, front = self._spare or (None, None)
            if not self._running:
                self._team.begin(front, spare.baseline if spare else None)
            self._running += 1
        try:
            return action(spare.layers if spare else {})
        finally:
            with self._counting:
                self._running -= 1
                if not self._running:
                    self._team.end()
                    if spare:
                        spare.reset()

    def catch_up(self) -> None:
        """Take what has been done to the model and the members since the last series."""
        team = self._team
        if not team.is_supervised or team.damage:
            team.keep_changes()
        if self._follows_the_model and self._settings.have_changed() and applier_of(self._model) is None:
            self._skeleton.check()
            if self._settings.pass_on(team.members, team.written):
                self._spare = self.for_graphs = None

    @contextmanager
    def apart_from_the_model(self) -> Iterator[None]:
        """A block in which the members keep the settings that the model has now."""
        self.catch_up()
        before, self._follows_the_model = self._follows_the_model, False
        try:
            yield
        finally:
            self._follows_the_model = before

    @property
    def is_applied(self) -> bool:
        """Whether a block is open."""
        return self._block is not None

    @contextmanager
    def applied(self, convert: Callable[[Conversion], object]) -> Iterator[None]:
        """A block in which the model is the front. `convert` is called in place of a conversion of the model."""
        if self._block:
            yield
            return
        if applier_of(self._model) is not None:
            raise RuntimeError("The model already stands for another ensemble. Leave that `applied()` block first.")
        self._convert = convert
        self._open()
        try:
            yield
        finally:
            self._close()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """A block in which the members get other tensors. Their state ends there."""
        was_applied, self._spare, self.for_graphs = self.is_applied, None, None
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
            front = self._front(layers, self._calls)
            block.callback(front.close)
            self._calls.lead_here(front)
            for key, layer in layers.items():
                if not targets.isdisjoint(map(id, layer.modules())):
                    front.intercept(key, private.CONVERT, partial(self._converted, layer))
            self._team.begin(front, self._layout.watch(layers))
            block.callback(self._team.end)
            self._block = block.pop_all()

    def _close(self) -> None:
        block, self._block = self._block, None
        if block:
            block.close()

    def _converted(self, layer: nn.Module, _: object, /, fn: Conversion, recurse: bool = True) -> nn.Module:
        self._convert(fn)
        return layer

    def _front(self, layers: Layers, calls: Calls) -> Front:
        kind = self._team.homes[0] or self.kind[0], self.kind[1]
        return Front(self._layout, layers, calls.team.members, kind, guarding=self._guarding)

    def spare_front(self, calls: Calls) -> tuple[Member, Front]:
        """A replica for the code around the targets, so that a direct call leaves the user's model alone."""
        spare = calls.team.members[-1].copy(another_alias)
        calls.lead_here(front := self._front(spare.layers, calls))
        return spare, front
