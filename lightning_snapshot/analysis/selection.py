"""Choosing members, and telling a gain from noise."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

_RESAMPLES = 1000


def greedy_subset(essentials: Tensor, loss_of: Callable[[Tensor], Tensor]) -> list[int]:
    """Start from the best member, and add whichever helps most until none does.

    Args:
        essentials: ``(members, elements, numbers)``; a subset's are the mean of its members'.
        loss_of: Each element's loss.

    Example:
        >>> misses = torch.tensor([[[3.0]], [[-1.0]], [[2.0]]])
        >>> greedy_subset(misses, lambda miss: miss[..., 0] ** 2)
        [1, 2]
    """
    chosen: list[int] = []
    total, best = torch.zeros_like(essentials[0]), torch.inf
    while len(chosen) < len(essentials):
        losses = {
            member: float(loss_of((total + essentials[member]) / (len(chosen) + 1)).mean().nan_to_num(torch.inf))
            for member in reversed(range(len(essentials)))
            if member not in chosen
        }
        member = min(losses, key=losses.__getitem__)
        if chosen and losses[member] >= best:
            break
        chosen.append(member)
        total, best = total + essentials[member], losses[member]
    return sorted(chosen)


def _resamples(samples: int, generator: torch.Generator) -> Iterator[Tensor]:
    """How often each sample is drawn, for a few resamples at a time."""
    for rows in torch.arange(_RESAMPLES).split(max(1, (1 << 22) // samples)):
        draws = torch.randint(samples, (len(rows), samples), generator=generator)
        yield torch.zeros(draws.shape, dtype=torch.float64).scatter_add_(
            1, draws, torch.ones(1, dtype=torch.float64).expand(draws.shape)
        )


def bootstrap_means(sums: Tensor, sizes: Tensor, generator: torch.Generator) -> Tensor:
    """Each column's mean under each resampling of the samples. Columns are resampled alike, so they can be subtracted.

    Args:
        sums: ``(samples, columns)``: sums over each sample's elements, which are not independent of one another.
        sizes: The number of elements in each sample.
        generator: The source of randomness.
    """
    return torch.cat([counts @ sums / (counts @ sizes)[:, None] for counts in _resamples(len(sums), generator)])
