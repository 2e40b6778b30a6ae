"""Support for ranks on machines that share no folder. Every rank must call these functions."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any

import fsspec
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_snapshot.base import private
from lightning_snapshot.base.names import is_a, listed
from lightning_snapshot.storage import files

_CHUNK = 1 << 26


def on_rank_zero[T](trainer: Trainer, action: Callable[[], T]) -> T:
    """The result of `action`, which only the first rank runs. If that fails, every rank raises its error."""
    outcome: Any = None
    if trainer.is_global_zero:
        try:
            outcome = action()
        except (OSError, RuntimeError, ValueError) as error:
            outcome = error
    shared = trainer.strategy.broadcast(outcome)
    if isinstance(shared, Exception):
        raise outcome or shared  # The first rank's own has the traceback.
    return shared  # type: ignore[no-any-return]


def check_shared_folder(trainer: Trainer, callbacks: Sequence[Any]) -> None:
    """Raise if the ranks have not all found the same checkpoint, or would scatter a sharded one over their machines."""
    if trainer.world_size == 1:
        return
    steps = _from_each_rank(private.loaded_step(trainer))
    if len(set(steps)) > 1:
        found = listed(
            f"rank {rank} {'from nothing' if step is None else f'at step {step}'}" for rank, step in enumerate(steps)
        )
        raise RuntimeError(
            f"The ranks would start from different checkpoints: {found}. Only the first machine writes checkpoints, so "
            "copy the one to resume from to the others, or keep checkpoints in a folder that all machines share."
        )
    if not private.saves_sharded(trainer.strategy):
        return
    saving = [each for each in callbacks if is_a(each, "ModelCheckpoint")]
    for folder in (trainer.strategy.broadcast(str(callback.dirpath)) for callback in saving):
        if not all(_from_each_rank(_sees(trainer, folder))):
            raise RuntimeError(
                f"Each rank writes its part of a sharded checkpoint into {folder}, which the machines do not share, so "
                "none could resume from it. Give ModelCheckpoint a shared `dirpath`, or save full checkpoints."
            )


def copy_to_other_machines(trainer: Trainer, folder: str, paths: Sequence[str]) -> None:
    """Send the first rank's files in `folder` to each machine that cannot see them, under the same paths."""
    if trainer.num_nodes == 1:
        return
    is_a_receiver = not _sees(trainer, folder) and trainer.local_rank == 0
    failure = None
    for path in on_rank_zero(trainer, lambda: list(filter(files.exists, paths))):
        wants = is_a_receiver and not files.exists(path)
        if any(_from_each_rank(wants)):
            failure = _transfer(trainer, path, wants) or failure
    if failures := list(filter(None, _from_each_rank(failure))):  # The run is done, and the first machine has it all.
        rank_zero_warn(f"Another machine could not take a copy of the files, so it cannot read them. {failures[0]}")


def _transfer(trainer: Trainer, path: str, wants: bool) -> str | None:
    """Send one file from the first rank. A rank that cannot write it reads on, and returns its error."""
    offset = 0

    def read() -> bytes:
        nonlocal offset
        filesystem, inner = fsspec.url_to_fs(path)
        offset += _CHUNK
        return (
            bytes(filesystem.cat_file(inner, offset - _CHUNK, offset))
            if offset - _CHUNK < filesystem.size(inner)
            else b""
        )

    def dump(file: IO[bytes]) -> None:
        file.writelines(chunks)

    chunks, failure = iter(partial(on_rank_zero, trainer, read), b""), None
    try:
        if wants:
            files.write_whole(path, dump)
    except OSError as error:
        failure = str(error)
    for _ in chunks:
        pass
    return failure


def _sees(trainer: Trainer, folder: str) -> bool:
    """Whether this rank finds a file that the first rank has just written into `folder`."""

    def write_probe() -> str:
        files.write_whole(path := f"{folder}/.probe-{uuid.uuid4().hex}", lambda _: None)
        return path

    probe = on_rank_zero(trainer, write_probe)
    is_seen = False
    with suppress(OSError):
        is_seen = files.exists(probe)
    trainer.strategy.barrier()
    on_rank_zero(trainer, partial(files.remove, probe))
    return is_seen


def _from_each_rank[T](value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
