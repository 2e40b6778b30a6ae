"""FSDP's sharded checkpoints. The checks that run in each rank are in `sharded_ranks.py`."""

import os
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from lightning_snapshot import EMACallback, SnapshotEnsembleModule, load_weights
from lightning_snapshot.cli.main import main
from tests.support import ROOT, assert_same, average_of, loaded, read, trainer, warm
from tests.training.jobs import launch
from tests.training.setups import Split, X, near, reference

SETUPS = ("fsdp2-sharded", "fsdp1-sharded")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A folder in which two ranks have saved, and have resumed what release 0.1.0 saved."""
    folder, names = tmp_path_factory.mktemp("sharded"), ":".join(SETUPS)
    with zipfile.ZipFile(ROOT / "tests/released/sharded-1.zip") as archive:
        archive.extractall(folder)
    checks = [
        "a_save_gathers_nothing_and_takes_no_memory",
        "each_kind_of_save_is_read_whole",
        "released",
    ]
    launch(*(f"{check}:{names}" for check in checks), torchrun=2, machines=[folder], checks="sharded_ranks")
    return folder


def test_one_process_reads_them_and_tells_what_is_wrong_with_them(written, capsys):
    states = reference(1)
    expected = {"ema": average_of(states, warm(0.6)), "raw": states[-1]}
    for setup in SETUPS:
        for folder in (written / f"{setup}-after", written / f"released/{setup}.ckpt"):
            for which, weights in expected.items():
                main(["export", str(folder), out := f"{folder.name}-{which}.pt", "--which", which])
                near(read(out), weights)
            main(["inspect", str(folder)])
            assert "EMACallback: 4 updates" in capsys.readouterr().out
            near(SnapshotEnsembleModule(Split(), [folder])(X), loaded(Split(), expected["ema"])(X))

    folder = Path(shutil.copytree(written / "fsdp2-sharded-after", "copy"))
    with pytest.raises(ValueError, match="Give its folder"):
        load_weights(folder / "meta.pt")
    torch.save(read(folder / "meta.pt") | {"state_dict": expected["ema"]}, "consolidated.ckpt")
    with pytest.raises(ValueError, match="inside the folder of a sharded checkpoint"):
        trainer(EMACallback(), max_epochs=2).fit(Split(), ckpt_path="consolidated.ckpt")
    next(folder.glob("lightning_snapshot-*/__1_0.distcp")).unlink()
    with pytest.raises(ValueError, match=r"cannot be read.*__1_0.*parts of all ranks"):
        load_weights(folder, "raw")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_extra_state_is_read_and_nothing_in_the_folder_runs_code():
    state = {"w": torch.ones(2), "a._extra_state": {"n": 3, "rows": [torch.zeros(1), {"deep": torch.ones(1)}]}}
    for name, contents in {"good": state, "bad": state | {"b._extra_state": MakesAFolder()}}.items():
        dcp.save({"state_dict": contents}, checkpoint_id=name)
        torch.save({"epoch": 0}, f"{name}/meta.pt")
    assert_same(load_weights("good", "raw"), state)
    Path("good/.metadata").write_bytes(pickle.dumps(MakesAFolder()))
    for name in ("good", "bad"):
        with pytest.raises(ValueError, match="weights_only=False"):
            load_weights(name, "raw")
    assert not os.path.exists("ran")
    load_weights("bad", "raw", weights_only=False)
    assert os.path.exists("ran")
