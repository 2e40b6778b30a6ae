"""The user's choice of what to average."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from lightning_snapshot.base import private
from lightning_snapshot.base.names import STATISTICS, clean, listed
from lightning_snapshot.base.slots import Slot, slots_of
from lightning_snapshot.base.tensors import is_float_or_complex


@dataclass(frozen=True)
class Selection:
    """Selects parameters, normalization statistics and the buffers in `include`, except those in `exclude`."""

    statistics: bool
    include: tuple[str, ...]
    exclude: tuple[str, ...]

    def accepts(self, slot: Slot) -> bool:
        """Whether a tensor in this slot is averaged, unless it is excluded."""
        if not slot.is_buffer:
            return True
        is_named = (self.statistics and slot.key in STATISTICS) or _matches(slot.name, self.include)
        return is_named and _could_be_averaged(slot)

    def excludes(self, name: str) -> bool:
        """Whether the tensor of this name stays live."""
        return _matches(name, self.exclude)

    def check(self, model: nn.Module) -> None:
        """Refuse a pattern that matches nothing."""
        slots = slots_of(model) if self.include or self.exclude else []
        buffers = [slot for slot in slots if slot.is_buffer and _could_be_averaged(slot)]
        for argument, patterns, candidates, kind in (
            ("exclude", self.exclude, slots, "parameter or buffer"),
            ("include", self.include, buffers, "floating-point buffer in the state dict"),
        ):
            for pattern in patterns:
                if not any(_matches(slot.name, (pattern,)) for slot in candidates):
                    names = listed(slot.name for slot in candidates) or "none"
                    raise ValueError(
                        f"`{argument}` pattern {pattern!r} matches no {kind}. The model has: {names}. "
                        "Correct the pattern, or leave it out."
                    )


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether a pattern matches this tensor or a module above it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in map(clean, patterns))


def _could_be_averaged(slot: Slot) -> bool:
    return private.is_persistent(slot.module, slot.key) and (slot.tensor is None or is_float_or_complex(slot.tensor))
