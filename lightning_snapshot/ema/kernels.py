"""The arithmetic on many tensors at once: few calls, and never a temporary of the model's size."""

import cmath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_snapshot.base.private import foreach_copy_, foreach_lerp_

# Below this many elements, a call costs more than copying the tensor next to others.
_SMALL = 4096


class Pair(NamedTuple):
    """A shadow and the model's tensor that it follows."""

    shadow: Tensor
    live: Tensor


def _chunk_size(tensor: Tensor) -> int:
    """Elements in a temporary: what fits a CPU's cache, or keeps an accelerator busy."""
    return 1 << 19 if tensor.device.type == "cpu" else 1 << 23


def _chunks(pair: Pair) -> Iterator[Pair]:
    """`pair` as views of at most the chunk size."""
    size, limit = pair.live.numel(), _chunk_size(pair.live)
    if size <= limit:
        yield pair
        return
    dim = next(dim for dim, length in enumerate(pair.live.shape) if length > 1)
    rows = max(1, limit * pair.live.shape[dim] // size)
    for chunk in map(Pair, pair.shadow.split(rows, dim), pair.live.split(rows, dim), strict=True):
        yield from _chunks(chunk)


def _by_kind(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Groups that agree in dtypes and devices, as grouped calls need."""
    kinds = defaultdict(list)
    for pair in pairs:
        kinds[pair.shadow.dtype, pair.shadow.device, pair.live.dtype, pair.live.device].append(pair)
    return list(kinds.values())


def _batches(pairs: list[Pair]) -> Iterator[list[Pair]]:
    """Runs of chunks that together fit the chunk size."""
    batch: list[Pair] = []
    size = 0
    for pair in pairs:
        if size + pair.live.numel() > _chunk_size(pair.live):
            yield batch
            batch, size = [], 0
        batch.append(pair)
        size += pair.live.numel()
    yield batch


class Lerp:
    """Moves many shadows toward their live tensors.

    Large tensors are updated where they are. Small ones are packed: their shadows are re-seated in
    one flat tensor. Those of another dtype or device than their shadow are converted chunk by chunk.

    Args:
        finite: Pairs that hold only finite values.
        any_values: Pairs that may not. A plain lerp would turn a mask's ``-inf`` into NaN; here an
            element with no finite average takes the live value.
    """

    def __init__(self, finite: Iterable[Pair], any_values: Iterable[Pair]) -> None:
        direct: list[Pair] = []
        small: list[Pair] = []
        self._blocks: list[tuple[Tensor, list[Tensor], bool]] = []
        for careful, pairs in ((False, finite), (True, any_values)):
            for pair in pairs:
                shadow, live = pair
                if live.numel() < _SMALL and live.is_contiguous():
                    small.append(pair)
                elif not careful and (shadow.dtype, shadow.device) == (live.dtype, live.device):
                    direct.append(pair)
                else:
                    self._blocks += [(chunk.shadow, [chunk.live], careful) for chunk in _chunks(pair)]
        self._direct = [tuple(map(list, zip(*kind, strict=True))) for kind in _by_kind(direct)]
        self._blocks += [_pack(batch) for kind in _by_kind(small) for batch in _batches(kind)]

    def __call__(self, weight: float) -> None:
        with torch.inference_mode():
            for shadows, lives in self._direct:
                foreach_lerp_(shadows, lives, weight)
            for block in self._blocks:
                _lerp_block(*block, weight)


def _lerp_block(shadow: Tensor, lives: list[Tensor], careful: bool, weight: float) -> None:
    live = (torch.cat(lives) if len(lives) > 1 else lives[0]).to(shadow)
    shadow.lerp_(live, weight)
    # Looking first is quicker on a CPU. Elsewhere it would make the host wait.
    if careful and not (shadow.is_cpu and cmath.isfinite(shadow.sum().item())):
        torch.where(shadow.isfinite(), shadow, live, out=shadow)


def _pack(pairs: list[Pair]) -> tuple[Tensor, list[Tensor], bool]:
    flat = torch.cat([pair.shadow.reshape(-1) for pair in pairs])
    for pair, seat in zip(pairs, flat.split([pair.live.numel() for pair in pairs]), strict=True):
        pair.shadow.set_(seat.view(pair.shadow.shape))
    return flat, [pair.live.view(-1) for pair in pairs], True


def exchange_calls(pairs: Iterable[Pair]) -> list[Callable[[], Any]]:
    """Calls that make the two tensors of each pair trade values, through one small scratch tensor."""
    calls: list[Callable[[], Any]] = []
    for kind in _by_kind(chunk for pair in pairs for chunk in _chunks(pair)):
        batches = [(batch, [pair.live.numel() for pair in batch]) for batch in _batches(kind)]
        scratch = kind[0].live.new_empty(max(sum(sizes) for _, sizes in batches))
        for batch, sizes in batches:
            shadows, lives = map(list, zip(*batch, strict=True))
            spare = list(map(Tensor.view_as, scratch[: sum(sizes)].split(sizes), lives, strict=True))
            calls += [partial(foreach_copy_, *step) for step in ((spare, lives), (lives, shadows), (shadows, spare))]
    return calls


def uninterrupted(calls: Iterable[Callable[[], Any]]) -> None:
    """Run calls that are all implemented in C, with no bytecode in between.

    Python handles signals only between bytecodes, so neither Ctrl-C nor a cluster's request for a
    checkpoint can find the work half done.
    """
    with torch.inference_mode():
        list(map(methodcaller("__call__"), calls))
