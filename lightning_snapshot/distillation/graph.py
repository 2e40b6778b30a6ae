"""What autograd's graph tells about the module's own training step."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

type Edge = tuple[Any, int]  # A node, and which of its operation's results is meant.


def edge_of(tensor: Tensor) -> Edge:
    """Where the gradient of `tensor` goes. It stays the same if the tensor is later changed in place."""
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def upstream(tensors: Iterable[Tensor], ends: Collection[Edge]) -> Iterator[Edge]:
    """The edges of the graph that lead to `tensors`. The search stops at `ends`."""
    stack = [edge_of(tensor) for tensor in tensors if tensor.requires_grad]
    seen = set(stack)
    while stack:
        yield (edge := stack.pop())
        if edge not in ends:
            new = [each for each in edge[0].next_functions if each[0] is not None and each not in seen]
            seen.update(new)
            stack += new


def depends_on_a_parameter(tensors: Iterable[Tensor], ends: Collection[Edge]) -> bool:
    """Whether a trained parameter went into `tensors` other than through `ends`."""
    return any(isinstance(getattr(node, "variable", None), torch.nn.Parameter) for node, _ in upstream(tensors, ends))


class _Ignored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> Tensor:
        return torch.zeros_like(loss)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        return None


def ignored(loss: Tensor) -> Tensor:
    """A zero that keeps `loss` in the graph but gives it no gradient. DDP waits for every weight in the graph."""
    zero: Tensor = _Ignored.apply(loss)
    return zero
