"""Running further members only on the samples that are still in doubt."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_snapshot.base.structure import leaves, map_tensors, replaced, tensors_in
from lightning_snapshot.base.tensors import sum_dtype
from lightning_snapshot.ensemble.averaging import class_dimension
from lightning_snapshot.ensemble.inputs import Inputs
from lightning_snapshot.ensemble.outputs import cast_back


def run_until_sure(
    run: Callable[[int, Inputs], Any], inputs: Inputs, shares: Sequence[float], margin: float, temperature: float
) -> Any:
    """The log of each sample's mean softmax over the newest members, using only as many as reach `margin`.

    Args:
        run: Gives a member's output.
        inputs: The whole batch.
        shares: The members' shares, oldest first.
        margin: How far apart the running mean's two best classes must be.
        temperature: What the result is divided by.
    """
    size = _batch_size(inputs)
    members = [member for member in reversed(range(len(shares))) if shares[member]]
    first = run(members[0], inputs)
    logits = _logits(first, size)
    # The logs of sums of probabilities, in units of the first member's share. They are normalised at the end.
    result = running = logits.log_softmax(1, sum_dtype(logits.dtype))
    rows, seen = torch.arange(size, device=logits.device), 1.0
    for member in members[1:]:
        best, second = running.topk(2).values.exp().unbind(1)
        (unsure,) = (best - second < margin * seen).nonzero(as_tuple=True)
        if not len(unsure):
            break
        rows, share = rows.index_select(0, unsure), shares[member] / shares[members[0]]
        inputs = map_tensors(lambda tensor: tensor.index_select(0, unsure.to(tensor.device)), inputs)  # noqa: B023
        latest = _logits(run(member, inputs), len(rows)).log_softmax(1, result.dtype)
        running = torch.logaddexp(running.index_select(0, unsure), latest if share == 1 else latest + math.log(share))
        result, seen = result.index_copy(0, rows, running), seen + share
    result = (result / temperature).log_softmax(1)
    return replaced(first, next(iter(tensors_in(first))), cast_back(result, logits.dtype))


def _batch_size(inputs: Inputs) -> int:
    sizes = {tensor.shape[:1] for tensor in tensors_in(inputs).values()}
    # Deeper than ("args", 0) is inside a container, whose items might be one for each sample.
    unsplittable = [
        leaf
        for path, leaf in leaves(inputs)
        if not isinstance(leaf, Tensor | None)
        and not (isinstance(leaf, int | float | str) and not any(isinstance(key, int) for key in path[2:]))
    ]
    if len(sizes) != 1 or () in sizes or unsplittable:
        shapes = [tuple(tensor.shape) for tensor in tensors_in(inputs).values()]
        others = f" and a {type(unsplittable[0]).__name__}" if unsplittable else ""
        raise ValueError(
            "`early_exit` needs inputs that are all tensors with the batch as their first dimension, but got shapes "
            f"{shapes}{others}. Leave it out for this model."
        )
    return sizes.pop()[0]


def _logits(output: Any, size: int) -> Tensor:
    tensors = list(tensors_in(output).values())
    if len(tensors) != 1 or tensors[0].ndim != 2 or len(tensors[0]) != size:
        raise ValueError(
            f"`early_exit` needs batch-first inputs and one output of shape (batch, classes), but {size} rows in gave "
            f"{[tuple(tensor.shape) for tensor in tensors]}. Leave it out for this model."
        )
    class_dimension(tensors[0].shape, 1)
    return tensors[0]
