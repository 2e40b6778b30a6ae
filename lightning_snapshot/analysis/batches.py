"""Splitting batches into inputs and labels."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from tqdm.auto import tqdm

from lightning_snapshot.analysis.feed import Feed
from lightning_snapshot.base.names import LABEL_KEYS
from lightning_snapshot.ensemble.inputs import Inputs

type Unpack = Callable[[Any], tuple[Any, Any]]


def unpack_batch(batch: Any) -> tuple[Any, Any]:
    """The inputs and labels of ``(x, y)``, of a dict with one of the usual keys for labels, or of a lone ``x``."""
    if isinstance(batch, Tensor):
        return batch, None
    if isinstance(batch, tuple | list) and len(batch) in (1, 2):
        return batch[0], batch[1] if len(batch) == 2 else None
    if isinstance(batch, Mapping) and len(keys := [key for key in LABEL_KEYS if key in batch]) == 1:
        inputs = {key: value for key, value in batch.items() if key != keys[0]}
        return next(iter(inputs.values())) if len(inputs) == 1 else inputs, batch[keys[0]]
    raise ValueError(
        f"It is not clear which part of this {type(batch).__name__} batch is the input and which the labels. "
        "Give `unpack=lambda batch: (inputs, labels)`, with a tensor, a tuple or a dict of arguments as inputs."
    )


def batches(
    dataloader: Iterable[Any], unpack: Unpack | None, feed: Feed, title: str | None
) -> Iterator[tuple[Any, Inputs, Any]]:
    """Each batch as `feed` brings it, its arguments for `forward`, and its labels. A `title` shows progress."""
    is_empty = True
    for loaded in tqdm(dataloader, desc=title, total=length_of(dataloader), disable=title is None, leave=False):
        is_empty = False
        inputs, labels = (unpack or unpack_batch)(batch := feed.transfer(loaded))
        inputs = move_data_to_device(inputs, feed.device) if unpack else inputs  # It may have made new tensors.
        if isinstance(inputs, Mapping):
            yield batch, Inputs((), dict(inputs)), labels
        else:
            yield batch, Inputs(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}), labels
    if is_empty:
        raise ValueError("The dataloader gave no batches. If it is an iterator that has been used up, pass a new one.")


def length_of(dataloader: Iterable[Any]) -> int | None:
    """The number of batches, if it is known."""
    try:
        return len(dataloader) if isinstance(dataloader, Sized) else None
    except TypeError:  # A DataLoader over a stream.
        return None
