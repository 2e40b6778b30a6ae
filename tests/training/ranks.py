"""Checks that run in every process of a distributed job: ``python -m tests.training.ranks NAME:ARGUMENT ...``."""

import os
from collections import Counter

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_snapshot import (
    EMACallback,
    PairwiseCorrelation,
    PairwiseDisagreement,
    PostHocEMACallback,
    PowerFunction,
    SnapshotEnsembleCallback,
    SnapshotEnsembleModule,
    load_weights,
    reconstruct_ema,
)
from lightning_snapshot.base.structure import tensors_in
from tests.support import (
    Boom,
    Net,
    On,
    Trace,
    assert_same,
    average_of,
    differ,
    fail_at,
    loader,
    log_mean_softmax,
    members_of,
    one_by_one,
    read,
    state_of,
    trainer,
    warm,
)
from tests.training.setups import (
    RANKS,
    SETUPS,
    CpuFsdp1,
    LegacySplit,
    Split,
    X,
    Y,
    loss_of,
    near,
    parallel,
    reference,
    run_checks,
    uneven,
)


class Collectives(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts the communication that is started while it is active."""

    def __init__(self):
        super().__init__()
        self.counts, self.sent = Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace:
            self.counts[func.__name__] += 1
            self.sent += sum(tensor.nbytes for tensor in tensors_in(args).values())
        return func(*args, **kwargs or {})


def train(setup, name, epochs, path=None):
    """Train, and check everything against the reference."""
    kind, strategy, shard = SETUPS[setup]()
    model, ema = kind(), EMACallback(0.6, shard=shard)
    cycles, posthoc = (
        SnapshotEnsembleCallback(2, dirpath=f"{name}/snapshots"),
        PostHocEMACallback(save_every_n_steps=4, dirpath=f"{name}/posthoc", shard=shard),
    )
    seen, states = [], reference(epochs)
    look = On(train_epoch_end=lambda *_: seen.append((ema.averaged_state_dict(), ema.raw_state_dict())))
    saving = ModelCheckpoint(name, "{epoch}", save_top_k=-1, enable_version_counter=False)
    fit = parallel(cycles, posthoc, ema, look, saving, strategy=strategy, max_epochs=epochs, num_sanity_val_steps=1)
    fit.fit(model, ckpt_path=path)

    ends = range(8 if path else 4, 4 * epochs + 1, 4)
    averages = [average_of(states[: end + 1], warm(0.6)) for end in ends]
    near(seen, [(average, states[end]) for average, end in zip(averages, ends, strict=True)])
    near(model.losses, [loss_of(average_of(states[:5], warm(0.6)) if path else states[0]), *map(loss_of, averages)])
    near([ema.averaged_state_dict(), ema.raw_state_dict()], [averages[-1], states[-1]])
    near([snapshot.state_dict() for snapshot in cycles.snapshots], states[4::4])
    near(reconstruct_ema(posthoc.folder, sigma_rel=0.1), average_of(states, PowerFunction(0.1)))
    if "fsdp" in setup:
        with pytest.raises(ValueError, match="unsharded `model`"):
            SnapshotEnsembleModule(model, cycles.snapshots)
    ensemble = SnapshotEnsembleModule(Split(), cycles.snapshots, average="softmax")
    near(ensemble(X), log_mean_softmax(one_by_one(Split, states[4::4], lambda member: member(X))))
    fit.save_checkpoint(f"{name}/after.ckpt")
    for file in (f"{name}/after.ckpt", saving.best_model_path):
        shipped = load_weights(file) if "sharded" in setup else read(file)["state_dict"]
        near([shipped, load_weights(file, "raw")], [averages[-1], states[-1]])
    return ema


def first_run(*setups):
    for setup in setups:
        train(setup, setup, 2)
        assert len(os.listdir(f"{setup}/snapshots")) == 2


def resumed_run(*setups):
    for setup in setups:
        train(setup, setup, 3, f"{setup}/epoch=0.ckpt")


def steps_add_no_communication(*setups):
    def count(setup, callbacks):
        kind, strategy, shard = SETUPS[setup]()
        mode = Collectives()
        hooks = On(
            train_epoch_start=lambda *_: mode.__enter__(), train_epoch_end=lambda *_: mode.__exit__(None, None, None)
        )
        parallel(hooks, *callbacks(shard), strategy=strategy, max_epochs=1, limit_val_batches=0).fit(kind())
        return mode.counts

    for setup in setups:
        ours = count(setup, lambda shard: [EMACallback(shard=shard)])
        assert ours == count(setup, lambda _: []) != Counter()


def each_rank_keeps_its_share(*setups):
    def wide():
        return nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 3))

    def measure(fit, _):
        shadow = EMACallback.find(fit)._average.shadow
        sizes.append(sum(stored.values.numel() for stored in shadow.values.values()))

    sizes = []
    for setup in setups:
        kind, strategy, shard = SETUPS[setup]()
        callbacks = [EMACallback(shard=shard), On(train_batch_end=measure)]
        parallel(*callbacks, strategy=strategy, max_steps=1, limit_val_batches=0).fit(kind(wide))
    assert sizes == [pytest.approx(sum(p.numel() for p in wide().parameters()) / RANKS, rel=0.01)] * len(setups)


def a_rank_with_no_trained_weights_counts_with_the_others():
    def head_only():
        net = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 9), nn.Linear(9, 3)).requires_grad_(False)
        net[2].bias.requires_grad_(True)
        return net

    ema = EMACallback(0.6)
    parallel(ema, SnapshotEnsembleCallback(1, save_frozen=False), strategy=CpuFsdp1(), max_epochs=1).fit(
        Split(head_only)
    )
    assert ema.num_updates == 4
    near(ema.averaged_state_dict(), average_of(reference(1, head_only), warm(0.6)))


def batchnorm():
    for setup in ("ddp", "shard", "fsdp2-full", "fsdp1-full"):
        kind, strategy, shard = SETUPS[setup]()
        model, best = kind(lambda: uneven(norm=True)), ModelCheckpoint(f"norm-{setup}")
        parallel(EMACallback(0.6, shard=shard), best, strategy=strategy, max_epochs=2).fit(model)
        near(model.losses[-1], loss_of(read(best.best_model_path)["state_dict"], lambda: uneven(norm=True)))

    def raw_weights(*callbacks):
        trace = Trace()
        parallel(trace, *callbacks, max_epochs=2, val_check_interval=3).fit(Split(lambda: uneven(norm=True)))
        return trace.states

    def peek(fit, model):
        if fit.is_global_zero:
            with ema.averaged_weights():
                assert differ(state_of(model), ema.raw_state_dict())

    ema = EMACallback(0.6)
    assert_same(raw_weights(ema, On(train_epoch_end=peek)), raw_weights())


def second_fit_and_an_exception():
    for setup in ("ddp", "shard"):
        model, ema, trace = Split(), EMACallback(0.6, shard=setup == "shard"), Trace()
        with pytest.raises(Boom):
            parallel(ema, trace, fail_at(4, "validation_batch_end"), max_epochs=2).fit(model)
        parallel(ema, trace, max_epochs=1).fit(model)
        parallel(ema, trace, max_epochs=1).fit(model)
        near(state_of(model), average_of(trace.states, warm(0.6)))
        assert ema.num_updates == 12
        if dist.get_rank() == 0:
            trainer(ema).test(model, loader(1), verbose=False)
            near(model.losses[-1], loss_of(average_of(trace.states, warm(0.6))))
        dist.barrier()


def ensembles_and_metrics():
    states, data = members_of(Net()), DataLoader(TensorDataset(X[:5], Y[:5]), batch_size=1)
    ensemble = SnapshotEnsembleModule(Net(), states, average="softmax")
    outputs = trainer(strategy="ddp", devices=RANKS).predict(ensemble, data)
    rank, members = dist.get_rank(), one_by_one(Net, states, lambda model: model(X))
    near(torch.cat(outputs), log_mean_softmax(members)[:5][rank::RANKS])
    stacked = torch.stack(members)
    classes, metrics = (
        stacked.argmax(-1),
        [kind(3, task="multiclass", matrix=True) for kind in (PairwiseDisagreement, PairwiseCorrelation)],
    )
    for metric in metrics:
        metric.update(stacked[:, :3] if rank else stacked[:, 3:])
    expected = [(classes[:, None] != classes).double().mean(-1), stacked.softmax(-1).flatten(1).double().corrcoef()]
    near([metric.compute() for metric in metrics], expected)


def a_folder_of_another_run_fails_on_every_rank():
    parallel(SnapshotEnsembleCallback(1, dirpath="taken"), max_epochs=1).fit(Split())
    with pytest.raises(FileExistsError):
        parallel(SnapshotEnsembleCallback(1, dirpath="taken"), max_epochs=1).fit(Split())


def one_rank_fails():
    def fail(fit, _):
        if fit.global_rank == 1:
            raise Boom

    parallel(EMACallback(shard=True), SnapshotEnsembleCallback(2), On(validation_batch_end=fail), max_epochs=2).fit(
        Split()
    )


def headline(strategy, namespace="lightning", shard=""):
    """The README's example, continued in the process that called `fit`."""
    namespace, kind = (L, Split) if namespace == "lightning" else (pytorch_lightning, LegacySplit)
    model, ema, cycles, states = kind(), EMACallback(0.6, shard=bool(shard)), SnapshotEnsembleCallback(2), reference(2)
    fit = parallel(cycles, ema, strategy=strategy, namespace=namespace, max_epochs=2)
    fit.fit(model)
    average = average_of(states, warm(0.6))
    near([state_of(model), ema.averaged_state_dict(), ema.raw_state_dict()], [average, average, states[-1]])
    with ema.raw_weights():
        near(state_of(model), states[-1])
    assert ema.num_updates == 8
    ensemble = SnapshotEnsembleModule(model, cycles.snapshots, average="softmax")
    trainer(namespace=namespace).test(ensemble, loader(1), verbose=False)
    near(model.losses[-1], cross_entropy(log_mean_softmax(one_by_one(kind, states[4::4], lambda m: m(X))), Y).item())
    parallel(strategy=strategy, namespace=namespace).test(ensemble, loader(1), verbose=False)
    parallel(ema, strategy=strategy, namespace=namespace, max_epochs=1).fit(model)
    assert ema.num_updates == 12
    near(state_of(model), ema.averaged_state_dict())


if __name__ == "__main__":
    run_checks(globals())
