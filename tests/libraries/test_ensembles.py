"""The promises of an ensemble, on other people's modules."""

import copy
import re

import peft
import pytest
import timm
import torch
import torchvision
import transformers
from torch.utils._pytree import tree_map

from lightning_snapshot import SnapshotEnsembleModule
from tests.ensemble.test_generation import OPTIONS, PROMPTS, STEPS, ByHand, gpt2, t5
from tests.libraries.modules import MODULES, SIZES, Task, build, tokens
from tests.support import ROOT, assert_near, assert_same, loaded, mean_of, members_of, one_by_one, state_of, trainer
from tests.test_docs import run_example


def seeded(make):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return make()


def varied(model, count=3):
    return members_of(model, count, 0.02)


def validated(model, stage="validate", data=None):
    return getattr(trainer(), stage)(model, data, verbose=False)[0]


MEAN_LOSS = {"loss": "mean"}
TARGETS = {"moco": ["net.0", "net.1"], "dino": ["net.0"], "quantized": ["net.0"], "molecules": [""]}


def options_for(name):
    has_a_loss = name in ("gpt2", "t5", "checkpointed_llama", "wav2vec2", "lora", "dora")
    return {"target": TARGETS.get(name, ["net"]), "average": MEAN_LOSS if has_a_loss else "mean"}


def evaluated(name):
    model = build(name)
    validated(model)
    return model


@pytest.mark.parametrize("name", MODULES)
def test_an_ensemble_of_one_member_logs_what_the_model_logs(name):
    (state,) = varied(build(name), 1)
    model = evaluated(name)
    before, ensemble = state_of(model), SnapshotEnsembleModule(model, [state], **options_for(name))
    expected = pytest.approx(validated(fresh(name, state)), rel=1e-5)
    assert [validated(ensemble), validated(ensemble)] == [expected] * 2
    assert_same(state_of(model), before)


def fresh(name, state):
    model = build(name)
    model.load_state_dict(state)
    return model


def by_hand(outputs):
    def mean(*values):
        return mean_of(values).float() if torch.is_tensor(values[0]) and values[0].is_floating_point() else values[0]

    return tree_map(mean, *outputs)


@pytest.mark.parametrize("name", MODULES)
def test_an_ensemble_of_three_logs_what_three_models_averaged_by_hand_do(name):
    states, options = varied(build(name)), options_for(name)
    model, reference, members = evaluated(name), fresh(name, states[0]), [fresh(name, each).eval() for each in states]
    for target in options["target"]:
        parts = [member.get_submodule(target) for member in members]
        reference.get_submodule(target).forward = lambda *args, parts=parts, **kwargs: by_hand(
            [part(*args, **kwargs) for part in parts]
        )
    if name in ("lora", "dora"):  # Their hooks merge the adapters, which differ between members.
        with pytest.raises(RuntimeError, match=r"lora_\w.*differs between members"):
            validated(SnapshotEnsembleModule(model, states, **options))
        model.on_validation_start = model.on_validation_end = lambda: None
    # chemprop's validation step goes around `forward` for its loss, and its test step does not.
    stage = ("test", model.val_dataloader()) if name == "molecules" else ()
    found = validated(SnapshotEnsembleModule(model, states, **options), *stage)
    assert found == pytest.approx(validated(reference, *stage), rel=1e-5)


FAMILIES = [
    *("resnet10t", "resnetv2_18", "regnetx_002", "densenet121", "mobilenetv3_small_050", "mobilenetv4_conv_small_035"),
    *("efficientnet_b0", "ghostnet_050", "repvgg_a0", "mobileone_s0", "repghostnet_050", "test_nfnet", "test_convnext"),
    *("convnextv2_atto", "test_vit", "deit_tiny_distilled_patch16_224", "eva02_tiny_patch14_224", "levit_128s"),
    *("levit_conv_128s", "efficientformer_l1", "efficientformerv2_s0", "efficientvit_m0", "efficientvit_b0"),
    *(
        "tiny_vit_5m_224",
        "convit_tiny",
        "swin_tiny_patch4_window7_224",
        "swinv2_cr_tiny_224",
        "maxvit_rmlp_pico_rw_256",
    ),
    *("coat_lite_tiny", "xcit_nano_12_p16_224", "fastvit_t8", "repvit_m0_9", "mobilevit_xxs", "edgenext_xx_small"),
    *("pit_ti_224", "pvt_v2_b0", "poolformer_s12", "gcvit_xxtiny", "resmlp_12_224", "lambda_resnet26t"),
]


@pytest.mark.parametrize("family", FAMILIES)
def test_timms_families_after_they_have_been_evaluated(family):
    def make():
        return timm.create_model(family, num_classes=3)

    model = make().eval()
    images, states = torch.randn(1, *model.default_cfg["input_size"]), members_of(model, scale=0.005)
    with torch.no_grad():
        own = model(images)
        ensemble = SnapshotEnsembleModule(model, states)
        each = torch.stack(one_by_one(make, states, lambda member: member(images)))
        assert_same(ensemble.member_outputs(images), each)
        assert_near(ensemble(images) / each.abs().max(), each.mean(0) / each.abs().max(), 1e-5)
        assert_same(model(images), own)


def detector():
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.Tanh())
    backbone.out_channels = 8
    detection = torchvision.models.detection
    anchors = detection.anchor_utils.AnchorGenerator([[8, 16]], [[1.0]])
    return detection.RetinaNet(backbone, 1, 32, 32, anchor_generator=anchors, score_thresh=0.0, detections_per_img=20)


def recipe():
    """The function that the docs give for fusing detections."""
    page, names = (ROOT / "docs/ensembles.md").read_text(), {}
    exec(re.search(r"```python\n(def fuse.*?)```", page, re.DOTALL)[1], names)
    return names["fuse"]


def test_a_detector_is_refused_until_its_detections_are_fused():
    images, states = list(torch.rand(2, 3, 32, 32)), varied(seeded(detector))
    each = one_by_one(detector, states, lambda model: model(images))
    assert_same(SnapshotEnsembleModule(detector(), states, last=1)(images), each[-1])
    with pytest.raises(ValueError, match="holds detections"):
        SnapshotEnsembleModule(detector(), states)(images)
    for image, found in enumerate(SnapshotEnsembleModule(detector(), states, average=recipe())(images)):
        boxes, scores, labels = (
            torch.cat([member[image][key] for member in each]) for key in ("boxes", "scores", "labels")
        )
        kept = []
        for index in scores.argsort(descending=True).tolist():
            rivals = [other for other in kept if labels[other] == labels[index]]
            if not (torchvision.ops.box_iou(boxes[[index]], boxes[rivals]) > 0.5).any():
                kept.append(index)
        assert 1 < len(kept) < len(boxes)
        assert_same([found["boxes"], found["labels"]], [boxes[kept], labels[kept]])
    same = SnapshotEnsembleModule(detector(), states[-1:] * 3, average=recipe())(images)
    assert_near([each["scores"] for each in same], [found["scores"] for found in each[-1]])


def forecaster():
    config = transformers.PatchTSTConfig(
        context_length=16, prediction_length=4, patch_length=4, d_model=8, ffn_dim=8, num_hidden_layers=1, loss="nll"
    )
    net = transformers.PatchTSTForPrediction(config)

    class Forecaster(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, past):
            output = self.net(past)
            return self.net.distribution_output.distribution(output.prediction_outputs, output.loc, output.scale)

    def loss(net, series):
        return -net(series[:, :16]).log_prob(series[:, 16:]).mean()

    return Task(Forecaster(), loss, lambda: torch.randn(2, 20, 1))


def test_a_forecasters_likelihood_is_that_of_the_mixture():
    states = members_of(model := seeded(forecaster))
    series, members = torch.cat(model.batches), one_by_one(forecaster, states, lambda member: member.net)
    densities = [each(series[:, :16]).log_prob(series[:, 16:]).exp() for each in members]
    for count in (1, 3):
        found = validated(SnapshotEnsembleModule(model, states, target="net", last=count))["val_loss"]
        assert found == pytest.approx(-mean_of(densities[-count:]).log().mean().item(), rel=1e-5)


def with_adapters(make, **options):
    return lambda: peft.get_peft_model(seeded(make), peft.LoraConfig(r=4, init_lora_weights=False, **options))


IDS = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
GENERATORS = {
    "mamba": lambda: transformers.MambaForCausalLM(transformers.MambaConfig(**SIZES | IDS)),
    "rwkv": lambda: transformers.RwkvForCausalLM(transformers.RwkvConfig(**SIZES | IDS)),
    "mixtral": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SIZES | IDS, intermediate_size=8, num_key_value_heads=1)
    ),
    "bart": lambda: transformers.BartForConditionalGeneration(
        transformers.BartConfig(
            **IDS, d_model=16, encoder_layers=1, decoder_layers=1, decoder_start_token_id=0, forced_eos_token_id=None
        )
    ),
    "lora on gpt2": with_adapters(gpt2, task_type="CAUSAL_LM", fan_in_fan_out=True),
    "lora on t5": with_adapters(t5, task_type="SEQ_2_SEQ_LM"),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_generation(name):
    hand = ByHand(GENERATORS[name])
    ensemble = SnapshotEnsembleModule(hand.model, hand.states)
    if name == "rwkv":  # transformers' own state for it is wrong in a batch, and cannot be reordered.
        assert_same(ensemble.generate(PROMPTS[:1], max_new_tokens=STEPS), hand.tokens()[:1])
        return
    assert_same(ensemble.generate(input_ids=PROMPTS, **OPTIONS), hand.tokens())
    beams = ensemble.generate(input_ids=PROMPTS, **OPTIONS, num_beams=2)
    assert_same(beams, torch.stack([hand.best_beam(prompt, 2) for prompt in PROMPTS]))


def test_adapters_can_be_switched_off_for_all_members_and_merged_in_one():
    make, ids = with_adapters(gpt2, fan_in_fan_out=True), tokens() % 20
    model = make()
    ensemble = SnapshotEnsembleModule(model, states := members_of(model))
    truth = mean_of(one_by_one(make, states, lambda member: member(ids).logits))
    with ensemble.applied():
        with model.disable_adapter():
            assert_near(model(ids).logits, seeded(gpt2).eval()(ids).logits, 1e-5)
        assert_near(model(ids).logits, truth, 1e-5)
    merged = copy.deepcopy(ensemble.members[0]).merge_and_unload()
    ensemble.members[1].merge_adapter()
    assert_near([merged(ids).logits, ensemble(ids).logits], [loaded(make(), states[0])(ids).logits, truth], 1e-5)


def test_the_language_model_example():
    vocabulary = {letter: index for index, letter in enumerate(["<|endoftext|>", *"abcdefghijklmnopqrstuvwxyzĠ"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("tiny")
    config = transformers.GPT2Config(**SIZES | {"vocab_size": 28}, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    output = run_example("language_adapters", "--model=tiny", "--steps=30", "--held-out=16")
    nll = {name: float(value) for name, value in re.findall(r"(\w+(?: \d)?) +held-out NLL ([\d.]+)", output)}
    assert nll["snapshot 3"] < nll["ensemble"] < nll["snapshot 1"] < nll["pretrained"]
    assert "class definition" in output


@pytest.mark.parametrize(
    "name",
    ["resnet10t", "mobilenetv3_small_050", "test_nfnet", "test_convnext", "test_vit", "swin_tiny_patch4_window7_224"],
)
def test_timms_families_vectorized(name):
    def make():
        return timm.create_model(name, num_classes=3)

    images, states = torch.randn(2, *(model := make()).default_cfg["input_size"]), members_of(model, scale=0.005)
    each = torch.stack(one_by_one(make, states, lambda member: member(images)))
    found = SnapshotEnsembleModule(model, states, vectorize=True).member_outputs(images)
    assert_near(found / each.abs().max(), each / each.abs().max(), 1e-4)


@pytest.mark.parametrize("name", GENERATORS)
def test_vectorized_generation_is_right_or_refused(name):
    hand = ByHand(GENERATORS[name])
    generate = SnapshotEnsembleModule(hand.model, hand.states, vectorize=True).generate
    if name in ("mamba", "rwkv"):
        with pytest.raises(RuntimeError, match="`vectorize=False`"):
            generate(input_ids=PROMPTS, **OPTIONS)
    else:
        assert_same(generate(input_ids=PROMPTS, **OPTIONS), hand.tokens())
