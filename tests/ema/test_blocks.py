"""`averaged_weights()` and `raw_weights()`."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

from lightning_snapshot import EMACallback, load_weights
from tests.support import (
    Boom,
    Net,
    On,
    Trace,
    assert_near,
    assert_same,
    average_of,
    batch_of,
    fail_at,
    fit,
    layers,
    loaded,
    loader,
    read,
    state_of,
    steady,
    trainer,
)

X = batch_of(1)[0]


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("seen", torch.zeros(0, 3))

    def forward(self, x):
        self.calls += 1
        self.seen = torch.cat([self.seen, x[:1].detach()])
        return x + self.seen.mean() + 0.01 * self.calls.item()


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize(("order", "is_compiled"), [("before", False), ("after", False), ("after", True)])
def test_the_average_teaches_in_a_step_as_a_separate_model_would(order, is_compiled):
    class Student(Net):
        def __init__(self, teach):
            super().__init__(lambda: layers().append(Queue()))
            self.teach = teach

        def training_step(self, batch, batch_idx):
            ema = EMACallback.find(self.trainer)
            target = self.teach(self, ema) if order == "before" else None
            output = self(X)
            return mse_loss(output, self.teach(self, ema) if target is None else target) + output.mean()

    def apart(student, ema):
        teacher = Student(None)
        teacher.net[4].seen, teacher.net[4].calls = student.net[4].seen.clone(), student.net[4].calls.clone()
        return loaded(teacher, ema.averaged_state_dict()).train()(X + 1).detach()

    def in_a_block(student, ema):
        with ema.averaged_weights():
            return student(X + 1)

    emas = [steady(), steady()]
    for teach, ema in zip((apart, in_a_block), emas, strict=True):
        model = torch.compile(Student(teach), backend="eager") if is_compiled and ema is emas[1] else Student(teach)
        trainer(ema, max_epochs=2).fit(model)
    assert_same(*([ema.raw_state_dict(), ema.averaged_state_dict()] for ema in emas))


@pytest.mark.parametrize("call", [nn.Module.__call__, lambda model, x: checkpoint(model, x, use_reentrant=True)])
def test_a_gradient_to_an_input_is_the_averages_in_the_block_and_an_error_after_it(call):
    ema, checked = steady(), []

    def differentiate(_, model):
        x, reference = X.clone().requires_grad_(), loaded(Net(), ema.averaged_state_dict()).train()
        before = model.net[0].weight.grad.clone()
        with ema.averaged_weights():
            call(model, x).square().sum().backward()
            late = call(model, x).sum()
        assert_near(x.grad, torch.autograd.grad(reference(x).square().sum(), x)[0])
        with pytest.raises(RuntimeError, match=r"block has ended.*ema\.module"):
            late.backward()
        assert_same(model.net[0].weight.grad, before)
        checked.append(True)

    trainer(ema, On(before_optimizer_step=differentiate), max_steps=3).fit(Net())
    assert len(checked) == 3


def test_after_fit_a_graph_cannot_outlive_its_block():
    fit(model := Net(), ema := steady())
    with ema.raw_weights():
        output = model(X).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


@pytest.mark.parametrize("ending", ["finished", "failed", "raw", "other weights"])
def test_between_runs_an_edit_to_the_raw_weights_is_kept_and_one_to_the_average_is_not(ending):
    model, ema, trace = Net(), steady(use="raw" if ending == "raw" else "ema"), Trace()
    try:
        fit(model, ema, trace, fail_at(8 if ending == "failed" else -1, "train_epoch_end"))
    except Boom:
        assert ending == "failed"
    if ending == "other weights":
        model.load_state_dict(trace.states[1])
    before, raw = state_of(model), trace.states[-1] | {"net.3.bias": torch.zeros(3)}
    with ema.averaged_weights():
        nn.init.ones_(model.net[0].bias)
        with ema.raw_weights():
            nn.init.zeros_(model.net[3].bias)
            assert_same(ema.raw_state_dict(), raw)
    assert_same(state_of(model), raw if ending in ("failed", "raw") else before)
    assert_same(ema.raw_state_dict(), raw)
    assert_near(ema.averaged_state_dict(), average_of(trace.states, 0.7))
    fit(model, ema, second := Trace(), epochs=1)
    assert_same(second.states[0], before if ending == "other weights" else raw)
    assert ema.num_updates == (4 if ending == "other weights" else 12)


@pytest.mark.parametrize("block", ["raw_weights", "averaged_weights"])
@pytest.mark.parametrize("same_callback", [True, False])
def test_a_fit_inside_a_block_is_refused_and_changes_nothing(block, same_callback):
    fit(model := Net(), ema := steady())
    before = state_of(model), ema.raw_state_dict()
    with getattr(ema, block)():
        inside = state_of(model)
        with pytest.raises(RuntimeError, match=f"cannot run inside.*{block}"):
            fit(model, ema if same_callback else steady())
        assert_same(state_of(model), inside)
    assert_same((state_of(model), ema.raw_state_dict()), before)


@pytest.mark.parametrize("use", ["ema", "raw"])
@pytest.mark.parametrize("which", ["raw", "ema"])
def test_inside_a_block_the_chosen_set_is_saved_and_scored_even_from_a_checkpoint(use, which):
    model, ema, trace = Net(), steady(use=use), Trace()
    run = fit(model, ema, trace, ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    first, last = ({"raw": trace.states[end], "ema": average_of(trace.states[: end + 1], 0.7)} for end in (4, 8))
    with ema.raw_weights() if which == "raw" else ema.averaged_weights():
        run.save_checkpoint("light.ckpt", weights_only=True)
        run.test(model, loader(1), ckpt_path="epoch=0.ckpt", verbose=False)
    assert_near([load_weights("light.ckpt", which), model.scored[-1]], [last[which], first[which]])
    assert_near([state_of(model), ema.raw_state_dict(), ema.averaged_state_dict()], [first[use], *first.values()])


@pytest.mark.parametrize(("use", "block"), [("ema", "raw_weights"), ("raw", "averaged_weights")])
def test_a_checkpoint_that_lacks_the_chosen_set_is_refused(use, block):
    model, ema, trace = Net(), steady(use=use), Trace()
    run = fit(model, ema, trace)
    run.save_checkpoint("light.ckpt", weights_only=True)
    with getattr(ema, block)(), pytest.raises(RuntimeError, match=f"has no .* inside `{block}"):
        run.test(model, loader(1), ckpt_path="light.ckpt", verbose=False)
    assert_same(ema.raw_state_dict(), trace.states[-1])


def test_a_save_inside_another_averages_block_ships_that_one_and_resumes_both():
    def pair():
        return steady(), steady(0.2, use="raw", name="fast")

    def save(run, _):
        with EMACallback.find(run, "fast").averaged_weights():
            run.save_checkpoint("fast.ckpt")

    fit(Net(), *pair(), trace := Trace(), On(train_epoch_end=save), epochs=1)
    assert_near(read("fast.ckpt")["state_dict"], average_of(trace.states, 0.2))
    slow, fast = pair()
    fit(Net(), slow, fast, trace, path="fast.ckpt")
    assert_near(
        [each.averaged_state_dict() for each in (slow, fast)], [average_of(trace.states, d) for d in (0.7, 0.2)]
    )
