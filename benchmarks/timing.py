"""Timing contenders in turn, so that drift in the machine hits all alike."""

import gc
import logging
import time
import warnings
from operator import truediv
from statistics import median

import lightning as L
import torch


def quiet():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(action):
    start = now()
    action()
    return now() - start


def in_turns(contenders, rounds):
    """Each contender's samples, round by round. A contender is a function that returns a list of samples."""
    samples = {name: [] for name in contenders}
    for index in range(rounds):
        for name in list(contenders)[:: 1 if index % 2 else -1]:
            samples[name].append(contenders[name]())
    return samples


def interleaved(contenders, rounds):
    """The median of each contender's samples."""
    return {name: median([*each for each in samples]) for name, samples in in_turns(contenders, rounds).items()}


def duel(contenders, rounds):
    """The median milliseconds of two contenders, and the median of each round's ratio, which drift hardly moves."""
    first, second = (list(map(median, samples)) for samples in in_turns(contenders, rounds).values())
    return 1000 * median(first), 1000 * median(second), median(map(truediv, first, second, strict=True))


def timed_calls(calls, budget=3.0):
    """After a warm-up: contenders that time each call, and how many rounds take about `budget` seconds."""
    once = max(min(seconds(call) for _ in range(2)) for call in calls.values())
    rounds = min(max(int(budget / len(calls) / once), 3 if once > 1 else 11), 5000)
    return {name: lambda call=call: [seconds(call)] for name, call in calls.items()}, rounds


def call_times(calls):
    """The median seconds of each call."""
    return interleaved(*timed_calls(calls))


def trainer(*callbacks, device="cpu", **options):
    silent = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    checkpointing = any(isinstance(callback, L.pytorch.callbacks.Checkpoint) for callback in callbacks)
    defaults = {"accelerator": device, "devices": 1, "enable_checkpointing": checkpointing}
    return L.Trainer(callbacks=list(callbacks), **silent | defaults | options)


class Trivial(L.LightningModule):
    """Trains one small tensor of `net`, so that a step takes little but the callbacks' time."""

    def __init__(self, net):
        super().__init__()
        self.net, self.times, self._started = net, [], None
        self._trained = [min((p for p in net.parameters() if p.requires_grad), key=torch.numel)]

    def train_dataloader(self):
        return range(10**6)

    def training_step(self, batch):
        return self._trained[0].sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self._trained, 1e-6)


class Stepping(Trivial):
    """Times each step."""

    def __init__(self, net, between_steps=lambda: None):
        super().__init__(net)
        self.between_steps = between_steps

    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self._started:
            self.times.append(now() - self._started)
        self.between_steps()
        self._started = now()
        return batch


def step_times(net, callbacks, steps, between_steps=lambda: None, **options):
    """The seconds of each step of a real `fit`, after three to warm up. `net` may be a `Stepping` of its own."""
    gc.collect()  # Earlier Trainers refer to themselves, and each may hold copies of the model.
    module = net if isinstance(net, Stepping) else Stepping(net, between_steps)
    trainer(*callbacks, max_steps=steps + 4, **options).fit(module)
    return module.times[3:]


def table(title, *header):
    print(f"\n{title}\n")
    row(*header)
    print("|---" * len(header) + "|")


def row(*cells):
    def text(cell):
        return format(cell, ".3g" if cell < 999 else ".0f") if isinstance(cell, float) else str(cell)

    print("|", " | ".join(map(text, cells)), "|", flush=True)
