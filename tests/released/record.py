"""Records what a release stores, and the results that it gets from there.

From the project's root, with the release's package in the folder RELEASE:

    PYTHONPATH=RELEASE:. python -P -m tests.released.record tests/released/format-N.zip
"""

import sys
import zipfile

import fsspec
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_snapshot import (
    EMACallback,
    PostHocEMACallback,
    SnapshotEnsembleCallback,
    SnapshotEnsembleModule,
    reconstruct_ema,
)
from tests.support import Net, batch_of, fit, state_of

FOLDER = "memory://released"
X = batch_of(1)[0]

# The options of the callback, and of the Trainer.
RUNS = frozendict(
    default=({}, {}),
    raw=({"use": "raw", "buffers": "copy"}, {}),
    half=({}, {"precision": "bf16-true"}),
    pending=({"start_step": 2, "every_n_steps": 3, "warmup": "epoch"}, {}),
    unstarted=({"start_step": 0.75, "exclude": "net.0"}, {}),
)


class Leveled(Net):
    """It has a floating-point buffer that is no normalization statistic."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.level += 1
        return self.loss(batch_idx)


def sets_of(ema):
    return {"ema": ema.averaged_state_dict(), "raw": ema.raw_state_dict(), "updates": ema.num_updates}


def everything(**options):
    return [
        EMACallback(0.8, **options),
        EMACallback(0.3, name="fast", use="raw", **options),
        PostHocEMACallback(save_every_n_steps=2, dirpath=f"{FOLDER}/posthoc", **options),
        SnapshotEnsembleCallback(cycle_steps=4, dirpath=f"{FOLDER}/snapshots"),
    ]


def record():
    def saving(name):
        return ModelCheckpoint(f"{FOLDER}/{name}", "{step}", save_top_k=-1)

    results = {}
    for name, (options, trainer_options) in RUNS.items():
        fit(model := Leveled(), ema := EMACallback(0.8, **options), saving(name), **trainer_options)
        results[name] = sets_of(ema) | {"state": ema.state_dict(), "model": state_of(model)}
        fit(model, ema, epochs=1, **trainer_options)
        results[name]["second fit"] = sets_of(ema)
    slow, fast, posthoc, cycles = callbacks = everything()
    fit(Leveled(), *callbacks, saving("everything"))
    ensemble = SnapshotEnsembleModule(Leveled(), cycles.snapshots).eval()
    results["everything"] = {
        "averages": [sets_of(slow), sets_of(fast)],
        "posthoc": reconstruct_ema(posthoc.folder, sigma_rel=0.08),
        "ensemble": {"state": ensemble.state_dict(), "output": ensemble(X).detach()},
    }
    with fsspec.open(f"{FOLDER}/results.pt", "wb") as file:
        torch.save(results, file)


if __name__ == "__main__":
    record()
    with zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as archive:
        for path, contents in fsspec.get_mapper(FOLDER).items():
            archive.writestr(path, contents)
