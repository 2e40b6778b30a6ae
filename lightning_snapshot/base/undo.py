"""Undoing temporary changes. Many begin in one hook and end in another, where a `with` block cannot serve."""

import gc
from collections.abc import Callable

type Undo = Callable[[], object]


def nothing_to_undo() -> None:
    """The `Undo` of doing nothing."""


def pause_garbage_collection() -> Undo:
    """Stop the garbage collector, which slows down making many objects. Returns a function that restarts it."""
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
