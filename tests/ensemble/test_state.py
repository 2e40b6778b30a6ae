"""State and features that leave a member and come back to it."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

from lightning_snapshot import SnapshotEnsembleModule
from tests.support import Net, assert_near, batch_of, loader, mean_of, members_of, one_by_one, trainer

X = batch_of(1)[0]


def ensemble_and_truth(make, call, **options):
    model = make()
    states = members_of(model)
    return model, SnapshotEnsembleModule(model, states, **options), mean_of(one_by_one(make, states, call))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 3)

    def forward(self, x, state=None):
        return self.rnn(x[None], state)


def zero_two_rows(state):
    state[:, :2] = 0
    return state


ORDER = torch.tensor([2, 0, 0, 1, 7, 7, 3, 4])
MOVES = {
    "none": lambda state: state,
    "detach": lambda state: state.detach().clone().contiguous(),
    "data": lambda state: state.data,
    "index": lambda state: state[:, ORDER],
    "select": lambda state: torch.index_select(state, 1, ORDER),
    "reshape": lambda state: state.permute(2, 1, 0).reshape(3, 8).T.unsqueeze(0),
    "move": lambda state: state.double().cpu().to(X),
    "split": lambda state: torch.cat(state.chunk(2, 1)[::-1], dim=1),
    "iterate": lambda state: torch.stack(list(state)),
    "extend": lambda state: torch.cat([state[:, :5], torch.zeros(1, 3, 3)], 1),
    "reset": zero_two_rows,
    "copy": copy.deepcopy,
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("target", [None, "rnn"])
def test_a_returned_state_stays_each_members_own(move, target):
    def two_steps(model):
        state = model(X)[1]
        model(-X)
        return model(X.flip(0), move(state))[0]

    _, ensemble, truth = ensemble_and_truth(Recurrent, two_steps, target=target)
    assert_near(two_steps(ensemble), truth)
    with torch.inference_mode():
        assert_near(two_steps(ensemble), truth)


@pytest.mark.parametrize(
    "change", [lambda state: 2 * state, lambda state: state.mul_(2), lambda state: state[0].mul_(2)[None]]
)
def test_arithmetic_on_a_state_gives_every_member_the_mean(change):
    _, ensemble, mean = ensemble_and_truth(Recurrent, lambda model: model(X)[1])
    output, state = ensemble(X)
    assert type(output) is torch.Tensor
    truth = mean_of(member(X, 2 * mean.float())[0] for member in ensemble.members)
    assert_near(ensemble(X, change(state))[0], truth)


def test_a_state_is_stored_as_the_plain_mean():
    _, ensemble, mean = ensemble_and_truth(Recurrent, lambda model: model(X)[1])
    torch.save(state := ensemble(X)[1], file := io.BytesIO())
    for stored in (pickle.loads(pickle.dumps(state)), torch.load(io.BytesIO(file.getvalue())), state + 0):
        assert type(stored) is torch.Tensor
        assert_near(stored, mean)
    assert_near([torch.from_numpy(state.numpy()), torch.tensor(state.tolist())], [mean] * 2)


def test_a_gradient_reaches_the_input_through_each_members_state():
    def gradient(model):
        x = X.clone().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(model(X, model(x)[1])[0].sum(), x)[0]

    _, ensemble, truth = ensemble_and_truth(Recurrent, gradient)
    assert_near(gradient(ensemble), truth)


class Stateful(Recurrent):
    state = None

    def forward(self, x):
        output, self.state = self.rnn(x[None], self.state)
        return output


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_state_kept_on_the_module_lasts_through_a_block_and_can_be_moved_or_reset(move):
    def stream(model):
        model(X)
        model.state = move(model.state)
        second = model(X)
        model.state = None
        return torch.cat([second, model(X)])

    model, ensemble, truth = ensemble_and_truth(Stateful, stream)
    for _ in range(2):
        with ensemble.applied():
            assert_near(stream(model), truth)
        assert_near([ensemble(X), ensemble(X)], [truth[1:]] * 2)
    assert "state" not in vars(model)


@pytest.mark.parametrize(
    "keep", [lambda y: y.sum(), lambda y: float(y.sum()), lambda y: torch.distributions.Normal(y, 1)]
)
def test_a_value_that_forward_leaves_for_the_step_is_not_one_members_in_silence(keep):
    class Stashing(Net):
        def forward(self, x):
            self.kept, self.size = keep(self.net(x)), len(x)
            return self.net(x)

        def predict_step(self, batch):
            return self(batch[0]) / self.size + (self.kept.mean if hasattr(self.kept, "loc") else self.kept)

    states = members_of(Net())
    with pytest.raises(RuntimeError, match="used kept, which differs"):
        trainer().predict(SnapshotEnsembleModule(Stashing(), states), loader(1))
    alone = one_by_one(Stashing, states[-1:], lambda model: model.predict_step(loader(1).dataset.tensors))
    assert_near(trainer().predict(SnapshotEnsembleModule(Stashing(), states, last=1), loader(1)), alone)


def test_a_dict_that_forward_fills_for_the_caller_is_refused():
    class Decoder(Net):
        def forward(self, x, store):
            store["keys"] = self.net(x)
            return store["keys"]

    with pytest.raises(RuntimeError, match="argument `store`, a cache"):
        SnapshotEnsembleModule(Decoder(), members_of(Net()))(X, {})


class TwoParts(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.parts, self.between = nn.ModuleDict({"body": nn.Linear(4, 6), "head": layers_of_a_head()}), between

    def forward(self, x):
        return self.parts["head"](self.between(self.parts["body"](x[None])))


def layers_of_a_head():
    return nn.Sequential(nn.Tanh(), nn.Linear(6, 3))


PARTS = ["parts.body", "parts.head"]


@pytest.mark.parametrize("between", [lambda h: h[0], lambda h: h.flatten(0, 1).flip(0).detach()])
@pytest.mark.parametrize("average", ["mean", "softmax"])
def test_features_between_targets_stay_each_members_own(between, average):
    link = (lambda y: y.softmax(-1)) if average == "softmax" else (lambda y: y)
    _, ensemble, truth = ensemble_and_truth(
        lambda: TwoParts(between), lambda m: link(m(X)), target=PARTS, average=average
    )
    assert type(ensemble(X)) is torch.Tensor
    assert_near(link(ensemble(X)), truth)
    torch.compiler.reset()
    assert_near(link(torch.compile(ensemble, backend="aot_eager")(X)), truth)
    with pytest.raises(RuntimeError, match="common parent"):
        torch.export.export(ensemble.to_module(), (X,))


@pytest.mark.parametrize(
    "between",
    [
        torch.relu,
        nn.ReLU(inplace=True),
        lambda h: (h * 2).mean(0).reshape(8, 6).detach(),
        lambda h: torch.zeros(1, 8, 6).add_(h),
        lambda h: torch.cat([h, h + 1]),
    ],
)
def test_features_that_were_changed_between_targets_are_refused(between):
    model = TwoParts(between)
    with pytest.raises(RuntimeError, match=r"'parts\.body' was changed.*`target=\"parts\"`"):
        SnapshotEnsembleModule(model, members_of(model), target=PARTS)(X)


def test_the_outputs_of_targets_that_run_side_by_side_are_means():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(4, 3), nn.Linear(4, 3)

        def forward(self, x):
            return self.left(x) * self.right(x)

    _, ensemble, truth = ensemble_and_truth(
        Towers, lambda m: torch.stack([m.left(X), m.right(X)]), target=["left", "right"]
    )
    assert_near(ensemble(X), truth.prod(0))
    assert_near(torch.export.export(ensemble.to_module(), (X,)).module()(X), truth.prod(0))


@pytest.mark.parametrize("average", ["mean", "softmax", "sigmoid"])
@pytest.mark.parametrize("wrap", [lambda y: y, lambda y: {"logits": y}])
def test_the_memory_for_outputs_does_not_grow_with_the_members(average, wrap):
    outputs, alive = [], []

    def count(_, __, output):
        alive.append(sum(each() is not None for each in outputs))
        outputs.append(weakref.ref(output.untyped_storage()))
        return wrap(output)

    model = Net()
    model.register_forward_hook(count)
    SnapshotEnsembleModule(model, members_of(model, 8), average=average)(X)
    assert alive == [0] * 8
