"""`validate_both`: an extra validation of the set that is not scored. Its only effect is what it logs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_snapshot.base import private
from lightning_snapshot.base.intercept import intercept
from lightning_snapshot.base.names import is_a
from lightning_snapshot.base.randomness import forked_randomness
from lightning_snapshot.base.structure import map_tensors, tensors_in
from lightning_snapshot.base.tensors import same
from lightning_snapshot.ema.average import Average, Which
from lightning_snapshot.ema.evaluation import Evaluation
from lightning_snapshot.ema.guards import restoring_buffers
from lightning_snapshot.training.callback import callbacks_of

_ACT_ONCE = ("Checkpoint", "EarlyStopping", "ModelPruning")

type _MetricState = dict[str, Any]


class SecondValidation:
    """Runs the validation loop of one `fit` on the other set of an average."""

    def __init__(self, trainer: Trainer, average: Average) -> None:
        self._trainer, self._average = trainer, average
        self._which: Which = "raw" if average.use == "ema" else "ema"
        self._metrics: dict[str, _MetricState] = {}

    def run(self, run_loop: Callable[[], Any], peers: list[Average]) -> None:
        """Run the extra validation. The ordinary one follows it."""
        trainer, model = self._trainer, self._trainer.lightning_module
        loop = trainer.fit_loop.epoch_loop.val_loop
        loop.setup_data()
        with ExitStack() as stack:
            for block in (
                forked_randomness(model.device),
                self._own_progress(loop),
                self._own_metrics(model),
                restoring_buffers(model),
            ):
                stack.enter_context(block)
            for callback in callbacks_of(trainer):
                if is_a(callback, *_ACT_ONCE):
                    for hook in ("on_validation_epoch_end", "on_validation_end"):
                        stack.callback(intercept(callback, hook, lambda *_, **__: None))
            Evaluation(trainer, self._average, peers).run(run_loop, self._average.target(self._which))

    @contextmanager
    def _own_progress(self, loop: Any) -> Iterator[None]:
        """A block in which the loop has separate counters and results, and each logged name gets a suffix."""
        suffix, attributes, metrics = f"_{self._which}", dict(vars(loop)), dict(self._trainer.callback_metrics)
        results = type(attributes[private.RESULTS])(training=False)
        names: set[str] = set()
        aliases: set[str] = set()

        def log(log: Callable[..., None], hook: str, name: str, *args: Any, **kwargs: Any) -> None:
            names.add(name)
            if clash := names & {name + suffix, name.removesuffix(suffix)} - {name}:
                raise ValueError(
                    f"`validate_both` adds {suffix!r} to each name, but the module logs both {name!r} and "
                    f"{clash.pop()!r}. Rename one of them."
                )
            log(hook, name if name == "step" else name + suffix, *args, **kwargs)  # "step" sets the loggers' x axis.

        def with_plain_names(read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """Hooks look up `trainer.callback_metrics` by the names that they logged."""
            found = read(*args, **kwargs)
            plain = {"".join(name.rsplit(suffix, 1)): value for name, value in found["callback"].items()}
            aliases.update(plain)
            found["callback"].update(plain)
            return found

        intercept(results, "log", log)
        intercept(results, "metrics", with_plain_names)
        seen = copy.copy(attributes[private.SEEN_BATCHES])
        vars(loop).update({private.RESULTS: results, private.SEEN_BATCHES: seen})
        loop.batch_progress = copy.deepcopy(loop.batch_progress)
        try:
            yield
        finally:
            vars(loop).update(attributes)
            current = self._trainer.callback_metrics
            for name in aliases:
                current.pop(name, None)
            current.update({name: metrics[name] for name in aliases & metrics.keys()})

    @contextmanager
    def _own_metrics(self, model: nn.Module) -> Iterator[None]:
        """A block in which the module's metrics have a separate state, so that each set has its own best so far."""
        scored = [(name, each, _state_of(each)) for name, each in model.named_modules() if isinstance(each, Metric)]
        copies: dict[int, Tensor] = {}  # The metrics of a collection share their tensors.
        for name, metric, state in scored:
            fresh = map_tensors(lambda tensor: copies.setdefault(id(tensor), tensor.clone()), state)
            vars(metric).update(self._metrics.get(name, fresh))
        try:
            yield
        finally:
            for name, metric, state in scored:
                own = _state_of(metric)
                if name in self._metrics or not _holds_the_same(own, state):
                    self._metrics[name] = own
                vars(metric).update(state)


def _state_of(metric: Metric) -> _MetricState:
    attributes = vars(metric).items()
    return {name: value for name, value in attributes if name not in private.MODULE_ATTRIBUTES and not callable(value)}


def _holds_the_same(first: _MetricState, second: _MetricState) -> bool:
    ours, theirs = tensors_in(first), tensors_in(second)
    return ours.keys() == theirs.keys() and all(same(ours[path], theirs[path]) for path in ours)
