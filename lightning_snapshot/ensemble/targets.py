"""Finding the submodules whose outputs are averaged."""

from collections.abc import Iterable

from torch import nn

from lightning_snapshot.base.arguments import invalid
from lightning_snapshot.base.names import clean, listed, modules_by_name
from lightning_snapshot.ensemble.entries import modules_but_metrics

type Target = str | nn.Module

_PLACEHOLDER_FORWARDS = ("_forward_unimplemented", "LightningModule.forward")


def find_targets(model: nn.Module, target: Target | Iterable[Target] | None) -> dict[str, nn.Module]:
    """The submodules that `target` names, by their names."""
    named = modules_by_name(model)
    names = {id(module): clean(name) for name, module in modules_but_metrics(model).items()}
    wanted = [target] if target is None or isinstance(target, str | nn.Module) else list(target)
    found = [named.get(clean(item or "")) if not isinstance(item, nn.Module) else item for item in wanted]
    if not found or not all(id(module) in names for module in found):
        raise invalid("target", target, f"one or more of the model's submodules ({listed(list(named)[1:], 12)})")
    return {names[id(module)]: module for module in found if module is not None}


def called_module(model: nn.Module, targets: list[nn.Module]) -> nn.Module:
    """What a call of the ensemble runs: the model, or its one target if it has no `forward`, as a sampler may not."""
    has_forward = "forward" in vars(model) or type(model).forward.__qualname__ not in _PLACEHOLDER_FORWARDS
    return model if has_forward or len(targets) > 1 else targets[0]
