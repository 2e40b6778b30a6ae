"""A healthy file that could run code opens only when it is trusted, and is never called damaged."""

import argparse
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_snapshot import (
    Snapshot,
    SnapshotEnsembleModule,
    compare,
    load_weights,
    profile_error,
    reconstruct_ema,
    soup,
    sweep_ema,
)
from lightning_snapshot.cli.main import main
from tests.storage.test_runs import Cycles, PostHoc, run
from tests.support import Net, assert_same, loader, read, state_of, trainer

RICH = {"mean": np.zeros(3), "steps": range(3), "loss": nn.MSELoss(), "sets": {frozenset([2])}}
WAYS = {
    "objects": ({"args": argparse.Namespace()}, {}),
    "rich": (RICH, {}),
    "protocol 4": (RICH, {"pickle_protocol": 4}),
    "only the protocol": ({}, {"pickle_protocol": 5}),
    "before zip": ({}, {"_use_new_zipfile_serialization": False}),
}
READERS = {
    "load_weights": lambda **trust: load_weights("a.ckpt", "raw", **trust),
    "snapshot": lambda **trust: Snapshot(1, 1, "a.ckpt").state_dict(**trust),
    "soup": lambda **trust: soup(["a.ckpt"], **trust),
    "ensemble": lambda **trust: SnapshotEnsembleModule(Net(), "a.ckpt", **trust).members[0].state_dict(),
    "compare": lambda **trust: compare(
        Net(), ["a.ckpt"], loader(), monitor="loss", progress=False, **trust
    ).state_dict(),
}
pytestmark = pytest.mark.filterwarnings("ignore:Detected pickle protocol", "ignore:The average of sigma_rel")


def assert_needs_trust(reader):
    with pytest.raises(ValueError, match="weights_only=False") as refusal:
        reader()
    assert "damaged" not in str(refusal.value)
    return reader(weights_only=False)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("reader", READERS)
def test_each_reader(way, reader):
    settings, options = WAYS[way]
    torch.save({"state_dict": state_of(Net()), "hyper_parameters": settings}, "a.ckpt", **options)
    assert_same(assert_needs_trust(READERS[reader]), state_of(Net()))


def test_folders_and_the_command(capsys):
    run(Cycles.callback(), PostHoc.callback(), saving=None)
    SnapshotEnsembleModule(Net(), "snapshots").save("ensemble.pt")
    expected = [soup("snapshots"), PostHoc.read("posthoc")]
    for path in (*Path().glob("*/*.ckpt"), "ensemble.pt"):
        torch.save(read(path) | RICH, path)
    readers = [
        lambda **trust: soup("snapshots", **trust),
        lambda **trust: reconstruct_ema("posthoc", sigma_rel=0.07, **trust),
        lambda **trust: profile_error("posthoc", sigma_rel=0.07, **trust),
        lambda **trust: sweep_ema(Net(), "posthoc", loader(), sigma_rels=[0.1], trainer=trainer(), **trust),
        lambda **trust: SnapshotEnsembleModule.load("ensemble.pt", Net(), **trust),
    ]
    assert_same(list(map(assert_needs_trust, readers))[:2], expected)
    snapshot = f"snapshots/{os.listdir('snapshots')[0]}"
    for command in (
        ["inspect", "snapshots"],
        ["inspect", snapshot],
        ["export", snapshot, "raw.pt", "--which=raw"],
        ["export", "snapshots", "soup.pt", "--which=soup"],
        ["export", "posthoc", "ema.pt", "--sigma-rel=0.07"],
    ):
        assert main(command) == 1
        assert "--no-weights-only" in "".join(capsys.readouterr())
        assert main([*command, "--no-weights-only"]) == 0
    assert_same([read("soup.pt"), read("ema.pt")], expected)


class Gone:
    pass


def test_a_file_whose_class_is_missing_is_not_damaged_and_another_archive_is_no_checkpoint(monkeypatch):
    torch.save({"state_dict": {}, "thing": Gone()}, "a.ckpt")
    monkeypatch.delitem(globals(), "Gone")
    with pytest.raises(ValueError, match=r"a\.ckpt needs code that is not here.*Gone"):
        load_weights("a.ckpt", weights_only=False)
    with zipfile.ZipFile("b.ckpt", "w") as archive:
        archive.writestr("notes.txt", "Hello")
    with pytest.raises(ValueError, match="not a torch or safetensors file"):
        load_weights("b.ckpt")
