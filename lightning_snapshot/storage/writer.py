"""Writing files in the background, so that training waits only for a copy in memory."""

import copy
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_snapshot.base.private import foreach_copy_
from lightning_snapshot.base.structure import map_tensors
from lightning_snapshot.base.tensors import identity, is_plain
from lightning_snapshot.storage.files import write_whole


class Writer:
    """Writes one file at a time in a thread. It reuses its host buffers, as allocating costs more than copying."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._in_flight: Future[None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, ()

    def write(
        self,
        path: str,
        contents: dict[str, Any],
        check: Callable[[dict[str, Any]], None],
        then: Callable[[], None],
        *,
        is_a_copy: bool = False,
    ) -> None:
        """Start writing `contents` as they are now. In the background, `check` runs first and `then` last.

        `is_a_copy` says that `contents` are on the host and will not change, so they need no copy.
        """
        self.wait()
        staged = contents if is_a_copy else self._staged(contents)

        def work() -> None:
            check(staged)
            write_whole(path, partial(torch.save, staged))
            then()

        executor = ThreadPoolExecutor(1, thread_name_prefix="lightning-snapshot")
        self._in_flight = executor.submit(work)
        executor.shutdown(wait=False)

    def check(self) -> None:
        """Raise the error of a write that has failed, without waiting."""
        if self._in_flight and self._in_flight.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the write in flight, and raise its error if it failed."""
        if future := self._in_flight:
            future.exception()
            self._in_flight = None
            future.result()

    def close(self) -> None:
        """`wait`, and free the host tensors."""
        self._buffers = []
        self.wait()

    def _staged(self, contents: dict[str, Any]) -> dict[str, Any]:
        spare, self._buffers = iter(self._buffers), []
        staged: dict[Hashable, Tensor] = {}
        firsts: dict[int, Tensor] = {}
        sources: list[Tensor] = []

        def stage(tensor: Tensor) -> Tensor:
            if not is_plain(tensor):
                return copy.deepcopy(tensor).cpu()
            first = firsts.setdefault(address := tensor.data_ptr(), tensor)  # Tied tensors share an address.
            key = address if first is tensor or identity(first) == identity(tensor) else identity(tensor)
            if (buffer := staged.get(key)) is None:
                buffer = next(spare, None)
                if buffer is None or buffer.dtype is not tensor.dtype or buffer.shape != tensor.shape:
                    buffer = torch.empty_like(tensor, device="cpu")
                staged[key] = buffer
                sources.append(tensor)
            return buffer

        with torch.no_grad():
            result: dict[str, Any] = map_tensors(stage, contents)
            self._buffers = list(staged.values())
            if sources:
                foreach_copy_(self._buffers, sources)  # It returns when all has arrived, so training may go on.
        return result
