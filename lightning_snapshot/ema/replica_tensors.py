"""A replica's parameters and buffers. Each is called the twin of the model's tensor of the same name."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_snapshot.base import private
from lightning_snapshot.base.copy_on_write import CopyOnWrite, is_edited
from lightning_snapshot.base.names import listed
from lightning_snapshot.base.replica import TensorMap
from lightning_snapshot.base.slots import Entries, Slot
from lightning_snapshot.base.tensors import can_be_written, is_plain

_shape = attrgetter("shape")


class _Link(NamedTuple):
    slot: Slot
    twin: Tensor
    source: Tensor | None  # ``None`` stands for the model's own tensor.
    kind: tuple[Any, ...]  # The shape, dtype and device of the model's tensor when the twin was made.


class ReplicaTensors:
    """Twins for all of a model's tensors. Parameters share memory with their sources where they can.

    Args:
        slots: The model's slots.
        sources: By name, the values that take the place of the model's.
        holder_of: Gives the replica's dict that stands for a slot's.
        earlier: The previous twins. Those that still fit are kept, as the user may have moved or converted them.

    Attributes:
        map: Gives the twin of any tensor that the model holds.
    """

    def __init__(
        self,
        slots: list[Slot],
        sources: Mapping[str, Tensor],
        holder_of: Callable[[Slot], dict[str, Any]],
        earlier: ReplicaTensors | None,
    ) -> None:
        if lazy := [slot.name for slot in slots if is_lazy(slot.tensor)]:
            raise RuntimeError(f"The lazy {listed(lazy)} has no values yet. Run the model once first.")
        kinds = {link.slot.name: link.kind for link in earlier._links.values()} if earlier else {}
        self._slots, self._holder_of = [slot for slot in slots if slot.tensor is not None], holder_of
        self._links: dict[int, _Link] = {}
        for slot in self._slots:
            if id(live := slot.tensor) not in self._links:
                old = holder_of(slot).get(slot.key) if kinds.get(slot.name) == _kind(live) else None
                source = sources.get(slot.name)
                source = source if source is not None and source.shape == live.shape else None
                self._links[id(live)] = _Link(slot, _twin(slot, source, old), source, _kind(live))
        self.map = TensorMap([(link.slot.tensor, link.twin) for link in self._links.values()], _copy_of)

    def install(self) -> None:
        """Put the twins into the replica, once it has its dicts."""
        for slot in self._slots:
            self._holder_of(slot)[slot.key] = self._links[id(slot.tensor)].twin
        links = [link for link in self._links.values() if link.twin is not link.slot.tensor]
        buffers = [link for link in links if link.slot.is_buffer and can_be_written(link.twin)]
        self._parameters = [link for link in links if not link.slot.is_buffer]
        self._tensors = [link.twin for link in self._parameters]
        self._buffer_sources = [link.source for link in buffers]
        self._model_buffers = Entries((link.slot.holder, link.slot.key) for link in buffers)
        self._own_buffers = Entries((self._holder_of(link.slot), link.slot.key) for link in buffers)
        self._addresses: list[int] | None = None
        self._own: list[_Link] = []

    def buffers_fit(self) -> bool:
        """Whether the buffers of the model and the replica still have the same shapes."""
        try:
            return list(map(_shape, self._model_buffers.read())) == list(map(_shape, self._own_buffers.read()))
        except AttributeError:  # One has been deleted, or set to None.
            return False

    def copy_from_the_model(self) -> bool:
        """Whether any parameter is a copy of the model's own."""
        return any(link.source is None for link in self._own_parameters())

    def update(self) -> None:
        """Give the twins that share no memory the present values of their sources, unless the user edited them."""
        own = [link for link in self._own_parameters() if not _is_edited(link)]
        buffers = zip(self._buffer_sources, self._model_buffers.read(), strict=True)
        if targets := [Tensor.detach(link.twin).data for link in own] + self._writable_buffers():
            values = [*map(_values, own), *(live if source is None else source for source, live in buffers)]
            with torch.inference_mode():
                private.foreach_copy_(targets, values)
        self._versions = list(map(private.version, self._tensors))
        torch.clear_autocast_cache()

    def drop_edits(self) -> bool:
        """Let the twins that the user has edited read their sources again. Returns whether a frozen one had changed."""
        edited = list(filter(_is_edited, self._own_parameters()))
        frozen = [link for link in edited if link.source is None and not link.slot.tensor.requires_grad]
        has_changed = any(not torch.equal(link.twin, link.slot.tensor) for link in frozen)
        for link in edited:
            with torch.inference_mode(False):
                _sharing(link.twin, link.slot.tensor, link.source)
        return has_changed

    def outdate_graphs(self) -> None:
        """Make `backward` fail on the replica's earlier outputs. Autograd cannot see that the shadow has changed."""
        torch.autograd.graph.increment_version(self._tensors)
        self._versions = list(map(private.version, self._tensors))

    def refuse_shared_writes(self) -> None:
        """Raise if a shared weight was written since the last `update` without being copied first."""
        if list(map(private.version, self._tensors)) == self._versions:
            return
        links = zip(self._parameters, self._versions, strict=True)
        if names := [link.slot.name for link, was in links if private.version(link.twin) != was and _shares(link)]:
            raise RuntimeError(
                f"{listed(names)} was changed through a view or a function of `torch`, and so were the weights that "
                "it shares memory with. Write through `.data` or an in-place method, which copy it first."
            )

    def _writable_buffers(self) -> list[Tensor]:
        """The replica's buffers. One that a graph still needs is first replaced by a copy."""
        buffers = self._own_buffers.read()
        if sum(map(private.use_count, buffers)) > len(buffers):
            with torch.inference_mode(False):
                fresh = {id(buffer): buffer.detach().clone() for buffer in buffers if private.use_count(buffer) > 1}
            for slot in self._slots:
                holder = self._holder_of(slot)
                holder[slot.key] = fresh.get(id(holder[slot.key]), holder[slot.key])
            buffers = self._own_buffers.read()
        return buffers

    def _own_parameters(self) -> list[_Link]:
        if (addresses := list(map(Tensor.data_ptr, self._tensors))) != self._addresses:
            self._addresses, self._own = addresses, [link for link in self._parameters if not _shares(link)]
        return self._own


def _copy_of(tensor: Tensor) -> Tensor:
    return CopyOnWrite.of(tensor) if is_plain(tensor) and isinstance(tensor, nn.Parameter) else tensor.detach().clone()


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _values(link: _Link) -> Tensor:
    return link.slot.tensor if link.source is None else link.source


def _is_edited(link: _Link) -> bool:
    return is_edited(link.twin) and _kind(link.twin) == _kind(link.slot.tensor)  # Otherwise it was only converted.


def _shares(link: _Link) -> bool:
    return is_plain(link.twin) and link.twin.data_ptr() == _values(link).data_ptr()


def _twin(slot: Slot, source: Tensor | None, old: Any) -> Any:
    live = slot.tensor
    if not is_plain(live):  # Sparse, quantized, or of another library's class.
        return live if source is None and not live.requires_grad else live.detach().clone()
    if slot.is_buffer:
        return old if old is not None and old.shape == live.shape else live.detach().clone()
    if old is not None and type(old) is not CopyOnWrite:
        return old
    return _sharing(CopyOnWrite.of(live) if old is None else old, live, source)


def _sharing(twin: Tensor, live: Tensor, source: Tensor | None) -> Tensor:
    """Make `twin` share its source's memory, or give it memory for a copy if the dtype or device differs."""
    memory = live if source is None else source if _kind(source) == _kind(live) else torch.empty_like(live)
    CopyOnWrite.share(twin, memory)
    return twin
