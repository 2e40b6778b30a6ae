"""``lightning-snapshot inspect``."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning_snapshot.base.names import listed
from lightning_snapshot.base.structure import tensors_in
from lightning_snapshot.base.tensors import identity
from lightning_snapshot.storage import files
from lightning_snapshot.storage.ensemble_file import saved_in
from lightning_snapshot.storage.folder import files_in, name_of
from lightning_snapshot.storage.formats import average_states
from lightning_snapshot.storage.importers import WeightSets, is_a_model_folder, weight_sets, weight_sets_at
from lightning_snapshot.storage.snapshot import header_of

_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors", ".pth.tar")


def inspect(path: str, *, weights_only: bool = True) -> None:
    """Print what a file, or each weight file in a folder, holds. Raises if any is damaged or missing."""
    location = files.locate(path)
    if not files.is_folder(location):
        _show(location, _describe(files.read(location, weights_only=weights_only), location))
        return
    if is_a_model_folder(location, None):
        found = weight_sets_at(location, None, weights_only=weights_only)
        _show(location, iter([found.kind, *_sets(found)]))
        return
    names = sorted(name for name in files.names_in(location) if name.endswith(_SUFFIXES))
    if not names:
        raise FileNotFoundError(f"{location} holds no checkpoints or snapshots. Give the folder that they are in.")
    faulty = []
    for name in names:
        try:
            _show(name, _describe(files.read(f"{location}/{name}", weights_only=weights_only), name))
        except (OSError, ValueError) as error:
            faulty.append(name)
            _show(name, iter([f"error: {error}"]))
    if runs := [file for file in files_in(location) if name_of(file.snapshot.path) not in faulty]:
        header = runs[-1].header(weights_only=weights_only)
        lineage = [name_of(snapshot.path) for snapshot in runs[-1].lineage(header)]
        title = "The folder reads as an unfinished run" if header.get("finished") is False else "The folder reads as"
        _show(title, (name if name in names else f"{name} (missing)" for name in lineage))
        faulty += [name for name in lineage if name not in names]
    if faulty:
        raise ValueError(f"These files are unreadable or missing: {listed(faulty)}. Restore them from a copy.")
    print(f"All {len(names)} files are whole.")


def _show(title: str, lines: Iterator[str]) -> None:
    for line in (title, *(f"  {line}" for line in lines)):
        print(line if line.isprintable() else ascii(line))  # Text from a file must not drive the terminal.


def _size(state: Any) -> str:
    tensors = {identity(tensor): tensor for tensor in tensors_in(state).values()}.values()
    dtypes = sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors})
    return f"{len(tensors)} tensors, {sum(tensor.numel() for tensor in tensors):,} values ({listed(dtypes)})"


def _summary(state: Mapping[str, Any]) -> str:
    return f"{_size(state)}: {listed(state, 2)}"


def _sets(found: WeightSets) -> Iterator[str]:
    for name, weights in (("average", found.ema), ("raw", found.raw)):
        yield f"{name}: {'none' if isinstance(weights, str) else _summary(weights)}"


def _describe(contents: Mapping[str, Any], path: str) -> Iterator[str]:
    header, found = header_of(contents, path), weight_sets(contents, path)
    facts = {
        "run": header.get("run"),
        "cycle": header.get("cycle"),
        "step": header.get("step", contents.get("global_step")),
    }
    yield ", ".join([found.kind, *(f"{name} {value}" for name, value in facts.items() if value is not None), "whole"])
    if saved := saved_in(contents, path):
        yield f"{len(saved.members)} members, together {_size(saved.members)}: {listed(saved.members[0], 2)}"
        yield from (f"{name}: {value}" for name, value in saved.settings.items() if value not in (None, False, [""]))
        yield from (f"{name}: not plain data, so `load` needs it" for name in saved.left_out)
        return
    if "sigma_rels" in header:
        yield f"averages of sigma_rel {listed(header['sigma_rels'])}: {_summary(contents['averages'][0])}"
        return
    yield from _sets(found)
    for key, state in average_states(contents).items():
        yield f"{key}: {state['tally']['updates']} updates"
    for title, key in (("frozen, left out", "frozen"), ("hyper-parameters left out", "omitted_hyper_parameters")):
        if header.get(key):
            yield f"{title}: {listed(header[key])}"
