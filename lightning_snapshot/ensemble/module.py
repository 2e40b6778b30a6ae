"""`SnapshotEnsembleModule`: the ensemble as a LightningModule that runs the user's own steps."""

from abc import ABCMeta
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, update_wrapper, wraps
from typing import TYPE_CHECKING, Any, Literal

import lightning.pytorch as pl
import pytorch_lightning
import torch
from lightning_utilities.core.overrides import is_overridden
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_snapshot.base import arguments, private
from lightning_snapshot.base.undo import until_undone
from lightning_snapshot.ensemble.core import Ensemble, Target, find_targets, override
from lightning_snapshot.ensemble.outputs import Average, Merger, stack
from lightning_snapshot.ensemble.uncertainty import TASKS, Task, uncertainty
from lightning_snapshot.storage.formats import FORMAT, check_format
from lightning_snapshot.storage.sources import Sources, resolve
from lightning_snapshot.training.strategies import check_strategy, is_sharded

if TYPE_CHECKING:
    _Base = pl.LightningModule
else:
    _Base = nn.Module  # The two classes at the end add a LightningModule.

_LIGHTNING_MODULES = (pl.LightningModule, pytorch_lightning.LightningModule)

_STAGES = ("validation", "test", "predict")
_STAGE_HOOKS = [
    *(f"{stage}_step" for stage in _STAGES),
    *(
        f"on_{stage}{part}_{edge}"
        for stage in _STAGES
        for part in ("", "_epoch", "_batch")
        for edge in ("start", "end")
    ),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
]
# These may build or inspect the model, so they see it as it is.
_SETUP_HOOKS = ["prepare_data", "setup", "teardown", "val_dataloader", "test_dataloader", "predict_dataloader"]


class _EnsembleModule(_Base):
    """All of `SnapshotEnsembleModule` but the choice of namespace."""

    def __init__(
        self,
        model: nn.Module,
        snapshots: Sources,
        *,
        average: Average = "mean",
        class_dim: int | None = None,
        last: int | None = None,
        weights: Sequence[float] | None = None,
        target: Target | Sequence[Target] | None = None,
        loss_fn: Callable[..., Any] | None = None,
        devices: Sequence[str | int | torch.device] | None = None,
        offload: bool = False,
        early_exit: float | None = None,
        outside_target: Literal["error", "newest"] = "error",
        predict_uncertainty: Task | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise arguments.invalid("model", model, "an instance of a LightningModule or nn.Module")
        if devices is not None and (
            isinstance(devices, str) or not isinstance(devices, Sequence) or not devices or offload
        ):
            raise arguments.invalid(
                "devices", devices, 'a list such as ["cuda:0", "cuda:1"], and not set with `offload`'
            )
        if early_exit is not None and (average != "softmax" or predict_uncertainty):
            raise arguments.invalid("early_exit", early_exit, 'set only with average="softmax" and no uncertainty')
        if weights is not None and callable(average):
            raise arguments.invalid("weights", weights, "left out when `average` is a callable, which gets no weights")
        if class_dim is not None and type(class_dim) is not int:
            raise arguments.invalid("class_dim", class_dim, "an int or None")
        self._uncertainty_task = arguments.choice("predict_uncertainty", predict_uncertainty, (*TASKS, None))
        if isinstance(model, _LIGHTNING_MODULES) and next(model.parameters(), None) is None:
            model.configure_model()
        if is_sharded(model):
            raise ValueError("FSDP would run its own weights in place of the members'. Pass a new, unsharded `model`.")
        sources = resolve(snapshots, last)
        self.ensemble = Ensemble(
            model,
            sources,
            Merger(average, None if weights is None else arguments.shares(weights, len(sources)), class_dim, loss_fn),
            targets=find_targets(model, target),
            devices=[arguments.device("devices", device) for device in devices or ()],
            offload=arguments.flag("offload", offload),
            early_exit=None if early_exit is None else arguments.number("early_exit", early_exit, "(0, 1)"),
            guarding=arguments.choice("outside_target", outside_target, ("error", "newest")) == "error",
        )
        vars(self).update(zip((private.DEVICE, private.DTYPE), self.ensemble.kind, strict=True))
        self.prepare_data_per_node = getattr(model, "prepare_data_per_node", True)
        self._relay_hooks()
        self.eval()

    @property
    def n_members(self) -> int:
        """How many snapshots are in use."""
        return len(self.ensemble.own)

    @property
    def temperature(self) -> float:
        """What the averaged logits are divided by: 1 until it is set, as `fit_temperature` does."""
        return self.ensemble.merger.temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        if value != 1 and (callable(self.ensemble.merger.average) or len(self.ensemble.targets) > 1):
            raise ValueError(
                "A temperature needs one `target` that gives logits, and an `average` that is no callable."
            )
        self.ensemble.merger.temperature = arguments.number("temperature", value, "(0, inf)")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The average, in the structure that the model returns."""
        return private.own_children(self)["ensemble"].forward(*args, **kwargs)

    def member_outputs(self, *args: Any, **kwargs: Any) -> Any:
        """The model's output with each tensor stacked over the members on a new first dimension, oldest first."""
        return stack(self.ensemble.each_output(*args, **kwargs))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A block in which the model itself behaves as the ensemble, for its own `sample` or `generate`."""
        with until_undone(self.ensemble.apply_to_model()):
            yield

    def to_module(self) -> nn.Module:
        """A plain module with the same outputs, for `torch.export` and ONNX. It shares this one's tensors."""
        return self.ensemble

    def get_extra_state(self) -> Tensor:
        return torch.tensor([FORMAT, self.temperature], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        check_format({"format": int(state[0])}, "The ensemble's state dict")
        self.temperature = float(state[1])

    def setup(self, stage: str) -> None:
        check_strategy(self.trainer.strategy, "SnapshotEnsembleModule", sharding=False)
        self._starting = True
        if "setup" in self._relayed:
            self._relay("setup", stage)
            self.ensemble.restore_submodules()  # Some modules build their layers anew for every stage.
        # As children, the metrics follow the Trainer's device, and `self.log` can find them.
        self.metrics = nn.ModuleList(m for m in self.ensemble.model.modules() if isinstance(m, Metric))

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self._with_uncertainty(partial(self, batch))

    def _relay_hooks(self) -> None:
        """Take on the hooks that the model overrides. Lightning reads their signatures to choose their arguments."""
        model = self.ensemble.model
        parent = next((cls for cls in _LIGHTNING_MODULES if isinstance(model, cls)), None)
        self._relayed = [name for name in _STAGE_HOOKS + _SETUP_HOOKS if parent and is_overridden(name, model, parent)]
        self._starting = True
        for name in self._relayed:
            if name != "setup":
                vars(self)[name] = update_wrapper(partial(self._relay, name), getattr(model, name))

    def _relay(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        ensemble = private.own_children(self)["ensemble"]
        model = ensemble.model
        hook = partial(getattr(model, name), *args, **kwargs)
        trainer_and_log = [(model, private.TRAINER, vars(self)[private.TRAINER]), (model, "log", self.log)]
        if name in _SETUP_HOOKS:
            with until_undone(override(trainer_and_log)):
                return hook()
        afresh, vars(self)["_starting"] = self._starting, False
        with until_undone(ensemble.apply_to_model(trainer_and_log, afresh=afresh)):
            return self._with_uncertainty(hook) if name == "predict_step" else hook()

    def _with_uncertainty(self, predict: Callable[[], Any]) -> Any:
        if self._uncertainty_task is None:
            return predict()
        calls: list[list[Any]] = []
        with until_undone(override([(self.ensemble, "observer", calls.append)])):
            prediction = predict()
        if len(calls) != 1:
            raise RuntimeError(
                f"`predict_uncertainty` needs a step with one averaged call, and this made {len(calls)}. "
                "Use `uncertainty(ensemble.member_outputs(...))` on the call that you mean."
            )
        merger = self.ensemble.merger
        return prediction, uncertainty(
            stack(calls[0]), task=self._uncertainty_task, class_dim=merger.class_dim, shares=merger.shares
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in self._relayed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._relay_hooks()


class SnapshotEnsembleModule(_EnsembleModule, pl.LightningModule, metaclass=ABCMeta):
    """Averages a model's predictions over snapshots of its weights.

    Call it like the model, or give it to `Trainer.validate`, `test` or `predict`, which run the model's own
    steps and hooks on the ensemble's output. It is a LightningModule of the same namespace as the model.

    Args:
        model: Supplies the code. Its weights, dtype and mode are left as they are.
        snapshots: A callback's `.snapshots`, a folder, or a list of state dicts or of paths, oldest first.
        average: ``"mean"``, ``"softmax"``, ``"sigmoid"``, ``"median"``, ``"gaussian"``, a callable on the
            stacked output, or a mapping from output key to one of these.
        class_dim: The dimension of classes, for ``"softmax"`` on more than two dimensions.
        last: Use only this many of the newest snapshots.
        weights: A weight for each snapshot in use.
        target: The submodule, or several, whose output is averaged; by default the model itself.
        loss_fn: ``loss_fn(output, *args, **kwargs)`` recomputes a loss that `forward` returns.
        devices: Devices to spread the members over.
        offload: Keep the members on the host, and bring in one at a time.
        early_exit: With ``"softmax"``, stop for a sample once its two best classes are this far apart.
        outside_target: What a step gets if it uses, outside the averaged call, weights that differ between members.
        predict_uncertainty: A task. `predict_step` then returns its result paired with an `Uncertainty`.
    """

    if not TYPE_CHECKING:

        @wraps(_EnsembleModule.__init__)
        def __new__(cls, model=None, *args, **kwargs):
            if cls is SnapshotEnsembleModule and isinstance(model, pytorch_lightning.LightningModule):
                return _ForPytorchLightning(model, *args, **kwargs)
            return object.__new__(cls)


if not TYPE_CHECKING:

    @SnapshotEnsembleModule.register
    class _ForPytorchLightning(_EnsembleModule, pytorch_lightning.LightningModule):
        """One class cannot serve both namespaces: each Trainer would take the other's default hooks for overrides."""
