"""What each of two machines runs. `HERE` names each process's own working folder, so they share none."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import cross_entropy

from lightning_snapshot import (
    EMACallback,
    PostHocEMACallback,
    PowerFunction,
    SnapshotEnsembleCallback,
    SnapshotEnsembleModule,
    reconstruct_ema,
)
from lightning_snapshot.training import machines
from tests.support import On, average_of, loader, log_mean_softmax, one_by_one, state_of, trainer, warm
from tests.training.setups import SETUPS, Split, X, Y, near, reference, run_checks

HERE = "/proc/self/cwd"


def on_both(*callbacks, strategy="ddp", **options):
    options |= {"num_nodes": 2, "use_distributed_sampler": False, "default_root_dir": HERE}
    return trainer(*callbacks, strategy=strategy, **{"max_epochs": 3} | options)


def train(*more, path=None):
    model, cycles = Split(), SnapshotEnsembleCallback(3, dirpath=f"{HERE}/snapshots")
    posthoc = PostHocEMACallback(save_every_n_steps=4, dirpath=f"{HERE}/posthoc")
    on_both(EMACallback(0.6), cycles, posthoc, ModelCheckpoint(".", "{epoch}"), *more).fit(model, ckpt_path=path)
    return model, cycles, posthoc


def killed():
    train(On(train_batch_end=lambda fit, _: fit.global_step == 7 and os.kill(os.getpid(), signal.SIGKILL)))


def a_checkpoint_on_one_machine_is_refused():
    path, steps = Path("epoch=0.ckpt"), []
    with pytest.raises(RuntimeError, match="rank 0 at step 4, rank 1 from nothing"):
        train(On(train_batch_start=lambda *_: steps.append(1)), path=path if path.exists() else None)
    assert not steps


def resumed(source):
    """`source` is the first machine's checkpoint, which the user has to take to the other."""
    machines._CHUNK = 1000
    Path("copy.ckpt").write_bytes(Path(source).read_bytes())
    (model, cycles, posthoc), states = train(path="copy.ckpt"), reference(3)
    near(state_of(model), average_of(states, warm(0.6)))
    near(reconstruct_ema(posthoc.folder, sigma_rel=0.1), average_of(states, PowerFunction(0.1)))
    expected = log_mean_softmax(one_by_one(Split, states[4::4], lambda member: member(X)))
    for snapshots in (cycles.snapshots, cycles.dirpath):
        on_both().test(SnapshotEnsembleModule(model, snapshots, average="softmax"), loader(1), verbose=False)
        near(model.losses[-1], cross_entropy(expected, Y).item())


def sharded_checkpoints_need_a_shared_folder(shared):
    def fit(folder):
        kind, strategy, _ = SETUPS["fsdp2-sharded"]()
        steps = On(train_batch_start=lambda *_: taken.append(folder))
        saving = ModelCheckpoint()
        saving.dirpath = folder  # The constructor would resolve it to the first machine's folder.
        on_both(EMACallback(), saving, steps, strategy=strategy, max_epochs=1).fit(kind())

    taken = []
    with pytest.raises(RuntimeError, match="the machines do not share"):
        fit(f"{HERE}/sharded")
    fit(shared)
    assert taken == [shared] * 4


def a_machine_that_cannot_take_a_copy_does_not_end_the_run():
    cycles = SnapshotEnsembleCallback(2, dirpath=f"{HERE}/blocked/snapshots")
    if (fit := on_both(cycles)).node_rank:
        Path("blocked").write_text("")
    fit.fit(Split())
    if fit.node_rank:
        with pytest.raises(FileNotFoundError):
            SnapshotEnsembleModule(Split(), cycles.snapshots)


def the_last_write_fails_on_every_rank():
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space left"):  # noqa: PT012
        patch.setattr(torch, "save", no_space)
        on_both(SnapshotEnsembleCallback(1, dirpath=f"{HERE}/last")).fit(Split())


def a_write_fails_in_an_endless_run():
    torch.save = no_space
    on_both(SnapshotEnsembleCallback(cycle_steps=4, dirpath=f"{HERE}/endless"), max_epochs=-1).fit(Split())


def no_space(*_):
    Path("failed").touch()
    time.sleep(0.2)
    raise OSError("No space left on device")


if __name__ == "__main__":
    run_checks(globals())
