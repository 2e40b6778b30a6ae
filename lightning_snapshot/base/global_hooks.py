"""Removing a hook on all of torch's modules or optimizers when the object that needs it is gone."""

import weakref

from torch.utils.hooks import RemovableHandle

from lightning_snapshot.base.undo import Undo

_orphans: list[RemovableHandle] = []


def remove_with(owner: object, hook: RemovableHandle) -> Undo:
    """Have `hook` removed some time after `owner` is gone, and return a function that removes it now.

    The garbage collector may run while torch is looping over its hooks, and removing one then would end the user's
    run. So it only notes the hook, which must do nothing from then on, and the next call of this function removes it.
    """
    while _orphans:
        _orphans.pop().remove()
    weakref.finalize(owner, _orphans.append, hook)
    return hook.remove
