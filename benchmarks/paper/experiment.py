"""Tuning and scoring the arms of one task. Each finished run is kept in a folder, and is never trained again."""

import json
import time
from functools import cached_property

import lightning as L
import torch
from torch.nn.functional import cross_entropy

from benchmarks.paper.arms import ARMS, TRIALS, Model, Run, ensemble_of
from benchmarks.paper.tasks import TASKS, Shuffled
from lightning_snapshot import SnapshotEnsembleModule


class Experiment:
    def __init__(self, name, options):
        self.task, self.options, self.folder = TASKS[name], options, options.output / name
        self.folder.mkdir(parents=True, exist_ok=True)

    @cached_property
    def splits(self):
        return dict(zip(("train", "held out", "test"), self.task.load(self.options), strict=True))

    def tuned_rate(self, arm):
        """From the task's starting rate, go down and up the ladder until both neighbours have more held-out error."""
        rates, best = self.task.rates, self.task.rates.index(self.task.start)
        while True:
            near = range(max(best - 1, 0), min(best + 2, len(rates)))
            winner = min(near, key=lambda index: self.trained(arm, rates[index], 0)["error"])
            if winner == best:
                return rates[best]
            best = winner

    def trained(self, arm, lr, seed):
        """The run's seconds, and its scores on the held-out data."""
        return self._kept(f"{arm} {lr} {seed}.json", lambda: self._train(arm, lr, seed))

    def tested(self, arm, lr, seed):
        """The run's seconds, and its scores on the test set."""

        def test():
            ensemble = SnapshotEnsembleModule.load(self.folder / f"{arm} {lr} {seed}.pt", Model(self.task, lr))
            return self._score(ensemble, "test")

        return self.trained(arm, lr, seed) | self._kept(f"{arm} {lr} {seed} test.json", test)

    def _train(self, arm, lr, seed):
        print(f"Training {self.folder.name}: {arm}, rate {lr}, seed {seed}", flush=True)
        run = Run(self.task, Shuffled(self.splits["train"], self.task.batch_size), lr, self.options.device)
        L.seed_everything(seed, verbose=False)
        start = time.perf_counter()
        try:
            result = (ARMS | TRIALS)[arm](run)
            seconds = time.perf_counter() - start
            if not isinstance(result, SnapshotEnsembleModule):
                result = ensemble_of(result, [result.state_dict()])
        except (RuntimeError, ValueError) as error:
            if "diverged" not in str(error):
                raise
            return {"error": 1.0}
        assert run.steps == self.task.steps, f"{arm} took {run.steps} steps"
        result.save(self.folder / f"{arm} {lr} {seed}.pt")
        return {"seconds": seconds} | self._score(result, "held out")

    @torch.no_grad()
    def _score(self, ensemble, split):
        inputs, labels = self.splits[split]
        ensemble.to(self.options.device)
        logits = torch.cat([ensemble(batch.to(self.options.device)).cpu() for batch in inputs.split(250)])
        wrong = logits.argmax(1) != labels
        return {"error": wrong.float().mean().item(), "nll": cross_entropy(logits, labels).item()}

    def _kept(self, name, compute):
        file = self.folder / name
        if not file.exists():
            (partial := file.with_suffix(".partial")).write_text(json.dumps(compute()))
            partial.rename(file)
        return json.loads(file.read_text())
