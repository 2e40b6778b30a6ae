"""The part of one tensor that this rank looks after, under each way of sharding."""

import copy
import math
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
lazy from torch.distributed.tensor import DTensor, distribute_tensor


class Part:
    """This rank's part of a tensor. The base class is the whole tensor, for a model that is not sharded.

    Attributes:
        live: This rank's part of the model's own memory. Autograd does not see writes to it, so
            weights may be swapped out and back between a forward and its backward.
        shape: The shape of the whole tensor.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.live = tensor.data
        self.shape = tensor.shape

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of `whole`."""
        return whole

    def gather(self, part: Tensor) -> Tensor:
        """The whole tensor, from every rank's `part`."""
        return part

    def placed(self, part: Tensor) -> Tensor:
        """`part` with the attributes by which `torch.distributed.checkpoint` knows its place in the whole."""
        shape, start = self._position()
        result, count = part.detach(), int(part.numel() > 0 or not math.prod(shape))
        vars(result).update(
            global_shape=shape,
            global_offsets=(start,) * count,
            local_offsets=((0,) * part.ndim,) * count,
            local_sizes=(tuple(part.shape),) * count,
        )
        return result

    def _position(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape in which the whole tensor is stored, and where this rank's part starts in it."""
        return tuple(self.shape), (0,) * len(self.shape)

    @cached_property
    def spec(self) -> Part | None:
        """A copy that can cut and gather but holds none of the model's memory, or ``None`` for a whole tensor."""
        if type(self) is Part:
            return None
        spec = copy.copy(self)
        spec.live = self.live.to("meta")
        return spec


class PartValues:
    """Values for this rank's `part` of a tensor, on their way into or out of a sharded checkpoint."""

    def __init__(self, values: Tensor, part: Part) -> None:
        self.values, self.part = values, part

    def __deepcopy__(self, memo: object) -> PartValues:
        return self  # Lightning copies each callback's state as it loads, and a process group cannot be copied.


class _Span(Part):
    """A part that is a plain slice of the whole."""

    group: Any = None
    device: torch.device

    @torch.inference_mode(False)  # Gloo does not work in inference mode.
    def gather(self, part: Tensor) -> Tensor:
        whole = torch.zeros(self.shape, dtype=part.dtype, device=self.device)
        self.cut(whole).copy_(part)
        dist.all_reduce(whole, group=self.group)
        return whole


class ReplicaSlice(_Span):
    """One rank's 1/N of a parameter of which DDP gives every rank a copy."""

    def __init__(self, tensor: Tensor, rank: int, ranks: int, device: torch.device) -> None:
        self.shape, self.device = tensor.shape, device
        self._rank, self._ranks = rank, ranks
        even = [dim for dim, size in enumerate(self.shape) if size % ranks == 0 or size >= 32 * ranks]
        self._dim = even[0] if even else self.shape.index(max(self.shape))
        self.live = self.cut(tensor.data)

    def cut(self, whole: Tensor) -> Tensor:
        return whole.tensor_split(self._ranks, self._dim)[self._rank]


class FlatShard(_Span):
    """An FSDP1 shard: a run of the flattened parameter, which may be empty."""

    def __init__(self, tensor: Tensor, shape: torch.Size, start: int, group: Any, device: torch.device) -> None:
        self.live, self.shape, self.group, self.device = tensor.data, shape, group, device
        self._start = start

    def cut(self, whole: Tensor) -> Tensor:
        return whole.reshape(-1)[self._start : self._start + self.live.numel()]

    def _position(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (self.shape.numel(),), (self._start,)


class MeshShard(Part):
    """The local part of a DTensor, as FSDP2 and tensor parallelism make."""

    def __init__(self, tensor: Any) -> None:
        with torch.no_grad():
            self.live = tensor.to_local().data
        self.shape, self._stride = tensor.shape, tensor.stride()
        self._mesh, self._placements = tensor.device_mesh, tensor.placements

    def cut(self, whole: Tensor) -> Tensor:
        return distribute_tensor(whole, self._mesh, self._placements, src_data_rank=None).to_local()

    def gather(self, part: Tensor) -> Tensor:
        return self._sharded(part.to(self._mesh.device_type)).full_tensor()

    def _position(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        (chunk,) = self._sharded(self.live.to("meta")).__create_chunk_list__()
        return tuple(self.shape), tuple(chunk.offsets)

    def _sharded(self, local: Tensor) -> DTensor:
        return DTensor.from_local(local, self._mesh, self._placements, shape=self.shape, stride=self._stride)
