"""One pass over the data, keeping the predictions."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from lightning_snapshot.analysis.batches import Unpack, batches, length_of
from lightning_snapshot.analysis.tasks import Elements, to_elements
from lightning_snapshot.base import arguments
from lightning_snapshot.ensemble.uncertainty import TASKS, Task

MAX_BYTES = 2 << 30


@torch.no_grad()
def collect(
    predict: Callable[..., Any],
    dataloader: Iterable[Any],
    device: torch.device,
    *,
    task: Task,
    unpack: Unpack | None,
    class_dim: int | None,
    ignore_index: int | None,
    max_bytes: int,
    title: str | None,
) -> list[Elements]:
    """Each batch's elements, with samples numbered through the whole pass. `predict` gives stacked outputs."""
    arguments.choice("task", task, TASKS)
    max_bytes = arguments.count("max_bytes", max_bytes)
    collected: list[Elements] = []
    samples = size = 0
    for inputs, labels in batches(dataloader, unpack, device, title):
        elements = to_elements(predict(*inputs.args, **inputs.kwargs), labels, task, class_dim, ignore_index)
        size += sum(tensor.nbytes for tensor in elements)
        expected = max(size, size * ((length_of(dataloader) or 1) - 1) // (len(collected) + 1))
        if expected > max_bytes:
            raise ValueError(
                f"The predictions would take at least {expected / 2**20:,.0f} MiB, and `max_bytes` allows "
                f"{max_bytes / 2**20:,.0f}. Use fewer samples or snapshots, or raise it."
            )
        numbers, sample = elements.sample.unique_consecutive(return_inverse=True)
        collected.append(elements._replace(sample=sample + samples))
        samples += len(numbers)
    if samples < 2:
        raise ValueError(f"At least two labelled samples are needed, and the data has {samples}.")
    return [elements for elements in collected if len(elements.truth)]
