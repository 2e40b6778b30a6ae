"""Temporary changes that return a function to take them back, since many must span two hooks."""

import gc
from collections.abc import Callable

type Undo = Callable[[], object]


def nothing_to_undo() -> None:
    """The `Undo` of doing nothing."""


def pause_garbage_collection() -> Undo:
    """Stop the collector, which would go through all objects again and again while millions are being made."""
    undo = gc.enable if gc.isenabled() else nothing_to_undo
    gc.disable()
    return undo


class until_undone:  # Named and used as a function, like `contextlib.closing`.
    """A block at whose end `undo` is called."""

    def __init__(self, undo: Undo) -> None:
        self._undo = undo

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._undo()
