"""Weight averaging and snapshot ensembles for PyTorch Lightning."""

from lightning_snapshot.analysis.compare import compare
from lightning_snapshot.analysis.comparison import Comparison
from lightning_snapshot.analysis.metrics import PairwiseCorrelation, PairwiseDisagreement
from lightning_snapshot.analysis.plots import plot_learning_rate
from lightning_snapshot.analysis.soup import recalibrate_batchnorm, soup
from lightning_snapshot.analysis.sweep import Sweep, sweep_ema
from lightning_snapshot.analysis.temperature import fit_temperature
from lightning_snapshot.cycles.callback import SnapshotEnsembleCallback
from lightning_snapshot.distillation.callback import DistillationCallback
from lightning_snapshot.ema.callback import EMACallback
from lightning_snapshot.ema.decay import HalfLife, InversePower, PowerFunction, Uniform
from lightning_snapshot.ema.standalone import EMA
from lightning_snapshot.ensemble.module import SnapshotEnsembleModule
from lightning_snapshot.ensemble.uncertainty import Uncertainty, uncertainty
from lightning_snapshot.posthoc.callback import PostHocEMACallback
from lightning_snapshot.posthoc.reconstruct import profile_error, reconstruct_ema
from lightning_snapshot.storage.importers import load_weights
from lightning_snapshot.storage.snapshot import Snapshot

__all__ = [
    "EMA",
    "Comparison",
    "DistillationCallback",
    "EMACallback",
    "HalfLife",
    "InversePower",
    "PairwiseCorrelation",
    "PairwiseDisagreement",
    "PostHocEMACallback",
    "PowerFunction",
    "Snapshot",
    "SnapshotEnsembleCallback",
    "SnapshotEnsembleModule",
    "Sweep",
    "Uncertainty",
    "Uniform",
    "compare",
    "fit_temperature",
    "load_weights",
    "plot_learning_rate",
    "profile_error",
    "recalibrate_batchnorm",
    "reconstruct_ema",
    "soup",
    "sweep_ema",
    "uncertainty",
]
