"""The three tasks: their data, models, optimizers and budgets."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
lazy import transformers

from examples import fashion_mnist, mnist_1d

BERT = "google/bert_uncased_L-2_H-128_A-2"


@dataclass(frozen=True)
class Task:
    """`load` gives the inputs and labels for training, for tuning and for the test. Tuning begins at `start`."""

    load: Callable[[object], list[tuple[Tensor, Tensor]]]
    net: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    rates: tuple[float, ...]
    start: float
    batch_size: int
    steps: int


def sgd(parameters, lr):
    return torch.optim.SGD(parameters, lr, momentum=0.9, weight_decay=5e-4)


def adamw(parameters, lr):
    return torch.optim.AdamW(parameters, lr, weight_decay=0.01, fused=True)


def images(options):
    x, y = fashion_mnist.load("train", options.data_dir)
    return [(x[:10_000], y[:10_000]), (x[50_000:], y[50_000:]), fashion_mnist.load("t10k", options.data_dir)]


def cnn():
    return fashion_mnist.small_cnn().to(memory_format=torch.channels_last)


def signals(options):
    return [each.tensors for each in mnist_1d.datasets(4000, 10_000, 10_000)]


class Recurrent(nn.Module):
    """A GRU that reads the signal in overlapping windows, and pools its states."""

    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(6, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.gru(x[:, 0].unfold(1, 6, 2))[0].amax(1))


def definitions(options):
    """WordNet 3.0's definitions of nouns, each labelled by its lexicographers with one of 26 kinds, such as food."""
    file = Path(options.wordnet_dir, "data.noun")
    if not file.exists():
        raise SystemExit(f"{file} is missing. Install Debian's wordnet-base, or give WordNet 3.0 as --wordnet-dir.")
    entries = [line.split(" | ", 1) for line in file.read_text().splitlines() if not line.startswith(" ")]
    kinds = {gloss.split(";")[0].strip(): int(fields.split()[1]) - 3 for fields, gloss in entries}
    tokenizer = transformers.BertTokenizer.from_pretrained(BERT)
    tokens = tokenizer(list(kinds), max_length=16, padding=True, truncation=True, return_tensors="pt").input_ids
    order = torch.randperm(len(kinds), generator=torch.Generator().manual_seed(0))
    labels = torch.tensor(list(kinds.values()))
    return [(tokens[part], labels[part]) for part in order[:20_000].split([5000, 5000, 10_000])]


class TinyBert(nn.Module):
    """Pretrained BERT-Tiny with a new head. All but its table of words is trained."""

    def __init__(self):
        super().__init__()
        transformers.logging.disable_progress_bar()
        self.bert = transformers.BertForSequenceClassification.from_pretrained(BERT, num_labels=26).train()
        self.bert.get_input_embeddings().requires_grad_(False)

    def forward(self, tokens):
        return self.bert(tokens, attention_mask=tokens != 0).logits


class Shuffled:
    """Batches of tensors in a new order for each epoch. A DataLoader would take as long as these small models."""

    def __init__(self, tensors, batch_size):
        self.tensors, self.batch_size = tensors, batch_size

    def __len__(self):
        return math.ceil(len(self.tensors[0]) / self.batch_size)

    def __iter__(self):
        for rows in torch.randperm(len(self.tensors[0])).split(self.batch_size):
            yield [tensor[rows] for tensor in self.tensors]


TASKS = {
    "images": Task(images, cnn, sgd, (0.006, 0.02, 0.06, 0.2, 0.6, 2), 0.06, 128, 2370),
    "signals": Task(signals, Recurrent, adamw, (0.001, 0.003, 0.01, 0.03, 0.1, 0.3), 0.03, 100, 2400),
    "text": Task(definitions, TinyBert, adamw, (0.00003, 0.0001, 0.0003, 0.001, 0.003, 0.01), 0.001, 32, 1260),
}
