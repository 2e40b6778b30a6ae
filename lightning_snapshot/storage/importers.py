"""Finding the raw weights and their average in this package's files and in other tools'."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor

from lightning_snapshot.base.arguments import choice, flag
from lightning_snapshot.base.names import clean, cleaned, listed
from lightning_snapshot.storage import diffusers_folder, files, prefixed
from lightning_snapshot.storage.formats import average_states, lightning_average_count, standalone_states
from lightning_snapshot.storage.snapshot import copied_state, header_of

type State = Mapping[str, Any]
_NO_AVERAGE = 'use which="raw" for the weights that it has'
_NO_UPDATE = 'its average was never updated; use which="raw"'
_NO_RAW = 'it has only the average; use which="ema", or a full checkpoint'
# By the buffer that tells whether it was ever updated: the kind of wrapper, and where it keeps the average.
_WRAPPERS = frozendict(initted=("ema-pytorch state", "ema_model."), n_averaged=("AveragedModel state", "module."))


class WeightSets(NamedTuple):
    """The sets of weights in a file. For a set that the file lacks, holds the error message to show."""

    kind: str
    ema: State | str
    raw: State | str


def load_weights(
    path: files.PathLike, which: Literal["ema", "raw"] = "ema", *, name: str | None = None, weights_only: bool = True
) -> dict[str, Any]:
    """Read a state dict from a checkpoint, with no Trainer.

    Reads this package's files and those of Lightning's `WeightAveraging`, ema-pytorch, timm, diffusers and
    torch's `AveragedModel`, and an average under ``model_ema.``. A plain checkpoint, state dict or
    safetensors file counts as raw.

    Args:
        path: A file, a sharded checkpoint, a folder of diffusers', or an fsspec URL.
        which: The average or the raw weights. It is an error if the file does not hold them.
        name: Which average, where a file has several.
        weights_only: ``False`` opens a file that could run code as it loads. Use it only on files that you trust.

    Example:
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lightning import Trainer
        >>> from lightning_snapshot import EMACallback
        >>> trainer = Trainer(max_steps=5, callbacks=[EMACallback()], barebones=True)
        >>> trainer.fit(BoringModel())
        >>> trainer.save_checkpoint("last.ckpt")
        >>> BoringModel().load_state_dict(load_weights("last.ckpt", "raw"))
        <All keys matched successfully>
    """
    choice("which", which, ("ema", "raw"))
    found = weight_sets_at(path, name, weights_only=flag("weights_only", weights_only))
    weights = getattr(found, which)
    if isinstance(weights, str):
        raise ValueError(f"{path} ({found.kind}) gives no {'average' if which == 'ema' else 'raw weights'}: {weights}.")
    return copied_state(weights)


def weight_sets_at(path: files.PathLike, name: str | None, *, weights_only: bool) -> WeightSets:
    """What a file holds, or a folder of diffusers'."""
    location = files.locate(path)
    read = partial(diffusers_folder.weights_in, weights_only=weights_only)
    if not is_a_model_folder(location, name):
        return weight_sets(files.read(path, weights_only=weights_only), path, name)
    if average := diffusers_folder.average_in(location, name):
        raw = read(beside) if (beside := diffusers_folder.raw_beside(average)) else None
        was_updated = diffusers_folder.updates_in(average)
        ema = diffusers_folder.with_trained_buffers(read(average), raw) if was_updated else _NO_UPDATE
        return WeightSets("diffusers EMAModel folder", ema, raw or _NO_RAW)
    return WeightSets("model folder", _NO_AVERAGE, read(location))


def is_a_model_folder(location: str, name: str | None) -> bool:
    """Whether `save_pretrained` wrote this folder, or an average inside it."""
    return files.is_folder(location) and (
        diffusers_folder.has_a_model(location) or diffusers_folder.average_in(location, name) is not None
    )


def main_weights(contents: State) -> State | None:
    """The state dict in a checkpoint, `contents` itself if it is a state dict, or ``None``."""
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(contents.get(key), Mapping):
            return contents[key]  # type: ignore[no-any-return]
    nests = any(isinstance(value, Mapping) and not str(key).endswith("_extra_state") for key, value in contents.items())
    return contents if not nests and any(isinstance(value, Tensor) for value in contents.values()) else None


def weight_sets(contents: State, path: object, name: str | None = None) -> WeightSets:
    """Tell which tool wrote `contents`, and where it put each set."""
    if "pytorch-lightning_version" in contents and "state_dict" not in contents:
        raise ValueError(f"{path} is part of a sharded checkpoint. Give its folder instead.")
    if states := average_states(contents):
        named = {key.partition("[")[2].removesuffix("]") or None: state for key, state in states.items()}
        return _from_our_states("EMACallback checkpoint", contents["state_dict"], named, name)
    if (states := standalone_states(contents)) and (weights := main_weights(contents)):
        return _from_our_states("model and EMA state", weights, states, name)
    if header := header_of(contents, path):
        if "ensemble" in header:
            advice = "read it with `SnapshotEnsembleModule.load`"
            return WeightSets("ensemble", advice, advice)
        if "save" in header:
            advice = "give its folder to `reconstruct_ema`"
            return WeightSets("post-hoc EMA file", advice, advice)
        kind, weights = "snapshot" if "cycle" in header else "weights-only checkpoint", contents["state_dict"]
        return (
            WeightSets(kind, weights, _NO_RAW) if header["weights"] == "ema" else WeightSets(kind, _NO_AVERAGE, weights)
        )
    if (count := lightning_average_count(contents)) is not None:
        ema = contents["state_dict"] if count else _NO_UPDATE
        return WeightSets("Lightning WeightAveraging checkpoint", ema, contents["current_model_state"])
    if "state_dict_ema" in contents:
        return WeightSets("timm checkpoint", _unwrapped(contents["state_dict_ema"]), _unwrapped(contents["state_dict"]))
    return _from_a_wrapper(contents, path, name) or _from_a_prefix(contents) or _without_an_average(contents)


def _from_our_states(kind: str, shipped: State, states: Mapping[Any, Any], name: str | None) -> WeightSets:
    scored = next((state for state in states.values() if state["holds"] == "ema"), None)
    raw = _overlaid(shipped, scored["raw"]) if scored else shipped
    state = states.get(name) if name else scored or states.get(next(iter(states)) if len(states) == 1 else None)
    ema: State | str
    if state is None:
        ema = f"choose `name` from {listed(map(repr, states))}"
    elif not state["tally"]["updates"]:
        ema = _NO_UPDATE
    else:
        base = shipped if state is scored else raw
        ema = base if isinstance(base, str) else _overlaid(base, state["shadow"] | state.get("refreshed", {}))
    return WeightSets(kind, ema, raw)


def _overlaid(base: State, tensors: State) -> State | str:
    if unknown := tensors.keys() - cleaned(base).keys():
        return (
            f"the module renamed or dropped {listed(sorted(unknown))} when saving, so only the module can place "
            "them; load it through a Trainer with `ckpt_path`, and ask the EMACallback"
        )
    result = OrderedDict((key, tensors.get(clean(key), value)) for key, value in base.items())
    vars(result).update(getattr(base, "__dict__", {}))
    return result


def _under(state: State, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _unwrapped(state: State) -> State:
    return _under(state, "module.") if all(key.startswith("module.") for key in state) else state


def _mappings(contents: State) -> Iterator[tuple[str, State]]:
    """`contents` and each dict directly in it, with its key as a prefix."""
    for key, value in (("", contents), *contents.items()):
        if isinstance(value, Mapping) and all(isinstance(inner, str) for inner in value):
            yield "" if key in ("", "state_dict") else f"{key}.", value


def _from_a_wrapper(contents: State, path: object, name: str | None) -> WeightSets | None:
    """An ema-pytorch `EMA` or an `AveragedModel`, saved alone, in a dict, or as part of a larger module."""
    found: dict[str, WeightSets] = {}
    for outer, state in _mappings(contents):
        for key, updated in state.items():
            counter = key.rpartition(".")[2]
            if counter not in _WRAPPERS:
                continue
            (kind, average), prefix = _WRAPPERS[counter], key.removesuffix(counter)
            if ema := _under(state, prefix + average):
                others = {other: value for other, value in state.items() if not other.startswith(prefix)}
                beside = main_weights(contents) if outer else others
                raw = _under(state, f"{prefix}online_model.") or (beside is not state and beside) or _NO_RAW
                found[(outer + prefix).rstrip(".")] = WeightSets(kind, ema if updated else _NO_UPDATE, raw)
    if len(found) > 1 and name not in found:
        raise ValueError(f"{path} holds several averages. Choose `name` from {listed(map(repr, found))}.")
    return found.get(name or "") or next(iter(found.values()), None)


def _from_a_prefix(contents: State) -> WeightSets | None:
    """An average under ``model_ema.`` in the state dict, or under that key beside it."""
    average, raw = prefixed.split(main_weights(contents) or {})
    average = average or contents.get(prefixed.KEY)  # type: ignore[assignment]
    if not (raw and average and isinstance(average, Mapping)) or "shadow_params" in average:
        return None
    ema = prefixed.paired(average, raw) if prefixed.was_updated(average) else _NO_UPDATE
    return WeightSets(f"checkpoint with a {prefixed.KEY}", ema, raw)


def _without_an_average(contents: State) -> WeightSets:
    raw = main_weights(contents) or f"it has no state dict, only {listed(contents)}"
    states = [*(contents.get("optimizer_states") or ()), *(contents.get("callbacks") or {}).values()]
    if any(isinstance(state, Mapping) and state.keys() & {"ema", "ema_weights"} for state in states):
        advice = 'it lists tensors without names; load the "-EMA.ckpt" file beside it with which="raw"'
        return WeightSets("NeMo checkpoint", advice, raw)
    if any("shadow_params" in state for _, state in _mappings(contents)):
        advice = (
            "it lists tensors without names; apply it with that library's `copy_to` and save the model's state dict"
        )
        return WeightSets("torch_ema or diffusers state", advice, advice if "shadow_params" in contents else raw)
    return WeightSets("plain weights", _NO_AVERAGE, raw)
