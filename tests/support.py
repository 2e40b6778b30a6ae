"""Small modules and runs, and the arithmetic of the promises in float64, written without the package."""

import math
import os
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_snapshot import EMACallback

ROOT = Path(__file__).parents[1]
ENV = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "MPLBACKEND": "Agg"}
BATCHES = 4


class Boom(Exception):
    pass


def trainer(*callbacks, namespace=L, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "logger": False,
        "enable_checkpointing": any("Checkpoint" in type(callback).__name__ for callback in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return namespace.Trainer(callbacks=list(callbacks), **defaults | options)


def batch_of(seed, size=8):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size, 4, generator=generator), torch.randint(3, (size,), generator=generator)


def loader(batches=BATCHES):
    return DataLoader(TensorDataset(*batch_of(999, 8 * batches)), batch_size=8)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(loader())


def layers(norm=True):
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6) if norm else nn.Identity(), nn.Tanh(), nn.Linear(6, 3))


class NetCode:
    """Trains on batches that depend only on their position in the run, so a resumed run sees the same ones."""

    def __init__(self, make=layers, lr=0.1):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.net = make()
        self.lr, self.scored = lr, []

    def forward(self, x):
        return self.net(x)

    def loss(self, batch_idx):
        x, y = batch_of(100 * self.current_epoch + batch_idx)
        return cross_entropy(self(x.to(self.device, self.dtype)), y.to(self.device))

    def training_step(self, batch, batch_idx):
        return self.loss(batch_idx)

    def validation_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.scored.append(state_of(self))
        self.log("loss", cross_entropy(self(batch[0]), batch[1]))

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.5)

    def train_dataloader(self):
        return loader()


class Net(NetCode, L.LightningModule):
    pass


class Gan(Net):
    """Two optimizers, which step in each batch in the order given."""

    def __init__(self, order=(0, 1), unwrapped=False):
        super().__init__(lambda: layers(norm=False))
        self.automatic_optimization = False
        self.order, self.unwrapped, self.after_each = order, unwrapped, []

    def training_step(self, batch, batch_idx):
        for index in self.order:
            optimizer = self.optimizers(use_pl_optimizer=not self.unwrapped)[index]
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch_idx))
            optimizer.step()
            self.untoggle_optimizer(optimizer)
            self.after_each.append(state_of(self))

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[0].parameters(), 0.1), torch.optim.SGD(self.net[3].parameters(), 0.2)]


class On(L.Callback):
    """A callback made of functions of the trainer and the module."""

    def __init__(self, **hooks):
        for name, hook in hooks.items():
            setattr(self, f"on_{name}", lambda trainer, module, *_, hook=hook, **__: hook(trainer, module))


def fail_at(step, hook="train_batch_end"):
    def fail(trainer, _):
        if trainer.global_step == step:
            raise Boom

    return On(**{hook: fail})


class Trace(L.Callback):
    """The weights at the start and after each step, with the epoch and the learning rates of that step."""

    def __init__(self):
        self.states, self.epochs, self.lrs, self._step = [], [], [], None

    def on_train_start(self, trainer, module):
        self.states, self._step = self.states or [state_of(module)], trainer.global_step
        for optimizer in trainer.optimizers:
            optimizer.register_step_post_hook(lambda o, *_: self.lrs.append([float(g["lr"]) for g in o.param_groups]))

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step != self._step:
            self._step = trainer.global_step
            self.states.append(state_of(module))
            self.epochs.append(trainer.current_epoch)

    @property
    def first_lrs(self):
        return [lrs[0] for lrs in self.lrs]


def state_of(module):
    state = module.state_dict()
    return {key: value.detach().clone() if type(value) is torch.Tensor else value for key, value in state.items()}


def warm(decay):
    return lambda n: min(decay, (1 + n) / (10 + n))


def average_of(states, decay, start=0, every=1):
    """The average after `states[1:]`, where `decay` is a number or a function of n."""
    shadow = {key: value.double() for key, value in states[start].items() if value.is_floating_point()}
    product = 1.0
    for n, state in enumerate(states[start + 1 :]):
        product *= decay(n) if callable(decay) else decay
        if (n + 1) % every == 0:
            shadow = {key: product * value + (1 - product) * state[key].double() for key, value in shadow.items()}
            product = 1.0
    return {**states[-1], **shadow}


def cosine(lengths, peak=0.1, floor=0.0):
    return [floor + (peak - floor) * (1 + math.cos(math.pi * j / n)) / 2 for n in lengths for j in range(n)]


def assert_near(actual, expected, tolerance=2e-6):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False, check_device=False)


def assert_same(actual, expected):
    assert_near(actual, expected, 0)


def differ(a, b):
    return any(not torch.equal(a[key], b[key]) for key in a)


def read(path):
    return torch.load(path, weights_only=True)


def members_of(model, count=3, scale=0.3):
    """State dicts that differ in every trainable parameter."""
    states = []
    for _ in range(count):
        state, noise = state_of(model), {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter.requires_grad:
                state[name] += noise.setdefault(id(parameter), scale * torch.randn_like(parameter))
        states.append(state)
    return states


def one_by_one(make, states, call):
    """`call(model)` for a new model with each state."""
    results = []
    for state in states:
        model = make()
        model.load_state_dict(state)
        with torch.no_grad():
            results.append(call(model.eval()))
    return results


def log_mean_softmax(outputs, dim=-1):
    return torch.stack([output.double().softmax(dim) for output in outputs]).mean(0).log()


def mean_of(outputs):
    return torch.stack(list(outputs)).double().mean(0)


def steady(decay=0.7, **options):
    return EMACallback(decay, warmup=None, **options)


def fit(model, *callbacks, epochs=2, path=None, **options):
    """Train with a validation after each epoch, and return the Trainer."""
    result = trainer(*callbacks, max_epochs=epochs, **options)
    result.fit(model, val_dataloaders=loader(2), ckpt_path=path)
    return result


def loaded(model, state):
    model.load_state_dict(state)
    return model.eval()


def score(model):
    return trainer().validate(model, loader(2), verbose=False)[0]["loss"]


def peak_bytes(action):
    """The most that `action` has allocated at one time."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        action()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(
        max(torch.tensor([0] + [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0))
    )


class Merging(nn.Linear):
    """A frozen layer with a trained low-rank update, which `eval()` merges into it."""

    def __init__(self, inputs=4, outputs=3):
        super().__init__(inputs, outputs)
        self.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, inputs)), nn.Parameter(torch.randn(outputs, 2))
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ (self.up @ self.down).T)


class SelfEditing(nn.Linear):
    """A layer that writes to its own weight in each forward pass, in one of the ways in which layers do."""

    WAYS = ("data", "assignment", "method", "detach", "row", "renorm")

    def __init__(self, way):
        super().__init__(4, 3)
        self.way = way

    def forward(self, x):
        mask = torch.tensor([1.0, 0, 1, 1], device=x.device)
        with torch.no_grad():
            match self.way:
                case "data":
                    self.weight.data *= mask
                case "assignment":
                    self.weight.data = self.weight * mask
                case "method":
                    self.weight.clamp_(-0.1, 0.1)
                case "detach":
                    self.weight.detach().mul_(mask)
                case "row":
                    self.weight[0].zero_()
                case "renorm":
                    nn.functional.embedding(torch.arange(3, device=x.device), self.weight, max_norm=0.1)
        return super().forward(x)
