"""The arithmetic on many tensors at once: few calls, few waits for a device, and no temporary of the model's size."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_snapshot.base.atomic import Calls
from lightning_snapshot.base.private import foreach_copy_, foreach_lerp_, foreach_norm

# Below this many elements, a call costs more than copying the tensor next to others.
_SMALL = 4096


class Pair(NamedTuple):
    """A stored tensor, such as a shadow, and the model's tensor that it belongs to."""

    stored: Tensor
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
    for chunk in map(Pair, pair.stored.split(rows, dim), pair.live.split(rows, dim), strict=True):
        yield from _chunks(chunk)


def _by_kind(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Groups that agree in dtypes and devices, as grouped calls need."""
    kinds = defaultdict(list)
    for pair in pairs:
        kinds[pair.stored.dtype, pair.stored.device, pair.live.dtype, pair.live.device].append(pair)
    return list(kinds.values())


def _batches(pairs: list[Pair]) -> Iterator[list[Pair]]:
    """Consecutive groups of `pairs`, each with no more elements than the chunk size."""
    batch: list[Pair] = []
    size = 0
    for pair in pairs:
        if size + pair.live.numel() > _chunk_size(pair.live):
            yield batch
            batch, size = [], 0
        batch.append(pair)
        size += pair.live.numel()
    yield batch


def is_packed(live: Tensor) -> bool:
    """Whether `Lerp` moves the shadow of this tensor into memory that it shares with other small ones."""
    return live.numel() < _SMALL and live.is_contiguous()


class Lerp:
    """Moves many shadows toward their live tensors.

    Large tensors are updated where they are. Small ones, and those of another dtype or device than their shadow, go
    through a scratch tensor of at most the chunk size. Without `packing`, small shadows stay in their own memory.
    """

    def __init__(self, pairs: Iterable[Pair], *, packing: bool = True) -> None:
        self._direct: list[tuple[list[Tensor], list[Tensor]]] = []
        self._staged: list[tuple[Calls, Tensor, Tensor]] = []
        for kind in _by_kind(pairs):
            shadow, live = kind[0]
            small = [pair for pair in kind if packing and is_packed(pair.live)]
            large = [pair for pair in kind if not (packing and is_packed(pair.live))]
            converts = (shadow.dtype, shadow.device) != (live.dtype, live.device)
            scratch = shadow.new_empty(_scratch_size(kind if converts else small))
            gathered = live.new_empty(_scratch_size(small)) if converts else scratch
            if small:
                for batch in _batches(small):
                    flat, lives = _pack(batch), [pair.live.view(-1) for pair in batch]
                    staged, out = scratch[: len(flat)], gathered[: len(flat)]
                    calls: Calls = [_joining(lives, out)]
                    if converts:
                        calls.append(partial(staged.copy_, out))
                    self._staged.append((calls, flat, staged))
            if converts:
                for chunk in (chunk for pair in large for chunk in _chunks(pair)):
                    staged = scratch[: chunk.live.numel()].view(chunk.live.shape)
                    self._staged.append(([partial(staged.copy_, chunk.live)], chunk.stored, staged))
            elif large:
                self._direct.append(([pair.stored for pair in large], [pair.live for pair in large]))

    def calls(self, weight: float, *, unless: Tensor | None = None) -> Calls:
        """The calls that make ``shadow += weight * (live - shadow)``, or nothing if a flag on a device is not 0."""
        shares: dict[tuple[torch.device, torch.dtype], Tensor] = {}

        def share_for(shadow: Tensor) -> Any:
            if unless is None:
                return weight
            if (kind := (shadow.device, shadow.dtype)) not in shares:
                shares[kind] = (unless == 0).reshape(()).to(*kind) * weight
            return shares[kind]

        calls: Calls = []
        for shadows, lives in self._direct:
            share = share_for(shadows[0])
            calls.append(partial(foreach_lerp_, shadows, lives, share if unless is None else [share] * len(shadows)))
        for stage, shadow, staged in self._staged:
            calls += [*stage, partial(shadow.lerp_, staged, share_for(shadow))]
        return calls


def _joining(tensors: list[Tensor], out: Tensor) -> Callable[[], object]:
    """A call that copies flat tensors one after another into `out`. On a CPU, numpy takes far less time for each."""
    if not out.is_cpu or any(type(tensor) is not Tensor or tensor.is_conj() for tensor in tensors):
        return partial(torch.cat, tensors, out=out)
    # `Tensor.numpy` would forbid resizing the model's tensors.
    *arrays, destination = (np.from_dlpack(_as_bytes(tensor)) for tensor in (*tensors, out))
    return partial(np.concatenate, arrays, out=destination)


def _as_bytes(flat: Tensor) -> Tensor:
    return flat.as_strided(flat.shape, [1]).view(torch.uint8)  # With one element or none, it may have any stride.


def _scratch_size(pairs: list[Pair]) -> int:
    return min(sum(pair.live.numel() for pair in pairs), _chunk_size(pairs[0].live)) if pairs else 0


def _pack(pairs: list[Pair]) -> Tensor:
    flat = torch.cat([pair.stored.reshape(-1) for pair in pairs])
    for pair, view in zip(pairs, flat.split([pair.live.numel() for pair in pairs]), strict=True):
        pair.stored.set_(view.view(pair.stored.shape))
    return flat


def copy_calls(pairs: Iterable[Pair], *, to_live: bool) -> Calls:
    """The calls that copy one tensor of each pair to the other."""
    kinds = [([pair.stored for pair in kind], [pair.live for pair in kind]) for kind in _by_kind(pairs)]
    return [partial(foreach_copy_, *(tensors[::-1] if to_live else tensors)) for tensors in kinds]


def _read(findings: list[Tensor | bool]) -> list[bool]:
    """Bring booleans to the host, with one wait for each device."""
    on_device = defaultdict(list)
    for finding in findings:
        if isinstance(finding, Tensor):
            on_device[finding.device].append(finding)
    values = {device: iter(torch.stack(group).tolist()) for device, group in on_device.items()}
    return [next(values[finding.device]) if isinstance(finding, Tensor) else finding for finding in findings]


def differ(pairs: Iterable[Pair], rounding: torch.dtype | None = None) -> list[bool]:
    """For each pair, whether the live tensor differs from the stored one in the live dtype. NaN equals NaN.

    Args:
        pairs: The tensors.
        rounding: Ignore differences as small as the rounding errors of this dtype.
    """
    return _read([_differs(stored.to(live), live, rounding) for stored, live in pairs])


def _differs(stored: Tensor, live: Tensor, rounding: torch.dtype | None) -> Tensor | bool:
    if not live.numel() or live.is_meta or (live.is_cpu and torch.equal(stored, live)):
        return False
    if rounding is None or not live.is_floating_point():
        return ((stored != live) & ~(stored.isnan() & live.isnan())).any()
    # What was added and taken away may have been far larger than the tensor, so there is an absolute part too.
    allowance = 4 * torch.finfo(rounding).eps * stored.abs().nan_to_num(0, 0).max() + 2e-6
    return (((stored - live).abs() > allowance) | (stored.isnan() != live.isnan())).any()


def maybe_not_finite(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors whose norm is not finite: all with a NaN or an infinity, and perhaps some with huge values."""
    result = []
    for kind in _by_kind(Pair(tensor, tensor) for tensor in tensors):
        group = [pair.stored for pair in kind]
        finite = torch.stack(foreach_norm(group)).isfinite().tolist()
        result += [tensor for tensor, is_finite in zip(group, finite, strict=True) if not is_finite]
    return result


@torch.inference_mode()
def repair(pair: Pair) -> None:
    """Replace the stored elements that are not finite by the live ones. A lerp makes a NaN even of two ``-inf``."""
    for stored, live in _chunks(pair):
        torch.where(stored.isfinite(), stored, live.to(stored), out=stored)


def checksum(tensor: Tensor) -> Tensor:
    """A sum of the tensor's bits, on its device. It takes one read, where a comparison needs a copy and two."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[real.itemsize]
    return real.view(bits).sum(dtype=torch.promote_types(bits, torch.int32))
