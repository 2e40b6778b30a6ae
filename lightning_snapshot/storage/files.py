"""The one reader and the one writer of weight files, on any fsspec filesystem."""

import os
import pickle
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
lazy import safetensors.torch

from lightning_snapshot.base.arguments import flag
from lightning_snapshot.storage import sharded
from lightning_snapshot.storage.formats import TRUST

type PathLike = str | os.PathLike[str]
PARTIAL = ".partial"
_ZIP_MARK, _ENTRY_HEADER, _BLOCK = b"PK\x03\x04", struct.Struct("<4s22xHH"), 1 << 20
_OLD_FORMAT_MARK = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


def locate(path: PathLike) -> str:
    """`path` as a URL, or as an absolute local path with ``~`` expanded."""
    filesystem, inner = fsspec.url_to_fs(str(path))
    return str(inner) if isinstance(filesystem, LocalFileSystem) else str(path).rstrip("/")


def is_local(path: PathLike) -> bool:
    """Whether `path` is on this machine's own filesystem."""
    return isinstance(fsspec.url_to_fs(str(path))[0], LocalFileSystem)


def exists(path: str) -> bool:
    """Whether there is a file or folder at `path`."""
    filesystem, inner = fsspec.url_to_fs(path)
    filesystem.invalidate_cache(inner)  # Another process may have written it.
    return bool(filesystem.exists(inner))


def is_folder(path: PathLike) -> bool:
    """Whether there is a folder at `path`. A sharded checkpoint counts as a file, since `read` takes it."""
    filesystem, inner = fsspec.url_to_fs(str(path))
    return bool(filesystem.isdir(inner)) and not sharded.is_a_checkpoint(locate(path))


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
        if (
            type(filesystem).mv is fsspec.AbstractFileSystem.mv
        ):  # The default `mv` copies too, and takes brackets for a glob.
            filesystem.cp_file(unfinished, inner)
        else:
            (os.replace if is_local else filesystem.mv)(unfinished, inner)
    except (OSError, RuntimeError) as error:  # torch.save turns a full disk into a RuntimeError.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(f"Could not write {path}: {cause}. Check the free space and the permissions there.") from error
    finally:
        if filesystem.exists(unfinished):
            filesystem.rm_file(unfinished)


def copy(source: str, destination: str) -> None:
    """Copy a file, from any filesystem to any other. The copy is whole or absent."""
    filesystem, inner = fsspec.url_to_fs(source)
    with filesystem.open(inner, "rb") as file:
        write_whole(destination, lambda target: shutil.copyfileobj(file, target, 1 << 24))


def read_bytes(path: str) -> bytes:
    """The contents of a small file."""
    filesystem, inner = fsspec.url_to_fs(path)
    return bytes(filesystem.cat_file(inner))


def read(path: PathLike, *, verify: bool = True, weights_only: bool = True) -> dict[str, Any]:
    """The contents of a torch or safetensors file, or of a sharded checkpoint's folder, on the CPU.

    Args:
        path: The file. A local one is memory-mapped, so only the tensors that are used take memory.
        verify: Whether to check the checksums in a torch file, which `torch.load` does not.
        weights_only: Whether to refuse a file that could run code as it loads.
    """
    location, weights_only = locate(path), flag("weights_only", weights_only)
    filesystem, inner = fsspec.url_to_fs(location)
    is_there = exists(location)
    if sharded.is_a_checkpoint(location):
        meta = read(f"{location}/{sharded.META}", verify=verify, weights_only=weights_only)
        return sharded.whole(location, meta, weights_only=weights_only)
    if filesystem.isdir(inner):
        raise IsADirectoryError(
            f"{location} is a folder, not a file. If it is a sharded checkpoint, it lacks {sharded.META} or its hidden "
            "index, or is not on a local disk. Copy the whole folder to one."
        )
    if not is_there:
        raise FileNotFoundError(f"{location} does not exist. If its folder was moved, use the new path.")
    with filesystem.open(inner, "rb") as file:
        try:
            contents = _decode(file, inner if isinstance(filesystem, LocalFileSystem) else None, verify, weights_only)
        except MemoryError:
            raise
        except Exception as error:  # Each decoder has exceptions of its own, and garbage can raise any.
            raise ValueError(f"{location} {_diagnose(error, file, weights_only)}") from error
    if not isinstance(contents, dict):
        raise ValueError(
            f"{location} holds a {type(contents).__name__}, not a checkpoint or a state dict. Save a `state_dict()`."
        )
    return contents


def _decode(file: IO[bytes], local_path: str | None, verify: bool, weights_only: bool) -> Any:
    start = file.read(9)
    file.seek(0)
    is_zip = start.startswith(_ZIP_MARK)
    if not is_zip and start[8:] == b"{":
        return safetensors.torch.load_file(local_path) if local_path else safetensors.torch.load(file.read())
    if is_zip and verify:
        _verify(file)
    mapped = local_path if is_zip else None
    return torch.load(mapped or file, map_location="cpu", weights_only=weights_only, mmap=bool(mapped))


def _verify(file: IO[bytes]) -> None:
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            bad = archive.testzip()
        else:  # As torch writes them. Opening each through `zipfile` would take longer than checking it.
            checked = entries if any(entry.CRC for entry in entries) else ()
            bad = next((entry.filename for entry in checked if _checksum(file, entry) != entry.CRC), None)
        if bad:
            raise zipfile.BadZipFile(f"the checksum of {bad} is wrong")
        if not any(name.endswith("/data.pkl") for name in archive.namelist()):
            raise zipfile.BadZipFile("it is an archive of something else")
    file.seek(0)


def _checksum(file: IO[bytes], entry: zipfile.ZipInfo) -> int | None:
    """The CRC-32 of an uncompressed entry, or ``None`` if its header is damaged."""
    file.seek(entry.header_offset)
    mark, name_length, extra_length = _ENTRY_HEADER.unpack(file.read(_ENTRY_HEADER.size))
    file.seek(name_length + extra_length, os.SEEK_CUR)
    checksum = 0
    for start in range(0, entry.file_size, _BLOCK):
        checksum = zlib.crc32(file.read(min(_BLOCK, entry.file_size - start)), checksum)
    return checksum if mark == _ZIP_MARK else None


def _is_a_whole_archive(file: IO[bytes]) -> bool:
    try:
        _verify(file)
    except Exception:  # A damaged archive can raise any exception.
        return False
    return True


def _diagnose(error: Exception, file: IO[bytes], weights_only: bool) -> str:
    reason = str(error).partition("\n")[0] or repr(error)
    file.seek(0)
    is_old, is_whole = _OLD_FORMAT_MARK in file.read(32) or ".tar format" in reason, _is_a_whole_archive(file)
    if isinstance(error, ImportError | AttributeError) and (is_old or is_whole or isinstance(error, ImportError)):
        return f"needs code that is not here ({reason}). Install it, or read the file where it can be imported."
    if weights_only and is_old:
        return f"has torch's format from before 1.6, which could run code. {TRUST}."
    if weights_only and is_whole and "GLOBAL " in str(error):
        with suppress(pickle.UnpicklingError):  # torch lists the classes only of the pickles that it can read.
            classes = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)))
            return (
                f"holds objects of {classes}, and loading those could run code. {TRUST}, or read it inside "
                "`with torch.serialization.safe_globals([...those classes...]):`."
            )
    if weights_only and is_whole:
        return f"holds more than weights, and loading it could run code. {TRUST}."
    if is_whole:
        return f"is whole, but torch could not load it ({reason}). Read it with the libraries that wrote it."
    reason = "" if isinstance(error, pickle.UnpicklingError) else f" ({reason})"
    return f"is damaged, or is not a torch or safetensors file{reason}. Restore it from a copy, or leave it out."
