"""The keys and the format number that mark what this package writes."""

from collections.abc import Mapping
from typing import Any

FORMAT = 1
IN_PARTS = 2  # A state of format 1 whose tensors are in the parts of a sharded checkpoint.
HEADER = "lightning_snapshot"
AVERAGE_KEY = "EMACallback"
TRUST = "If you trust the file, pass `weights_only=False`, or `--no-weights-only` to the command"


def is_in_parts(state: object) -> bool:
    """Whether this is a callback's state whose tensors are still in the parts of a sharded checkpoint."""
    return isinstance(state, Mapping) and state.get("format") == IN_PARTS and "parts" in state


def check_format(record: Mapping[str, Any], what: object) -> None:
    """Refuse a record that this release cannot read."""
    if is_in_parts(record):
        raise ValueError(
            f"{what} has its tensors in {record['parts']}, inside the folder of a sharded checkpoint. Resume from that "
            "folder under FSDP, or give it to `load_weights`."
        )
    if record.get("format") != FORMAT:
        raise ValueError(
            f"{what} has format {record.get('format')!r}, and this release of lightning-snapshot reads format "
            f"{FORMAT}. If a newer release wrote it, upgrade."
        )


def average_states(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The states of a checkpoint's `EMACallback`s, by state key."""
    callbacks = checkpoint.get("callbacks") or {}
    states = {key: state for key, state in callbacks.items() if str(key).partition("[")[0] == AVERAGE_KEY}
    # Other projects have callbacks of the same name.
    ours = {key: state for key, state in states.items() if "format" in state}
    for key, state in ours.items():
        check_format(state, f"The checkpoint's {key} state")
    return ours


def standalone_states(contents: Mapping[str, Any]) -> dict[str, Any]:
    """The `state_dict()`s of averages among the things that a user saved together, by their keys."""
    states = {key: state for key, state in contents.items() if is_average_state(state)}
    for key, state in states.items():
        check_format(state, f"The state {key!r}")
    return states


def is_average_state(value: object) -> bool:
    """Whether `value` is what an average's `state_dict()` returns."""
    return isinstance(value, Mapping) and {"format", "tally"} <= value.keys()


def lightning_average_count(checkpoint: Mapping[str, Any]) -> int | None:
    """How many updates Lightning's own `WeightAveraging` had made, or ``None`` if it did not write this checkpoint."""
    if "current_model_state" in checkpoint and "averaging_state" in checkpoint:
        return int(checkpoint["averaging_state"]["n_averaged"])
    return None
