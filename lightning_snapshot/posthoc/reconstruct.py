"""Making an average of any width from the files of a `PostHocEMACallback`."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lightning.pytorch.utilities import rank_zero_info

from lightning_snapshot.base import arguments
from lightning_snapshot.base.mixing import mix
from lightning_snapshot.posthoc.profiles import Profile, fit_profile
from lightning_snapshot.posthoc.saves import SaveReader
from lightning_snapshot.storage import files
from lightning_snapshot.storage.folder import RunFile, lineage, require
from lightning_snapshot.storage.snapshot import Snapshot, header_of

_POOR_FIT = 0.05


class _Fit(NamedTuple):
    saves: list[Snapshot]
    coefficients: list[float]  # For each save, for each width.
    error: float


type Saves = files.PathLike | Sequence[files.PathLike]


def _listed_saves(paths: Sequence[files.PathLike]) -> list[Snapshot]:
    found = [RunFile.at(files.locate(path)) for path in paths]
    saves = sorted((file.snapshot for file in found if file), key=lambda save: save.step)
    if len({file.run if file else None for file in found} | {None}) != 2 or len({s.step for s in saves}) < len(found):
        raise arguments.invalid(
            "dirpath", paths, "a folder, or files of one run and of different steps, as they were named"
        )
    return saves


def _fit(dirpath: Saves, sigma_rel: float, step: int | None, weights_only: bool) -> _Fit:
    if isinstance(dirpath, str | os.PathLike):
        saves, is_a_folder = lineage(dirpath, weights_only=weights_only), True
    else:
        saves, is_a_folder = _listed_saves(dirpath), False
    newest = saves[-1].path
    widths = header_of(files.read(newest, verify=False, weights_only=weights_only), newest).get("sigma_rels")
    if widths is None:
        raise ValueError(f"{dirpath} holds snapshots. Give the folder of a PostHocEMACallback.")
    step = arguments.optional_count("step", step) or saves[-1].step
    if step > saves[-1].step:
        raise arguments.invalid("step", step, f"at most that of the last save, {saves[-1].step}")
    saves = saves[: 1 + sum(save.step < step for save in saves)]
    if is_a_folder:
        require(saves)
    return _Fit(
        saves, *fit_profile([Profile(s.step, width) for s in saves for width in widths], Profile(step, sigma_rel))
    )


def profile_error(dirpath: Saves, *, sigma_rel: float, step: int | None = None, weights_only: bool = True) -> float:
    """The relative L2 error with which `reconstruct_ema` can match this width's weighting of the steps.

    Example:
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lightning import Trainer
        >>> from lightning_snapshot import PostHocEMACallback
        >>> posthoc = PostHocEMACallback(save_every_n_steps=4)
        >>> Trainer(max_steps=32, callbacks=[posthoc], barebones=True).fit(BoringModel())
        >>> profile_error(posthoc.folder, sigma_rel=0.08) < 0.05
        True
    """
    return _fit(dirpath, sigma_rel, step, weights_only).error


def reconstruct_ema(
    dirpath: Saves, *, sigma_rel: float, step: int | None = None, weights_only: bool = True
) -> dict[str, Any]:
    """The state dict that ``EMACallback(PowerFunction(sigma_rel))`` would have had. Logs the `profile_error`.

    Args:
        dirpath: The folder of a `PostHocEMACallback`, or a list of its files.
        sigma_rel: The width, as a share of the run.
        step: The number of steps done; by default that of the last save.
        weights_only: ``False`` opens files that could run code as they load.

    Example:
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lightning import Trainer
        >>> from lightning_snapshot import PostHocEMACallback
        >>> posthoc = PostHocEMACallback(save_every_n_steps=4)
        >>> Trainer(max_steps=32, callbacks=[posthoc], barebones=True).fit(BoringModel())
        >>> BoringModel().load_state_dict(reconstruct_ema(posthoc.folder, sigma_rel=0.08))
        <All keys matched successfully>
    """
    saves, coefficients, error = _fit(dirpath, sigma_rel, step, weights_only)
    message = (
        f"The average of sigma_rel={sigma_rel:g} is fitted from {len(saves)} saves with a profile error of {error:.2g}."
    )
    if error > _POOR_FIT:
        warnings.warn(f"{message} Choose a width or step nearer to the saved ones, or save more often.", stacklevel=2)
    else:
        rank_zero_info(message)

    def averages() -> Iterator[tuple[str, Mapping[str, Any]]]:
        reader = SaveReader(saves, weights_only=weights_only)
        for save in reversed(saves):
            yield from ((save.path, state) for state in reversed(reader.averages(save)))

    remaining = averages()
    newest, others = next(remaining), ((*item, c) for item, c in zip(remaining, coefficients[-2::-1], strict=True))
    result = mix(newest, others, "Give an earlier `step`, or a list of the other files.")
    for key, value in result.items():
        if key.endswith("running_var"):  # Some coefficients are negative.
            value.clamp_(min=0)
    return result
