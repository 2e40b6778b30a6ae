"""These fail when torch or Lightning changes a private name. FSDP1's are in use in `tests/training/ranks.py`."""

import functools

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_snapshot.base import private
from tests.support import Net, On, loader, trainer


def test_a_modules_dicts_are_where_it_looks():
    module = nn.Sequential(nn.BatchNorm1d(1))
    norm, value = module[0], torch.ones(1)
    private.own_parameters(norm)["weight"] = private.own_buffers(norm)["running_var"] = value
    norm.register_buffer("cache", value, persistent=False)
    assert norm.weight is norm.running_var is value
    assert private.own_children(module) == vars(module)[private.CHILDREN] == {"0": norm}
    assert (private.is_persistent(norm, "running_var"), private.is_persistent(norm, "cache")) == (True, False)


def test_what_a_call_of_a_module_goes_through():
    module = nn.Identity()
    module.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    call = getattr(module, private.CALL)
    setattr(module, private.CALL, lambda x: 10 * call(x))
    assert module(1) == 20
    module.compile(backend="eager")
    assert callable(vars(module)[private.COMPILED_CALL])


def test_conversions_go_through_apply():
    class Watching(nn.Module):
        def _apply(self, fn, recurse=True):
            self.result = fn(torch.ones(1)).dtype

    assert nn.Sequential(Watching()).half()[0].result == torch.float16


def test_the_version_counts_writes_except_through_data():
    tensor = torch.zeros(1)
    tensor.add_(1)[0].add_(1)
    tensor.data.add_(1)
    assert private.version(tensor) == 2


def test_a_graph_counts_as_a_user_of_what_it_saves():
    tensor = torch.ones(1)
    product = torch.ones(1, requires_grad=True) * tensor
    assert private.use_count(tensor) == 2
    product.backward()
    assert private.use_count(tensor) == 1


def test_a_compiled_function_is_unwrapped_but_a_wrapper_around_it_is_not():
    def double(x):
        return 2 * x

    compiled = torch.compile(double, backend="eager")
    outer = functools.wraps(compiled)(lambda x: compiled(x))
    assert [private.uncompiled(each) for each in (double, compiled, outer)] == [double, double, outer]


def test_an_evaluation_loops_attributes():
    fit = trainer()
    fit.validate(Net(), loader(3), verbose=False)
    attributes = vars(fit.validate_loop)
    assert (list(attributes[private.RESULTS]), attributes[private.SEEN_BATCHES]) == (["validation_step.loss"], {0: 3})


def test_a_lightning_modules_attributes():
    class Configured(L.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)

    module, fit = Configured({"a": 1}), trainer()
    vars(module).update({private.TRAINER: fit, private.DEVICE: torch.device("meta"), private.DTYPE: torch.half})
    assert (module.trainer, module.device.type, module.dtype) == (fit, "meta", torch.half)
    assert private.hparams_name(module) == "config"


def test_fabrics_wrapper_knows_its_strategy():
    fabric, module = L.Fabric(accelerator="cpu", devices=1), nn.Linear(1, 1)
    assert [private.fabric_strategy(each) for each in (module, fabric.setup(module))] == [None, fabric.strategy]


def test_the_loggers_step():
    steps = []
    note = On(train_batch_end=lambda fit, _: steps.append(private.due_logger_step(fit)))
    trainer(note, max_epochs=1, logger=CSVLogger("."), log_every_n_steps=2).fit(Net())
    assert steps == [None, 1, None, 3]


def test_the_dicts_of_a_modules_hooks_and_the_name_of_the_one_that_runs():
    module, names = nn.Identity(), []
    module.register_forward_pre_hook(print, with_kwargs=True)
    module.register_forward_hook(print, with_kwargs=True, always_call=True)
    filled = {name for name in private.MODULE_ATTRIBUTES if isinstance(vars(module)[name], dict) and vars(module)[name]}
    assert filled == {*private.FORWARD_HOOKS, *private.HOOK_OPTIONS}
    assert getattr(torch.compile(module, backend="eager"), private.COMPILED_MODULE) is module
    assert private.uncompiled_module(torch.compile(module, backend="eager")) is module
    assert private.uncompiled_module(module) is module
    note = On(validation_start=lambda _, model: names.append(vars(model)[private.CURRENT_HOOK]))
    trainer(note).validate(model := Net(), loader(1), verbose=False)
    assert (names, vars(model)[private.METRIC_NAMES]) == (["on_validation_start"], None)


def test_a_dispatch_mode_sees_which_arguments_are_written():
    written = []

    class Watching(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            written.extend(map(id, private.written_arguments(func, args, kwargs)))
            return func(*args, **kwargs)

    first, second = torch.ones(2, 1)
    with Watching():
        torch.add(first.add_(second), first, out=second)
        with private.unobserved():
            first.zero_()
    assert written == [id(first), id(second)]
    assert [private.can_take_data(first, first.to(kind)) for kind in (torch.half, "meta")] == [True, False]
