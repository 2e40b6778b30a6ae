"""A replica computes what a newly built model with its weights computes, and leaves the model alone."""

import copy
import pickle

import pytest
import torch
from torch import nn

from lightning_snapshot.ema.tracking import TrackingReplica
from tests.awkward import MODELS
from tests.support import Merging, assert_near, assert_same, batch_of, layers, loaded, members_of, state_of

X = batch_of(1)[0]


def trained_part(model, state):
    names = [name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter.requires_grad]
    return {name.replace("_orig_mod.", ""): state[name].clone() for name in names}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("model_is_training", [True, False])
def test_it_equals_a_new_model_and_changes_neither_the_model_nor_its_sources(kind, model_is_training):
    model = MODELS[kind]()
    first, second = members_of(model, 2)
    before, sources = state_of(model.train(model_is_training)), trained_part(model, first)
    replica = TrackingReplica(model, sources)
    for state in (first, second):
        for name, value in trained_part(model, state).items():
            sources[name].data.copy_(value)
        replica.follow(sources, has_moved=True)
        assert_near(replica.module(X), loaded(MODELS[kind](), state)(X))
        assert_same(sources, trained_part(model, state))
    assert_near(state_of(model), before)
    assert {module.training for module in model.modules()} == {model_is_training}
    assert not getattr(model, "features", None)


def test_it_reads_its_sources_and_the_models_other_parameters_with_no_copy():
    model, weight = layers(), torch.ones(6, 4)
    module = TrackingReplica(model, {"0.weight": weight}).module
    module(X), module.state_dict(), module.to("cpu"), module.train()(X)
    assert [module[0].weight.data_ptr(), module[3].bias.data_ptr()] == [weight.data_ptr(), model[3].bias.data_ptr()]
    assert (model[1].num_batches_tracked, module[1].num_batches_tracked) == (0, 1)


@pytest.mark.parametrize(
    "write",
    [
        lambda module: module.load_state_dict(members_of(layers(), 1)[0]),
        lambda module: nn.init.zeros_(module[0].weight),
        lambda module: nn.init.xavier_uniform_(module[0].weight),
        lambda module: module[0].reset_parameters(),
        lambda module: module.double(),
    ],
)
def test_a_write_from_outside_lasts_until_the_sources_move_and_reaches_nothing_else(write):
    model, sources = layers(), {"0.weight": torch.ones(6, 4)}
    before, replica = state_of(model), TrackingReplica(model, sources)
    write(replica.module)
    assert_same([state_of(model), sources["0.weight"]], [before, torch.ones(6, 4)])
    written = replica.module[0].weight.clone()
    replica.follow(sources, thoroughly=True)
    assert_same(replica.module[0].weight, written)
    replica.follow(sources, has_moved=True)
    assert_same(state_of(replica.module), before | sources)
    assert (replica.module[0].weight.data_ptr() == sources["0.weight"].data_ptr()) == (written.dtype == torch.float32)


def test_a_merge_by_hand_ends_along_with_its_flag():
    class MergedByHand(Merging):
        train = nn.Module.train

        def merge(self):
            self.weight.data += self.up @ self.down
            self.merged = True

    model = MergedByHand()
    replica = TrackingReplica(model, sources := {"up": model.up.detach().clone()})
    replica.module.merge()
    for has_moved in (False, True):
        replica.follow(sources, has_moved=has_moved)
        assert replica.module.merged != has_moved
        assert_near(replica.module(X), model(X))


def test_a_write_that_gets_past_the_copy_is_an_error():
    replica = TrackingReplica(layers(), sources := {"0.weight": torch.ones(6, 4)})
    replica.module[0].weight.T.zero_()
    with pytest.raises(RuntimeError, match=r"0\.weight was changed through a view"):
        replica.follow(sources)


def test_it_follows_new_layers_and_numbers_and_keeps_its_own_modes():
    model, sources = layers(), {}
    replica = TrackingReplica(model, sources)
    module, norm = replica.module, replica.module[1].train()
    model.append(nn.Dropout()).append(nn.Linear(3, 2))
    replica.follow(sources)
    model[1].eps = 0.5
    replica.follow(sources)
    assert (replica.module, replica.module[1]) == (module, norm)
    assert [layer.training for layer in module] == [False, True, False, False, False, False]
    model.eval()[1].train()
    assert_same(module(X), model(X))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_of_it_is_an_ordinary_model(duplicate):
    weight = torch.ones(6, 4)
    module = duplicate(TrackingReplica(layers(), {"0.weight": weight}).module)
    weight.zero_()
    assert type(module[0].weight) is nn.Parameter
    assert_same(module[0].weight, torch.ones(6, 4))


def test_a_lazy_layer_with_no_values_is_refused():
    with pytest.raises(RuntimeError, match=r"lazy weight, bias has no values.*Run the model once"):
        TrackingReplica(nn.LazyLinear(3), {})
