"""The learning rate at which each param group's cycles peak."""

import copy
import inspect
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR

from lightning_snapshot.base.randomness import forked_randomness
from lightning_snapshot.training.clock import Clock

type Peaks = list[list[float]]

_HORIZON = 20_000  # How many steps of a schedule to look at, if the run's length is unknown.


def own_peaks(trainer: Trainer, optimizers: Sequence[Optimizer]) -> Peaks:
    """For each group, the larger of its configured rate and the highest that the module's schedule reaches."""
    peaks = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:  # As torch's schedulers do, in case the optimizer is used again.
            group.setdefault("initial_lr", float(group["lr"] or 0))
        tops = [float(group.get("max_lr", group["initial_lr"])) for group in optimizer.param_groups]
        configs = [config for config in trainer.lr_scheduler_configs if config.scheduler.optimizer is optimizer]
        for scheduler in (part for config in configs for part in _parts(config.scheduler)):
            if isinstance(scheduler, CyclicLR):
                tops[: len(scheduler.max_lrs)] = map(float, scheduler.max_lrs)
        # torch warns that the optimizer never steps.
        with forked_randomness(trainer.strategy.root_device), warnings.catch_warnings(action="ignore"):
            for rates in _simulated_rates(trainer, optimizer, [each for each in configs if not each.reduce_on_plateau]):
                tops = list(map(max, tops, rates, strict=True))
        peaks.append(tops)
    return peaks


def is_rate_set_by_lambda(trainer: Trainer, optimizer: Optimizer) -> bool:
    """Whether the optimizer has ``lr=1``, and a LambdaLR gives the real rate."""
    schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
    parts = (part for scheduler in schedulers if scheduler.optimizer is optimizer for part in _parts(scheduler))
    return optimizer.param_groups[0]["initial_lr"] == 1 and any(isinstance(part, LambdaLR) for part in parts)


def scaled(peaks: Peaks, first: float) -> Peaks:
    """`peaks` in the same ratios, with the first group's at `first`.

    >>> scaled([[2.0, 1.0], [4.0]], 0.2)
    [[0.2, 0.1], [0.4]]
    """
    if first > 0 and peaks[0][0] > 0:
        return [[first * (top / peaks[0][0]) for top in tops] for tops in peaks]
    if not first or any(map(any, peaks)):
        raise ValueError(
            "The first param group has no learning rate above 0 to take the cycles' peak or the other groups' "
            "ratios from. Set its `lr` in `configure_optimizers`."
        )
    return [[first] * len(tops) for tops in peaks]


def _parts(scheduler: Any) -> list[Any]:
    """A scheduler and all the schedulers inside it, such as those of a `SequentialLR`."""
    parts = [part for value in vars(scheduler).values() if isinstance(value, list | tuple) for part in value]
    return [scheduler, *(member for part in parts if hasattr(part, "optimizer") for member in _parts(part))]


def _simulated_rates(trainer: Trainer, optimizer: Optimizer, configs: list[Any]) -> Iterator[list[float]]:
    """The rates of the rest of the run, from stepping copies of the schedulers on a dummy optimizer."""
    if not configs:
        return
    replacement = object.__new__(Optimizer)  # A wrapper's class might lead back to the real groups.
    vars(replacement).update(defaults=getattr(optimizer, "defaults", {}), state={})
    groups = replacement.param_groups = [
        {key: value if key == "params" else copy.deepcopy(value) for key, value in group.items()}
        for group in optimizer.param_groups
    ]
    surroundings = (trainer, vars(trainer).get("datamodule"), *trainer.lightning_module.modules())
    shared = {id(each): each for each in surroundings} | {id(optimizer): replacement}
    shared |= {id(old): new for old, new in zip(optimizer.param_groups, groups, strict=True)}
    clock, is_manual = Clock.of(trainer), not trainer.lightning_module.automatic_optimization
    epoch = math.ceil(min(trainer.num_training_batches / trainer.accumulate_grad_batches, _HORIZON**2))
    schedules = [
        (copy.deepcopy(each.scheduler, shared), each.frequency * (1 if is_manual or each.interval == "step" else epoch))
        for each in configs
    ]
    # timm's schedulers, and others that need `lr_scheduler_step`, take the step as an argument.
    take_the_step = [_needs_an_argument(scheduler.step) for scheduler, _ in schedules]
    start, stride = clock.now(trainer), math.gcd(*(interval for _, interval in schedules))
    yield [float(group["lr"]) for group in groups]
    for step in range((start // stride + 1) * stride, clock.total or start + _HORIZON, stride):
        try:
            for (scheduler, interval), takes_the_step in zip(schedules, take_the_step, strict=True):
                if step % interval == 0:
                    scheduler.step(*([step // interval] if takes_the_step else []))
        except Exception:  # Past its end, a schedule may raise anything. The run would stop there too.
            return
        yield [float(group["lr"]) for group in groups]


def _needs_an_argument(step: Any) -> bool:
    parameters = inspect.signature(step).parameters.values()
    return any(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
