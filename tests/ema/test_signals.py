"""A cluster's signal handler saves between any two lines, and training may then go on."""

import os
import sys
from contextlib import contextmanager, suppress
from functools import wraps
from itertools import count

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn

from lightning_snapshot import EMA, EMACallback, load_weights
from tests.support import ROOT, Boom, Gan, Net, On, Trace, assert_near, assert_same, average_of, fit, state_of, warm

PACKAGE = str(ROOT / "lightning_snapshot") + os.sep


class Interrupter:
    """Runs `handler` before one line of the package: the `index`-th that is reached for the first or second time."""

    def __init__(self, index, handler):
        self.index, self.handler, self.has_run, self._visits = index, handler, False, {}

    def start(self, *_):
        sys.settrace(self._trace)

    def stop(self, *_):
        sys.settrace(None)

    def _trace(self, frame, event, _):
        if self.has_run or not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        place = frame.f_code, frame.f_lineno
        if event == "line" and next(self._visits.setdefault(place, count())) < 2:
            self.index -= 1
            if self.index < 0:
                self.has_run = True
                self.handler()
        return self._trace


@contextmanager
def not_tracing():
    try:
        yield
    finally:
        sys.settrace(None)


def interrupted_fits(make, options, start, stop, handle, *callbacks, stride=1):
    """One `fit` for each line of the package that runs between two hooks of the fourth step."""
    for index in count(0, stride):
        model, ema = make(), EMACallback(0.8, **options)
        interrupter = Interrupter(index, lambda model=model: handle(model.trainer))
        with not_tracing(), suppress(Boom):
            fit(model, ema, armed(model, interrupter, start), On(**{stop: interrupter.stop}), *callbacks)
        if not interrupter.has_run:
            assert index > 20
            return
        yield ema


def armed(model, interrupter, hook):
    """A callback that starts `interrupter` in the fourth batch. "after_step" is a moment that has no hook."""

    def start(*_):
        if model.trainer.fit_loop.total_batch_idx == 3:
            interrupter.start()

    if hook == "after_step":
        name = "optimizer_step" if model.automatic_optimization else "training_step"
        step = getattr(model, name)
        setattr(model, name, wraps(step)(lambda *args: start(step(*args))))
    return On(**{hook: start})


def outcome(ema):
    return ema.averaged_state_dict(), ema.raw_state_dict(), ema.num_updates, ema.current_decay


class Reseating(Net):
    """Its weights get new memory in every step, so that every update has to plan anew."""

    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.net[0].weight.data = self.net[0].weight.data.clone()


def save(run):
    run.save_checkpoint("signal.ckpt")


@pytest.mark.parametrize(
    ("make", "options", "stride"),
    [(Net, {}, 1), (lambda: Gan((0,)), {"every_n_steps": 2}, 1), (Reseating, {}, 5), (Net, {"start_step": 4}, 5)],
)
def test_a_save_at_any_line_of_an_update_resumes_exactly(make, options, stride):
    fit(make(), whole := EMACallback(0.8, **options))
    for continued in interrupted_fits(make, options, "after_step", "train_batch_end", save, stride=stride):
        checkpoint = torch.load("signal.ckpt")
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]
        assert progress["processed"] == 4
        fit(make(), resumed := EMACallback(0.8, **options), path="signal.ckpt")
        assert_same([outcome(continued), outcome(resumed)], [outcome(whole)] * 2)


def test_a_save_at_any_line_of_a_validation_has_both_sets():
    fit(Net(), whole := EMACallback(0.8), trace := Trace())
    for continued in interrupted_fits(Net, {}, "train_batch_end", "train_epoch_end", save, stride=7):
        assert_same([outcome(continued), load_weights("signal.ckpt", "raw")], [outcome(whole), trace.states[4]])
        assert_near(load_weights("signal.ckpt"), average_of(trace.states[:5], warm(0.8)))


@pytest.mark.filterwarnings("ignore:.*fit.ckpt_path=")
@pytest.mark.parametrize(("start", "stop"), [("after_step", "train_batch_end"), ("train_batch_end", "train_epoch_end")])
def test_an_exception_at_any_line_loses_neither_set(start, stop):
    def fail(_):
        raise Boom

    fit(Net(), trace := Trace(), epochs=1)
    for ema in interrupted_fits(Net, {}, start, stop, fail, OnExceptionCheckpoint(".", "failed"), stride=7):
        assert_same([ema.raw_state_dict(), load_weights("failed.ckpt", "raw")], [trace.states[4]] * 2)
        assert_near(load_weights("failed.ckpt"), average_of(trace.states, warm(0.8)))
        os.remove("failed.ckpt")


def test_a_state_dict_at_any_line_of_a_plain_update_is_from_before_or_after_it():
    found = []
    for index in count():
        model, saved = nn.Linear(100, 100), []
        ema, states = EMA(model, 0.5, warmup=None), [state_of(model)]
        nn.init.ones_(model.weight), nn.init.ones_(model.bias)
        states.append(state_of(model))
        with not_tracing():
            Interrupter(index, lambda ema=ema, saved=saved: saved.append(ema.state_dict())).start()
            ema.update()
        assert_near(ema.averaged_state_dict(), average_of(states, 0.5))
        if not saved:
            break
        found.append(saved[0]["tally"]["updates"])
        assert_near(saved[0]["shadow"], average_of(states[: found[-1] + 1], 0.5))
    assert found == sorted(found)
    assert set(found) == {0, 1}
