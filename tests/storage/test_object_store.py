"""A run on an S3 server that the test starts on loopback."""

import os
import signal
import subprocess
import sys

import fsspec
import pytest
import s3fs
from moto.server import ThreadedMotoServer

from lightning_snapshot import SnapshotEnsembleModule, load_weights, reconstruct_ema, soup
from lightning_snapshot.cli.main import main
from lightning_snapshot.storage.folder import read_folder
from tests.storage.test_runs import Cycles, PostHoc, run
from tests.support import ENV, Net, assert_same, batch_of

ROOT = "s3://runs/lr=[0.1]"
KILLED = f"""
import os, signal, torch
from tests.storage.test_runs import Cycles, PostHoc, run

def save(contents, file, real=torch.save):
    if contents.get("lightning_snapshot", {{}}).get("cycle") == 3:
        file.write(b"PK half a file")
        file.close()
        os.kill(os.getpid(), signal.SIGKILL)
    real(contents, file)

torch.save = save
run(Cycles.callback("{ROOT}/snapshots"), PostHoc.callback("{ROOT}/posthoc"), saving="s3://runs/checkpoints")
"""

pytestmark = pytest.mark.filterwarnings("ignore:The average of sigma_rel", "ignore::ResourceWarning")


@pytest.fixture
def store(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    fsspec.filesystem("s3").mkdir("runs")
    yield settings
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


def test_a_run_is_killed_resumed_branched_and_shipped(store, capsys):
    run(Cycles.callback("snapshots"), PostHoc.callback("posthoc"), saving=None)
    with pytest.raises(FileNotFoundError):
        read_folder(f"{ROOT}/snapshots")  # What this lists must not be remembered.
    killed = subprocess.run([sys.executable, "-c", KILLED], env=ENV | store, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    with pytest.warns(UserWarning, match="unfinished"):
        assert [snapshot.cycle for snapshot in read_folder(f"{ROOT}/snapshots")] == [1, 2]

    options = {"path": "s3://runs/checkpoints/epoch=1.ckpt", "saving": None, "default_root_dir": "s3://runs/branch"}
    cycles = run(Cycles.callback(), PostHoc.callback(), **options)
    assert read_folder(f"{ROOT}/snapshots") == cycles.snapshots
    assert len(listing := fsspec.filesystem("s3").ls(f"{ROOT}/snapshots", refresh=True)) == 4
    assert_same(*(reconstruct_ema(folder, sigma_rel=0.07) for folder in (f"{ROOT}/posthoc", "posthoc")))

    run(Cycles.callback(), PostHoc.callback(), **options)
    assert fsspec.filesystem("s3").ls(f"{ROOT}/snapshots", refresh=True) == listing
    x, folders = batch_of(1)[0], ("snapshots", f"{ROOT}/snapshots", "s3://runs/branch/snapshots")
    ensembles = [SnapshotEnsembleModule(Net(), folder) for folder in folders]
    ensembles[1].save(f"{ROOT}/ensemble.pt")
    ensembles.append(SnapshotEnsembleModule.load(f"{ROOT}/ensemble.pt", Net()))
    assert_same([ensemble(x) for ensemble in ensembles[1:]], [ensembles[0](x)] * 3)

    assert main(["inspect", f"{ROOT}/snapshots"]) == 0
    assert "All 4 files are whole" in capsys.readouterr().out
    assert main(["export", f"{ROOT}/snapshots", f"{ROOT}/soup.safetensors", "--which=soup"]) == 0
    assert_same(load_weights(f"{ROOT}/soup.safetensors", "raw"), soup("snapshots"))
    assert sorted(os.listdir()) == ["posthoc", "snapshots"]
