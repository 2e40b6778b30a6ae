"""The candidates of a comparison, one for each row."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from lightning_snapshot.analysis.soup import soup
from lightning_snapshot.base import private
from lightning_snapshot.base.modes import set_modes
from lightning_snapshot.base.names import renamed_like
from lightning_snapshot.ensemble.module import SnapshotEnsembleModule
from lightning_snapshot.storage.snapshot import copied_state
from lightning_snapshot.storage.sources import Source, load

GREEDY = "greedy"


class Candidates:
    """Each snapshot, the last m for each m, and single models such as the soup.

    Args:
        model: The user's model.
        snapshots: The snapshots.
        options: The arguments of each `SnapshotEnsembleModule`.
        ensembles: Whether to have rows of more than one member.

    Attributes:
        sources: The snapshots, and then the other single models.
        members: For each row, the positions in `sources` of its members.
        baseline: The name of the last snapshot.
    """

    def __init__(
        self, model: nn.Module, snapshots: list[Source], options: Mapping[str, Any], *, ensembles: bool
    ) -> None:
        self.model = private.uncompiled_module(model)
        self.sources, self.options, self.n_snapshots = list(snapshots), dict(options), len(snapshots)
        n, self.baseline = len(snapshots), f"snapshot {len(snapshots)}"
        self.members = {f"snapshot {index + 1}": [index] for index in range(n)}
        self.members |= {f"last {m}": list(range(n - m, n)) for m in range(2, n + 1) if ensembles}

    def add(self, name: str, source: Source) -> None:
        """Add a row that is one model."""
        self.members[name] = [len(self.sources)]
        self.sources.append(source)

    def add_soup(self, recalibrate: Callable[[nn.Module], object] | None) -> None:
        """Add the soup, with the statistics that `recalibrate` gives a model that holds it."""
        snapshots = self.sources[: self.n_snapshots]
        # What the newest snapshot leaves to the model, such as a frozen base, the soup leaves too.
        mixed = load(snapshots[-1], len(snapshots) - 1)._replace(label="the soup", state=soup(snapshots))
        self.add("soup", mixed)
        if recalibrate:
            recalibrate(member := self.as_a_model("soup"))
            state, buffers = member.state_dict(), dict(member.named_buffers(remove_duplicate=False))
            fresh = {key: value.detach().cpu() for key, value in state.items() if key in buffers}
            self.sources[-1] = mixed._replace(state=renamed_like(mixed.state, state) | fresh)

    def build(self, name: str, model: nn.Module | None = None) -> SnapshotEnsembleModule:
        """The ensemble of a row."""
        sources = [self.sources[index] for index in self.members[name]]
        return SnapshotEnsembleModule(self.model if model is None else model, sources, **self.options)

    def as_a_model(self, name: str) -> nn.Module:
        """A copy of the model, in the model's modes, with the weights of a row that has one member."""
        (member,) = self.build(name).members
        for own, original in zip(member.parameters(), self.model.parameters(), strict=True):
            own.requires_grad_(original.requires_grad)
        return self.in_the_models_modes(member)

    def in_the_models_modes(self, replica: nn.Module) -> nn.Module:
        """Set each module of `replica` to the mode of the model's, and return `replica`."""
        set_modes(
            {own: original.training for own, original in zip(replica.modules(), self.model.modules(), strict=True)}
        )
        return replica

    def state_dict(self, name: str) -> dict[str, Any]:
        """The complete weights of a row that has one member."""
        state = self.model.state_dict()
        state.update(*self.build(name).ensemble.member_states())
        return copied_state(state)
