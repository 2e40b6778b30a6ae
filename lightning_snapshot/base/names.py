"""Names of tensors, whatever wrappers a module has been put in."""

from collections.abc import Iterable, Mapping

from torch import nn

STATISTICS = ("running_mean", "running_var")  # The names of normalization layers' statistics.
LABEL_KEYS = ("labels", "label", "targets", "target", "y")  # The usual keys for the labels in a batch.
NO_LABEL = -100  # The label that torch's and Hugging Face's losses ignore.
_WRAPPERS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


def clean(name: str) -> str:
    """`name` without the parts that torch.compile, FSDP and activation checkpointing add.

    >>> clean("net._orig_mod.0.weight")
    'net.0.weight'
    """
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def cleaned[T](state: Mapping[str, T]) -> dict[str, T]:
    """`state` under clean names."""
    return {clean(name): value for name, value in state.items()}


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    """Each submodule under its clean names. For one that has been wrapped, it is the outermost wrapper."""
    named: dict[str, nn.Module] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        named.setdefault(clean(name), module)
    return named


def renamed_like[T](state: Mapping[str, T], names: Iterable[str]) -> dict[str, T]:
    """`state` under the given names, wherever they differ only by wrappers. Other entries keep their names.

    ``module`` is DistributedDataParallel's prefix but also a name that users choose, so it is
    ignored only where that confuses no two names.
    """

    def bare(name: str) -> str:
        return ".".join(part for part in clean(name).split(".") if part != "module")

    names = list(names)
    if state.keys() <= set(names):
        return dict(state)
    for simplify in (bare, clean):
        known = {simplify(name): name for name in names}
        result = {known.get(simplify(name), name): value for name, value in state.items()}
        if len(known) == len(names) and len(result) == len(state):
            return result
    return {name.removeprefix("module."): value for name, value in state.items()}


def listed(names: Iterable[object], limit: int = 6) -> str:
    """The first `limit` names joined by commas, and how many more there are."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def is_a(instance: object, *class_names: str) -> bool:
    """`isinstance` by name, since each of Lightning's two namespaces has its own classes."""
    return any(cls.__name__ in class_names for cls in type(instance).__mro__)
