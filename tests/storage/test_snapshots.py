"""Snapshot files are safe."""

import errno
import os
import pathlib
import resource
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_snapshot import SnapshotEnsembleCallback, SnapshotEnsembleModule, load_weights, soup
from lightning_snapshot.storage import writer
from lightning_snapshot.storage.folder import read_folder
from tests.support import ENV, Boom, Net, On, Trace, assert_same, fail_at, layers, read, trainer


def fit(*callbacks, model=None, path=None, epochs=3, logger=False, **arguments):
    cycles = SnapshotEnsembleCallback(**{"n_cycles": 3, "dirpath": "run"} | arguments)
    trainer(cycles, *callbacks, max_epochs=epochs, logger=logger).fit(model or Net(), ckpt_path=path)
    return cycles.snapshots


def cycles_in_unfinished(folder):
    with pytest.warns(UserWarning, match="unfinished"):
        return [snapshot.cycle for snapshot in read_folder(folder)]


def each_epoch():
    return ModelCheckpoint("checkpoints", "{epoch}", save_top_k=-1)


class Configured(Net):
    def __init__(self, width, sizes, scale, activation=None, folder=None):
        super().__init__(lambda: nn.Sequential(nn.Linear(4, width), nn.Linear(width, 3)))
        self.save_hyperparameters()

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["optimizer_states"]
        checkpoint["vocabulary"] = ["a", "b"]

    def on_load_checkpoint(self, checkpoint):
        self.vocabulary = checkpoint["vocabulary"]


def test_a_snapshot_is_a_weights_only_checkpoint_that_keeps_plain_hyper_parameters():
    model = Configured(5, {"a": (1, 2)}, np.float64(0.5), activation=torch.tanh, folder=pathlib.Path("x"))
    path = fit(model=model)[-1].path
    contents, loaded = read(path), Configured.load_from_checkpoint(path)
    assert contents["hyper_parameters"] == {"width": 5, "sizes": {"a": (1, 2)}, "scale": 0.5}
    assert sorted(contents["lightning_snapshot"]["omitted_hyper_parameters"]) == ["activation", "folder"]
    assert (contents["lightning_snapshot"]["format"], contents["global_step"], loaded.vocabulary) == (1, 12, ["a", "b"])
    assert contents["state_dict"]._metadata == model.state_dict()._metadata
    assert_same(loaded.state_dict(), model.state_dict())
    trainer().validate(model, model.train_dataloader(), ckpt_path=path, verbose=False)


def test_extra_state_that_could_not_be_loaded_is_refused_at_the_start():
    class Odd(Net):
        def get_extra_state(self):
            return pathlib.Path("x")

    with pytest.raises(TypeError, match="objects at _extra_state"):
        fit(model=Odd())


def test_training_goes_on_during_a_write_and_readers_wait_for_it(monkeypatch):
    release, real, events, trace = threading.Event(), writer.write_whole, [], Trace()
    monkeypatch.setattr(writer, "write_whole", lambda *args: (release.wait(30), real(*args)))

    def at_step_six(running, _):
        if running.global_step == 6:
            events.append(os.listdir("run"))
            threading.Timer(0.05, release.set).start()
            running.save_checkpoint("naming.ckpt")
            events.append(len(os.listdir("run")))

    snapshots = fit(On(train_batch_end=at_step_six), trace)
    assert events == [[], 1]
    assert_same(snapshots[0].state_dict(), trace.states[4])


def test_the_host_buffer_is_reused(monkeypatch):
    addresses, real = [], torch.save
    monkeypatch.setattr(torch, "save", lambda c, f: (addresses.append(c["state_dict"]["net.0.weight"]), real(c, f)))
    fit()
    assert len(addresses) == 3
    assert len({tensor.data_ptr() for tensor in addresses}) == 1


KILLED = """
import os, signal, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_snapshot import SnapshotEnsembleCallback
from tests.support import Net, trainer

def save(contents, file, real=torch.save):
    if contents.get("lightning_snapshot", {}).get("cycle") == 2:
        file.write(b"PK half a file")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    real(contents, file)

torch.save = save
trainer(SnapshotEnsembleCallback(3, dirpath="run"), ModelCheckpoint(".", "last"), max_epochs=3).fit(Net())
"""


def test_a_kill_in_mid_write_leaves_only_whole_files_and_the_run_resumes():
    assert subprocess.run([sys.executable, "-c", KILLED], env=ENV, capture_output=True).returncode == -signal.SIGKILL
    assert cycles_in_unfinished("run") == [1]
    assert len(os.listdir("run")) == 2
    resumed, straight = fit(path="last.ckpt"), fit(dirpath="straight")
    assert_same([snapshot.state_dict() for snapshot in resumed], [snapshot.state_dict() for snapshot in straight])
    assert len(os.listdir("run")) == 3


def test_a_write_that_runs_out_of_room_raises_and_leaves_no_part_file():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Could not write .*cycle001.*too large"):
            fit(model=Net(lambda: nn.Sequential(nn.Linear(4, 200_000), nn.Linear(200_000, 3))))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir("run") == []


def test_a_full_disk_at_the_last_snapshot_raises_and_deletes_no_older_one(monkeypatch):
    def fill_the_disk(running, _):
        def full(_):
            raise OSError(errno.ENOSPC, "No space left on device")

        if running.global_step == 11:
            running.callbacks[0].snapshots  # noqa: B018
            monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(OSError, match="No space left"):
        fit(On(train_batch_end=fill_the_disk), keep_last=1)
    assert cycles_in_unfinished("run") == [2]


def test_keep_last():
    assert [snapshot.cycle for snapshot in fit(each_epoch(), keep_last=2)] == [2, 3]
    assert len(os.listdir("run")) == 2
    assert [snapshot.cycle for snapshot in fit(keep_last=2, path="checkpoints/epoch=1.ckpt")] == [2, 3]


def test_a_rerun_never_touches_the_first_run():
    first = fit()
    with pytest.raises(FileExistsError, match=r"another run.*`dirpath`"):
        fit()
    assert read_folder("run") == first


def test_by_default_each_run_has_a_folder_of_its_own():
    folders = [
        os.path.relpath(os.path.dirname(fit(dirpath=None, logger=logger)[0].path))
        for logger in (False, False, CSVLogger("."))
    ]
    assert folders == ["snapshots", "snapshots-2", "lightning_logs/version_0/snapshots"]


def test_after_a_resume_from_an_older_checkpoint_the_folder_reads_as_the_newest_lineage():
    first = fit(each_epoch())
    contents = {snapshot.path: pathlib.Path(snapshot.path).read_bytes() for snapshot in first}
    second = fit(path="checkpoints/epoch=0.ckpt")
    assert read_folder("run") == second == [first[0], *second[1:]]
    assert second[1].path not in contents
    assert {path: pathlib.Path(path).read_bytes() for path in contents} == contents


def test_a_moved_folder_opens_and_resumes():
    first = fit(each_epoch())
    expected = first[0].state_dict()
    shutil.move("run", "moved [1]")
    with pytest.raises(FileNotFoundError, match="moved"):
        first[0].state_dict()
    assert SnapshotEnsembleModule(Net(), "moved [1]").n_members == 3
    assert_same(fit(path="checkpoints/epoch=0.ckpt", dirpath="moved [1]")[0].state_dict(), expected)


def test_a_moved_log_directory_resumes():
    with pytest.raises(Boom):
        fit(ModelCheckpoint(filename="{epoch}", save_top_k=-1), fail_at(10), dirpath=None, logger=CSVLogger("old"))
    shutil.move("old", "new")
    resumed = fit(dirpath=None, path="new/lightning_logs/version_0/checkpoints/epoch=0.ckpt")
    assert resumed == read_folder("new/lightning_logs/version_0/snapshots")
    assert len(resumed) == 3


def test_a_deleted_folder_is_reported_and_later_snapshots_are_still_written():
    fit(each_epoch())
    shutil.rmtree("run")
    with pytest.warns(UserWarning, match="goes on without .*cycle001"):
        assert [snapshot.cycle for snapshot in fit(path="checkpoints/epoch=1.ckpt")] == [2, 3]

    def delete(running, _):
        if running.global_step == 6 and running.callbacks[0].snapshots:
            shutil.rmtree("other")

    snapshots = fit(On(train_batch_end=delete), dirpath="other")
    with pytest.raises(FileNotFoundError, match="cycle001"):
        SnapshotEnsembleModule(Net(), snapshots)
    assert read_folder("other", last=2) == snapshots[1:]


@pytest.mark.parametrize("dirpath", ["memory://{unique}/run/", "file://{home}/run", "~/run", pathlib.Path("a b/run")])
def test_urls_and_paths_as_people_type_them(dirpath, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    dirpath = dirpath.format(unique=tmp_path.name, home=tmp_path) if isinstance(dirpath, str) else dirpath
    trace = Trace()
    snapshots = fit(trace, dirpath=dirpath, keep_last=2)
    assert read_folder(dirpath) == snapshots
    assert_same(soup(dirpath, [0, 1]), trace.states[-1])
    assert not os.path.exists("~")


def test_frozen_parameters_are_left_out_unless_they_ever_changed():
    def adapter():
        net = layers()
        net[0].requires_grad_(False)
        net[1].requires_grad_(False)
        return net

    def meddle(running, module):
        module.net[3].bias.requires_grad_(False)
        module.net[1].weight.data.mul_(0.9)  # As a teacher network is updated.

    snapshots = fit(On(train_epoch_end=meddle), model=Net(adapter), save_frozen=False)
    missing = Net().state_dict().keys() - snapshots[-1].state_dict().keys()
    assert missing == {"net.0.weight", "net.0.bias", "net.1.bias"}


@pytest.mark.parametrize("damage", ["truncated", "one bit", "empty", "text"])
def test_a_damaged_file_is_named(damage):
    snapshot = fit(model=Net(lambda: nn.Linear(4, 3000)))[0]
    data = bytearray(pathlib.Path(snapshot.path).read_bytes())
    data[len(data) // 2] ^= 1
    pathlib.Path(snapshot.path).write_bytes(
        {"truncated": data[:-99], "one bit": data, "empty": b"", "text": b"version 1\n"}[damage]
    )
    for reader in (snapshot.state_dict, lambda: load_weights(snapshot.path, "raw"), lambda: soup("run")):
        with pytest.raises(ValueError, match=r"cycle001.* is damaged"):
            reader()
