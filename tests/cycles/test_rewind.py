import pickle
import random

import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune

from lightning_snapshot import EMACallback, PostHocEMACallback, SnapshotEnsembleCallback, Uniform
from tests.support import (
    Gan,
    Net,
    On,
    Trace,
    assert_near,
    assert_same,
    average_of,
    batch_of,
    cosine,
    fit,
    layers,
    read,
    state_of,
    steady,
    trainer,
    warm,
)


class ByStep(Net):
    """Its batch depends on the step alone, so a run can be resumed anywhere. `frozen` is a function of the step."""

    def __init__(self, make=layers, frozen=None):
        super().__init__(make)
        self.frozen = frozen

    def loss(self, batch_idx):
        return self.loss_at(self.global_step)

    def loss_at(self, step):
        x, y = batch_of(step)
        return cross_entropy(self(x.to(self.device, self.dtype)), y.to(self.device))

    def freeze_for(self, step):
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(not name.startswith(tuple(self.frozen(step) if self.frozen else ())))

    def on_train_start(self):
        self.freeze_for(self.global_step)

    def on_train_batch_end(self, *_):
        self.freeze_for(self.global_step)


def by_hand(model, lengths, share, start=0):
    """The weights after each step, and as each cycle begins."""
    optimizer, states, beginnings = model.configure_optimizers(), [state_of(model)], []
    firsts = [start + sum(lengths[:index]) for index in range(len(lengths))]
    for step, rate in enumerate([0.1] * start + cosine(lengths)):
        model.freeze_for(step)
        if step in firsts:
            for name, parameter in model.named_parameters():
                if beginnings and parameter.requires_grad:
                    parameter.data = (1 - share) * parameter.data + share * beginnings[0][name]
            beginnings.append(state_of(model))
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        model.loss_at(step).backward()
        optimizer.step()
        states.append(state_of(model))
    return states, beginnings


def members(cycles):
    return [snapshot.state_dict() for snapshot in cycles.snapshots]


@pytest.mark.parametrize("seed", range(12))
def test_each_later_cycle_begins_part_of_the_way_back(seed):
    rng = random.Random(seed)
    share, length, start = rng.choice([0, 1, rng.random(), rng.random()]), rng.randint(1, 4), rng.randint(0, 3)
    plans = [rng.choice([(), ("net.0",), ("net.3.bias", "net.1")]) for _ in range(20)]
    cycles, trace = SnapshotEnsembleCallback(3, rewind=share, start_step=start), Trace()
    trainer(cycles, trace, max_steps=start + 3 * length).fit(model := ByStep(frozen=plans.__getitem__))
    states, _ = by_hand(ByStep(frozen=plans.__getitem__), [length] * 3, share, start)
    assert_near([trace.states, members(cycles)], [states, states[start + length :: length]])
    assert_same(state_of(model), trace.states[-1])


def test_validation_and_the_checkpoint_come_before_the_rewind():
    model, saving = ByStep(), ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    fit(model, SnapshotEnsembleCallback(2, rewind=0.5), saving)
    states, _ = by_hand(ByStep(), [4, 4], 0.5)
    assert_near([model.scored, read("epoch=0.ckpt")["state_dict"]], [states[4::4], states[4]])


@pytest.mark.parametrize("hook", ["train_batch_start", "train_batch_end", "before_backward"])
@pytest.mark.parametrize("averages", [False, True])
def test_a_run_resumes_exactly_at_any_step(hook, averages):
    def run(*callbacks, path=None):
        model, cycles = ByStep(frozen=lambda step: ["net.0"] * (step < 4)), SnapshotEnsembleCallback(3, rewind=0.3)
        trainer(cycles, *[EMACallback(0.6)] * averages, *callbacks, max_steps=9).fit(model, ckpt_path=path)
        return [dict(model.named_parameters()), [member["net.0.weight"] for member in members(cycles)]]

    whole = run(On(**{hook: lambda run, _: run.save_checkpoint(f"{run.global_step}.ckpt")}))
    for step in range(1, 9):
        found = run(path=f"{step}.ckpt")
        if hook == "before_backward":  # The statistics have seen this batch already.
            assert_near(found[1], whole[1])
        else:
            assert_same(found, whole)


def test_a_resume_inside_an_accumulated_step_does_not_rewind_again():
    def save(run, _):
        if run.global_step == 2 and not seen:
            seen.append(run.save_checkpoint("half.ckpt"))

    seen, options = [], {"max_steps": 4, "accumulate_grad_batches": 2}
    trainer(SnapshotEnsembleCallback(2, rewind=0.5), On(train_batch_start=save), **options).fit(ByStep())
    look = On(train_batch_start=lambda _, model: seen.append(state_of(model)))
    trainer(SnapshotEnsembleCallback(2, rewind=0.5), look, **options).fit(ByStep(), ckpt_path="half.ckpt")
    assert_same(seen[1], read("half.ckpt")["state_dict"])


@pytest.mark.parametrize(
    ("make", "decay"),
    [
        (lambda: EMACallback(0.9), warm(0.9)),
        (lambda: steady(device="cpu"), 0.7),
        (lambda: EMACallback(Uniform()), lambda n: n / (n + 1)),
    ],
)
def test_averages_restart_from_the_rewound_weights(make, decay):
    ema, cycles, taught = make(), SnapshotEnsembleCallback(3, rewind=0.5, source="ema"), []
    look = On(train_batch_start=lambda *_: taught.append(state_of(ema.module)))
    trainer(look, cycles, ema, steady(use="raw", name="other"), max_steps=9).fit(model := ByStep())
    states, beginnings = by_hand(ByStep(), [3, 3, 3], 0.5)
    expected = [average_of([first, *states[3 * n + 1 : 3 * n + 4]], decay) for n, first in enumerate(beginnings)]
    assert_near([members(cycles), state_of(model), taught[::3]], [expected, expected[-1], beginnings])
    assert_near(ema.raw_state_dict(), states[-1])


@pytest.mark.parametrize("start", [0.5, 4])
def test_an_average_waits_for_its_start_step_only_once(start):
    trainer(ema := steady(start_step=start), SnapshotEnsembleCallback(3, rewind=0.5), max_steps=9).fit(ByStep())
    states, beginnings = by_hand(ByStep(), [3, 3, 3], 0.5)
    assert_near(ema.averaged_state_dict(), average_of([beginnings[2], *states[7:]], 0.7))


def test_a_longer_fit_goes_on_from_the_raw_weights_and_the_first_start():
    model, ema, cycles = ByStep(), steady(), SnapshotEnsembleCallback(cycle_steps=4, rewind=0.5)
    run = trainer(ema, cycles, max_epochs=1)
    run.fit(model)
    run.save_checkpoint("one.ckpt")
    trainer(ema, pickle.loads(pickle.dumps(cycles)), max_epochs=2).fit(model, ckpt_path="one.ckpt")
    assert_near(ema.raw_state_dict(), by_hand(ByStep(), [4, 4], 0.5)[0][-1])


def test_only_trained_parameters_are_kept_and_only_once():
    def tied():
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False))
        net[2].weight = net[1].weight
        return net

    model, cycles = ByStep(tied, lambda _: ["net.0"]), SnapshotEnsembleCallback(2, rewind=0.5)
    first = state_of(model)
    trainer(cycles, max_steps=4).fit(model)
    kept, again = (cycles.state_dict()["rewind"]["values"] for _ in range(2))
    assert_same(kept, {key: first[key] for key in ("net.1.weight", "net.1.bias", "net.2.weight", "net.2.bias")})
    assert len({tensor.data_ptr() for tensor in (*kept.values(), *again.values())}) == 3
    assert_near(state_of(model), by_hand(ByStep(tied, lambda _: ["net.0"]), [2, 2], 0.5)[0][-1])


def jumps(model, *callbacks, **options):
    """The weights at the start, at the end of the first of two cycles, and as the second begins."""
    seen = []
    look = On(train_batch_start=lambda _, model: seen.append(state_of(model)))
    cycles = SnapshotEnsembleCallback(2, rewind=0.25, **options)
    trainer(cycles, look, *callbacks, max_epochs=2).fit(model)
    return seen[0], members(cycles)[0], seen[4]


class LeavesOneFrozen(Gan):
    def training_step(self, batch, batch_idx):
        self.net[0].requires_grad_(True)
        super().training_step(batch, batch_idx)
        self.net[0].requires_grad_(False)


@pytest.mark.parametrize("kind", [Gan, LeavesOneFrozen])
@pytest.mark.parametrize("index", [None, 1])
def test_each_driven_optimizers_parameters_are_rewound(kind, index):
    first, end, begun = jumps(kind(), optimizer_idx=index)
    shares = {key: 0.25 * (index is None or "net.3" in key) for key in first}
    assert_near(begun, {key: (1 - share) * end[key] + share * first[key] for key, share in shares.items()})


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.bias.data[3] = -torch.inf


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_mask_stays_a_mask_in_any_precision(dtype):
    first, end, begun = jumps(Net(Masked).to(dtype))
    expected = {key: (0.75 * end[key].double() + 0.25 * first[key].double()).to(dtype) for key in first}
    assert_near(begun, expected, 2 * torch.finfo(dtype).eps)


def test_a_parameter_is_followed_when_pruning_renames_it():
    def cut(run, model):
        if run.global_step == 2:
            prune.l1_unstructured(model.net[0], "weight", 0.5)

    first, end, begun = jumps(Net(), On(train_batch_end=cut))
    assert_near(begun["net.0.weight_orig"], 0.75 * end["net.0.weight_orig"] + 0.25 * first["net.0.weight"])


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_a_lazy_layer_starts_from_its_first_values():
    seen, cycles = [], SnapshotEnsembleCallback(2, rewind=1)
    look = On(before_backward=lambda _, model: seen.append(state_of(model)))
    trainer(cycles, look, max_epochs=2).fit(Net(lambda: nn.LazyLinear(3)))
    assert_near(seen[4], seen[0])


def test_a_resume_applies_another_share_but_cannot_begin_to_rewind():
    for share in (0, 0.5):
        saving = ModelCheckpoint(".", f"{share}")
        trainer(SnapshotEnsembleCallback(cycle_steps=4, rewind=share), saving, max_epochs=1).fit(ByStep())
    for share in (0, 0.2):
        run = trainer(SnapshotEnsembleCallback(cycle_steps=4, rewind=share), max_epochs=2)
        run.fit(model := ByStep(), ckpt_path="0.5.ckpt")
        assert_near(state_of(model), by_hand(ByStep(), [4, 4], share)[0][-1])
    with pytest.raises(ValueError, match=r"did not keep them.*rewind=0"):
        trainer(SnapshotEnsembleCallback(cycle_steps=4, rewind=0.5), max_epochs=2).fit(ByStep(), ckpt_path="0.ckpt")


def test_what_cannot_be_rewound_is_refused():
    class Outside(Net):
        def configure_optimizers(self):
            return torch.optim.SGD([*self.parameters(), torch.zeros(1, requires_grad=True)], 0.1)

    with pytest.raises(ValueError, match="PostHocEMACallback"):
        fit(Net(), PostHocEMACallback(save_every_n_steps=2), SnapshotEnsembleCallback(2, rewind=0.5))
    with pytest.raises(RuntimeError, match="not one of the module's parameters"):
        fit(Outside(), SnapshotEnsembleCallback(2, rewind=0.5))
    for share in (-0.1, 1.5, True, "0.5"):
        with pytest.raises(ValueError, match="rewind"):
            SnapshotEnsembleCallback(rewind=share)


@pytest.mark.filterwarnings("ignore")
def test_a_backbone_that_lightnings_finetuning_adds_to_the_optimizer_later():
    class Thawing(BaseFinetuning):
        def freeze_before_training(self, model):
            self.freeze(model.net[0])

        def finetune_function(self, model, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(model.net[0], optimizer, lr=0.1)

    class Head(Net):
        def configure_optimizers(self):
            return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1)

    seen, cycles = [], SnapshotEnsembleCallback(2, rewind=0.5)
    trainer(cycles, Thawing(), On(train_batch_start=lambda _, model: seen.append(state_of(model))), max_epochs=4).fit(
        Head()
    )
    first, end = seen[0]["net.0.weight"], members(cycles)[0]["net.0.weight"]
    assert not first.equal(end)
    assert_near(seen[8]["net.0.weight"], (first + end) / 2)
