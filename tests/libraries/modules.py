"""Other people's models, as small as they come, in the LightningModules that their users write.

Each has fixed data, so that a resumed run sees the batches of one that never stopped.
"""

import chemprop
import diffusers
import lightning as L
import loralib
import peft
import schedulefree
import timm
import torch
import transformers
from lightly.loss import DINOLoss, NTXentLoss
from lightly.models.modules import DINOProjectionHead, MoCoProjectionHead
from lightly.models.utils import deactivate_requires_grad, update_momentum
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader
from vector_quantize_pytorch import VectorQuantize

from tests.support import layers


class Task(L.LightningModule):
    """A model, the loss on a batch, and four batches made by `sample`."""

    def __init__(self, net, loss, sample):
        super().__init__()
        self.net, self.loss = net.train(), loss
        self.batches = [sample() for _ in range(4)]

    def training_step(self, batch):
        return self.loss(self.net, batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(self.net, batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam([parameter for parameter in self.parameters() if parameter.requires_grad], 0.01)

    def train_dataloader(self):
        return DataLoader(self.batches, batch_size=None)

    val_dataloader = train_dataloader


def tokens():
    return torch.randint(3, 30, (2, 6))


def images(size=32):
    return torch.randn(4, 3, size, size), torch.randint(3, (4,))


def vectors():
    return torch.randn(8, 4), torch.randint(3, (8,))


def next_token(net, ids):
    return net(input_ids=ids, labels=ids).loss


def classification(net, batch):
    return cross_entropy(net(batch[0]), batch[1])


# transformers

SIZES = frozendict(vocab_size=30, hidden_size=16, num_hidden_layers=2, num_attention_heads=2)


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=1))


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=16))


def t5():
    config = transformers.T5Config(vocab_size=30, d_model=16, d_kv=8, d_ff=16, num_layers=1, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def checkpointed_llama():
    net = llama()
    net.gradient_checkpointing_enable()
    return net


def wav2vec2():
    convolutions = {"conv_dim": (8,), "conv_stride": (4,), "conv_kernel": (8,), "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(**SIZES, **convolutions, intermediate_size=16, mask_time_prob=0)
    net = transformers.Wav2Vec2ForCTC(config)
    return Task(net, lambda net, b: net(b[0], labels=b[1]).loss, lambda: (torch.randn(2, 200), tokens()))


# Adapters and optimizers that move the weights for evaluation


def adapted(**options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(llama(), config)


class MergesForValidation(Task):
    def on_validation_start(self):
        self.net.merge_adapter()

    def on_validation_end(self):
        self.net.unmerge_adapter()


class CallsTrain(Task):
    """Without an average, Lightning would leave loralib's layers merged after a validation."""

    def on_validation_model_train(self):
        self.train()


def lora_layers():
    net = nn.Sequential(loralib.Linear(4, 6, r=2), nn.Tanh(), loralib.Linear(6, 3, r=2))
    return CallsTrain(net, classification, vectors)


class ScheduleFree(Task):
    def configure_optimizers(self):
        return schedulefree.AdamWScheduleFree(self.parameters(), 0.05)

    def on_train_batch_start(self, *_):
        self.trainer.optimizers[0].train()

    def on_validation_model_eval(self):
        self.eval()
        for optimizer in self.trainer.optimizers:
            optimizer.eval()

    def on_validation_model_train(self):
        self.train()
        for optimizer in self.trainer.optimizers:
            optimizer.train()


# timm


def from_timm(name, size=32, **options):
    return CallsTrain(timm.create_model(name, num_classes=3, **options), classification, lambda: images(size))


def levit():
    """It caches its attention biases in evaluation mode."""
    return from_timm("levit_128s", 64, img_size=64, embed_dim=(32, 32), num_heads=(2, 2), depth=(1, 1), key_dim=8)


# lightly


def moco():
    """A momentum encoder that is frozen but changes, and a queue of keys."""
    encoders = [nn.Sequential(nn.Linear(4, 6), MoCoProjectionHead(6, 8, 4, batch_norm=True)) for _ in range(2)]
    net = nn.ModuleList([*encoders, NTXentLoss(memory_bank_size=(24, 4))])
    deactivate_requires_grad(net[1])

    def loss(net, batch):
        if not net.training:
            return mse_loss(net[0](batch[0]), net[1](batch[0]))
        update_momentum(net[0], net[1], 0.9)
        return net[2](net[0](batch[0]), net[1](batch[0] + 0.1))

    return Task(net, loss, vectors)


def dino():
    """A weight norm with a frozen gain, and a centre that the loss keeps."""
    head = DINOProjectionHead(4, 8, 4, 6, norm_last_layer=True)
    net = nn.ModuleList([head, DINOLoss(6, warmup_teacher_temp_epochs=0)])

    def loss(net, batch):
        views = [net[0](batch[0]), net[0](batch[0] + 0.1)]
        return net[1]([view.detach() for view in views], views, epoch=0) if net.training else views[0].square().mean()

    return Task(net, loss, vectors)


# diffusers


def unet():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=2, time_embedding_type="fourier", **blocks)


def diffusion():
    return Task(unet(), lambda net, batch: mse_loss(net(batch[0], batch[1] + 1).sample, batch[0]), lambda: images(8))


def quantized():
    """Its codebook is a buffer, which each training step moves."""

    def loss(net, batch):
        codes, _, commitment = net[1](net[0](batch[0][None]))
        return mse_loss(codes[0], batch[0]) + commitment.sum()

    return Task(nn.ModuleList([nn.Linear(4, 4), VectorQuantize(4, 5)]), loss, vectors)


# chemprop


def molecules():
    """chemprop's own LightningModule. Its loaders are given the way that a DataModule would give them."""
    smiles = ["CCO", "CCN", "c1ccccc1", "CC(=O)O", "CCCC", "C1CC1", "CC#N", "OCCO"]
    points = [chemprop.data.MoleculeDatapoint.from_smi(each, torch.randn(1).numpy()) for each in smiles]
    train, validation = (chemprop.data.MoleculeDataset(points) for _ in range(2))
    validation.normalize_targets(scaler := train.normalize_targets())
    unscale = chemprop.nn.UnscaleTransform.from_standard_scaler(scaler)
    head = chemprop.nn.RegressionFFN(input_dim=8, hidden_dim=8, output_transform=unscale)
    passing = chemprop.nn.BondMessagePassing(d_h=8)
    model = chemprop.models.MPNN(passing, chemprop.nn.MeanAggregation(), head, True, init_lr=0.01, max_lr=0.05)
    model.train_dataloader = lambda: chemprop.data.build_dataloader(train, 2, shuffle=False)
    model.val_dataloader = lambda: chemprop.data.build_dataloader(validation, 2, shuffle=False)
    return model


MODULES = frozendict(
    {
        **{
            make.__name__: lambda make=make: Task(make(), next_token, tokens) for make in (gpt2, t5, checkpointed_llama)
        },
        **{make.__name__: make for make in (wav2vec2, lora_layers, levit, moco, dino, diffusion, quantized, molecules)},
        "lora": lambda: MergesForValidation(adapted(modules_to_save=["lm_head"]), next_token, tokens),
        "dora": lambda: MergesForValidation(adapted(use_dora=True), next_token, tokens),
        "schedule_free": lambda: ScheduleFree(layers(), classification, vectors),
        **{name: lambda name=name: from_timm(name) for name in ("test_efficientnet", "test_nfnet", "test_convnext")},
    }
)


def build(name):
    """The same module and data each time."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return MODULES[name]()
