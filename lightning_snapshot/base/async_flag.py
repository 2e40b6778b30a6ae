"""Reading a boolean from an accelerator without waiting for the work that is queued after it."""

import torch
from torch import Tensor


class AsyncFlag:
    """Starts copying a boolean to the host. `bool()` waits only for that copy."""

    def __init__(self, flag: Tensor) -> None:
        self._value = flag.to("cpu", non_blocking=True)  # torch gives this copy pinned memory.
        self._arrival = torch.Event(flag.device)
        self._arrival.record(torch.accelerator.current_stream(flag.device))

    def __bool__(self) -> bool:
        self._arrival.synchronize()
        return bool(self._value)
