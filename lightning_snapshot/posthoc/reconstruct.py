"""Making an average of any width from the files of a `PostHocEMACallback`."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lightning.pytorch.utilities import rank_zero_info

from lightning_snapshot.base import arguments
from lightning_snapshot.base.mixing import mix
from lightning_snapshot.posthoc.profiles import Profile, fit_profile
from lightning_snapshot.storage import files
from lightning_snapshot.storage.folder import read_folder
from lightning_snapshot.storage.snapshot import Snapshot, header_of

_POOR_FIT = 0.05


class _Fit(NamedTuple):
    saves: list[Snapshot]
    coefficients: list[float]  # For each save, for each width.
    error: float


def _fit(dirpath: files.PathLike, sigma_rel: float, step: int | None) -> _Fit:
    saves = read_folder(dirpath)
    widths = header_of(files.read(saves[-1].path, verify=False), saves[-1].path).get("sigma_rels")
    if widths is None:
        raise ValueError(f"{dirpath} holds snapshots. Give the folder of a PostHocEMACallback.")
    step = arguments.optional_count("step", step) or saves[-1].step
    if step > saves[-1].step:
        raise arguments.invalid("step", step, f"at most that of the last save, {saves[-1].step}")
    saves = saves[: 1 + sum(save.step < step for save in saves)]
    return _Fit(
        saves, *fit_profile([Profile(s.step, width) for s in saves for width in widths], Profile(step, sigma_rel))
    )


def profile_error(dirpath: files.PathLike, *, sigma_rel: float, step: int | None = None) -> float:
    """The relative L2 error with which `reconstruct_ema` can match this width's weighting of the steps."""
    return _fit(dirpath, sigma_rel, step).error


def reconstruct_ema(dirpath: files.PathLike, *, sigma_rel: float, step: int | None = None) -> dict[str, Any]:
    """The state dict that ``EMACallback(PowerFunction(sigma_rel))`` would have had. Logs the `profile_error`.

    Args:
        dirpath: The folder of a `PostHocEMACallback`.
        sigma_rel: The width, as a share of the run.
        step: The number of steps done; by default that of the last save.
    """
    saves, coefficients, error = _fit(dirpath, sigma_rel, step)
    message = (
        f"The average of sigma_rel={sigma_rel:g} is fitted from {len(saves)} saves with a profile error of {error:.2g}."
    )
    if error > _POOR_FIT:
        warnings.warn(f"{message} Choose a width or step nearer to the saved ones, or save more often.", stacklevel=2)
    else:
        rank_zero_info(message)

    def averages() -> Iterator[tuple[str, Mapping[str, Any]]]:
        for save in reversed(saves):
            yield from ((save.path, state) for state in reversed(files.read(save.path)["averages"]))

    remaining = averages()
    newest = next(remaining)[1]
    result = mix(newest, ((*item, c) for item, c in zip(remaining, coefficients[-2::-1], strict=True)))
    for key, value in result.items():
        if key.endswith("running_var"):  # Some coefficients are negative.
            value.clamp_(min=0)
    return result
