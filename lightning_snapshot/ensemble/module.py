"""`SnapshotEnsembleModule`: the ensemble as a LightningModule that runs the user's own steps."""

from abc import ABCMeta
from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, Literal, Self

import lightning.pytorch as pl
import pytorch_lightning
import torch
from torch import Tensor, nn

from lightning_snapshot.base import arguments, private
from lightning_snapshot.base.names import listed
from lightning_snapshot.ensemble.averaging import unless_even
from lightning_snapshot.ensemble.core import Ensemble
from lightning_snapshot.ensemble.hooks import LIGHTNING_MODULES, ModelHooks
from lightning_snapshot.ensemble.merging import Average, Merger
from lightning_snapshot.ensemble.targets import Target, find_targets
from lightning_snapshot.ensemble.uncertainty import TASKS, Task
from lightning_snapshot.storage import ensemble_file
from lightning_snapshot.storage.files import PathLike
from lightning_snapshot.storage.formats import FORMAT, check_format
from lightning_snapshot.storage.sources import Loaded, Sources, resolve
from lightning_snapshot.training.strategies import is_sharded


class _EnsembleModule(ModelHooks):
    """The implementation of `SnapshotEnsembleModule`, for either of Lightning's two namespaces."""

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
        vectorize: bool = False,
        outside_target: Literal["error", "newest"] = "error",
        predict_uncertainty: Task | None = None,
        weights_only: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise arguments.invalid("model", model, "an instance of a LightningModule or nn.Module")
        model = private.uncompiled_module(model)
        if devices is not None and (
            isinstance(devices, str) or not isinstance(devices, Sequence) or not devices or offload
        ):
            raise arguments.invalid(
                "devices", devices, 'a list such as ["cuda:0", "cuda:1"], and not set with `offload`'
            )
        if early_exit is not None and (average != "softmax" or predict_uncertainty):
            raise arguments.invalid("early_exit", early_exit, 'set only with average="softmax" and no uncertainty')
        if arguments.flag("vectorize", vectorize) and (devices or offload or early_exit):
            raise arguments.invalid("vectorize", vectorize, "left out with `devices`, `offload` or `early_exit`")
        if weights is not None and callable(average):
            raise arguments.invalid("weights", weights, "left out when `average` is a callable, which gets no weights")
        if class_dim is not None and type(class_dim) is not int:
            raise arguments.invalid("class_dim", class_dim, "an int or None")
        self._uncertainty_task = arguments.choice("predict_uncertainty", predict_uncertainty, (*TASKS, None))
        if isinstance(model, LIGHTNING_MODULES) and next(model.parameters(), None) is None:
            model.configure_model()
        if is_sharded(model):
            raise ValueError("FSDP would run its own weights in place of the members'. Pass a new, unsharded `model`.")
        sources = resolve(snapshots, last, weights_only=weights_only)
        fixed_devices = [arguments.device("devices", device) for device in devices or ()]
        self.ensemble = Ensemble(
            model,
            sources,
            Merger(average, arguments.shares(weights, len(sources)), class_dim, loss_fn),
            targets=find_targets(model, target),
            devices=fixed_devices,
            offload=arguments.flag("offload", offload),
            early_exit=None if early_exit is None else arguments.number("early_exit", early_exit, "(0, 1)"),
            guards=arguments.choice("outside_target", outside_target, ("error", "newest")) == "error",
            vectorize=vectorize,
        )
        self._settings = {
            "devices": list(map(str, fixed_devices)) or None,
            "offload": offload,
            "early_exit": early_exit,
            "vectorize": vectorize,
            "outside_target": outside_target,
            "predict_uncertainty": predict_uncertainty,
        }
        self._update_device_and_dtype()
        if offload or fixed_devices:  # NCCL cannot send what is not on the rank's own device.
            vars(self)[private.IGNORED_BY_DDP] = [name for name, _ in (*self.named_parameters(), *self.named_buffers())]
        self.register_load_state_dict_pre_hook(_drop_metrics)  # type: ignore[no-untyped-call]
        self.prepare_data_per_node = getattr(model, "prepare_data_per_node", True)
        self._relay_hooks()
        self.eval()

    @property
    def n_members(self) -> int:
        """How many snapshots are in use."""
        return len(self.ensemble.own)

    @property
    def members(self) -> tuple[nn.Module, ...]:
        """The members, oldest first, as modules of the model's class in evaluation mode."""
        return self.ensemble.members()

    @property
    def temperature(self) -> float:
        """What the averaged logits are divided by: 1 until it is set, as `fit_temperature` does."""
        return self.ensemble.merger.temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        if value != 1 and (callable(self.ensemble.merger.average) or len(self.ensemble.targets) > 1):
            raise ValueError(
                "A temperature needs one `target` that gives logits, and an `average` that is no callable. "
                "Divide the logits in your own code instead."
            )
        self.ensemble.merger.temperature = arguments.number("temperature", value, "(0, inf)")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The average, in the structure that the model returns."""
        return private.own_children(self)["ensemble"].forward(*args, **kwargs)

    def member_outputs(self, *args: Any, **kwargs: Any) -> Any:
        """The model's output with each tensor stacked over the members on a new first dimension, oldest first."""
        return self.ensemble.stacked(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """A Hugging Face model's `generate`, on the members' mean distribution of the next token."""
        return self.ensemble.generate(*args, **kwargs)

    def to_module(self) -> nn.Module:
        """A plain module with the same outputs, for `torch.export` and ONNX. It shares this one's tensors."""
        return self.ensemble

    def save(self, path: PathLike) -> None:
        """Write one file with the members, their weights, the temperature and each setting that is plain data."""
        merger = self.ensemble.merger
        settings = {
            "average": merger.average,
            "class_dim": merger.class_dim,
            "weights": unless_even(list(merger.shares)),
            "target": list(self.ensemble.targets),
            "loss_fn": merger.loss_fn,
            "temperature": merger.temperature,
        }
        ensemble_file.write(path, self.ensemble.member_states(), settings | self._settings)

    @classmethod
    def load(cls, path: PathLike, model: nn.Module, **overrides: Any) -> Self:
        """The ensemble that `save` wrote.

        Args:
            path: The file.
            model: Supplies the code.
            overrides: Arguments of the class, or `temperature`, in place of the saved ones. Functions are not saved,
                and must be given again.
        """
        saved = ensemble_file.read(path, weights_only=overrides.get("weights_only", True))
        if missing := [name for name in saved.left_out if name not in overrides]:
            raise ValueError(
                f"{path} cannot hold the ensemble's {listed(missing)}, as a function is not plain data. Pass it again: "
                f"`load(path, model, {missing[0]}=...)`."
            )
        settings = saved.settings | overrides
        if (last := arguments.optional_count("last", overrides.get("last"))) and "weights" not in overrides:
            settings["weights"] = settings["weights"] and settings["weights"][-last:]
        temperature = settings.pop("temperature")
        ensemble = cls(model, [Loaded(str(path), state, {}, {}) for state in saved.members], **settings)
        ensemble.temperature = temperature
        return ensemble

    def get_extra_state(self) -> Tensor:
        return torch.tensor([FORMAT, self.temperature, *self.ensemble.merger.shares], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        number, temperature, *shares = state.tolist()
        check_format({"format": int(number)}, "The ensemble's state dict")
        self.temperature = temperature
        if len(shares) == self.n_members:  # 0.1.0 stored none, and torch reports members that do not fit.
            self.ensemble.merger.shares = shares


def _drop_metrics(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Remove the model's metrics from a state dict. 0.1.0 stored them after a Trainer's run."""
    for key in [key for key in state if key.startswith(f"{prefix}metrics.") and not hasattr(module, "metrics")]:
        del state[key]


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
        vectorize: Run the members as one batched call. It is quicker on small batches; some models cannot.
        outside_target: What a step gets if it uses, outside the averaged call, weights that differ between members.
        predict_uncertainty: A task. `predict_step` then returns its result paired with an `Uncertainty`.
        weights_only: ``False`` opens files that could run code as they load. Use it only on files that you trust.

    Example:
        >>> snapshots = [{"weight": torch.tensor([[w]])} for w in (1.0, 3.0)]
        >>> ensemble = SnapshotEnsembleModule(nn.Linear(1, 1, bias=False), snapshots)
        >>> ensemble(torch.tensor([[10.0]]))
        tensor([[20.]])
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
        """The class for `pytorch_lightning`. With both bases, a Trainer would take default hooks for overrides."""
