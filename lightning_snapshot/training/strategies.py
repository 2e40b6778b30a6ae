"""All that differs between Lightning's strategies."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
lazy from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType

from lightning_snapshot.base import private
from lightning_snapshot.base.names import listed
from lightning_snapshot.training.parts import FlatShard, MeshShard, Part, ReplicaSlice

_WHOLE = ("SingleDeviceStrategy", "DDPStrategy")
_SHARDING = ("FSDPStrategy", "ModelParallelStrategy")
_UNSUPPORTED_SUBCLASSES = ("DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")


def is_a(instance: object, *class_names: str) -> bool:
    """`isinstance` by name, since each of Lightning's two namespaces has its own classes."""
    return any(cls.__name__ in class_names for cls in type(instance).__mro__)


def check_strategy(strategy: object, user: str, *, sharding: bool = True) -> None:
    """Refuse a strategy that keeps weights or takes steps out of sight, or that shards if `user` cannot follow."""
    if not is_a(strategy, *_WHOLE, *_SHARDING * sharding) or is_a(strategy, *_UNSUPPORTED_SUBCLASSES):
        supported = ["one device", "DDP (ddp, ddp_spawn, ddp_notebook)", *_SHARDING * sharding]
        raise RuntimeError(
            f"{user} would give wrong results under {type(strategy).__name__}. Use one of: {listed(supported)}."
        )


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP or tensor parallelism has taken over any of the model's parameters."""
    has_units = any(is_a(module, "FSDPModule", "FullyShardedDataParallel") for module in model.modules())
    return has_units or any(hasattr(parameter, "to_local") for parameter in model.parameters())


def remember_buffer_sync(strategy: Any) -> Callable[[], None]:
    """A function that re-arms DDP's pending buffer broadcast, which a validation spends on the average."""
    ddp = strategy.model
    if not isinstance(ddp, DistributedDataParallel):
        return lambda: None
    return partial(setattr, ddp, "require_forward_param_sync", ddp.require_forward_param_sync)


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[no-any-return]


class Layout:
    """How a model's tensors are spread over the ranks. Use it only once the strategy has set the model up.

    Args:
        model: The user's module.
        strategy: The Trainer's strategy, if there is one.
        shard: Whether each DDP rank looks after only its own slice of each parameter.
    """

    def __init__(self, model: nn.Module, strategy: Any = None, *, shard: bool = False) -> None:
        self.model, self._strategy = model, strategy
        self._ranks: int = strategy.world_size if strategy else 1
        self._fsdp1_units: list[Any] = []
        if is_a(strategy, "FSDPStrategy"):
            self._fsdp1_units = [unit for unit in strategy.model.modules() if is_a(unit, "FullyShardedDataParallel")]
        if not all(map(private.fsdp1_keeps_parameters, self._fsdp1_units)):
            raise RuntimeError("FSDP hides the parameters' names with `use_orig_params=False`. Leave it at True.")
        self._fsdp2_units: list[Any] = [unit for unit in model.modules() if is_a(unit, "FSDPModule")]
        self._on_mesh = not self._fsdp1_units and is_sharded(model)
        self.model_is_sharded = self._on_mesh or bool(self._fsdp1_units)
        self._slices = shard and self._ranks > 1 and not self.model_is_sharded
        self.is_sharded = self.model_is_sharded or self._slices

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

    def addresses(self, tensors: Iterable[Tensor]) -> list[int]:
        """Where the tensors' local values are in memory."""
        if not self._on_mesh:
            return list(map(Tensor.data_ptr, tensors))
        with torch.no_grad():
            return [_local(tensor).data_ptr() for tensor in tensors]

    def reshard(self) -> None:
        """Drop what FSDP keeps gathered after a forward: the next forward would use it in place of the shards."""
        for unit in self._fsdp2_units:
            unit.reshard()
        for unit in self._fsdp1_units:
            private.fsdp1_reshard(unit)

    def all_agree(self, decision: bool) -> bool:
        """Whether something found true of this rank's parts is true of every rank's."""
        return bool(self._strategy.reduce_boolean_decision(decision, all=True)) if self.is_sharded else decision

    def copy_from_rank_zero(self, tensors: list[Tensor]) -> None:
        """Give every rank the first rank's values, with one message for each dtype."""
        if self._ranks == 1:
            return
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
        for key, value in state.items() if self._on_mesh else ():
            if hasattr(value, "full_tensor"):
                whole = value.full_tensor()
                state[key] = whole.cpu() if every_rank or self._strategy.is_global_zero else whole.new_empty(0)
        return state

    def _fsdp1_state_dict(self, every_rank: bool) -> dict[str, Any]:
        offload = self._strategy.root_device.type != "cpu"  # From CPU to CPU, torch frees memory still in use.
        config = FullStateDictConfig(offload_to_cpu=offload, rank0_only=offload and not every_rank)
        with FullyShardedDataParallel.state_dict_type(self._strategy.model, StateDictType.FULL_STATE_DICT, config):
            return dict(self._strategy.model.state_dict())
