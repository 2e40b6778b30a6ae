"""Averaging snapshots' weights instead of their predictions."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_snapshot.analysis.batches import Unpack, batches
from lightning_snapshot.analysis.feed import feeding
from lightning_snapshot.base import private
from lightning_snapshot.base.arguments import shares
from lightning_snapshot.base.mixing import mix
from lightning_snapshot.storage.sources import Sources, load, resolve


def soup(snapshots: Sources, weights: Sequence[float] | None = None, *, weights_only: bool = True) -> dict[str, Any]:
    """A state dict with the mean of the snapshots' weights. Integer tensors are the newest snapshot's.

    A model with BatchNorm needs `recalibrate_batchnorm` afterwards.

    >>> soup([{"w": torch.tensor(1.0)}, {"w": torch.tensor(5.0)}], weights=[3, 1])
    {'w': tensor(2.)}
    """
    sources = resolve(snapshots, weights_only=weights_only)
    used = [(index, share) for index, share in enumerate(shares(weights, len(sources))) if share]
    newest = used.pop()[0]

    def titled(index: int) -> tuple[str, Mapping[str, Any]]:
        loaded = load(sources[index], index)
        return loaded.title(index), loaded.state

    return mix(titled(newest), ((*titled(index), share) for index, share in used), "Leave it out.")


def recalibrate_batchnorm(model: nn.Module, dataloader: Iterable[Any], *, unpack: Unpack | None = None) -> None:
    """Replace, in place, the BatchNorm statistics with fresh ones from one pass over the data.

    Unlike torch's `update_bn`, dropout is off, as it will be in use, and batches count by their size.
    If the pass fails, the old statistics stay. So do those of a layer that it does not reach.

    Args:
        model: The model. Its mode is left as it was.
        dataloader: Training data. It goes through a LightningModule's batch transfer hooks.
        unpack: Gives a batch's ``(inputs, labels)``, if its layout is unusual.

    Example:
        >>> model = nn.BatchNorm1d(1)
        >>> recalibrate_batchnorm(model, [torch.tensor([[1.0], [3.0]])])
        >>> model.running_mean
        tensor([2.])
    """
    recalibrate(model, dataloader, unpack, None)


@torch.no_grad()
def recalibrate(model: nn.Module, dataloader: Iterable[Any], unpack: Unpack | None, datamodule: Any) -> None:
    """`recalibrate_batchnorm`, with the batch transfer hooks of a datamodule."""
    with recalibrating(model) as norms:
        if norms:
            with feeding(model, next(norms[0].buffers()).device, datamodule=datamodule, training=True) as feed:
                for _, inputs, _ in batches(dataloader, unpack, feed, None):
                    model(*inputs.args, **inputs.kwargs)


@contextmanager
def recalibrating(model: nn.Module) -> Iterator[list[Any]]:
    """A block in evaluation mode, whose forward passes replace the statistics. It gives the layers that have any."""
    norms: list[Any] = [
        each for each in model.modules() if isinstance(each, private.BatchNorm) and each.running_mean is not None
    ]
    modes = [(module, module.training) for module in model.modules()]
    before = {norm: (norm.momentum, copy.deepcopy(norm.state_dict())) for norm in norms}
    seen: dict[nn.Module, int] = dict.fromkeys(norms, 0)

    def weigh_batch(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        if not seen[norm]:
            norm.reset_running_stats()
        size = inputs[0].numel() // inputs[0].shape[1]
        norm.training = size > 1  # One value has no variance.
        seen[norm] += size * norm.training
        norm.momentum = size / max(seen[norm], 1)

    hooks = [norm.register_forward_pre_hook(weigh_batch) for norm in norms]
    try:
        for module, _ in modes:
            module.training = False
        yield norms
    except BaseException:
        seen.update(dict.fromkeys(norms, 0))
        raise
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes:
            module.training = training
        for norm, (momentum, state) in before.items():
            norm.momentum = momentum
            if not seen[norm]:
                norm.load_state_dict(state)
