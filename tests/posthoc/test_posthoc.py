import os
import shutil

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_snapshot import (
    EMACallback,
    PostHocEMACallback,
    PowerFunction,
    SnapshotEnsembleCallback,
    profile_error,
    reconstruct_ema,
    sweep_ema,
)
from lightning_snapshot.posthoc.profiles import Profile, fit_profile
from tests.ema.test_averaging import Scripted
from tests.support import (
    Merging,
    Net,
    Trace,
    assert_near,
    assert_same,
    average_of,
    layers,
    loaded,
    loader,
    read,
    score,
    state_of,
    trainer,
    warm,
)

EXPONENTS = {0.05: 16.972198, 0.10: 6.937204}


def power(exponent):
    return lambda n: (1 - 1 / (n + 1)) ** (exponent + 1)


@pytest.mark.parametrize(("width", "error"), [(0.075, 9e-4), (0.15, 2e-3)])
def test_the_profile_error_of_32_saves_agrees_with_direct_integration(width, error):
    saved = [Profile(1000 * save, sigma) for save in range(1, 33) for sigma in EXPONENTS]
    coefficients, reported = fit_profile(saved, Profile(32_000, width))
    steps, exponents = (
        torch.arange(0.5, 32_000, dtype=torch.float64),
        torch.linspace(0, 30, 3_000_001, dtype=torch.float64),
    )
    wanted = exponents[((exponents + 1) / (exponents + 2) ** 2 / (exponents + 3) - width**2).abs().argmin()]

    def weights(end, g):
        return (g + 1) * (steps / end) ** g / end * (steps < end)

    fitted = sum(c * weights(end, EXPONENTS[sigma]) for c, (end, sigma) in zip(coefficients, saved, strict=True))
    assert reported == pytest.approx(
        float((fitted - weights(32_000, wanted)).norm() / weights(32_000, wanted).norm()), rel=0.01
    )
    assert reported == pytest.approx(error, rel=0.25)
    assert sum(coefficients) == pytest.approx(1)


def test_a_reconstruction_matches_a_width_tracked_directly(info):
    posthoc, trace, model = PostHocEMACallback(save_every_n_steps=8), Trace(), Net()
    tracked = EMACallback(PowerFunction(0.075), use="raw")
    trainer(tracked, posthoc, trace, max_steps=256).fit(model)
    assert_same(state_of(model), trace.states[-1])
    assert len(os.listdir(posthoc.folder)) == 32
    result = reconstruct_ema(posthoc.folder, sigma_rel=0.075)
    assert_near(result, tracked.averaged_state_dict(), 2e-4)
    assert (result["net.0.weight"] - reconstruct_ema(posthoc.folder, sigma_rel=0.05)["net.0.weight"]).abs().max() > 2e-3
    assert f"profile error of {profile_error(posthoc.folder, sigma_rel=0.075):.2g}" in info.text
    earlier = reconstruct_ema(posthoc.folder, sigma_rel=0.10, step=128)
    assert_near(earlier, average_of(trace.states[:129], power(EXPONENTS[0.10])), 1e-5)
    with pytest.warns(UserWarning, match="profile error"):
        reconstruct_ema(posthoc.folder, sigma_rel=0.005)
    with pytest.raises(ValueError, match="last save, 256"):
        reconstruct_ema(posthoc.folder, sigma_rel=0.1, step=257)


@pytest.mark.parametrize("every", [1, 4, 7])
def test_updating_less_often_keeps_the_profile(every):
    """A weight that equals t / T has the average (g + 1) / (g + 2), plus half an interval."""
    posthoc = PostHocEMACallback(save_every_n_steps=50, every_n_steps=every)
    trainer(posthoc, max_steps=420).fit(Scripted(step / 420 for step in range(1, 421)), loader())
    assert reconstruct_ema(posthoc.folder, sigma_rel=0.05)["w"] == pytest.approx(
        17.9722 / 18.9722 + every / 840, abs=2e-3
    )


def test_it_resumes_beside_the_other_callbacks_and_saves_at_the_end():
    def run(path=None):
        posthoc, ema, trace = PostHocEMACallback(save_every_n_steps=5, dirpath="posthoc"), EMACallback(0.5), Trace()
        saving = ModelCheckpoint("checkpoints", "{epoch}", save_top_k=-1)
        trainer(ema, posthoc, SnapshotEnsembleCallback(2, source="ema"), trace, saving, max_epochs=3).fit(
            model := Net(), ckpt_path=path
        )
        return trace.states, state_of(model), reconstruct_ema("posthoc", sigma_rel=0.10)

    states, *outcome = run()
    assert_near(outcome, [average_of(states, warm(0.5)), average_of(states, power(EXPONENTS[0.10]))])
    assert [name.split("-")[1] for name in sorted(os.listdir("posthoc"))] == ["step5", "step10", "step12"]
    assert_same(run("checkpoints/epoch=1.ckpt")[1:], outcome)


def test_frozen_and_masked_tensors_are_stored_once_and_come_back_exact():
    model = Net(lambda: layers(norm=False))
    model.net[0].requires_grad_(False)
    model.register_buffer("mask", torch.tensor([-torch.inf, 0.1]))
    trainer(PostHocEMACallback(save_every_n_steps=2), max_epochs=5).fit(model)
    shutil.move("posthoc", "moved")
    first, second = read(f"moved/{os.listdir('moved')[0]}")["averages"]
    assert first["net.0.weight"].data_ptr() == second["net.0.weight"].data_ptr()
    result = reconstruct_ema("moved", sigma_rel=0.08)
    assert_same([result["mask"], result["net.0.weight"]], [model.mask, model.net[0].weight])


@pytest.mark.parametrize("widths", [0.1, (), (0.1, 0.1), (0.5,)])
def test_bad_widths_are_refused(widths):
    with pytest.raises(ValueError, match=r"`sigma_rels?` must be"):
        PostHocEMACallback(widths, save_every_n_steps=1)


def test_a_sweep_scores_each_width_on_the_same_noise_with_the_users_own_step():
    class Noisy(Net):
        def validation_step(self, batch):
            self.log_dict({"<size>": self.net.bias.norm(), "noise": torch.randn(())})

    model, trace = Noisy(lambda: nn.Linear(4, 3)), Trace()
    trainer(PostHocEMACallback(save_every_n_steps=4), trace, max_epochs=5).fit(model, val_dataloaders=loader(1))
    sweep = sweep_ema(model, "posthoc", loader(), sigma_rels=[0.10, 0.05], trainer=trainer())
    sizes = {width: average_of(trace.states, power(g))["net.bias"].norm().item() for width, g in EXPONENTS.items()}
    assert {width: row["<size>"] for width, row in sweep.rows.items()} == pytest.approx(sizes)
    assert sweep.rows[0.05]["noise"] == sweep.rows[0.10]["noise"]
    assert (sweep.best("<size>"), sweep.best("<size>", "max")) == (min(sizes, key=sizes.get), max(sizes, key=sizes.get))
    assert list(sweep.plot("<size>").axes[0].lines[0].get_ydata()) == pytest.approx(list(sizes.values()))
    assert "&lt;size&gt;" in sweep._repr_html_()
    assert_same(state_of(model), trace.states[-1])


class Rebuilding(Net):
    def setup(self, stage):
        if stage == "validate":
            self.net = layers()


@pytest.mark.parametrize(("kind", "make"), [(Net, Merging), (Rebuilding, layers)])
def test_a_sweep_scores_the_averages_of_a_module_that_merges_or_builds_its_layers_anew(kind, make):
    model, trace = kind(make, lr=0.01), Trace()
    trainer(PostHocEMACallback(save_every_n_steps=4), trace, max_epochs=5).fit(model)
    sweep = sweep_ema(model, "posthoc", loader(2), sigma_rels=list(EXPONENTS))
    scores = {width: score(loaded(Net(make), average_of(trace.states, power(g)))) for width, g in EXPONENTS.items()}
    assert {width: row["loss"] for width, row in sweep.rows.items()} == pytest.approx(scores, rel=1e-5)
    assert_near(state_of(model.train()), trace.states[-1])
