"""Reading a value from an accelerator without making it run dry."""

import torch
from torch import Tensor


class LaterFlag:
    """A flag that is on its way to the host. Reading it waits only for the work that was queued before it."""

    def __init__(self, flag: Tensor) -> None:
        self._value = flag.to("cpu", non_blocking=True)  # torch gives this copy pinned memory.
        self._arrival = torch.Event(flag.device)
        self._arrival.record(torch.accelerator.current_stream(flag.device))

    def __bool__(self) -> bool:
        self._arrival.synchronize()
        return bool(self._value)
