"""The models that are timed, with random weights."""

import copy

import torchvision
import transformers
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.stride, self.extra = outputs // inputs, outputs - inputs
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, self.stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, x):
        shortcut = nn.functional.pad(x[..., ::2, ::2], (0, 0, 0, 0, 0, self.extra)) if self.extra else x
        return (self.body(x) + shortcut).relu()


def cifar_resnet(depth):
    widths = [16] + [width for width in (16, 32, 64) for _ in range((depth - 2) // 6)]
    stem = [nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:], strict=False), *head)


def resnet50():
    return torchvision.models.resnet50()


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def small_gpt2(layers, width, vocabulary):
    sizes = {"n_layer": layers, "n_embd": width, "n_head": width // 64, "vocab_size": vocabulary}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None))


def gpt2_with_adapters():
    model = gpt2().requires_grad_(False)
    for block in model.transformer.h:
        block.adapter = nn.Sequential(nn.Linear(768, 8, bias=False), nn.Linear(8, 2304, bias=False))
    return model


class Adapted(nn.Module):
    """A frozen layer with a low-rank update."""

    def __init__(self, base, inputs, outputs):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def adapted_gpt2s(count):
    """Models that share one frozen base, each with adapters of its own on the attention's inputs."""
    base = small_gpt2(6, 768, 50257).requires_grad_(False)
    nets = [copy.deepcopy(base, {id(each): each for each in base.parameters()}) for _ in range(count)]
    for block in (block for net in nets for block in net.transformer.h):
        block.attn.c_attn = Adapted(block.attn.c_attn, 768, 2304)
    return nets


def mlp():
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


def transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 4)
    return nn.Sequential(encoder, nn.Flatten(), nn.Linear(32 * 128, 10))
