"""Real processes, on gloo over loopback. The checks themselves are in the files named `*ranks.py`."""

import pytest
import pytorch_lightning
from lightning.pytorch import strategies

from lightning_snapshot import EMACallback, SnapshotEnsembleCallback, SnapshotEnsembleModule
from tests.support import (
    Net,
    NetCode,
    Trace,
    assert_near,
    average_of,
    loader,
    read,
    state_of,
    trainer,
    warm,
)
from tests.training.jobs import launch
from tests.training.setups import SETUPS


@pytest.mark.parametrize("setups", ["ddp:shard", "fsdp2-full:fsdp2-sharded", "fsdp1-full:fsdp1-sharded"])
def test_many_ranks_do_as_one_process_does_and_resume_on_another_number(setups):
    sharded = setups.removeprefix("ddp:")
    launch(
        f"first_run:{setups}",
        f"steps_add_no_communication:{setups}",
        f"each_rank_keeps_its_share:{sharded}",
        torchrun=2,
    )
    if setups == "ddp:shard":
        plain, sliced = (read(f"{name}/epoch=1.ckpt") for name in ("ddp", "shard"))
        assert_near(plain["state_dict"], sliced["state_dict"], 0)
        assert_near(*(checkpoint["callbacks"]["EMACallback"]["raw"] for checkpoint in (plain, sliced)), 0)
    launch(f"resumed_run:{setups}", torchrun=3)


def test_buffers_failures_ensembles_and_metrics():
    launch(
        "batchnorm",
        "a_rank_with_no_trained_weights_counts_with_the_others",
        "second_fit_and_an_exception",
        "ensembles_and_metrics",
        "a_folder_of_another_run_fails_on_every_rank",
        torchrun=2,
    )


@pytest.mark.parametrize("setups", ["ddp:shard", "fsdp2-full:fsdp1-full"])
def test_each_way_to_use_an_average_works_or_is_refused(setups):
    calls = ["a_given_average_and_both_scores", "a_teacher_works_or_is_refused_before_the_first_step"]
    launch(*(f"{call}:{setups}" for call in calls), torchrun=2, checks="average_ranks")


def test_a_teacher_under_ddp_and_the_average_under_fabric():
    calls = ["a_teachers_statistics_stay_out_of_ddp", "fabric:ddp:fsdp2-full:fsdp2-sharded"]
    launch(*calls, torchrun=2, checks="average_ranks")


def test_each_way_to_use_an_average_in_worker_processes():
    launch("spawned", "a_spawned_fit_inside_a_block", checks="average_ranks")


def test_rewinding_and_distilling_do_as_one_process_does_and_resume_on_another_number():
    setups, unused = ":".join(SETUPS), "ddp_does_not_wait_for_a_weight_that_only_the_ignored_loss_uses"
    launch(f"rewinding_and_distilling:{setups}", unused, torchrun=2, checks="recipe_ranks")
    launch(f"resumed:{setups}", torchrun=3, checks="recipe_ranks")


def test_rewinding_and_distilling_in_worker_processes():
    launch("spawned", checks="recipe_ranks")


def test_an_exception_on_one_rank_ends_the_job():
    assert "Boom" in launch("one_rank_fails", torchrun=2, fails=True)


@pytest.mark.parametrize("call", ["ddp", "ddp_spawn", "ddp_notebook:lightning:shard", "ddp_fork:pytorch_lightning"])
def test_the_headline_example_continues_in_the_launching_process(call):
    launch(f"headline:{call}")


@pytest.mark.parametrize("callback", [EMACallback, SnapshotEnsembleCallback])
@pytest.mark.parametrize("name", ["DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy", "Strategy"])
def test_an_unsupported_strategy_is_refused_with_the_supported_ones(name, callback):
    # These cannot be built without their hardware, so the real class stands in uninitialised.
    kind = type("Unsupported", (getattr(strategies, name),), {})
    kind.__abstractmethods__ = frozenset()
    fit = trainer()
    fit._accelerator_connector.strategy = object.__new__(kind)
    with pytest.raises(RuntimeError, match=r"wrong results under Unsupported.*DDP.*FSDPStrategy"):
        callback().setup(fit, Net(), "fit")


class LegacyNet(NetCode, pytorch_lightning.LightningModule):
    pass


def test_the_pytorch_lightning_namespace():
    ema, cycles, model, trace = EMACallback(0.5), SnapshotEnsembleCallback(2), LegacyNet(), Trace()
    pytorch_lightning.Trainer(callbacks=ema, logger=False)
    fit = trainer(ema, cycles, namespace=pytorch_lightning, max_epochs=1)
    fit.fit(model)
    fit.save_checkpoint("half.ckpt")
    trainer(ema, cycles, namespace=pytorch_lightning, max_epochs=2).fit(model, ckpt_path="half.ckpt")
    trainer(trace, SnapshotEnsembleCallback(cycle_steps=2), max_epochs=2).fit(Net())
    assert_near(state_of(model), average_of(trace.states, warm(0.5)))
    ensemble = SnapshotEnsembleModule(model, cycles.snapshots)
    assert isinstance(ensemble, SnapshotEnsembleModule)
    expected = trainer().test(SnapshotEnsembleModule(Net(), trace.states[2::2]), loader(), verbose=False)
    assert trainer(namespace=pytorch_lightning).test(ensemble, loader(), verbose=False) == expected
