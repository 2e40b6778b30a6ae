"""One pass over the data, which keeps no prediction."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from lightning_snapshot.analysis.batches import Unpack, batches, length_of
from lightning_snapshot.analysis.feed import feeding
from lightning_snapshot.analysis.language import Language
from lightning_snapshot.analysis.tasks import Elements, to_elements
from lightning_snapshot.base import arguments
from lightning_snapshot.ensemble.module import SnapshotEnsembleModule
from lightning_snapshot.ensemble.uncertainty import Task

MAX_BYTES = 2 << 30


@dataclass(frozen=True)
class DataPass:
    """The data and how to read it. The fields are `compare`'s arguments, and `title` turns on a progress bar."""

    dataloader: Iterable[Any]
    task: Task
    unpack: Unpack | None
    ignore_index: int | None
    max_bytes: int
    datamodule: Any = None
    trainer: Any = None
    title: str | None = None

    def run(
        self,
        ensemble: SnapshotEnsembleModule,
        predict: Callable[..., Any],
        take: Callable[[Elements], object],
        bytes_per_sample: int = 0,
    ) -> None:
        """Run the ensemble on each batch, and pass the batch's elements to `take`.

        Args:
            ensemble: The ensemble.
            predict: Gives its stacked outputs.
            take: Gets the elements of each batch that has a label.
            bytes_per_sample: How much `take` keeps of each sample.
        """
        samples, limit = 0, arguments.count("max_bytes", self.max_bytes)
        language = Language(ensemble.ensemble.model, is_unpacked=self.unpack is not None)
        with torch.no_grad(), feeding(ensemble, ensemble.device, datamodule=self.datamodule, like=self.trainer) as feed:
            for done, batch in enumerate(batches(self.dataloader, self.unpack, feed, self.title)):
                inputs, labels = language.aligned(*batch)
                with feed.precision():
                    stacked = predict(*inputs.args, **inputs.kwargs)
                elements = to_elements(
                    stacked, labels, self.task, ensemble.ensemble.merger.class_dim, self.ignore_index
                )
                samples += elements.samples
                expected = max(samples, samples * ((length_of(self.dataloader) or 1) - 1) // (done + 1))
                _refuse_excess(elements.values.nbytes + expected * bytes_per_sample, limit)
                if elements.samples:
                    take(elements)
                del stacked, elements  # The next batch needs their memory.
        if samples < 2:
            raise ValueError(
                f"At least two labelled samples are needed, and the data has {samples}. Check `ignore_index`."
            )


def _refuse_excess(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"One batch's predictions and the samples' scores would take at least {size / 2**20:,.0f} MiB, and "
            f"`max_bytes` allows {limit / 2**20:,.0f}. Use smaller batches, fewer samples or snapshots, or raise it."
        )
