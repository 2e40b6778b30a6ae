"""Compare ways to spend the same optimizer steps, on three tasks.

Each arm's peak rate is tuned alike on held-out training data, and only the tuned arm meets the test set. Finished runs
are kept in --output, so the command can be stopped and run again, or run once for each task side by side.
"""

import argparse
from pathlib import Path
from statistics import mean, median, stdev

import torch

from benchmarks.paper.arms import ARMS, SINGLE_MODELS, TRIALS
from benchmarks.paper.experiment import Experiment
from benchmarks.paper.tasks import TASKS
from benchmarks.timing import quiet, row, table

SEEDS = range(3)


def compare_arms(name, experiment):
    """Print the task's table, and return each arm's mean error and NLL as shares of the best single model's."""
    rates = {arm: experiment.tuned_rate(arm) for arm in ARMS}
    runs = {arm: [experiment.tested(arm, lr, seed) for seed in SEEDS] for arm, lr in rates.items()}
    table(name, "Arm", "Peak LR", "Test error, %", "Test NLL", "Seconds")
    means = {}
    for arm, results in runs.items():
        errors, nlls, seconds = ([result[key] for result in results] for key in ("error", "nll", "seconds"))
        error, nll = f"{100 * mean(errors):.2f} ± {100 * stdev(errors):.2f}", f"{mean(nlls):.3f} ± {stdev(nlls):.3f}"
        row(arm, rates[arm], error, nll, round(median(seconds)))
        means[arm] = mean(errors), mean(nlls)
    best_error, best_nll = min(means[arm] for arm in SINGLE_MODELS)
    return {arm: (error / best_error, nll / best_nll) for arm, (error, nll) in means.items()}


def summarize(shares):
    table("Change in error and in NLL from the best single model", "Arm", *shares, "Mean")
    for arm in ARMS:
        pairs = [task[arm] for task in shares.values()]
        pairs.append(tuple(map(mean, zip(*pairs, strict=True))))
        row(arm, *(f"{error - 1:+.1%}, {nll - 1:+.1%}" for error, nll in pairs))


def compare_trials(experiments):
    """The variants never meet the test set. Each takes the tuned rate of the arm that it varies, and one seed."""
    cells = {}
    for experiment in experiments.values():
        for arm in ("rewound snapshots", "distilled"):
            lr = experiment.tuned_rate(arm)
            for trial in (arm, *(each for each in TRIALS if each.startswith(arm))):
                result = experiment.trained(trial, lr, 0)
                cells.setdefault(trial, []).append(f"{100 * result['error']:.2f}, {result['nll']:.3f}")
    table("Held-out error in % and NLL", "Variant", *experiments)
    for trial, results in cells.items():
        row(trial, *results)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--trials", action="store_true", help="compare variants of the recipe on the held-out data")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--data-dir", type=Path, help="a folder with Fashion-MNIST's IDX files; by default, download")
    parser.add_argument("--wordnet-dir", type=Path, default="/usr/share/wordnet", help="a folder with data.noun")
    parser.add_argument("--output", type=Path, default="outputs/paper")
    options = parser.parse_args()
    quiet()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    experiments = {name: Experiment(name, options) for name in options.tasks}
    if options.trials:
        compare_trials(experiments)
    else:
        summarize({name: compare_arms(name, experiment) for name, experiment in experiments.items()})


if __name__ == "__main__":
    main()
