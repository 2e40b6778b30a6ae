"""Making several changes at once, so that a signal handler sees all of them or none.

A cluster asks for a checkpoint with a signal. Python runs the handler between any two bytecodes, but never inside a
function that is written in C. So a change is planned as a list of such functions, which one C loop then calls.
"""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, compress
from operator import call
from typing import Any

import torch

type Calls = list[Callable[[], object]]


def assignment(owner: object, **attributes: Any) -> Callable[[], object]:
    """A call that sets attributes, and runs no bytecode."""
    return partial(vars(owner).update, attributes)


def new_token() -> Iterable[bool]:
    """A token with which `atomically` runs only once. Later calls with the same token do nothing."""
    return iter([True])


def atomically(calls: Calls, token: Iterable[bool] = (True,)) -> None:
    """Make all the calls, or none of them if a signal handler has used `token` since they were planned.

    They run in inference mode, the only one in which tensors of any origin can be written.

    >>> done, token = [], new_token()
    >>> atomically([partial(done.append, 1)], token), atomically([partial(done.append, 2)], token), done
    (None, None, [1])
    """
    with torch.inference_mode():
        deque(map(call, chain.from_iterable(compress([calls], token))), maxlen=0)
