import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from lightning_snapshot import DistillationCallback, SnapshotEnsembleModule
from tests.awkward import MODELS
from tests.distillation.test_gradients import Heads
from tests.ensemble.test_generation import EACH_MODEL, OPTIONS, PROMPTS, ByHand, gpt2
from tests.support import (
    Net,
    assert_near,
    assert_same,
    batch_of,
    fit,
    layers,
    loader,
    log_mean_softmax,
    mean_of,
    members_of,
    one_by_one,
    state_of,
    trainer,
)

X = batch_of(1)[0]


def vectorized(make, count=3, **options):
    """The ensemble, and what gives the list of each newly built member's result."""
    states = members_of(model := make(), count)
    return SnapshotEnsembleModule(model, states, vectorize=True, **options), lambda call: one_by_one(make, states, call)


def convolutions():
    block = [nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 1, groups=2)]
    return nn.Sequential(nn.Unflatten(1, (1, 2, 2)), *block, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, 3))


def attention():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 8, batch_first=True), 2)
    return nn.Sequential(nn.Unflatten(1, (2, 2)), encoder, nn.Flatten())


class AddsInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.base, self.adapter = nn.Linear(4, 3).requires_grad_(False), nn.Linear(4, 3)

    def forward(self, x):
        output = self.base(x)
        output += self.adapter(x)
        return output


@pytest.mark.parametrize("seed", range(12))
def test_it_equals_the_members_one_by_one(seed):
    rng = random.Random(seed)
    make, count = [layers, convolutions, attention, AddsInPlace][seed % 4], rng.randint(1, 5)
    ensemble, each = vectorized(make, count, average="softmax")
    for size in [rng.randint(1, 9) for _ in range(7)]:
        x = torch.randn(size, 4)
        with rng.choice([torch.no_grad, torch.inference_mode, torch.enable_grad])():
            found = [ensemble(x), ensemble.member_outputs(x)]
        outputs = each(lambda member, x=x: member(x))
        assert_near(found, [log_mean_softmax(outputs), torch.stack(outputs)], 1e-5)


REFUSED = {
    **dict.fromkeys([name for name in MODELS if name.startswith("writes")], "writes to weight"),
    "hook": "writes to features",
    "merging": "changed their own weight",
    "lstm": "vmap",
    "spectral norm": "writes to weight",
    "pruned": "writes to weight",
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_is_hard_to_copy_is_right_or_refused_with_the_cause(name):
    ensemble, each = vectorized(MODELS[name])
    before = copy.deepcopy(ensemble.state_dict())
    for _ in range(2):
        if name in REFUSED:
            with pytest.raises(RuntimeError, match=f"{REFUSED[name]}.*`vectorize=False`"):
                ensemble(X)
        else:
            assert_near(ensemble(X), mean_of(each(lambda member: member(X))), 1e-5)
    assert_same(ensemble.state_dict(), before)


class WithALevel(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.level = {"value": 1.0}

    def get_extra_state(self):
        return {"value": random.random()}

    def set_extra_state(self, state):
        self.level = state


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if self.bias.sum() > 0 else x[:, :3]


class TakesAnotherPath(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 if isinstance(self.weight, nn.Parameter) else 2)


class NanOnAnotherPath(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 if isinstance(self.weight, nn.Parameter) else torch.nan)


class CountsOnAnotherPath(nn.Linear):
    def forward(self, x):
        return super().forward(x), torch.full((len(x),), int(isinstance(self.weight, nn.Parameter)))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (WithALevel, "differ in level"),
        (lambda: Branching(4, 3), "data-dependent"),
        (lambda: TakesAnotherPath(4, 3), "not the loop's"),
        (lambda: NanOnAnotherPath(4, 3), "not the loop's"),
        (lambda: CountsOnAnotherPath(4, 3), "not the loop's"),
    ],
)
def test_whatever_one_replica_cannot_stand_for_is_refused(make, cause):
    with pytest.raises(RuntimeError, match=cause):
        vectorized(make)[0](X)


def test_the_model_runs_once_and_only_what_differs_is_batched():
    ensemble, _ = vectorized(lambda: nn.Sequential(AddsInPlace().base, nn.Linear(3, 2)))
    batched = []
    for layer in ensemble.ensemble.model:
        layer.register_forward_hook(lambda *call: batched.append(torch._C._functorch.is_batchedtensor(call[2])))
    ensemble(X), batched.clear(), ensemble(X)
    assert batched == [False, True]


def test_the_members_are_held_once_through_every_change():
    def check(ensemble, x=X):
        stacks = ensemble.ensemble.calls.vectorized.stacks.values()
        tensors = [*ensemble.ensemble.own.parameters(), *stacks, *ensemble.members[0].parameters()]
        memory = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
        assert sum(memory.values()) == 3 * x.itemsize * sum(map(torch.numel, layers().parameters()))
        assert_near(ensemble(x), expected)

    ensemble, each = vectorized(Net)
    expected = mean_of(each(lambda member: member(X)))
    ensemble.save("one.pt")
    other, _ = vectorized(Net)
    other(X)
    other.load_state_dict(ensemble.state_dict())
    copies = [
        copy.deepcopy(ensemble),
        pickle.loads(pickle.dumps(ensemble)),
        SnapshotEnsembleModule.load("one.pt", Net()),
    ]
    for result in (ensemble, other, *copies):
        check(result)
        check(result.double(), X.double())


class Scaled(Net):
    scale = 1.0

    def forward(self, x):
        return self.net(x) * self.scale

    def on_predict_batch_start(self, batch, batch_idx):
        self.scale = [2.0, 3.0, torch.tensor(4.0), 5.0][batch_idx]


@pytest.mark.parametrize("target", [None, "net", ["net.0", "net.1", "net.3"]])
def test_a_trainer_its_hooks_and_later_settings(target):
    def make():
        model = Scaled()
        model.net[2] = nn.Identity()
        return model

    ensemble, each = vectorized(make, target=target)
    expected = [mean_of(each(lambda member, x=x: member(x))) for x, _ in loader()]
    assert_near(trainer().predict(ensemble, loader()), [(2 + n) * mean for n, mean in enumerate(expected)], 1e-5)
    ensemble.ensemble.model.scale = 7
    assert_near(ensemble(next(iter(loader()))[0]), 7 * expected[0], 1e-5)


def test_an_edit_to_one_member_is_never_passed_over():
    ensemble, _ = vectorized(Scaled)
    ensemble(X)
    ensemble.members[0].scale = 2.0
    with pytest.raises(RuntimeError, match="differ in scale"):
        ensemble(X)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x, state=None):
        state = self.inner(x if state is None else x + state).tanh()
        return self.head(state), state


def test_recurrent_state_stays_each_members_own():
    def unrolled(model):
        output, state = model(X)
        for _ in range(3):
            output, state = model(X, state.detach())
        return output

    ensemble, each = vectorized(Recurrent)
    assert_near(unrolled(ensemble), mean_of(each(unrolled)))


def test_distributions_gradients_autocast_transforms_and_threads():
    ensemble, each = vectorized(lambda: Heads(lambda a, b: torch.distributions.Normal(a, b.exp())))
    assert_near(ensemble(X).log_prob(X[:, :3]).exp(), mean_of(each(lambda member: member(X).log_prob(X[:, :3]).exp())))

    ensemble, each = vectorized(layers)
    expected, x = mean_of(each(lambda member: member(X))), X.clone().requires_grad_()
    slope = mean_of(each(lambda member: torch.func.grad(lambda x: member(x).sum())(X)))
    assert_near([torch.autograd.grad(ensemble(x).sum(), x)[0] for _ in range(2)], [slope] * 2)
    assert_near([torch.func.grad(lambda x: ensemble(x).sum())(X), torch.vmap(ensemble)(X[None])[0]], [slope, expected])
    with torch.autocast("cpu"):
        assert_near(ensemble(X), expected, 0.02)
    with ThreadPoolExecutor(4) as threads:
        assert_near(list(threads.map(ensemble, [X] * 40)), [expected] * 40)


@pytest.mark.filterwarnings("ignore")
def test_compiling_and_exporting():
    ensemble, each = vectorized(layers)
    torch.export.save(torch.export.export(ensemble.to_module(), (X,)), "one.pt2")
    calls = [
        torch.compile(ensemble, fullgraph=True, backend="aot_eager"),
        torch.export.load("one.pt2").module(),
        ensemble,
    ]
    assert_near([call(X) for call in calls], [mean_of(each(lambda member: member(X)))] * 3)


@EACH_MODEL
@pytest.mark.parametrize("adapters", [False, True])
def test_generation(make, adapters):
    def frozen():
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model = make().requires_grad_(False)
        for parameter in [parameter for parameter in model.parameters() if parameter.ndim == 2][-6::2]:
            parameter.requires_grad_(True)
        return model

    hand = ByHand(frozen if adapters else make)
    ensemble = SnapshotEnsembleModule(hand.model, hand.states, vectorize=True)
    for options in ({}, {"use_cache": False}):
        assert_same(ensemble.generate(PROMPTS, **OPTIONS, **options), hand.tokens())
    beams = torch.stack([hand.best_beam(prompt, 3) for prompt in PROMPTS])
    assert_same(ensemble.generate(PROMPTS, **OPTIONS, num_beams=3), beams)
    torch.manual_seed(1)
    expected = hand.tokens(lambda probabilities: torch.multinomial(probabilities, 1))
    torch.manual_seed(1)
    assert_same(ensemble.generate(PROMPTS, **OPTIONS, do_sample=True, top_k=0), expected)


def test_a_cache_that_a_call_returns_can_be_reordered_and_passed_back():
    hand = ByHand(gpt2)
    ensemble = SnapshotEnsembleModule(hand.model, hand.states, average="softmax", class_dim=-1, vectorize=True)
    (cache,) = (value for value in ensemble(PROMPTS[:, :-1]).values() if not torch.is_tensor(value))
    cache.reorder_cache(torch.tensor([1, 0]))
    flipped = PROMPTS.flip(0)
    assert_near(ensemble(flipped[:, -1:], cache).logits[:, -1].exp(), hand.next_token(flipped, flipped), 1e-5)


def test_it_teaches_as_the_loop_does():
    states, models = members_of(Net()), [Net(), Net()]
    for model, vectorize in zip(models, (False, True), strict=True):
        fit(model, DistillationCallback(SnapshotEnsembleModule(model, states, average="softmax", vectorize=vectorize)))
    assert_near(*map(state_of, models))


@pytest.mark.parametrize(
    "options", [{"offload": True}, {"devices": ["cpu"]}, {"early_exit": 0.5, "average": "softmax"}]
)
def test_options_that_need_the_loop_are_refused(options):
    with pytest.raises(ValueError, match="`vectorize` must be left out"):
        vectorized(layers, **options)
