"""Checking each operator of a first call, to catch a member that uses another's weights or the model's."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from lightning_snapshot.base import private
from lightning_snapshot.base.copy_on_write import Alias
from lightning_snapshot.base.structure import reachable_tensors
from lightning_snapshot.base.tensors import is_plain
from lightning_snapshot.ensemble.address import Address

MODEL = -1  # The owner of the user's own weights. A member's have its index as their owner.


class SharedWrite(BaseException):  # No `except Exception` in a model may swallow it.
    """Stops a member just before it writes to memory that it shares."""

    def __init__(self, address: Address) -> None:
        self.address = address


class _Label(NamedTuple):
    owner: int
    name: str


class Audit(private.DispatchMode):
    """Labels each tensor with the weight that it was computed from, and with whose weight that is."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._labels: WeakKeyDictionary[UntypedStorage, _Label] = WeakKeyDictionary()
        self._protected: WeakKeyDictionary[UntypedStorage, Address] = WeakKeyDictionary()
        self._member: int | None = None

    def label(self, owner: int, tensors: Mapping[str, Tensor]) -> None:
        """Note the weights that only `owner` may use."""
        for name, tensor in tensors.items():
            if is_plain(tensor) and tensor.numel():
                self._labels[tensor.untyped_storage()] = _Label(owner, name)

    def run(self, member: int | None, call: Callable[[], Any], shared: Iterable[tuple[Address, Tensor]] = ()) -> Any:
        """Run `call` as `member`. Raise if the result depends on another owner's weights, or if it writes `shared`."""
        self._member = member
        aliases = (item for item in shared if isinstance(item[1], Alias) and item[1].numel())
        self._protected = WeakKeyDictionary({tensor.untyped_storage(): address for address, tensor in aliases})
        with self:
            output = call()
        self._refuse_foreign(self._labels_of(reachable_tensors(output)))
        return output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = _storages(_flat(private.written_arguments(func, args, kwargs)))
        if address := next((self._protected[each] for each in written if each in self._protected), None):
            raise SharedWrite(address)
        given = _flat((*args, *kwargs.values()))
        labels = self._labels_of(given)
        result = func(*args, **kwargs)
        if labels and "_like" not in str(func) and ".new_" not in str(func):
            if isinstance(result, int | float):
                self._refuse_foreign(labels)
            label = min(labels, key=lambda label: label.owner == self._member)
            # A buffer that all members fill in turn, as under CUDA graphs, belongs to none of them.
            old = (
                _storages(given)
                if label.owner == self._member
                else [each for each in _storages(given) if each not in written]
            )
            for storage in _storages(_flat([result])):
                if storage not in old:
                    self._labels[storage] = label
        return result

    def _labels_of(self, tensors: Iterable[Any]) -> list[_Label]:
        return [self._labels[storage] for storage in _storages(tensors) if storage in self._labels]

    def _refuse_foreign(self, labels: list[_Label]) -> None:
        for owner, name in labels:
            if owner != self._member:
                whose = "the model's own" if owner == MODEL else "another member's"
                raise RuntimeError(
                    f"A member's output was computed from {whose} {name}. The model reaches that, or a cache of it, "
                    "through something that cannot be copied for each member, such as a global variable or an object "
                    "of a compiled library. Keep it in an attribute of the module."
                )


def _flat(values: Iterable[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]


def _storages(values: Iterable[Any]) -> list[UntypedStorage]:
    return [value.untyped_storage() for value in values if is_plain(value)]


@contextmanager
def noticing_randomness(device: torch.device) -> Iterator[None]:
    """A block that warns if it draws random numbers."""

    def state() -> list[Tensor]:
        on_device = [] if device.type in ("cpu", "meta") else [torch.get_device_module(device).get_rng_state(device)]
        return [torch.get_rng_state(), *on_device]

    before = state()
    yield
    if not all(map(torch.equal, before, state(), strict=True)):
        warnings.warn(
            "The averaged call draws random numbers, so each member sees other ones and their mean is a blur. "
            "Set `target` to the deterministic submodule inside it, such as a sampler's denoiser.",
            stacklevel=2,
        )
