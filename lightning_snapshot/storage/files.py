"""The one reader and the one writer of weight files, on any fsspec filesystem."""

import os
import pickle
import zipfile
from collections.abc import Callable
from typing import IO, Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
lazy import safetensors.torch

type PathLike = str | os.PathLike[str]
PARTIAL = ".partial"
_OLD_FORMAT_MARK = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_TRUST = "`load_weights(..., weights_only=False)`"


def locate(path: PathLike) -> str:
    """`path` as a URL, or as an absolute local path with ``~`` expanded."""
    filesystem, inner = fsspec.url_to_fs(str(path))
    return str(inner) if isinstance(filesystem, LocalFileSystem) else str(path).rstrip("/")


def exists(path: str) -> bool:
    """Whether there is a file or folder at `path`."""
    filesystem, inner = fsspec.url_to_fs(path)
    return bool(filesystem.exists(inner))


def is_folder(path: PathLike) -> bool:
    """Whether there is a folder at `path`."""
    filesystem, inner = fsspec.url_to_fs(str(path))
    return bool(filesystem.isdir(inner))


def names_in(folder: str) -> list[str]:
    """The names in a folder, which need not exist."""
    filesystem, inner = fsspec.url_to_fs(folder)
    filesystem.invalidate_cache(inner)
    entries = filesystem.ls(inner, detail=False) if filesystem.isdir(inner) else []
    return [entry.rstrip("/").rpartition("/")[2] for entry in entries]


def make_folder(folder: str, *, exist_ok: bool = True) -> None:
    """Create a folder and those above it."""
    filesystem, inner = fsspec.url_to_fs(folder)
    filesystem.makedirs(inner, exist_ok=exist_ok)


def remove(path: str) -> None:
    """Delete a file if it is there."""
    filesystem, inner = fsspec.url_to_fs(path)
    if filesystem.exists(inner):
        filesystem.rm_file(inner)


def write_whole(path: str, dump: Callable[[IO[bytes]], object]) -> None:
    """Write a file that is whole or absent, even if the process or the machine dies."""
    filesystem, inner = fsspec.url_to_fs(path)
    folder, _, name = inner.rpartition("/")
    unfinished = f"{folder}/.{name}{PARTIAL}"
    is_local = isinstance(filesystem, LocalFileSystem)
    try:
        filesystem.makedirs(folder or "/", exist_ok=True)
        with filesystem.open(unfinished, "wb") as file:
            dump(file)
            if is_local:
                file.flush()
                os.fsync(file.fileno())
        (os.replace if is_local else filesystem.mv)(unfinished, inner)
    except (OSError, RuntimeError) as error:  # torch.save turns a full disk into a RuntimeError.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(f"Could not write {path}: {cause}. Check the free space and the permissions there.") from error
    finally:
        if filesystem.exists(unfinished):
            filesystem.rm_file(unfinished)


def read(path: PathLike, *, verify: bool = True, weights_only: bool = True) -> dict[str, Any]:
    """The contents of a torch or safetensors file, on the CPU.

    Args:
        path: The file. A local one is memory-mapped, so only the tensors that are used take memory.
        verify: Whether to check the checksums in a torch file, which `torch.load` does not.
        weights_only: Whether to refuse a file that could run code as it loads.
    """
    location = locate(path)
    filesystem, inner = fsspec.url_to_fs(location)
    if filesystem.isdir(inner):
        raise IsADirectoryError(
            f"{location} is a folder, not a file. If it is a sharded checkpoint, resume it and save a whole one."
        )
    if not filesystem.exists(inner):
        raise FileNotFoundError(f"{location} does not exist. If its folder was moved, use the new path.")
    with filesystem.open(inner, "rb") as file:
        try:
            contents = _decode(file, inner if isinstance(filesystem, LocalFileSystem) else None, verify, weights_only)
        except ImportError, MemoryError:
            raise
        except Exception as error:  # Each decoder has exceptions of its own, and garbage can raise any.
            raise ValueError(f"{location} {_diagnose(error, file, weights_only)}") from error
    if not isinstance(contents, dict):
        raise ValueError(f"{location} holds a {type(contents).__name__}, not a checkpoint or a state dict.")
    return contents


def _decode(file: IO[bytes], local_path: str | None, verify: bool, weights_only: bool) -> Any:
    start = file.read(9)
    file.seek(0)
    is_zip = start.startswith(b"PK\x03\x04")
    if not is_zip and start[8:] == b"{":
        return safetensors.torch.load_file(local_path) if local_path else safetensors.torch.load(file.read())
    if is_zip and verify:
        with zipfile.ZipFile(file) as archive:
            if any(entry.CRC for entry in archive.infolist()) and (bad := archive.testzip()):
                raise zipfile.BadZipFile(f"the checksum of {bad} is wrong")
        file.seek(0)
    mapped = local_path if is_zip else None
    return torch.load(mapped or file, map_location="cpu", weights_only=weights_only, mmap=bool(mapped))


def _diagnose(error: Exception, file: IO[bytes], weights_only: bool) -> str:
    is_refusal = weights_only and isinstance(error, pickle.UnpicklingError)
    file.seek(0)
    if is_refusal and _OLD_FORMAT_MARK in file.read(32):
        return f"has torch's format from before 1.6, which could run code. If you trust it, read it with {_TRUST}."
    if is_refusal and "GLOBAL " in str(error):
        file.seek(0)
        classes = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)))
        return (
            f"holds objects of {classes}, and loading those could run code. If you trust the file, read it with "
            f"{_TRUST}, or inside `with torch.serialization.safe_globals([...those classes...]):`."
        )
    reason = "" if is_refusal else f" ({str(error).partition('\n')[0] or repr(error)})"
    return f"is damaged, or is not a torch or safetensors file{reason}. Restore it from a copy, or leave it out."
