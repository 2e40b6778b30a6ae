"""Choosing members greedily, and bootstrap intervals for the gain."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

FOLDS = 5
_RESAMPLES = 1000
_MOST_ELEMENTS = 1 << 17


def greedy_subset(loss_terms: Tensor, loss_of: Callable[[Tensor], Tensor]) -> list[int]:
    """Start from the best member, and add whichever helps most until none does.

    Args:
        loss_terms: ``(members, elements, numbers)``. A subset's terms are the mean of its members' terms.
        loss_of: Gives each element's loss from a subset's terms.

    Example:
        >>> misses = torch.tensor([[[3.0]], [[-1.0]], [[2.0]]])
        >>> greedy_subset(misses, lambda miss: miss[..., 0] ** 2)
        [1, 2]
    """
    chosen: list[int] = []
    total, best = torch.zeros_like(loss_terms[0]), torch.inf
    while len(chosen) < len(loss_terms):
        losses = {
            member: float(loss_of((total + loss_terms[member]) / (len(chosen) + 1)).mean().nan_to_num(torch.inf))
            for member in reversed(range(len(loss_terms)))
            if member not in chosen
        }
        member = min(losses, key=losses.__getitem__)
        if chosen and losses[member] >= best:
            break
        chosen.append(member)
        total, best = total + loss_terms[member], losses[member]
    return sorted(chosen)


class Selection:
    """Chooses members on all folds but one. Past `_MOST_ELEMENTS`, it keeps a random share of the elements.

    Args:
        loss_of: Gives each element's loss from the mean of some members' loss terms.
        n_snapshots: How many of the members the greedy search may choose.
        generator: The source of randomness.
    """

    def __init__(self, loss_of: Callable[[Tensor], Tensor], n_snapshots: int, generator: torch.Generator) -> None:
        self._loss_of, self._n, self._generator = loss_of, n_snapshots, generator
        self._parts: list[tuple[Tensor, Tensor]] = []
        self._by_fold: list[list[int]] = []
        self._share, self._kept, self._seen, self._chosen_at = 1.0, 0, 0, 0

    def add(self, loss_terms: Tensor, folds: Tensor) -> None:
        """Add a batch's loss terms, and the fold of each element."""
        self._seen += len(folds)
        self._keep(loss_terms, folds, self._share)
        while self._kept > _MOST_ELEMENTS:
            joined = self._joined()
            self._parts, self._kept, self._share = [], 0, self._share / 2
            self._keep(*joined, 0.5)

    def by_fold(self) -> list[list[int]]:
        """For each fold, the greedy subset of the others. It is chosen again whenever the data has doubled."""
        if self._seen >= 2 * self._chosen_at:
            loss_terms, folds = self._joined()
            self._by_fold = [
                greedy_subset(loss_terms[: self._n, folds != fold], self._loss_of) for fold in range(FOLDS)
            ]
            self._chosen_at = self._seen
        return self._by_fold

    def on_all(self) -> list[int]:
        """The greedy subset of all folds."""
        return greedy_subset(self._joined()[0][: self._n], self._loss_of)

    def best(self, subsets: Mapping[str, list[int]], fold: int) -> str:
        """The name of the subset with the lowest loss outside this fold."""
        loss_terms, folds = self._joined()
        others = loss_terms[:, folds != fold]
        return min(
            subsets, key=lambda name: float(self._loss_of(others[subsets[name]].mean(0)).mean().nan_to_num(torch.inf))
        )

    def _keep(self, loss_terms: Tensor, folds: Tensor, share: float) -> None:
        kept = torch.rand(len(folds), generator=self._generator) < share
        self._parts.append((loss_terms[:, kept], folds[kept]))
        self._kept += len(self._parts[-1][1])

    def _joined(self) -> tuple[Tensor, Tensor]:
        loss_terms, folds = zip(*self._parts, strict=True)
        self._parts = [(torch.cat(loss_terms, 1), torch.cat(folds))]
        return self._parts[0]


def _resamples(samples: int, generator: torch.Generator) -> Iterator[Tensor]:
    """How often each sample is drawn, for a few resamples at a time."""
    for rows in torch.arange(_RESAMPLES).split(max(1, (1 << 19) // samples)):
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
