"""Two `torchrun` agents, as two machines that share no folder. The checks are in `machine_ranks.py`."""

import os
import time
from functools import partial
from pathlib import Path

import pytest

from tests.training.jobs import launch

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs Linux's /proc")
on_two_machines = partial(launch, torchrun=1, machines=("first", "second"), checks="machine_ranks")


def test_a_killed_run_resumes_and_each_machine_builds_the_ensemble():
    on_two_machines("killed", fails=True)
    assert len(os.listdir("first/snapshots")) == 1
    assert not os.listdir("second")
    on_two_machines(
        "a_checkpoint_on_one_machine_is_refused",
        f"resumed:{Path('first/epoch=0.ckpt').absolute()}",
        f"sharded_checkpoints_need_a_shared_folder:{Path('both').absolute()}",
        "a_machine_that_cannot_take_a_copy_does_not_end_the_run",
        "the_last_write_fails_on_every_rank",
    )
    assert sorted(os.listdir("first/snapshots")) == sorted(os.listdir("second/snapshots"))


def test_a_failed_write_ends_the_job_on_both_machines():
    assert "No space left" in on_two_machines("a_write_fails_in_an_endless_run", fails=True)
    print(f"The job ended {time.time() - os.path.getmtime('first/failed'):.1f} seconds after the failure.")
