"""Every private name of torch and Lightning that the package uses, with the reason.

`tests/base/test_private.py` fails when one of them changes.
"""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# One call for many tensors. torch's own optimizers and `swa_utils` rest on these.
foreach_lerp_ = torch._foreach_lerp_
foreach_copy_ = torch._foreach_copy_
foreach_norm = torch._foreach_norm

# How often a tensor has been written in place, other than through `.data`.
version = attrgetter("_version")

# How many references a tensor has: one for Python, one for each view, and one for each graph that has saved it.
use_count = Tensor._use_count

# A check of values that can be part of a compiled graph.
assert_async = torch._assert_async

# The documented way for a tensor subclass to run a function as a plain tensor would.
without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass

# As a subclass's `__torch_function__`, makes every function treat it as a plain tensor. `nn.Parameter` uses it.
no_torch_function = torch._C._disabled_torch_function_impl

# Whether one tensor can be assigned to the `.data` of another, which `Module.to` asks in the same way.
can_take_data = torch._has_compatible_shallow_copy_type

# The documented way to see each operator that runs. Unlike a `TorchFunctionMode`, it leaves torch's fast paths on.
DispatchMode = TorchDispatchMode

# A block whose operators no such mode sees, and which torch.export therefore does not record.
unobserved = _disable_current_modes

# Whether a tensor stands for a batch of values inside `vmap`. It has no memory of its own to look at.
is_batched = torch._C._functorch.is_batchedtensor

# Whether code runs inside `vmap`, `jacrev` or another of `torch.func`'s transforms.
is_inside_a_transform = torch._C._are_functorch_transforms_active

# Whether `vmap` warns of each operator that it has to run in a loop.
warn_of_looping_operators = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]

# What `module(...)` calls: the method that runs the hooks and `forward`, unless `module.compile()` has set the other.
CALL, COMPILED_CALL = "_call_impl", "_compiled_call_impl"

# The attributes that every module has: its mode, and the dicts of its tensors, children and hooks.
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")

# The base of every BatchNorm, also of the class that Lightning turns a SyncBatchNorm back into.
BatchNorm = nn.modules.batchnorm._BatchNorm

# What every conversion of a module, such as `.to` and `.half`, goes through.
CONVERT = "_apply"

# The module inside the wrapper that `torch.compile(module)` returns.
COMPILED_MODULE = "_orig_mod"

# The names of a module's tensors that DDP does not send to the other ranks.
IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"

# The name of the hook that is running, by which `self.log` chooses its defaults.
CURRENT_HOOK = "_current_fx_name"

# Where `self.log` remembers the names of the metrics, which Lightning clears after each run.
METRIC_NAMES = "_metric_attributes"

# Where an evaluation loop collects what `self.log` is given, and counts the batches for the loggers' x axis.
RESULTS, SEEN_BATCHES = "_results", "_seen_batches_per_dataloader"

# A LightningModule's `trainer`, `device` and `dtype` can otherwise be set only along with its children's.
TRAINER, DEVICE, DTYPE = "_trainer", "_device", "_dtype"


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The dict that holds a module's parameters: many times faster to watch and fill than its attributes."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The dict that holds a module's buffers."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """The dict that holds a module's submodules."""
    return module._modules


def uncompiled_module(module: nn.Module) -> nn.Module:
    """The module inside the wrapper that `torch.compile(module)` returns. Any other module is itself."""
    inner: nn.Module = own_children(module).get(COMPILED_MODULE, module)
    return inner


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether a buffer is part of the state dict."""
    return buffer not in module._non_persistent_buffers_set


def uncompiled(function: Any) -> Any:
    """The callable inside torch.compile's wrapper, or `function` itself if it is not one."""
    is_a_wrapper = getattr(function, "_torchdynamo_wrapper_id", None) == id(function)
    return function._torchdynamo_orig_callable if is_a_wrapper else function


def written_arguments(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments to which an operator writes."""
    if (schema := getattr(operator, "_schema", None)) is None:  # One that takes functions, such as `torch.cond`.
        return []
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    return [given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]


def ignore_index(node: Any) -> int | None:
    """The label that a cross-entropy ignores, if this node of autograd's graph is one."""
    index: int | None = getattr(node, "_saved_ignore_index", None)
    return index - 2**64 if index is not None and index >= 2**63 else index  # It comes unsigned.


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 has made a parameter part of a flat one."""
    return hasattr(parameter, "_fsdp_flattened")


def due_logger_step(trainer: Any) -> int | None:
    """The x value that Lightning gives this batch's metrics, or ``None`` if it logs none for this batch."""
    due = trainer._logger_connector.should_update_logs
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped) if due else None


def loaded_step(trainer: Any) -> int | None:
    """The step of the checkpoint that a Trainer is resuming from, before it has restored its counters."""
    step: int | None = trainer._checkpoint_connector._loaded_checkpoint.get("global_step")
    return step


def saves_sharded(strategy: Any) -> bool:
    """Whether each rank writes its own part of a strategy's checkpoints."""
    options = vars(strategy)
    return bool(options.get("_save_distributed_checkpoint") or options.get("_state_dict_type") == "sharded")


def fabric_strategy(module: nn.Module) -> Any:
    """The strategy behind a module that `Fabric.setup` returned, and otherwise ``None``."""
    return vars(module).get("_strategy")


def hparams_name(module: nn.Module) -> str | None:
    """The constructor argument that holds all hyper-parameters; `load_from_checkpoint` needs it."""
    return getattr(module, "_hparams_name", None)


def fsdp1_reshard(unit: Any) -> None:
    """Drop the gathered copy that an FSDP1 unit keeps after a forward. No public call does."""
    handle = unit._handle
    has_run = handle and hasattr(handle.flat_param, "_full_param_padded")
    if has_run and not handle.needs_unshard():
        handle.reshard(True)


def fsdp1_keeps_parameters(unit: Any) -> bool:
    """Whether an FSDP1 unit was made with ``use_orig_params=True``."""
    return bool(unit._use_orig_params)


def fsdp1_shards(unit: Any) -> Iterator[tuple[Tensor, torch.Size, int]]:
    """Each parameter of an FSDP1 unit, its whole shape, and the flat index at which this rank's part starts."""
    handle = unit._handle
    if handle and handle.uses_sharded_strategy:
        flat = handle.flat_param
        for parameter, shape, info in zip(flat._params, flat._shapes, flat._shard_param_infos, strict=True):
            yield parameter, shape, info.intra_param_start_idx or 0
