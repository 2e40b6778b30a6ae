"""What the notebooks share: the examples' data and model, and a Trainer that prints nothing."""

import logging
import sys
import tempfile
import warnings
from pathlib import Path

import lightning as L
from lightning.pytorch.utilities.warnings import PossibleUserWarning

sys.path.append(str(Path(__file__).resolve().parents[1]))

from examples.classifier import Classifier
from examples.mnist_1d import conv_net, datasets

__all__ = ["Classifier", "conv_net", "datasets", "quiet_trainer"]

logging.disable(logging.INFO)
warnings.simplefilter("ignore", PossibleUserWarning)
warnings.filterwarnings("ignore", ".*LeafSpec")
_OUTPUT = tempfile.TemporaryDirectory()


def quiet_trainer(*callbacks, **options):
    return L.Trainer(
        accelerator="cpu",
        callbacks=list(callbacks),
        default_root_dir=_OUTPUT.name,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
