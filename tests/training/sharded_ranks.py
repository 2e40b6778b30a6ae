"""Sharded checkpoints, in every process of a distributed job."""

from pathlib import Path

import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_snapshot import EMACallback, SnapshotEnsembleCallback, load_weights
from tests.support import On, average_of, cosine, peak_bytes, warm
from tests.training.ranks import Collectives
from tests.training.setups import RANKS, SETUPS, near, parallel, reference, run_checks


def deep():
    return nn.Sequential(nn.Linear(4, 300), *(nn.Linear(300, 300) for _ in range(12)), nn.Linear(300, 3))


def a_save_gathers_nothing_and_takes_no_memory(*setups):
    def measure(fit, _):
        with Collectives() as mode:
            fit.save_checkpoint(path)
        found.append((mode.sent, peak_bytes(lambda: fit.save_checkpoint(path))))

    size = sum(parameter.nbytes for parameter in deep().parameters())
    for setup in setups:
        found, path = [], Path(f"deep-{setup}")
        for callbacks in (
            [],
            [EMACallback(), EMACallback(use="raw", name="b"), SnapshotEnsembleCallback(1, rewind=0.5)],
        ):
            kind, strategy, _ = SETUPS[setup]()
            look = On(train_batch_end=lambda fit, model: fit.global_step == 2 and measure(fit, model))
            parallel(*callbacks, look, strategy=strategy, max_steps=3, limit_val_batches=0).fit(kind(deep))
        (sent_without, peak_without), (sent, peak) = found
        peaks = [None] * RANKS
        dist.all_gather_object(peaks, (round(peak / size, 2), round(peak_without / size, 2)))
        print(f"{setup}: each rank's peak at a save, with the callbacks and without, in copies: {peaks}")
        assert sent - sent_without < 0.05 * size
        assert all(ours - without < 0.75 for ours, without in peaks)  # FSDP1's own peak varies by half a copy.
        assert (path / "meta.pt").stat().st_size < 0.02 * size
        (parts,) = path.glob("lightning_snapshot-*")
        sizes = [file.stat().st_size / size for file in parts.glob("*.distcp")]
        assert sizes == [pytest.approx(3 / RANKS, rel=0.1)] * RANKS  # The raw weights, the other average and the start.


def each_kind_of_save_is_read_whole(*setups):
    states = reference(1)
    averages = [average_of(states, warm(decay)) for decay in (0.6, 0.2)]
    for setup in setups:
        kind, strategy, _ = SETUPS[setup]()
        ema, other = EMACallback(0.6), EMACallback(0.2, use="raw", name="fast")
        fit = parallel(ema, other, SnapshotEnsembleCallback(1), strategy=strategy, max_epochs=1)
        fit.fit(kind())
        fit.save_checkpoint(f"{setup}-after")
        fit.save_checkpoint(f"{setup}-weights", weights_only=True)
        with ema.raw_weights():
            fit.save_checkpoint(f"{setup}-raw")
        for path in (f"{setup}-after", f"{setup}-raw"):
            found = [load_weights(path), load_weights(path, name="fast"), load_weights(path, "raw")]
            near(found, [*averages, states[-1]])
        near(load_weights(f"{setup}-weights"), averages[0])

        kind, strategy, _ = SETUPS[setup]()
        parallel(ema := EMACallback(0.6), strategy=strategy).validate(kind(), ckpt_path=f"{setup}-raw", verbose=False)
        near([ema.averaged_state_dict(), ema.raw_state_dict()], [averages[0], states[-1]])


def released(*setups, epochs=2):
    """Run under release 0.1.0, this records `tests/released/sharded-1.zip`. Otherwise it resumes from that."""
    for setup in setups:
        kind, strategy, _ = SETUPS[setup]()
        ema, path = EMACallback(0.6), Path(f"released/{setup}.ckpt")
        callbacks = [ema, *[ModelCheckpoint(path.parent, setup)] * (epochs == 1)]
        trace = On(train_batch_start=set_rate)
        parallel(*callbacks, trace, strategy=strategy, max_epochs=epochs).fit(
            kind(), ckpt_path=path if epochs > 1 else None
        )
        states = reference(epochs)
        near([ema.averaged_state_dict(), ema.raw_state_dict()], [average_of(states, warm(0.6)), states[-1]])


def record(*setups):
    released(*setups, epochs=1)


def set_rate(fit, _):
    fit.optimizers[0].param_groups[0]["lr"] = cosine([4])[fit.global_step % 4]


if __name__ == "__main__":
    run_checks(globals())
