import os
import pathlib
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_snapshot import EMACallback, PostHocEMACallback, PowerFunction, SnapshotEnsembleCallback
from lightning_snapshot.cli.main import main
from tests.ensemble.test_generation import gpt2
from tests.ensemble.test_steps import TOKENS
from tests.support import ENV, Net, Trace, assert_near, assert_same, average_of, mean_of, read, trainer, warm


@pytest.fixture
def states():
    trace = Trace()
    callbacks = [
        EMACallback(0.5),
        SnapshotEnsembleCallback(3),
        PostHocEMACallback(save_every_n_steps=4),
        ModelCheckpoint(".", "last"),
    ]
    trainer(trace, *callbacks, max_epochs=3).fit(Net())
    return trace.states


def test_inspect_says_what_is_there(states, capsys):
    assert [main(["inspect", path]) for path in ("last.ckpt", "snapshots", "posthoc/")] == [0, 0, 0]
    output = capsys.readouterr().out
    for text in (
        "EMACallback checkpoint, step 12",
        "average: 9 tensors, 76 values",
        "12 updates",
        "cycle 2, step 8",
        "sigma_rel 0.05, 0.1",
        "All 3 files are whole",
    ):
        assert text in output


def test_inspect_fails_on_a_damaged_or_missing_file(states, capsys):
    first, second, _ = sorted(pathlib.Path("snapshots").iterdir())
    first.unlink()
    second.write_bytes(second.read_bytes()[:-1])
    assert main(["inspect", "snapshots"]) == 1
    assert f"{second.name}, {first.name}" in capsys.readouterr().err


def test_inspect_does_not_vouch_for_a_sharded_checkpoint(states, capsys):
    os.mkdir("sharded.ckpt")
    torch.save({key: value for key, value in read("last.ckpt").items() if key != "state_dict"}, "sharded.ckpt/meta.pt")
    assert main(["inspect", "sharded.ckpt"]) == 1
    assert "part of a sharded checkpoint" in capsys.readouterr().out


def test_inspect_prints_no_control_characters(capsys):
    torch.save({"\x1b[2Jweight": torch.ones(1)}, "odd.pt")
    assert main(["inspect", "odd.pt"]) == 0
    assert "\\x1b[2Jweight" in capsys.readouterr().out


@pytest.mark.parametrize(("output", "load"), [("out.pt", read), ("new/out.safetensors", safetensors.torch.load_file)])
def test_export_writes_each_kind_of_weights(states, output, load):
    souped = {
        key: mean_of([states[8][key], value]) if value.is_floating_point() else value
        for key, value in states[12].items()
    }
    for arguments, expected in {
        "last.ckpt": average_of(states, warm(0.5)),
        "last.ckpt --which raw": states[-1],
        "last.ckpt --name posthoc-0.05": average_of(states, PowerFunction(0.05)),
        "snapshots --which soup --last 2": souped,
        "posthoc --sigma-rel 1e-1 --step 8": average_of(states[:9], PowerFunction(0.1)),
    }.items():
        source, *options = arguments.split()
        assert main(["export", source, output, "--force", *options]) == 0
        assert_near(load(output), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export last.ckpt taken.pt", "--force"),
        ("export missing.ckpt out.pt", "does not exist"),
        ("export last.ckpt out.json", "must be a file ending"),
        ("export snapshots out.pt", "--which soup"),
        ("export snapshots out.pt --sigma-rel 0.1", "PostHocEMACallback"),
        ("export posthoc out.pt --which soup", "reconstruct_ema"),
        ("export taken.pt out.pt", "gives no average"),
        ("export taken.pt out.pt --which raw --dtype float16", "too large"),
        ("export last.ckpt out.pt --strip-prefix model", "There are: net"),
        ("export last.ckpt out.pt --step 4", "--step goes with"),
        ("inspect nowhere", "does not exist"),
    ],
)
def test_a_failure_is_one_line_and_changes_no_file(states, capsys, arguments, message):
    torch.save({"w": torch.tensor(1e6)}, "taken.pt")
    before = sorted(os.listdir())
    capsys.readouterr()
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (sorted(os.listdir()), read("taken.pt")) == (before, {"w": 1e6})


def test_hugging_face_opens_the_export():
    class Language(Net):
        def training_step(self, batch, batch_idx):
            return self.net(TOKENS, labels=TOKENS).loss

    model = Language(gpt2)
    model.register_buffer("outside", torch.ones(1))
    trainer(EMACallback(), ModelCheckpoint(".", "last"), max_epochs=1).fit(model)
    model.net.config.save_pretrained("hub")
    assert main(["export", "last.ckpt", "hub/model.safetensors", "--strip-prefix", "net", "--dtype", "bfloat16"]) == 0
    loaded, report = transformers.GPT2LMHeadModel.from_pretrained("hub", output_loading_info=True)
    assert not any(report.values())
    assert_same(loaded.state_dict(), model.net.bfloat16().state_dict())


def test_the_installed_command_has_help_and_one_line_usage_errors():
    command = str(pathlib.Path(sys.executable).with_name("lightning-snapshot"))
    assert (
        "--strip-prefix"
        in subprocess.run([command, "export", "--help"], capture_output=True, text=True, check=True).stdout
    )
    wrong = subprocess.run([command, "export", "a", "b", "--dtype", "int8"], capture_output=True, text=True)
    assert (wrong.returncode, len(wrong.stderr.splitlines())) == (2, 1)


@pytest.mark.parametrize(
    "arguments", [["--help"], ["export", "--help"], ["--version"], ["exprot"], ["export", "a", "--bad"]]
)
def test_help_and_a_mistyped_argument_do_not_load_torch(arguments):
    code = """if True:
        import atexit, sys
        from lightning_snapshot.cli.main import main
        atexit.register(lambda: print("torch" in sys.modules))
        main()"""
    result = subprocess.run([sys.executable, "-c", code, *arguments], env=ENV, capture_output=True, text=True)
    assert result.stdout.endswith("False\n")
