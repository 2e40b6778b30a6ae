"""FSDP's sharded checkpoints: a folder with `meta.pt`, and with each rank's parts of the model and the optimizers.

The tensors of this package's callbacks go into a subfolder in the same way. The state in `meta.pt` then has the format
`IN_PARTS`, names that subfolder under ``parts``, and has a `stub` for each tensor.
"""

import io
import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor
lazy import torch.distributed.checkpoint as dcp

from lightning_snapshot.base.structure import Path, children, rebuild
from lightning_snapshot.storage.formats import FORMAT, TRUST, is_in_parts

META = "meta.pt"
_INDEX = ".metadata"
_MODEL_KEYS = ("state_dict", "model")  # What ModelParallelStrategy and FSDPStrategy call the model's state dict.


class Stub(TypedDict):
    """Stands for a tensor that is stored in parts, under the key `in_parts`. Tied tensors have the same key."""

    in_parts: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def is_a_checkpoint(path: str) -> bool:
    """Whether `path` is the folder of a sharded checkpoint. Lightning writes those only to local paths."""
    return os.path.isfile(f"{path}/{META}") and os.path.exists(f"{path}/{_INDEX}")


def whole(folder: str, meta: dict[str, Any], *, weights_only: bool) -> dict[str, Any]:
    """The checkpoint with whole tensors, except for its optimizers. It needs no other process."""
    reader = _reader(folder, weights_only=weights_only)
    index = reader.read_metadata()
    paths = {key: path[1:] for key, path in index.planner_data.items() if path[0] in _MODEL_KEYS}
    entries = {key: index.state_dict_metadata[key] for key in paths}
    values = {key: _empty_like(entry) if hasattr(entry, "size") else io.BytesIO() for key, entry in entries.items()}
    _load(values, reader, weights_only=weights_only)
    state: dict[Any, Any] = {}
    for key, path in paths.items():
        _put(state, path, values[key])
    callbacks = {
        key: with_tensors(each, folder, weights_only=weights_only) for key, each in meta.get("callbacks", {}).items()
    }
    return meta | {"state_dict": state} | ({"callbacks": callbacks} if callbacks else {})


def with_tensors(
    state: Any,
    folder: str,
    own_part: Callable[[str, Stub], tuple[Tensor, Any] | None] = lambda *_: None,
    *,
    weights_only: bool = True,
) -> Any:
    """A callback's state from `meta.pt`, with its tensors read from their parts.

    Args:
        state: The state. One that has no stubs is returned as it is.
        folder: The checkpoint.
        own_part: Given a weight's name and stub, returns a tensor to read this rank's part into, and the stub's
            replacement. If it returns ``None``, the whole tensor is read.
        weights_only: Whether to refuse an index that could run code as it loads.
    """
    if not is_in_parts(state):
        return state
    reader = _reader(f"{folder}/{os.path.basename(state['parts'])}", weights_only=weights_only)
    entries, destinations, results = reader.read_metadata().state_dict_metadata, dict[str, Tensor](), dict[str, Any]()

    def filled(name: str, node: Any) -> Any:
        if isinstance(node, dict) and (key := node.get("in_parts")) is not None:
            if key not in destinations:
                part = own_part(name, node)  # type: ignore[arg-type]
                if part is None or tuple(entries[key].size) != vars(part[0])["global_shape"]:
                    destination = _empty_like(entries[key])
                    part = destination, destination.view(node["shape"])
                destinations[key], results[key] = part
            return results[key]
        items = children(node) if isinstance(node, dict) else None
        return node if items is None else rebuild(node, {key: filled(key, item) for key, item in items.items()})

    result = filled("", {key: value for key, value in state.items() if key != "parts"})
    _load(destinations, reader, weights_only=weights_only)
    return result | {"format": FORMAT}


def _empty_like(entry: Any) -> Tensor:
    return torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")


def _put(root: Any, path: Path, value: Any) -> None:
    """Undo torch's flattening of extra state, whose paths hold keys of dicts and positions in lists."""
    for key, following in zip(path, (*path[1:], None), strict=True):
        if isinstance(root, list):
            root.extend([None] * (key + 1 - len(root)))
        if following is None:
            root[key] = value
        elif (root[key] if isinstance(root, list) else root.get(key)) is None:
            root[key] = [] if isinstance(following, int) else {}
        root = root[key]


class _NotPlain(pickle.UnpicklingError):
    """The index holds an object of a class that torch does not put there."""


class _IndexUnpickler(pickle.Unpickler):
    """Loads the index with only torch's own classes. torch would load any pickle, which could run code."""

    def find_class(self, module: str, name: str) -> Any:
        is_a_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_a_dtype or name in _INDEX_CLASSES.get(module, ())):
            raise _NotPlain(f"{module}.{name}")
        return super().find_class(module, name)


_INDEX_CLASSES: Mapping[str, Iterable[str]] = frozendict(
    {
        "torch": ("Size",),
        "torch.serialization": ("_get_layout",),
        "pathlib": ("PosixPath", "WindowsPath"),
        "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
        "torch.distributed.checkpoint.metadata": (
            *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
            *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
        ),
    }
)


def _reader(folder: str, *, weights_only: bool) -> Any:
    try:
        with open(f"{folder}/{_INDEX}", "rb") as file:
            index = (_IndexUnpickler if weights_only else pickle.Unpickler)(file).load()
    except Exception as error:  # Garbage can raise any.
        raise _unreadable(folder, error) from error
    reader: Any = dcp.FileSystemReader(folder)
    reader.read_metadata = lambda **_: index
    return reader


def _load(values: dict[str, Any], reader: Any, *, weights_only: bool) -> None:
    def load_bytes(item: Any, data: io.BytesIO) -> None:
        objects[item.dest_index.fqn] = torch.load(data, weights_only=weights_only)

    objects: dict[str, Any] = {}
    planner: Any = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.load_bytes = load_bytes
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns that there is no process group.
            dcp.load(values, storage_reader=reader, planner=planner, no_dist=True)
    except dcp.CheckpointException as error:
        raise _unreadable(reader.path, next(iter(error.failures.values()))[0]) from error
    values.update(objects)


def _unreadable(folder: object, error: BaseException) -> ValueError:
    if isinstance(error, _NotPlain) or "Weights only load failed" in str(error):
        return ValueError(f"{folder} holds more than weights, and loading it could run code. {TRUST}.")
    return ValueError(
        f"The sharded checkpoint's parts in {folder} cannot be read ({str(error).partition('\n')[0] or repr(error)}). "
        "Every machine needs the whole folder, with its hidden files and the parts of all ranks."
    )
