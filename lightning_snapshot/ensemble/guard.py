"""A stand-in for values that differ between members, which fails when it is used."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_snapshot.base.names import listed
from lightning_snapshot.base.private import without_subclass_dispatch
from lightning_snapshot.base.structure import leaves

_DESCRIPTIONS = frozenset(
    "__len__ __hash__ size dim numel nelement element_size is_floating_point is_complex get_device "  # noqa: SIM905
    "stride storage_offset untyped_storage is_contiguous is_inference is_conj is_neg _is_view "  # torch.compile asks.
    "requires_grad_ new_empty new_zeros new_ones new_full new_tensor empty_like zeros_like ones_like".split()
)
_VIEWS_OF_VALUES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


class Guard(Tensor):
    """Has a member's shape, dtype and device, so `next(model.parameters()).device` works, but no values."""

    label: str

    @staticmethod
    def like(tensor: Tensor, label: str, device: torch.device | None = None) -> Guard:
        """A guard for `tensor`."""
        with torch.inference_mode(False):
            guard = (
                torch.empty((), dtype=tensor.dtype, device=device or tensor.device)
                .expand(tensor.shape)
                .as_subclass(Guard)
            )
        guard.label = label
        return guard

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.label}, which differs between members>"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        attribute = (
            getattr(getattr(func, "__self__", None), "__name__", None) if name in ("__get__", "__set__") else None
        )
        if name == "detach" or attribute == "data":
            return args[0]
        if name in ("to", "type_as") and not isinstance(args[0], Guard):  # `x.to(self.weight)` asks only for the kind.
            return args[0].to(args[1].device, args[1].dtype)
        if name in _DESCRIPTIONS or (attribute and attribute not in _VIEWS_OF_VALUES):
            with without_subclass_dispatch():
                return func(*args, **(kwargs or {}))
        labels = [leaf.label for _, leaf in leaves((args, kwargs)) if isinstance(leaf, Guard)]
        owner = labels[0].split(".")[0] if labels and "." in labels[0] else "..."
        raise RuntimeError(
            f"The model used {listed(labels) or 'a tensor'}, which differs between members, outside the call that is "
            "averaged. That would score one member in place of the ensemble. Set `target` to the submodule or "
            f'submodules that it calls, such as `target="{owner}"`. If the use is harmless, such as a logged L2 '
            'term, `outside_target="newest"` gives it the newest member\'s values.'
        )
