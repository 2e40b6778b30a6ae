"""Storing each tensor that training leaves alone, such as a frozen base, once for a whole folder."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_snapshot.base.names import clean, listed
from lightning_snapshot.base.tensors import fingerprint, is_plain, same
from lightning_snapshot.storage import files
from lightning_snapshot.storage.snapshot import Snapshot, header_of

type Stored = dict[
    str, tuple[int, tuple[Any, ...]]
]  # By key: the number of the save that holds it, and its fingerprint.

_SMALL = 4096  # Bytes. A tensor of this size is not worth a reference to another file.


def leave_out_stored(states: list[dict[str, Any]], model: nn.Module, stored: Stored, number: int) -> Stored:
    """Put ``None`` for each tensor that an earlier save holds, and make the others that are equal one object.

    Args:
        states: The averages of the save that is being made.
        model: The model.
        stored: What the earlier saves hold.
        number: This save's number.

    Returns:
        What the saves hold, this one included.
    """
    trained = {clean(name) for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    result: Stored = {}
    for key, value in list(states[0].items()):
        if not (is_plain(value) and all(same(state[key], value) for state in states[1:])):
            continue
        if clean(key) not in trained and value.nbytes > _SMALL:
            mark = (value.dtype, tuple(value.shape), fingerprint(value, value.dtype))
            result[key] = stored[key] if key in stored and stored[key][1] == mark else (number, mark)
        for state in states:
            state[key] = None if key in result and result[key][0] != number else value
    return result


class SaveReader:
    """Reads the complete averages of `saves`."""

    def __init__(self, saves: Sequence[Snapshot], *, weights_only: bool) -> None:
        self._paths, self._weights_only = {save.cycle: save.path for save in saves}, weights_only
        self._holders: dict[int, Mapping[str, Tensor]] = {}

    def averages(self, save: Snapshot) -> list[dict[str, Any]]:
        """One state dict for each width."""
        contents = files.read(save.path, weights_only=self._weights_only)
        elsewhere = header_of(contents, save.path).get("stored_in", {})
        if lacking := sorted(set(elsewhere.values()) - self._paths.keys()):
            raise FileNotFoundError(
                f"{save.path} needs the frozen weights in save {listed(lacking)}. Give that file too."
            )
        # Only the saves that this one refers to stay open.
        self._holders = {number: self._holders.get(number) or self._first(number) for number in set(elsewhere.values())}
        found = {key: self._holders[number][key] for key, number in elsewhere.items()}
        return [{**state, **found} for state in contents["averages"]]

    def _first(self, number: int) -> Mapping[str, Tensor]:
        return files.read(self._paths[number], weights_only=self._weights_only)["averages"][0]  # type: ignore[no-any-return]
