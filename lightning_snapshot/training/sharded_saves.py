"""Having each rank write and read its own part of the callbacks' tensors, when FSDP's checkpoint is sharded."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
lazy import torch.distributed.checkpoint as dcp

from lightning_snapshot.base import private
from lightning_snapshot.base.intercept import intercept
from lightning_snapshot.base.names import cleaned, is_a
from lightning_snapshot.base.structure import leaves, map_leaves
from lightning_snapshot.storage import sharded
from lightning_snapshot.storage.formats import HEADER, IN_PARTS, is_in_parts
from lightning_snapshot.training.parts import PartValues
from lightning_snapshot.training.strategies import SHARDING, RankLayout

_IS_SAVING = ContextVar("is_saving_in_parts", default=False)


def is_saving_in_parts() -> bool:
    """Whether a callback's state may hold a `PartValues` in place of a whole tensor."""
    return _IS_SAVING.get()


@contextmanager
def saving_in_parts(trainer: Trainer) -> Iterator[None]:
    """A block around one of the Trainer's saves. It does nothing unless the strategy's checkpoints are sharded."""
    if not private.saves_sharded(trainer.strategy):
        yield
        return
    undo = intercept(trainer.strategy, "save_checkpoint", partial(_write, trainer.strategy))
    try:
        with _IS_SAVING.set(True):
            yield
    finally:
        undo()


def _write(
    strategy: Any, write: Callable[..., None], /, checkpoint: dict[str, Any], filepath: Any, **options: Any
) -> None:
    """Save the callbacks' parts in a subfolder. Its name is new each time, so an old `meta.pt` cannot use it."""
    folder, name = strategy.broadcast((Path(filepath), f"{HEADER}-{uuid.uuid4().hex[:8]}"))
    keys, tensors = dict[int, str](), dict[str, Tensor]()

    def stub(leaf: Any) -> Any:
        if not isinstance(leaf, PartValues):
            return leaf
        key = keys.setdefault(id(leaf), str(len(keys)))
        tensors[key] = leaf.part.placed(leaf.values)
        return sharded.Stub(in_parts=key, shape=tuple(leaf.part.shape), dtype=leaf.values.dtype)

    states = checkpoint.get("callbacks", {})
    for key, state in states.items():
        if any(isinstance(leaf, PartValues) for _, leaf in leaves(state)):
            states[key] = map_leaves(stub, state) | {"format": IN_PARTS, "parts": name}
    if tensors:
        if strategy.is_global_zero and folder.is_file():
            folder.unlink()  # As Lightning is about to.
        strategy.barrier()
        dcp.save(tensors, checkpoint_id=folder / name)
    write(checkpoint, filepath, **options)
    if strategy.is_global_zero:
        for old in folder.glob(f"{HEADER}-*"):
            if old.name != name:
                shutil.rmtree(old)


def read_own_parts(trainer: Trainer, checkpoint: dict[str, Any], path: Any) -> None:
    """Put this rank's `PartValues` in place of each stub in a checkpoint that the Trainer has read from `path`."""
    states, model = checkpoint.get("callbacks") or {}, trainer.lightning_module
    if not (is_a(trainer.strategy, *SHARDING) and any(map(is_in_parts, states.values()))):
        return
    folder, layout = str(trainer.strategy.broadcast(path)), RankLayout(model, trainer.strategy)
    layout.reshard()
    parameters = cleaned(dict(model.named_parameters(remove_duplicate=False)))

    def own_part(name: str, stub: sharded.Stub) -> tuple[Tensor, PartValues] | None:
        part = layout.part(parameters[name], is_buffer=False).spec if name in parameters else None
        if part is None or part.shape != stub["shape"]:
            return None
        destination = torch.empty(part.live.shape, dtype=stub["dtype"], device="cpu")
        return part.placed(destination), PartValues(destination, part)

    states.update({key: sharded.with_tensors(state, folder, own_part) for key, state in states.items()})
