"""Aligning a language model's labels with its logits. Hugging Face's models shift them inside, for their loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightning_snapshot.base.names import NO_LABEL
from lightning_snapshot.ensemble.generation import can_generate
from lightning_snapshot.ensemble.inputs import Inputs


class Language:
    """Shifts labels so that each belongs to the logits at the same position.

    Args:
        model: The model.
        is_unpacked: Whether the user has said what the inputs and labels are.
    """

    def __init__(self, model: nn.Module, *, is_unpacked: bool) -> None:
        self._generator: Any = next(filter(can_generate, model.modules()), None)
        self._is_unpacked = is_unpacked

    def aligned(self, batch: Any, inputs: Inputs, labels: Any) -> tuple[Inputs, Any]:
        """The inputs with whatever the model would derive from the labels, and the labels with NaN for none."""
        if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point():
            return inputs, labels
        generator, is_hugging_faces = self._generator, isinstance(batch, Mapping) and not self._is_unpacked
        if generator is not None and generator.config.is_encoder_decoder:
            if is_hugging_faces and "decoder_input_ids" not in inputs.kwargs:
                shifted = generator.prepare_decoder_input_ids_from_labels(labels=labels)
                inputs = inputs._replace(kwargs={**inputs.kwargs, "decoder_input_ids": shifted})
            return inputs, labels
        tokens = inputs.kwargs.get("input_ids", next(iter(inputs.args), None))
        if not isinstance(tokens, Tensor) or tokens.shape != labels.shape:
            return inputs, labels
        are_the_inputs = _agree(labels, tokens) and bool((labels != NO_LABEL).any())
        if generator is None:
            if are_the_inputs and not (self._is_unpacked or tokens.is_floating_point()):
                raise ValueError(
                    "The labels are the input tokens, so it is not clear whether the model predicts each token or the "
                    "next. Use `monitor`, or give `unpack`, such as `lambda ids: (ids[:, :-1], ids[:, 1:])`."
                )
            return inputs, labels
        if are_the_inputs or (is_hugging_faces and not _agree(labels[:, :-1], tokens[:, 1:])):
            return inputs, pad(labels[:, 1:].cpu().double(), (0, 1), value=torch.nan)
        return inputs, labels


def _agree(labels: Tensor, tokens: Tensor) -> bool:
    return bool(((labels == tokens.to(labels.device)) | (labels == NO_LABEL)).all())
