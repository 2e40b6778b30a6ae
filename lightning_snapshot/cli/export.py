"""``lightning-snapshot export``."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
lazy import safetensors.torch

from lightning_snapshot.analysis.soup import soup
from lightning_snapshot.base.names import clean, cleaned, listed
from lightning_snapshot.base.tensors import compact
from lightning_snapshot.posthoc.reconstruct import reconstruct_ema
from lightning_snapshot.storage import files
from lightning_snapshot.storage.formats import FORMAT, HEADER
from lightning_snapshot.storage.importers import is_a_model_folder, load_weights
from lightning_snapshot.storage.sources import resolve


def export(
    *,
    source: str,
    output: str,
    which: Literal["ema", "raw", "soup"] | None,
    sigma_rel: float | None,
    step: int | None,
    last: int | None,
    name: str | None,
    dtype: str | None,
    strip_prefix: str | None,
    force: bool,
    weights_only: bool,
) -> None:
    """Write one set of weights as a plain file. The arguments are the command's options."""
    output = files.locate(output)
    if files.is_folder(output) or not output.lower().endswith((".safetensors", ".pt", ".pth", ".bin")):
        raise ValueError(f"{output} cannot be the output. It must be a file ending in .safetensors, .pt, .pth or .bin.")
    if files.exists(output) and not force:
        raise FileExistsError(f"{output} exists. Choose another name, or add --force to replace it.")
    if (step is not None and sigma_rel is None) or (last is not None and which != "soup"):
        raise ValueError("An option would have no effect: --step goes with --sigma-rel, and --last with --which soup.")
    if sigma_rel is not None:
        state = reconstruct_ema(source, sigma_rel=sigma_rel, step=step, weights_only=weights_only)
    elif which == "soup":
        state = soup(resolve(source, last, weights_only=weights_only))
    elif files.is_folder(source) and not is_a_model_folder(files.locate(source), name):
        raise ValueError(f"{source} is a folder. Give one of its files, or add --which soup or --sigma-rel.")
    else:
        state = load_weights(source, which or "ema", name=name, weights_only=weights_only)

    total, state = len(state), _submodule(cleaned(state), strip_prefix)
    state = _converted(state, getattr(torch, dtype)) if dtype else state
    if output.lower().endswith(".safetensors"):
        data = _as_safetensors(state)
        files.write_whole(output, lambda file: file.write(data))
    else:
        files.write_whole(output, partial(torch.save, state))
    left_out = f", leaving out {total - len(state)} outside {strip_prefix}" if total > len(state) else ""
    print(f"Wrote {len(state)} tensors to {output}{left_out}.")


def _submodule(state: dict[str, Any], prefix: str | None) -> dict[str, Any]:
    if not prefix:
        return state
    start = clean(prefix.strip().rstrip(".")) + "."
    inside = {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}
    if not inside:
        prefixes = listed(dict.fromkeys(key.split(".")[0] for key in state))
        raise ValueError(f"No name starts with {start!r}. There are: {prefixes}. Give --strip-prefix one of those.")
    return inside


def _converted(state: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    done: dict[int, Tensor] = {}  # Tied tensors stay tied.
    for key, value in state.items():
        if isinstance(value, Tensor) and value.is_floating_point() and id(value) not in done:
            done[id(value)] = value.to(dtype)
            if (done[id(value)].isinf() & value.isfinite()).any():
                raise ValueError(f"{key} has values too large for {dtype}. Use bfloat16 or float32.")
    return {key: done.get(id(value), value) for key, value in state.items()}


def _as_safetensors(state: dict[str, Any]) -> bytes:
    if others := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise ValueError(f"safetensors holds only tensors, which {listed(others)} is not. Export to a .pt file.")
    # The format has no ties, and Hugging Face looks for "format".
    first_names = {id(value): key for key, value in state.items()}
    tensors = {key: (compact(v) if first_names[id(v)] == key else v.clone()).contiguous() for key, v in state.items()}
    return safetensors.torch.save(tensors, {"format": "pt", HEADER: str(FORMAT)})
