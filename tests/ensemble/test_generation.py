"""`generate`, against loops that run each member on the whole sequence, with no cache."""

import copy

import lightning as L
import pytest
import torch
import transformers

from lightning_snapshot import SnapshotEnsembleModule
from tests.support import assert_near, assert_same, members_of, one_by_one, trainer

SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
IDS = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
PROMPTS = torch.randint(1, 20, (2, 5), generator=torch.Generator().manual_seed(0))
STEPS = 6


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, **IDS))


def mistral():
    config = transformers.MistralConfig(**SIZES, **IDS, intermediate_size=16, num_key_value_heads=1, sliding_window=4)
    return transformers.MistralForCausalLM(config)


def t5():
    sizes = {"vocab_size": 20, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None, tie_word_embeddings=False)
    return transformers.T5ForConditionalGeneration(config)


class ByHand:
    def __init__(self, make, shares=(1 / 3,) * 3):
        self.model = make()
        self.states = members_of(self.model, scale=0.4)
        self.members, self.shares = one_by_one(make, self.states, lambda member: member), shares
        self.has_an_encoder = self.model.config.is_encoder_decoder

    def start(self, prompts):
        return torch.zeros(len(prompts), 1, dtype=torch.long) if self.has_an_encoder else prompts

    @torch.no_grad()
    def next_token(self, prompts, tokens):
        inputs = {"input_ids": prompts, "decoder_input_ids": tokens} if self.has_an_encoder else {"input_ids": tokens}
        each = [member(**inputs, use_cache=False).logits[:, -1].softmax(-1) for member in self.members]
        return sum(share * probabilities for share, probabilities in zip(self.shares, each, strict=True))

    def tokens(self, choose=lambda probabilities: probabilities.argmax(1, keepdim=True), prompts=PROMPTS):
        tokens = self.start(prompts)
        for _ in range(STEPS):
            tokens = torch.cat([tokens, choose(self.next_token(prompts, tokens))], 1)
        return tokens

    def best_beam(self, prompt, width):
        tokens, scores = self.start(prompt[None]), torch.zeros(1)
        for _ in range(STEPS):
            candidates = scores[:, None] + self.next_token(prompt.expand(len(tokens), -1), tokens).log()
            scores, chosen = candidates.flatten().topk(width)
            tokens = torch.cat([tokens[chosen // 20], chosen[:, None] % 20], 1)
        return tokens[0]


EACH_MODEL = pytest.mark.parametrize("make", [gpt2, mistral, t5])
OPTIONS = {"max_new_tokens": STEPS, "attention_mask": torch.ones_like(PROMPTS)}


@EACH_MODEL
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_greedy_tokens_and_their_probabilities(make, options):
    hand = ByHand(make, [0.5, 0.2, 0.3])
    ensemble = SnapshotEnsembleModule(hand.model, hand.states, weights=hand.shares)
    result = ensemble.generate(PROMPTS, **OPTIONS, **options, return_dict_in_generate=True, output_logits=True)
    assert_same(result.sequences, hand.tokens())
    assert_near(result.logits[-1].exp(), hand.next_token(PROMPTS, result.sequences[:, :-1]), 1e-4)
    assert not all(member.generate(PROMPTS, **OPTIONS).equal(result.sequences) for member in hand.members)


@pytest.mark.parametrize("make", [gpt2, mistral])
def test_a_shared_cache_would_change_these_tokens(make):
    hand = ByHand(make)

    def with_the_newest_members_cache(tokens):
        cache = transformers.DynamicCache(config=hand.model.config)
        hand.members[-1](tokens[:, :-1], cache=cache)
        return sum(
            member(tokens[:, -1:], cache=copy.deepcopy(cache)).logits[:, -1].softmax(-1) for member in hand.members
        )

    right = hand.tokens()
    with torch.no_grad():
        wrong = [with_the_newest_members_cache(right[:, : 5 + step]).argmax(1) for step in range(STEPS)]
    assert not torch.stack(wrong, 1).equal(right[:, 5:])


@EACH_MODEL
def test_sampling(make):
    hand = ByHand(make)
    ensemble = SnapshotEnsembleModule(hand.model, hand.states)
    torch.manual_seed(1)
    expected = hand.tokens(lambda probabilities: torch.multinomial(probabilities.square(), 1))
    torch.manual_seed(1)
    assert_same(ensemble.generate(PROMPTS, **OPTIONS, do_sample=True, temperature=0.5, top_k=0), expected)


@EACH_MODEL
def test_beams(make):
    hand = ByHand(make)
    found = SnapshotEnsembleModule(hand.model, hand.states).generate(PROMPTS, **OPTIONS, num_beams=3)
    assert_same(found, torch.stack([hand.best_beam(prompt, 3) for prompt in PROMPTS]))


def test_each_member_reads_one_token_at_each_step():
    hand, lengths = ByHand(gpt2), []
    hand.model.transformer.wte.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    SnapshotEnsembleModule(hand.model, hand.states).generate(PROMPTS, **OPTIONS)
    assert lengths == [5] * 3 + [1] * 3 * (STEPS - 1)


class Writer(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, prompts):
        return self.net(prompts).logits

    def predict_step(self, batch):
        return self.net.generate(batch, **OPTIONS)


@EACH_MODEL
@pytest.mark.parametrize("target", [None, "net", "net.lm_head"])
def test_the_models_own_generate_does_the_same_in_a_block_and_in_a_step(make, target):
    hand = ByHand(make)
    model, states = Writer(hand.model), [{f"net.{key}": each for key, each in state.items()} for state in hand.states]
    own = copy.deepcopy(hand.model).eval().generate(PROMPTS, **OPTIONS)
    ensemble = SnapshotEnsembleModule(model, states, target=target)
    with ensemble.applied():
        inside = model.net.generate(PROMPTS, **OPTIONS)
    (predicted,) = trainer().predict(ensemble, torch.utils.data.DataLoader(PROMPTS, 2))
    assert_same([inside, predicted, ensemble.generate(PROMPTS, **OPTIONS)], [hand.tokens()] * 3)
    assert_same(model.net.eval().generate(PROMPTS, **OPTIONS), own)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("given", [False, True])
def test_a_loop_of_the_users_own_can_pass_the_cache_back_and_copy_it(given, count):
    hand = ByHand(gpt2, [1 / count] * count + [0] * (3 - count))
    ensemble = SnapshotEnsembleModule(hand.model, hand.states[:count], average="softmax", class_dim=-1)
    cache = transformers.DynamicCache() if given else None
    output = ensemble(PROMPTS[:, :4], cache=cache)
    cache = cache if given else output.cache
    assert (isinstance(cache, transformers.DynamicCache), cache.get_seq_length()) == (True, 4)
    for each in (copy.deepcopy(cache), cache):
        assert_near(ensemble(PROMPTS[:, 4:], cache=each).logits[:, -1].exp(), hand.next_token(PROMPTS, PROMPTS), 1e-5)


def test_a_cache_that_one_model_filled_is_refused():
    hand = ByHand(gpt2)
    cache = hand.members[0](PROMPTS[:, :4]).cache
    with pytest.raises(RuntimeError, match="filled by one model"):
        SnapshotEnsembleModule(hand.model, hand.states).generate(PROMPTS, **OPTIONS, cache=cache)


def test_tied_embeddings_may_be_left_out_of_the_snapshots_and_stay_tied():
    hand = ByHand(gpt2)
    states = [{key: each for key, each in state.items() if key != "lm_head.weight"} for state in hand.states]
    ensemble = SnapshotEnsembleModule(hand.model, states)
    assert_same(ensemble.generate(PROMPTS, **OPTIONS), hand.tokens())
    assert all(each.lm_head.weight is each.transformer.wte.weight for each in (hand.model, *ensemble.members))


def test_a_model_with_no_generate_is_refused():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"Linear has no `generate`.*applied"):
        SnapshotEnsembleModule(model, members_of(model)).generate(PROMPTS)
