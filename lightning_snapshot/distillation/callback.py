"""`DistillationCallback`: the hooks that attach an ensemble to a `fit`, and detach it afterwards."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_snapshot.base import arguments
from lightning_snapshot.base.intercept import intercept
from lightning_snapshot.base.names import clean, modules_by_name
from lightning_snapshot.distillation.padding import MaskFunction
from lightning_snapshot.distillation.step import DistillingStep, Settings
from lightning_snapshot.ensemble.core import Ensemble
from lightning_snapshot.ensemble.module import SnapshotEnsembleModule
from lightning_snapshot.training.callback import LeadingCallback, callbacks_of, log_when_due


class DistillationCallback(LeadingCallback):
    """Trains the module, unchanged, toward an ensemble, on the module's own data and optimizer.

    The loss is ``weight * divergence + (1 - weight) * the module's own loss``. The divergence follows the ensemble's
    `average` and `target`: KL(ensemble, module) for ``"softmax"``, ``"sigmoid"`` and ``"gaussian"``, and otherwise the
    squared error, as a mean over samples and positions. See Hinton et al. 2015, arXiv 1503.02531.

    Args:
        ensemble: The teacher. The module may be its own model, or another with the same inputs and outputs.
        weight: The divergence's share of the loss.
        temperature: Both sets of logits are divided by it, and their divergence is multiplied by its square.
        mask: ``mask(batch)`` is true at the positions that count. By default the batch's own marks of padding decide.

    Example:
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> ensemble = SnapshotEnsembleModule(BoringModel(), [BoringModel().state_dict() for _ in range(3)])
        >>> trainer = Trainer(max_steps=5, callbacks=[DistillationCallback(ensemble)], barebones=True)
        >>> trainer.fit(BoringModel())
    """

    def __init__(
        self,
        ensemble: SnapshotEnsembleModule,
        *,
        weight: float = 1.0,
        temperature: float = 1.0,
        mask: MaskFunction | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(ensemble, SnapshotEnsembleModule):
            raise ValueError(
                f"`ensemble` must be a SnapshotEnsembleModule, but it is a {type(ensemble).__name__}. For one teacher, "
                "pass `SnapshotEnsembleModule(teacher, [teacher.state_dict()], average=...)`."
            )
        if mask is not None and not callable(mask):
            raise arguments.invalid("mask", mask, "a function of the batch, or None")
        self.ensemble, self.mask = ensemble, mask
        self.weight = arguments.number("weight", weight, "[0, 1]")
        self.temperature = arguments.number("temperature", temperature, "(0, inf)")
        self._step: DistillingStep | None = None
        self._undo: ExitStack | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        if sum(isinstance(callback, DistillationCallback) for callback in callbacks_of(trainer)) > 1:
            raise ValueError("A module can have only one DistillationCallback. Put all teachers into one ensemble.")
        if not pl_module.automatic_optimization:
            raise ValueError(
                "DistillationCallback cannot reach the loss of a module with manual optimization. Distil with "
                "`automatic_optimization = True`, or add a divergence from `ensemble(x)` to the loss in your step."
            )
        if self._undo is None:  # The Tuner calls this again, inside `fit`.
            self.ensemble.ensemble.refuse_to_train(pl_module)
            self._undo = ExitStack()
            self._undo.enter_context(self.ensemble.ensemble.ignoring_the_model())

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        assert self._undo
        ensemble = self.ensemble
        self._step = DistillingStep(pl_module, _targets_in(pl_module, ensemble.ensemble), ensemble.ensemble, self._now)
        self._undo.callback(ensemble.to, ensemble.device)
        ensemble.to(trainer.strategy.root_device)
        self._undo.callback(intercept(pl_module, "training_step", self._step))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if (step := self._step) and (divergence := step.divergence) is not None:
            log_when_due(trainer, "distillation_divergence", divergence.item)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._step:
            self._step.finish_checks()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._end()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_step": None, "_undo": None}

    def _now(self) -> Settings:
        return Settings(self.weight, self.temperature, self.mask)

    def _end(self) -> None:
        undo, self._undo, self._step = self._undo, None, None
        if undo:
            undo.close()


def _targets_in(student: nn.Module, ensemble: Ensemble) -> dict[str, nn.Module]:
    """The student's counterpart of each of the ensemble's targets: the same module, or the one of its name."""
    named, names = modules_by_name(student), {id(module): clean(name) for name, module in student.named_modules()}
    own = {name: names.get(id(target), name) for name, target in ensemble.targets.items()}
    if missing := [name for name in own.values() if name not in named]:
        raise ValueError(
            f"The ensemble's `target` is {missing[0]!r}, and the student has no such submodule. Give the student's "
            "counterpart that name, or build the ensemble with no `target`."
        )
    return {name: named[own_name] for name, own_name in own.items()}
