"""Fine-tune adapters on a pretrained language model in cycles, then generate from the ensemble of its snapshots.

    pip install peft
    python -m examples.language_adapters

The text is Python's language reference, which comes with Python, and the model is downloaded from Hugging Face. The
snapshots hold only the adapters, and the ensemble holds the frozen base once.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import peft
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from lightning_snapshot import SnapshotEnsembleCallback, SnapshotEnsembleModule


class LanguageModel(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        base = transformers.AutoModelForCausalLM.from_pretrained(name)
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
        self.net = peft.get_peft_model(base, adapters).train()

    def forward(self, tokens):
        return self.net(tokens, use_cache=False).logits

    def nll(self, tokens):
        return cross_entropy(self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, batch):
        return self.nll(batch)

    def test_step(self, batch):
        self.log("nll", self.nll(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad], 2e-3)


def passages(tokenizer, length: int = 64) -> torch.Tensor:
    """The text in rows of tokens. Some topics repeat others, so each paragraph is taken once."""
    paragraphs = dict.fromkeys(" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    tokens = torch.tensor(tokenizer("\n".join(paragraphs), verbose=False).input_ids)
    return tokens.unfold(0, length + 1, length).clone()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--held-out", type=int, default=128, help="how many passages, from the end, to score")
    parser.add_argument("--output", type=Path, default="outputs", help="the folder for snapshots and the ensemble")
    options = parser.parse_args()

    L.seed_everything(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    train, held_out = passages(tokenizer).tensor_split([-options.held_out])
    model, cycles = LanguageModel(options.model), SnapshotEnsembleCallback(3, save_frozen=False)
    trainer = L.Trainer(
        max_steps=options.steps,
        devices=1,
        callbacks=[cycles],
        default_root_dir=options.output,
        logger=False,
        enable_checkpointing=False,
    )

    def report(name, module):
        (score,) = trainer.test(module, DataLoader(held_out, batch_size=8), verbose=False)
        print(f"{name:14} held-out NLL {score['nll']:.3f}")

    report("pretrained", model)
    trainer.fit(model, DataLoader(train, batch_size=8, shuffle=True))
    ensemble = SnapshotEnsembleModule(model, cycles.snapshots, average="softmax", class_dim=-1)
    for cycle, member in enumerate(ensemble.members, 1):
        report(f"snapshot {cycle}", member)
    report("ensemble", ensemble)

    one, together = (sum(parameter.numel() for parameter in each.parameters()) for each in (model, ensemble))
    print(f"The three members hold {together / one:.2f} times the weights of one model.")
    prompt = tokenizer("A class definition", return_tensors="pt")
    tokens = ensemble.generate(**prompt, max_new_tokens=40, num_beams=3, no_repeat_ngram_size=3)
    print(tokenizer.decode(tokens[0]))
    ensemble.save(options.output / "language_ensemble.pt")


if __name__ == "__main__":
    main()
