"""The ways to spend a task's steps. Each arm returns the model or ensemble to score."""

import copy
import tempfile
from dataclasses import dataclass
from functools import partial

from torch.optim import lr_scheduler

from benchmarks.paper.tasks import Shuffled, Task
from benchmarks.timing import trainer
from examples.classifier import Classifier
from lightning_snapshot import DistillationCallback, EMACallback, SnapshotEnsembleCallback, SnapshotEnsembleModule

DECAY = 0.995


def cosine(optimizer, steps):
    return lr_scheduler.CosineAnnealingLR(optimizer, steps)


def step_decay(optimizer, steps):
    return lr_scheduler.MultiStepLR(optimizer, [steps // 2, 3 * steps // 4])


class Model(Classifier):
    def __init__(self, task, lr):
        super().__init__(task.net(), lr)
        self.make_optimizer, self.schedule = task.optimizer, None

    def configure_optimizers(self):
        optimizer = self.make_optimizer([each for each in self.parameters() if each.requires_grad], self.lr)
        if self.schedule is None:
            return optimizer
        return [optimizer], [{"scheduler": self.schedule(optimizer, self.trainer.max_steps), "interval": "step"}]


@dataclass
class Run:
    """One task at one peak rate.

    Attributes:
        steps: The optimizer steps taken so far, by all its models.
    """

    task: Task
    data: Shuffled
    lr: float
    device: str
    steps: int = 0

    def fit(self, steps, *callbacks, model=None, schedule=None):
        model = model or Model(self.task, self.lr)
        model.schedule = schedule
        run = trainer(*callbacks, device=self.device, max_steps=steps, limit_val_batches=0)
        run.fit(model.train(), self.data)
        self.steps += run.global_step
        return model

    def cycles(self, steps, *callbacks, **options):
        """The model at the end of its cycles, and their ensemble."""
        with tempfile.TemporaryDirectory() as folder:
            cycles = SnapshotEnsembleCallback(dirpath=folder, **options)
            model = self.fit(steps, cycles, *callbacks)
            return model, ensemble_of(model, cycles.snapshots)


def ensemble_of(model, states):
    return SnapshotEnsembleModule(model, states, average="softmax")


def single(run, schedule):
    return run.fit(run.task.steps, schedule=schedule)


def constant_with_ema(run):
    return run.fit(run.task.steps, EMACallback(DECAY))


def independent(run):
    models = [run.fit(run.task.steps // 5, schedule=cosine) for _ in range(5)]
    return ensemble_of(models[0], [model.state_dict() for model in models])


def snapshots(run, **options):
    averages = [EMACallback(DECAY)] if options.get("source") == "ema" else []
    return run.cycles(run.task.steps, *averages, **options)[1]


def distilled(run, n_cycles=4, rewind=0.5, rate=1.0, **options):
    """The last cycle's steps go to distilling the earlier ones' ensemble into its newest member."""
    last = run.task.steps // (n_cycles + 1)
    model, ensemble = run.cycles(run.task.steps - last, n_cycles=n_cycles, rewind=rewind)
    model.lr *= rate
    return run.fit(last, DistillationCallback(ensemble, **options), model=model, schedule=cosine)


def taught_by_the_earlier(run):
    """Five rewound cycles. In each after the first, half of the loss is the divergence from the earlier snapshots."""
    model, states = Model(run.task, run.lr), []
    first = copy.deepcopy(dict(model.named_parameters()))
    for _ in range(5):
        teachers = [DistillationCallback(ensemble_of(model, states), weight=0.5)] if states else []
        for name, parameter in model.named_parameters():
            parameter.data.lerp_(first[name].data, 0.5)
        run.fit(run.task.steps // 5, *teachers, model=model, schedule=cosine)
        states.append(copy.deepcopy(model.state_dict()))
    return ensemble_of(model, states)


ARMS = {
    "one cosine": partial(single, schedule=cosine),
    "step decay": partial(single, schedule=step_decay),
    "constant rate with EMA": constant_with_ema,
    "published snapshots": snapshots,
    "independent short runs": independent,
    "rewound snapshots": partial(snapshots, rewind=0.5),
    "distilled": partial(distilled, weight=0.5, temperature=3),
}
SINGLE_MODELS = ("one cosine", "step decay")
TRIALS = {
    "rewound snapshots, by 0.25": partial(snapshots, rewind=0.25),
    "rewound snapshots, by 0.75": partial(snapshots, rewind=0.75),
    "rewound snapshots, 3 cycles": partial(snapshots, rewind=0.5, n_cycles=3),
    "rewound snapshots, 3 cycles by 0.25": partial(snapshots, rewind=0.25, n_cycles=3),
    "rewound snapshots, of the EMA": partial(snapshots, rewind=0.5, source="ema"),
    "rewound snapshots, each taught by the earlier": taught_by_the_earlier,
    "distilled, weight 1, temperature 1": distilled,
    "distilled, the same at a third of the rate": partial(distilled, rate=1 / 3),
    "distilled, weight 1, temperature 3": partial(distilled, temperature=3),
    "distilled, weight 0.5, temperature 1": partial(distilled, weight=0.5),
    "distilled, the same from 2 cycles": partial(distilled, weight=0.5, n_cycles=2),
}
