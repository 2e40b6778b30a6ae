"""Fitting one power-function average with a mix of others (Karras et al. 2024, arXiv 2312.02696)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_snapshot.ema.decay import power_exponent


class Profile(NamedTuple):
    """The weight that an average of width `sigma_rel`, read at `step`, gives to each step before it."""

    step: int
    sigma_rel: float


def _inner_products(rows: Sequence[Profile], columns: Sequence[Profile]) -> NDArray[np.float64]:
    exponents = {width: power_exponent(width) for width in {profile.sigma_rel for profile in (*rows, *columns)}}
    ta, ga = np.array([(p.step, exponents[p.sigma_rel]) for p in rows], dtype=np.float64).T[:, :, None]
    tb, gb = np.array([(p.step, exponents[p.sigma_rel]) for p in columns], dtype=np.float64).T[:, None, :]
    later = np.maximum(ta, tb)
    overlap = (np.minimum(ta, tb) / later) ** np.where(ta <= tb, gb, ga)
    return np.asarray((ga + 1) * (gb + 1) * overlap / ((ga + gb + 1) * later))


def fit_profile(saved: Sequence[Profile], wanted: Profile) -> tuple[list[float], float]:
    """The least-squares coefficients of `saved`, scaled to sum to 1, and the relative L2 error that remains.

    >>> coefficients, error = fit_profile([Profile(100, 0.05), Profile(100, 0.10)], Profile(100, 0.10))
    >>> [round(abs(c), 6) for c in coefficients], round(error, 6)
    ([0.0, 1.0], 0.0)
    """
    gram, overlaps = _inner_products(saved, saved), _inner_products(saved, [wanted])[:, 0]
    coefficients = np.linalg.lstsq(gram, overlaps, rcond=None)[0]
    coefficients /= coefficients.sum()
    size = _inner_products([wanted], [wanted])[0, 0]
    residual = size - 2 * coefficients @ overlaps + coefficients @ gram @ coefficients
    return coefficients.tolist(), float(np.sqrt(max(residual, 0) / size))
