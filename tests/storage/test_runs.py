"""Runs that are killed, branched, moved or copied in part, and that diverge, for both kinds of folder."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_snapshot import (
    PostHocEMACallback,
    SnapshotEnsembleCallback,
    SnapshotEnsembleModule,
    compare,
    reconstruct_ema,
    soup,
)
from lightning_snapshot.storage.folder import read_folder
from tests.support import (
    Boom,
    Net,
    On,
    Trace,
    assert_same,
    differ,
    fail_at,
    loader,
    members_of,
    read,
    state_of,
    trainer,
)


class Cycles:
    name = "snapshots"

    @staticmethod
    def callback(dirpath=None, **options):
        return SnapshotEnsembleCallback(4, dirpath=dirpath, **options)

    read = staticmethod(soup)


class PostHoc:
    name = "posthoc"

    @staticmethod
    def callback(dirpath=None):
        return PostHocEMACallback(save_every_n_steps=4, dirpath=dirpath)

    @staticmethod
    def read(folder):
        return reconstruct_ema(folder, sigma_rel=0.07)


BOTH = pytest.mark.parametrize("kind", [Cycles, PostHoc])
pytestmark = pytest.mark.filterwarnings("ignore:The average of sigma_rel")


def run(callback, *others, path=None, model=None, epochs=4, saving="checkpoints", **options):
    checkpoints = [ModelCheckpoint(saving, "{epoch}", save_top_k=-1, enable_version_counter=False)] if saving else []
    trainer(callback, *others, *checkpoints, max_epochs=epochs, **options).fit(model or Net(), ckpt_path=path)
    return callback


def nudge():
    return On(train_start=lambda _, model: model.net[3].bias.data.add_(1))


def contents_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@BOTH
def test_a_branch_gets_a_folder_of_its_own_with_the_earlier_files(kind):
    run(kind.callback())
    before, first = contents_of(kind.name), kind.read(kind.name)
    with pytest.raises(Boom):
        run(kind.callback(), nudge(), fail_at(14), path="checkpoints/epoch=1.ckpt")
    run(kind.callback(), path="checkpoints/epoch=2.ckpt")  # The branch's own, beside the first run's folder.
    assert contents_of(kind.name) == before
    assert sorted(each for each in os.listdir() if each != "checkpoints") == [kind.name, f"{kind.name}-2"]
    shutil.rmtree(kind.name)
    assert [snapshot.step for snapshot in read_folder(f"{kind.name}-2")] == [4, 8, 12, 16]
    assert differ(kind.read(f"{kind.name}-2"), first)


def test_keep_last_in_a_branch_deletes_nothing_of_the_first_run():
    run(Cycles.callback())
    before = contents_of("snapshots")
    run(Cycles.callback(keep_last=1), path="checkpoints/epoch=1.ckpt")
    assert (contents_of("snapshots"), len(os.listdir("snapshots-2"))) == (before, 1)


@BOTH
def test_a_preempted_run_and_one_that_is_extended_stay_in_their_folder(kind):
    whole = run(kind.callback("whole"), saving=None) and kind.read("whole")
    with pytest.raises(Boom):
        run(kind.callback(), fail_at(14))
    run(kind.callback(), path="checkpoints/epoch=1.ckpt")
    assert_same(kind.read(kind.name), whole)
    run(kind.callback(), path="checkpoints/epoch=3.ckpt", epochs=5)
    assert (len(read_folder(kind.name)), os.path.exists(f"{kind.name}-2")) == (5, False)


@BOTH
@pytest.mark.parametrize("new", ["new", "memory://{unique}/lr=[0.1]"])
def test_a_resume_into_another_folder_takes_its_earlier_files_along(kind, new, tmp_path):
    run(kind.callback("old"))
    expected, before, new = kind.read("old"), contents_of("old"), new.format(unique=tmp_path.name)
    run(kind.callback(new), path="checkpoints/epoch=1.ckpt")
    assert contents_of("old") == before
    shutil.rmtree("old")
    assert_same(kind.read(new), expected)


@BOTH
def test_a_copy_of_a_log_directory_resumes_in_the_copy(kind):
    with pytest.raises(Boom):
        run(kind.callback(), fail_at(10), logger=CSVLogger("old"), saving="old/lightning_logs/version_0/checkpoints")
    shutil.copytree("old", "new")
    before = contents_of(f"old/lightning_logs/version_0/{kind.name}")
    run(kind.callback(), path="new/lightning_logs/version_0/checkpoints/epoch=1.ckpt", saving=None)
    assert contents_of(f"old/lightning_logs/version_0/{kind.name}") == before
    assert len(read_folder(f"new/lightning_logs/version_0/{kind.name}")) == 4


@BOTH
def test_a_job_that_is_killed_before_its_first_checkpoint_starts_again_beside_its_files(kind):
    whole = run(kind.callback("whole"), saving=None) and kind.read("whole")
    for step in (13, 5):
        with pytest.raises(Boom):
            run(kind.callback("run"), nudge(), fail_at(step), saving=None)
    before = contents_of("run")
    with pytest.warns(UserWarning, match=r"unfinished: its files end at \w+ 1\."):
        kind.read("run")
    with pytest.raises(Boom):
        run(kind.callback("run"), fail_at(10))
    run(kind.callback("run"), path="checkpoints/epoch=1.ckpt")
    assert_same(kind.read("run"), whole)
    assert before.items() <= contents_of("run").items()
    with pytest.raises(FileExistsError, match="another run, which has finished"):
        run(kind.callback("run"))


@BOTH
def test_the_files_of_two_runs_that_were_put_together_are_refused(kind):
    for folder in ("first", "second"):
        run(kind.callback(folder), saving=None)
    shutil.copytree("second", "first", dirs_exist_ok=True)
    with pytest.raises(ValueError, match="mixes the runs"):
        kind.read("first")


@BOTH
def test_a_folder_that_was_copied_in_part_says_so(kind):
    run(kind.callback("run"), saving=None)
    first, second, third, fourth = (snapshot.path for snapshot in read_folder("run"))
    os.remove(second)
    with pytest.raises(FileNotFoundError, match=f"lacks {Path(second).name}"):
        kind.read("run")
    assert kind.read([first, third, fourth]).keys() == Net().state_dict().keys()
    if kind is Cycles:
        assert SnapshotEnsembleModule(Net(), "run", last=2).n_members == 2
    for path in (third, fourth):
        os.remove(path)
    with pytest.warns(UserWarning, match="copied in part"):
        kind.read("run")


def test_a_post_hoc_run_that_stops_early_on_a_save_is_finished():
    stop = On(train_batch_end=lambda running, _: setattr(running, "should_stop", running.global_step == 8))
    run(PostHoc.callback("run"), stop, saving=None)
    assert [save.step for save in read_folder("run")] == [4, 8]


def test_a_post_hoc_run_whose_last_save_came_after_its_last_checkpoint_is_extended_in_place():
    run(PostHocEMACallback(save_every_n_steps=5))
    run(PostHocEMACallback(save_every_n_steps=5), path="checkpoints/epoch=3.ckpt", epochs=5)
    assert [save.step for save in read_folder("posthoc")] == [5, 10, 15, 20]


def diverge(value, step):
    def fill(running, model):
        if running.global_step == step:
            model.net[3].bias.data[0] = value

    return On(before_zero_grad=fill, train_batch_start=fill)


class Masked(Net):
    """Has values that are not finite on purpose."""

    def __init__(self):
        super().__init__()
        self.mask = nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False)
        self.register_buffer("threshold", torch.tensor(torch.nan))

    def on_train_epoch_end(self):
        self.threshold.fill_(self.current_epoch or torch.nan)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("step", [9, 15])
def test_a_cycle_that_diverges_ends_the_run_and_displaces_nothing(value, step):
    cycles = Cycles.callback("run", keep_last=2)
    with pytest.raises(RuntimeError, match=rf"Cycle {step // 4 + 1} has diverged: .*net\.\d\.bias.*not finite"):
        run(cycles, diverge(value, step), trace := Trace(), model=Masked())
    expected = [trace.states[snapshot.step]["net.3.bias"] for snapshot in cycles.snapshots]
    assert_same([read(f"run/{name}")["state_dict"]["net.3.bias"] for name in sorted(os.listdir("run"))], expected)
    assert [snapshot.cycle for snapshot in cycles.snapshots] == [step // 4 - 1, step // 4]


@BOTH
def test_masks_and_thresholds_that_are_not_finite_are_no_divergence(kind):
    run(kind.callback("run"), model=Masked(), saving=None)
    assert kind.read("run")["mask"].tolist() == [0, -torch.inf]
    assert kind is PostHoc or SnapshotEnsembleModule(Masked(), "run").n_members == 4


@pytest.mark.parametrize(
    "use",
    [
        soup,
        lambda states: SnapshotEnsembleModule(Net(), states),
        lambda states: compare(Net(), states, loader(), task="multiclass"),
        lambda states: compare(Net(), states, loader(), monitor="loss"),
    ],
)
@pytest.mark.parametrize(("value", "positions"), [(torch.nan, [1]), (-torch.inf, [2]), (torch.nan, [0, 1, 2])])
@pytest.mark.parametrize("key", ["net.0.weight", "net.1.running_var"])
def test_a_snapshot_that_has_diverged_is_named(use, value, positions, key):
    states = members_of(Net())
    for position in positions:
        states[position][key].view(-1)[0] = value
    with pytest.raises(
        ValueError, match=rf"snapshot [{''.join(str(1 + each) for each in positions)}] .*diverged: {key}"
    ):
        use(states)


def test_a_post_hoc_save_that_has_diverged_is_named_and_the_earlier_ones_still_serve():
    run(PostHoc.callback("run"), diverge(torch.nan, 9), saving=None)
    with pytest.raises(ValueError, match=r"save004.* has diverged.*earlier `step`"):
        PostHoc.read("run")
    assert reconstruct_ema("run", sigma_rel=0.1, step=8)["net.3.bias"].isfinite().all()


def test_a_post_hoc_folder_stores_frozen_weights_once_for_as_long_as_they_stay_the_same():
    def wide():
        return Net(lambda: nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 20_000).requires_grad_(False)))

    edit = On(train_epoch_start=lambda running, model: model.net[1].bias.data.add_(running.current_epoch == 3))
    with pytest.raises(Boom):
        run(PostHoc.callback("old"), fail_at(10), model=wide())
    run(PostHoc.callback("run"), edit, model=(model := wide()), path="checkpoints/epoch=1.ckpt")
    shutil.rmtree("old")
    saves = [save.path for save in read_folder("run")]
    assert [os.path.getsize(path) // 80_000 for path in saves] == [4, 0, 0, 1]
    found = reconstruct_ema("run", sigma_rel=0.1)
    assert list(found) == list(model.state_dict())
    assert_same(found["net.1.weight"], model.net[1].weight)
    torch.testing.assert_close(found["net.1.bias"], model.net[1].bias)
    with pytest.raises(FileNotFoundError, match="needs the frozen weights in save 1"):
        PostHoc.read(saves[1:])


def test_a_state_dict_does_not_depend_on_its_file():
    model = Net(lambda: nn.Linear(4, 30_000))
    (*_, snapshot) = run(Cycles.callback(), model=model, saving=None).snapshots
    state = snapshot.state_dict()
    with open(snapshot.path, "r+b") as file:
        file.write(bytes(os.path.getsize(snapshot.path)))
    assert_same(state, state_of(model))
