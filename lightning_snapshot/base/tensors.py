"""Small facts about tensors."""

import zlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from lightning_snapshot.base.copy_on_write import Alias, CopyOnWrite, ParameterAlias
from lightning_snapshot.base.private import is_batched

_PLAIN = frozenset({Tensor, Parameter, Alias, ParameterAlias, CopyOnWrite})


def is_float_or_complex(value: object) -> bool:
    """Whether `value` is a floating-point or complex tensor. Integers and bools cannot be averaged."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def is_plain(value: Any) -> bool:
    """Whether `value` is a dense tensor of one of torch's own classes."""
    return type(value) in _PLAIN and value.layout == torch.strided and not (value.is_quantized or is_batched(value))


def can_be_written(tensor: Tensor) -> bool:
    """Whether `tensor` can be written in place. An expanded view cannot, as its elements share memory."""
    return tensor.layout == torch.strided and (0 not in tensor.stride() or tensor.is_contiguous())


def is_recording_python() -> bool:
    """Whether torch.export is recording a graph by running the Python code, without dynamo."""
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


def is_tracing() -> bool:
    """Whether a graph is being recorded in any way.

    This is a separate function so that torch.compile still compiles it after it has given up on the caller.
    """
    return torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to add up values of `dtype`: at least float32."""
    if dtype.is_complex:
        return torch.promote_types(dtype, torch.complex64)
    return dtype if dtype == torch.float64 else torch.float32


def same(live: Tensor, stored: Tensor) -> bool:
    """Whether `live` is what loading `stored` into it would give."""
    if live.shape != stored.shape:
        return False
    return live.is_meta or stored.is_meta or torch.equal(live.to_dense(), stored.to(live).to_dense())


def identity(tensor: Tensor) -> Hashable:
    """A key that is equal for tensors that are the same view of the same memory, as tied weights are."""
    if tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def compact(tensor: Tensor) -> Tensor:
    """`tensor` in memory of its own size: `torch.save` writes all the memory behind a view."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def fingerprint(tensor: Tensor, dtype: torch.dtype) -> int:
    """A CRC-32 of the tensor's values in `dtype`, the same on every device."""
    checksum = 0
    for chunk in tensor.detach().reshape(-1).split(1 << 22):
        checksum = zlib.crc32(chunk.to("cpu", dtype).contiguous().view(torch.uint8).numpy().data, checksum)
    return checksum
