"""Turning a model in training into the contents of a snapshot file."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import lightning
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.divergence import diverged, not_finite
from lightning_snapshot.base.names import STATISTICS, clean, cleaned
from lightning_snapshot.base.tensors import fingerprint
from lightning_snapshot.storage.formats import HEADER
from lightning_snapshot.storage.snapshot import plain_state_dict, split_plain
from lightning_snapshot.training.strategies import RankLayout

type Fingerprints = dict[str, tuple[Any, int]]


def _fingerprints(state: Mapping[str, Any]) -> Fingerprints:
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    return {name: (tensor.dtype, fingerprint(tensor, tensor.dtype)) for name, tensor in tensors.items()}


def _frozen(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    parameters = cleaned(dict(model.named_parameters(remove_duplicate=False))) if state else {}
    frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
    return {key: value for key, value in state.items() if clean(key) in frozen}


def frozen_fingerprints(trainer: Trainer, layout: RankLayout, *, save_frozen: bool) -> Fingerprints:
    """Check that the model can be saved, and fingerprint the frozen parameters to leave out. Collective."""
    if save_frozen and layout.model_is_sharded:
        return {}
    state = plain_state_dict(layout.whole_state_dict(every_rank=False))
    return {} if save_frozen or not trainer.is_global_zero else _fingerprints(_frozen(layout.model, state))


def divergence_check(model: nn.Module) -> Callable[[dict[str, Any]], None]:
    """A function that raises if a snapshot has diverged. A parameter that is infinite already counts as a mask."""
    parameters = cleaned(dict(model.named_parameters(remove_duplicate=False)))
    masks = set(not_finite(parameters))

    def check(contents: dict[str, Any]) -> None:
        found = cleaned(not_finite(contents["state_dict"]))
        trained = (name for name in found if name in parameters or name.endswith(STATISTICS))
        if names := [name for name in trained if name not in masks or found[name].isnan().any()]:
            cycle = f"Cycle {contents[HEADER]['cycle']}"
            raise RuntimeError(
                f"{diverged(cycle, names)} It gives no snapshot, and the earlier ones are kept. Resume from an earlier "
                "checkpoint with a lower `max_lr`."
            )

    return check


def capture(trainer: Trainer, layout: RankLayout, base: Fingerprints, source: str) -> dict[str, Any] | None:
    """The contents of a snapshot, or ``None`` on a rank that does not write. Every rank must call this.

    The tensors share memory with the model.


    Args:
        trainer: The Trainer.
        layout: The module, holding the weights to capture.
        base: What `frozen_fingerprints` found. Parameters that are still frozen and unchanged are left out.
        source: Which weights these are.
    """
    model, state = trainer.lightning_module, layout.whole_state_dict(every_rank=False)
    checkpoint: dict[str, Any] = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": copy.copy(state),
        model.CHECKPOINT_HYPER_PARAMS_KEY: dict(model.hparams),
        model.CHECKPOINT_HYPER_PARAMS_NAME: private.hparams_name(model),
    }
    # `load_from_checkpoint` will look for what this hook adds. Hooks written for full checkpoints expect these keys.
    absent: dict[str, Any] = {"loops": {}, "callbacks": {}, "optimizer_states": [], "lr_schedulers": []}
    checkpoint |= absent
    model.on_save_checkpoint(checkpoint)
    if not trainer.is_global_zero:
        return None

    weights = plain_state_dict(checkpoint.pop("state_dict"))
    watched = _frozen(model, {key: value for key, value in state.items() if key in base or key not in weights})
    left_out = {key: mark for key, mark in _fingerprints(watched).items() if key not in weights or base[key] == mark}
    for key in left_out:
        weights.pop(key, None)
    hparams, other_hparams = split_plain(checkpoint.pop(model.CHECKPOINT_HYPER_PARAMS_KEY, {}))
    entries, other_entries = split_plain({key: value for key, value in checkpoint.items() if key not in absent})
    header = {
        "weights": source,
        "frozen": left_out,
        "omitted_hyper_parameters": other_hparams,
        "omitted_entries": other_entries,
    }
    return {**entries, "state_dict": weights, model.CHECKPOINT_HYPER_PARAMS_KEY: hparams, HEADER: header}
