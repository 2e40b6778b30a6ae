"""Checks of the ways to use an average, which run in every process of a distributed job."""

import lightning as L
import pytest
import torch
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed import fsdp
from torch.nn.functional import cross_entropy, mse_loss

from lightning_snapshot import EMA, EMACallback, Uniform
from tests.support import On, assert_same, average_of, batch_of, members_of, read, state_of, steady, trainer
from tests.training.setups import RANKS, SETUPS, Split, X, loss_of, near, parallel, run_checks, uneven


def pair_of(ema):
    return [ema.averaged_state_dict(), ema.raw_state_dict()]


def in_one_process(ema, model, epochs=2):
    """The results that the tests of one process hold to independent arithmetic."""
    trainer(ema, max_epochs=epochs, limit_val_batches=0).fit(model)
    return pair_of(ema)


def a_given_average_and_both_scores(*setups):
    given, options = members_of(Split(), 1)[0], {"decay": Uniform(), "include": "level"}

    def leveled(model):
        model.register_buffer("level", torch.zeros(()))
        model.on_before_backward = lambda _: model.level.add_(1)
        return model

    (alone := EMACallback(**options)).set_average(given, steps=3)
    expected = in_one_process(alone, leveled(Split()))
    for setup in setups:
        for when in ("before", "train_start"):
            kind, strategy, shard = SETUPS[setup]()
            model, ema = leveled(kind()), EMACallback(**options, shard=shard, validate_both=True)
            if when == "before":
                ema.set_average(given, steps=3)
            hook = On(**{when: lambda *_, ema=ema: ema.set_average(given, steps=3)})
            parallel(ema, hook, saving := ModelCheckpoint(f"{setup}-{when}"), strategy=strategy, max_epochs=2).fit(
                model
            )
            near([*pair_of(ema), read(saving.best_model_path)["state_dict"]], [*expected, expected[0]])
            near(model.losses[-2:], [loss_of({key: each[key] for key in given}) for each in reversed(expected)])


def taught(kind, way):
    class Student(kind):
        def training_step(self, batch, batch_idx):
            ema = EMACallback.find(self.trainer)
            if way == "module":
                target = ema.module(X + 1)
            else:
                with ema.averaged_weights(), torch.no_grad():
                    target = self(X + 1)
            return self.loss(batch_idx) + mse_loss(self(X), target)

    return Student()


def a_teacher_works_or_is_refused_before_the_first_step(*setups):
    expected = in_one_process(steady(), taught(Split, "module"))
    for setup in setups:
        for way in ("module", "block"):
            kind, strategy, shard = SETUPS[setup]()
            fit = parallel(ema := steady(shard=shard), strategy=strategy, max_epochs=2)
            if setup == "ddp" or (way == "block" and "fsdp1" not in setup):
                fit.fit(taught(kind, way))
                near(pair_of(ema), expected)
            else:
                with pytest.raises(RuntimeError, match=r"Use DDP|Shard with `fully_shard`"):
                    fit.fit(taught(kind, way))
                assert fit.global_step == 0


def a_teachers_statistics_stay_out_of_ddp():
    def teach(*_):
        ema.module.train()(X + model.global_rank)

    sets = []
    for hooks in ({}, {"train_batch_start": teach}):
        model, ema = Split(lambda: uneven(norm=True)), steady()
        parallel(ema, On(**hooks), max_epochs=2).fit(model)
        sets.append(pair_of(ema))
    assert_same(*sets)
    assert_same(state_of(ema.module), state_of(model))


def fabric(*setups):
    def shard(model, mesh):
        for module in (model[0], model):
            fsdp.fully_shard(module, mesh=mesh["data_parallel"])
        return model

    def start(runner, seed):
        torch.manual_seed(seed)
        model = runner.setup(uneven()) if runner else uneven()
        return model, EMA(model, 0.7, warmup=None)

    def train(runner, model, ema, steps):
        optimizer, rank, ranks = torch.optim.SGD(model.parameters(), 0.1), 0, 1
        if runner:
            rank, ranks = runner.global_rank, RANKS
        for step in steps:
            x, y = batch_of(step, 12)
            optimizer.zero_grad()
            (runner.backward if runner else torch.Tensor.backward)(cross_entropy(model(x[rank::ranks]), y[rank::ranks]))
            optimizer.step()
            ema.update()
            yield ema.raw_state_dict()

    model, ema = start(None, 0)
    states = [state_of(model), *train(None, model, ema, range(6))]
    (reference := uneven()).load_state_dict(average_of(states, 0.7))
    for setup in setups:
        strategy = "ddp" if setup == "ddp" else ModelParallelStrategy(shard, RANKS, 1, setup == "fsdp2-sharded")
        runner = L.Fabric(accelerator="cpu", devices=RANKS, strategy=strategy)
        runner.launch()
        model, ema = start(runner, 0)
        near(list(train(runner, model, ema, range(3))), states[1:4])
        runner.save(f"fabric-{setup}", {"model": model, "ema": ema})
        runner.barrier()
        model, ema = start(runner, 1)
        runner.load(f"fabric-{setup}", {"model": model, "ema": ema})
        near(list(train(runner, model, ema, range(3, 6))), states[4:])
        near(ema.averaged_state_dict(), reference.state_dict())
        with ema.averaged_weights():
            near(model(X), reference(X))
        if setup == "ddp":
            near(ema.module(X), reference(X))
        near(ema.raw_state_dict(), states[-1])


def spawned():
    given, model = members_of(Split(), 1)[0], taught(Split, "module")
    emas = [steady(), steady(validate_both=True)]
    for ema in emas:
        ema.set_average(given)
    expected = in_one_process(emas[0], taught(Split, "module"))
    parallel(ema, strategy="ddp_fork", max_epochs=2).fit(model)
    near([*pair_of(ema), state_of(ema.module)], [*expected, expected[0]])


def a_spawned_fit_inside_a_block():
    trainer(ema := steady(), max_epochs=1).fit(model := Split())
    with ema.raw_weights(), pytest.raises(Exception, match="cannot run inside"):
        parallel(ema, strategy="ddp_spawn", max_epochs=1).fit(model)


if __name__ == "__main__":
    run_checks(globals())
