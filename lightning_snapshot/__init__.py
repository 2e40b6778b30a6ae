"""Weight averaging and snapshot ensembles for PyTorch Lightning.

Each name is imported when it is first used, so that the command can show its help without loading torch.
"""

lazy from lightning_snapshot.analysis.compare import compare
lazy from lightning_snapshot.analysis.comparison import Comparison
lazy from lightning_snapshot.analysis.metrics import PairwiseCorrelation, PairwiseDisagreement
lazy from lightning_snapshot.analysis.plots import plot_learning_rate
lazy from lightning_snapshot.analysis.soup import recalibrate_batchnorm, soup
lazy from lightning_snapshot.analysis.sweep import Sweep, sweep_ema
lazy from lightning_snapshot.analysis.temperature import fit_temperature
lazy from lightning_snapshot.cycles.callback import SnapshotEnsembleCallback
lazy from lightning_snapshot.distillation.callback import DistillationCallback
lazy from lightning_snapshot.ema.callback import EMACallback
lazy from lightning_snapshot.ema.decay import HalfLife, InversePower, PowerFunction, Uniform
lazy from lightning_snapshot.ema.standalone import EMA
lazy from lightning_snapshot.ensemble.module import SnapshotEnsembleModule
lazy from lightning_snapshot.ensemble.uncertainty import Uncertainty, uncertainty
lazy from lightning_snapshot.posthoc.callback import PostHocEMACallback
lazy from lightning_snapshot.posthoc.reconstruct import profile_error, reconstruct_ema
lazy from lightning_snapshot.storage.importers import load_weights
lazy from lightning_snapshot.storage.snapshot import Snapshot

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
