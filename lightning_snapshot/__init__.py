"""Weight averaging and snapshot ensembles for PyTorch Lightning."""

from lightning_snapshot.cycles.callback import SnapshotEnsembleCallback
from lightning_snapshot.ema.callback import EMACallback
from lightning_snapshot.ema.decay import HalfLife, InversePower, PowerFunction
from lightning_snapshot.ensemble.module import SnapshotEnsembleModule
from lightning_snapshot.storage.importers import load_weights
from lightning_snapshot.storage.snapshot import Snapshot
