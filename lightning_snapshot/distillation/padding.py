"""Finding the positions that a batch marks as padding."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.names import LABEL_KEYS, NO_LABEL
from lightning_snapshot.base.structure import Path, tensors_in
from lightning_snapshot.base.tensors import is_float_or_complex
from lightning_snapshot.distillation.graph import Edge, upstream
from lightning_snapshot.ensemble.inputs import Inputs
from lightning_snapshot.ensemble.outputs import is_named

type MaskFunction = Callable[[Any], Tensor | None]

# Each name of a mask, and whether it is true at the real positions. Hugging Face's are; torch's are not.
_INPUT_MASKS = {"attention_mask": True, "src_key_padding_mask": False, "key_padding_mask": False, "padding_mask": False}
_DECODER_MASKS = {"decoder_attention_mask": True, "tgt_key_padding_mask": False}
_LENGTHS = ("lengths", "length", "lens", "seq_lens", "seq_lengths")
_WAY_OUT = "Give DistillationCallback `mask=lambda batch: ...`, true where a position counts, or None if all do."


class Padding:
    """Tells which positions of one target's outputs count.

    Args:
        target: The student's module.
        mask: The user's function, which replaces the search.
    """

    def __init__(self, target: nn.Module, mask: MaskFunction | None) -> None:
        self._mask, layers = mask, list(target.modules())
        parameters = inspect.signature(private.uncompiled_module(target).forward).parameters.values()
        self._arguments = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._has_a_decoder = any(
            isinstance(layer, nn.Transformer) or getattr(vars(layer).get("config"), "is_encoder_decoder", False)
            for layer in layers
        )
        self._width = next((layer.out_features for layer in reversed(layers) if isinstance(layer, nn.Linear)), None)
        self._is_time_major = False

    def counted(
        self, values: Tensor, *, over_classes: bool, batch: Any, inputs: Inputs, loss: Tensor, outputs: Collection[Edge]
    ) -> Tensor | None:
        """A mask that broadcasts to `values`, or ``None`` if all of them count.

        Args:
            values: The divergence at each position.
            over_classes: Whether it has been summed over classes. Otherwise its last dimension may hold features.
            batch: The batch of this step.
            inputs: The arguments of the target's call.
            loss: The module's own loss, whose `ignore_index` tells which label marks padding.
            outputs: The student's outputs. The search for `ignore_index` stops there.
        """
        if self._mask:
            return self._given(self._mask(batch), values)
        given = tensors_in(inputs.kwargs | dict(zip(self._arguments, inputs.args, strict=False)))
        in_batch = tensors_in(batch)
        named = {path[-1]: tensor for path, tensor in (in_batch | given).items() if path}
        is_a_decoder = self._has_a_decoder or "decoder_input_ids" in named
        masks = _DECODER_MASKS if is_a_decoder else _DECODER_MASKS | _INPUT_MASKS
        marks = [_real(named[name], masks[name]) for name in masks if name in named and named[name].ndim == 2]
        if not over_classes and values.ndim == 2 and values.shape[1] == self._width:
            return None  # The second dimension holds the last layer's features, not positions.
        for mark in marks:
            if (fitted := self._fitted(mark, values)) is not None:
                return fitted
        if values.ndim < 2 and not marks:
            return None
        lengths = next((named[name] for name in _LENGTHS if name in named and not is_a_decoder), None)
        if isinstance(lengths, Tensor) and lengths.ndim == 1 and values.ndim in ((2,) if over_classes else (2, 3)):
            return self._within(lengths, values)
        self._refuse_unclear_masks(given | in_batch, values)
        labels = self._labels(in_batch, given, values)
        if labels is None:
            if marks and over_classes and values.ndim == 2:
                raise ValueError(
                    f"The batch's mask of shape {tuple(marks[0].shape)} does not fit the output's positions, "
                    f"{tuple(values.shape)}. {_WAY_OUT}"
                )
            return None
        ignored = (private.ignore_index(node) for node, _ in upstream([loss], outputs))
        return labels != next((index for index in ignored if index is not None), NO_LABEL)

    def _given(self, mask: Tensor | None, values: Tensor) -> Tensor | None:
        if mask is None:
            return None
        if isinstance(mask, Tensor) and mask.shape == values.shape[: mask.ndim]:
            return _broadcastable(mask.to(values.device) != 0, values)
        found = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"`mask` gave {found}, which is not the start of the output's shape, {tuple(values.shape)}. "
            "Return a tensor with one value for each position."
        )

    def _fitted(self, mark: Tensor, values: Tensor) -> Tensor | None:
        """`mark`, of shape (samples, positions), reshaped to broadcast to `values`, or ``None`` if it does not fit."""
        mark, shape = mark.to(values.device), values.shape
        if values.ndim == 1:
            return mark.flatten() if mark.numel() == len(values) else None
        if mark.shape == shape[:2] or mark.T.shape == shape[:2]:
            if mark.shape[0] != mark.shape[1]:
                self._is_time_major = mark.shape != shape[:2]
            return _broadcastable(mark.T if self._is_time_major else mark, values)
        if mark.shape == (shape[0], shape[1] + 1):  # The step has cut off the last token, which is only a label.
            return _broadcastable(mark[:, :-1], values)
        return mark[:, None] if values.ndim == 3 and mark.shape == shape[::2] else None

    def _within(self, lengths: Tensor, values: Tensor) -> Tensor | None:
        steps = values.shape[1] if len(lengths) == len(values) else values.shape[0]
        return self._fitted(torch.arange(steps, device=values.device) < lengths.to(values.device)[:, None], values)

    def _refuse_unclear_masks(self, tensors: Mapping[Path, Tensor], values: Tensor) -> None:
        for path, tensor in tensors.items():
            is_third = len(path) == 1 and isinstance(path[0], int) and path[0] > 1 and tensor.dtype == torch.bool
            is_a_mask = is_third or (is_named(path[-1:], "mask", "masks", "valid") and path[-1] not in _INPUT_MASKS)
            if is_a_mask and tensor.ndim == 2 and tensor.shape == values.shape[:2]:
                raise ValueError(f"It is not clear whether {path[-1]!r} marks padding, and by which value. {_WAY_OUT}")

    def _labels(self, in_batch: Mapping[Path, Tensor], given: Mapping[Path, Tensor], values: Tensor) -> Tensor | None:
        """An integer for each position: its label if the batch has labels, and otherwise its input token."""
        inputs = set(map(id, given.values()))
        candidates = [
            (not path or path[-1] not in LABEL_KEYS, id(tensor) in inputs, tensor)
            for path, tensor in (*in_batch.items(), *given.items())
            if not is_float_or_complex(tensor) and tensor.dtype != torch.bool and tensor.shape == values.shape
        ]
        return min(candidates, key=lambda each: each[:2])[2].to(values.device) if candidates else None


def _real(mask: Tensor, is_true_if_real: bool) -> Tensor:
    return mask != 0 if is_true_if_real else mask == 0  # torch's additive masks are 0 at real positions too.


def _broadcastable(mask: Tensor, values: Tensor) -> Tensor:
    return mask.reshape(*mask.shape, *[1] * (values.ndim - mask.ndim))
