"""All that differs between Lightning's strategies."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
lazy from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType

from lightning_snapshot.base import private
from lightning_snapshot.base.names import is_a, listed
from lightning_snapshot.training.parts import FlatShard, MeshShard, Part, ReplicaSlice

_WHOLE = ("SingleDeviceStrategy", "DDPStrategy")
SHARDING = ("FSDPStrategy", "ModelParallelStrategy")
_UNSUPPORTED_SUBCLASSES = ("DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")


def check_strategy(strategy: object, user: str, *, sharding: bool = True) -> None:
    """Raise if the class named `user` does not support `strategy`. `sharding` says whether it supports FSDP."""
    sharded = SHARDING if sharding else ()
    if not is_a(strategy, *_WHOLE, *sharded) or is_a(strategy, *_UNSUPPORTED_SUBCLASSES):
        supported = ["one device", "DDP (ddp, ddp_spawn, ddp_notebook)", *sharded]
        raise RuntimeError(
            f"{user} would give wrong results under {type(strategy).__name__}. Use one of: {listed(supported)}."
        )


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP or tensor parallelism has taken over any of the model's parameters."""
    has_units = any(is_a(module, "FSDPModule", "FullyShardedDataParallel") for module in model.modules())
    return has_units or any(hasattr(parameter, "to_local") for parameter in model.parameters())


def remember_buffer_sync(ddp: nn.Module | None) -> Callable[[], None]:
    """A function that restores DDP's pending buffer broadcast, which a validation's forward pass uses up."""
    if not isinstance(ddp, DistributedDataParallel):
        return lambda: None
    return partial(setattr, ddp, "require_forward_param_sync", ddp.require_forward_param_sync)


def unwrap(model: nn.Module) -> tuple[nn.Module, nn.Module | None]:
    """The user's module inside the wrappers of Fabric, DDP and torch.compile, and the DDP wrapper if there is one."""
    ddp = next((module for module in model.modules() if isinstance(module, DistributedDataParallel)), None)
    while is_a(model, "_FabricModule", "DistributedDataParallel", "DataParallel", "OptimizedModule"):
        model = next(model.children()) if is_a(model, "OptimizedModule") else model.module  # type: ignore[assignment]
    return model, ddp


@torch.no_grad()
def _local_address(tensor: Any) -> int:
    return int((tensor.to_local() if hasattr(tensor, "to_local") else tensor).data_ptr())


class RankLayout:
    """How a model's tensors are spread over the ranks. Use it only once the strategy has set the model up.

    Args:
        model: The user's module.
        strategy: The Trainer's strategy, if there is one.
        shard: Whether each DDP rank looks after only its own slice of each parameter.
    """

    def __init__(self, model: nn.Module, strategy: Any = None, *, shard: bool = False) -> None:
        self.model, self._strategy, self._shard = model, strategy, shard
        self._ranks: int = strategy.world_size if strategy else 1
        self._fsdp1_units: list[Any] = []
        if is_a(strategy, "FSDPStrategy"):
            self._fsdp1_units = [unit for unit in strategy.model.modules() if is_a(unit, "FullyShardedDataParallel")]
        if not all(map(private.fsdp1_keeps_parameters, self._fsdp1_units)):
            raise RuntimeError("FSDP hides the parameters' names with `use_orig_params=False`. Leave it at True.")
        if not self._fsdp1_units and any(map(private.is_flattened, model.parameters())):
            raise RuntimeError("FSDP1 is supported only through a Trainer. Shard the model with `fully_shard`.")
        self._fsdp2_units: list[Any] = [unit for unit in model.modules() if is_a(unit, "FSDPModule")]
        self._on_mesh = not self._fsdp1_units and is_sharded(model)
        self.model_is_sharded = self._on_mesh or bool(self._fsdp1_units)
        self._slices = shard and self._ranks > 1 and not self.model_is_sharded
        self.is_sharded = self.model_is_sharded or self._slices

        self.has_flat_parameters, self.has_other_ranks = bool(self._fsdp1_units), self._ranks > 1

    def renewed(self) -> RankLayout:
        """The layout of the model as it is now."""
        return RankLayout(self.model, self._strategy, shard=self._shard)

    @cached_property
    def _flat_shards(self) -> dict[int, tuple[Any, ...]]:
        return {
            id(parameter): (shape, start, unit.process_group, self._strategy.root_device)
            for unit in self._fsdp1_units
            for parameter, shape, start in private.fsdp1_shards(unit)
        }

    def part(self, tensor: Tensor, *, is_buffer: bool) -> Part:
        """This rank's part of one of the model's tensors."""
        if hasattr(tensor, "to_local"):
            return MeshShard(tensor)
        if id(tensor) in self._flat_shards:
            return FlatShard(tensor, *self._flat_shards[id(tensor)])
        if self._slices and not is_buffer and tensor.ndim:  # Buffers differ between ranks.
            return ReplicaSlice(tensor, self._strategy.global_rank, self._ranks, self._strategy.root_device)
        return Part(tensor)

    @property
    def address(self) -> Callable[[Tensor], int]:
        """A function that tells where a tensor's local values are in memory."""
        return _local_address if self._on_mesh else Tensor.data_ptr

    def reshard(self) -> None:
        """Drop what FSDP keeps gathered after a forward: the next forward would use it in place of the shards."""
        for unit in self._fsdp2_units:
            unit.reshard()
        for unit in self._fsdp1_units:
            private.fsdp1_reshard(unit)

    def on_any_rank[T](self, items: list[T], found: list[T]) -> list[T]:
        """Those of `items` that this rank or any other has `found`. Collective."""
        device = self._strategy.root_device if self._strategy else next(self.model.parameters()).device
        counts = torch.tensor(list(map(set(found).__contains__, items)), dtype=torch.int32, device=device)
        dist.all_reduce(counts)
        return list(compress(items, counts.tolist()))

    def copy_from_rank_zero(self, tensors: list[Tensor]) -> None:
        """Give every rank the first rank's values, with one message for each dtype."""
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            group = [tensor for tensor in tensors if tensor.dtype == dtype]
            message = torch.cat([tensor.reshape(-1).to(self._strategy.root_device) for tensor in group])
            dist.broadcast(message, 0)
            for tensor, values in zip(group, message.split([tensor.numel() for tensor in group]), strict=True):
                tensor.copy_(values.view(tensor.shape))

    def whole_state_dict(self, *, every_rank: bool) -> dict[str, Any]:
        """The model's state dict, whose tensors may be the model's own. Collective if the model is sharded.

        Unless `every_rank` is set, only the first rank's result is complete.
        """
        if self._fsdp1_units:
            return self._fsdp1_state_dict(every_rank)
        state = self.model.state_dict()
        if self._on_mesh:
            for key, value in state.items():
                if hasattr(value, "full_tensor"):
                    whole = value.full_tensor()
                    state[key] = whole.cpu() if every_rank or self._strategy.is_global_zero else whole.new_empty(0)
        return state

    def _fsdp1_state_dict(self, every_rank: bool) -> dict[str, Any]:
        offload = self._strategy.root_device.type != "cpu"  # From CPU to CPU, torch frees memory still in use.
        config = FullStateDictConfig(offload_to_cpu=offload, rank0_only=offload and not every_rank)
        with FullyShardedDataParallel.state_dict_type(self._strategy.model, StateDictType.FULL_STATE_DICT, config):
            return dict(self._strategy.model.state_dict())
