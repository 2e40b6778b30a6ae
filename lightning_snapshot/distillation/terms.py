"""Pairing the parts of the student's output with the ensemble's, each with the divergence for its average."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, Normal, OneHotCategorical

from lightning_snapshot.base.structure import Path, leaves
from lightning_snapshot.base.tensors import is_float_or_complex, sum_dtype
from lightning_snapshot.distillation import divergence
from lightning_snapshot.distillation.graph import Edge, edge_of
from lightning_snapshot.ensemble.averaging import class_dimension
from lightning_snapshot.ensemble.carried import as_mean
from lightning_snapshot.ensemble.merging import Merger
from lightning_snapshot.ensemble.outputs import find_prediction, gaussian_pair, is_named, where


class Term(NamedTuple):
    """The divergence for one part of one call's output.

    Attributes:
        edges: Where the student's tensors are in autograd's graph.
        is_wanted: Whether it is the prediction or `average` names it. Other parts may be state or features.
        over_classes: Whether `values` sums over classes.
        values: Computes the divergence at each position.
    """

    edges: list[Edge]
    is_wanted: bool
    over_classes: bool
    values: Callable[[], Tensor]


def terms_of(student: Any, teacher: Any, merger: Merger, temperature: float) -> Iterator[Term]:
    """The terms for one call. They hold copies, since the step may go on to change the student's output in place."""
    rules, theirs, ours = merger.rules_for(teacher), _parts(teacher), _parts(student)
    first = _prediction(teacher, theirs)
    if first not in ours and first is not None and (own := _prediction(student, ours)) is not None:
        ours = {first: ours[own]}  # Another class of model may wrap its prediction in another way.
    gaussians = [path for path, rule in rules.items() if rule == "gaussian" and path not in theirs]
    for root in gaussians:
        inside = {path: each for path, each in theirs.items() if path[: len(root)] == root}
        pair = gaussian_pair(inside, checks_values=False)
        if not ours.keys() >= set(pair):
            raise ValueError(
                f"The ensemble gives a mean and a variance at {where(root)}, and the student does not. "
                "Use a student with the same outputs."
            )
        yield from _term(_gaussian, [theirs.pop(path) for path in pair], [ours[path] for path in pair], root)
    for path in (path for path in theirs if path in ours):
        root = max((each for each in rules if path[: len(each)] == each), key=len, default=())
        rule = rules.get(root, "mean")
        if isinstance(ours[path], Distribution):
            yield from _distribution_term(theirs[path], ours[path], path, temperature)
        elif rule == "softmax":
            kl = partial(_softmax, merger.class_dim, temperature)
            yield from _term(kl, [theirs[path]], [ours[path]], path, is_wanted=bool(root) or path == first)
        else:
            kl = partial(divergence.sigmoid_kl, temperature=temperature)
            measure = kl if rule == "sigmoid" else divergence.squared_error
            yield from _term(measure, [theirs[path]], [ours[path]], path, is_wanted=bool(root) or path == first)


def _parts(output: Any) -> dict[Path, Any]:
    return {
        path: leaf
        for path, leaf in leaves(output)
        if isinstance(leaf, Distribution) or (is_float_or_complex(leaf) and leaf.ndim and not is_named(path, "loss"))
    }


def _prediction(output: Any, parts: Mapping[Path, Any]) -> Path | None:
    path = find_prediction(output)
    return path if path in parts else next(iter(parts), None)


def _term(
    measure: Callable[..., Tensor], teacher: list[Tensor], student: list[Tensor], path: Path, *, is_wanted: bool = True
) -> Iterator[Term]:
    """Yield one term, or none if the student's tensors have no gradient."""
    if edges := [edge_of(tensor) for tensor in student if tensor.requires_grad]:
        copies = [tensor.to(sum_dtype(tensor.dtype), copy=True) for tensor in student]
        over_classes = getattr(measure, "func", None) is _softmax
        yield Term(edges, is_wanted, over_classes, partial(_measured, measure, teacher, copies, path))


def _measured(measure: Callable[..., Tensor], teacher: list[Tensor], student: list[Tensor], path: Path) -> Tensor:
    teacher = [as_mean(theirs).to(ours) for theirs, ours in zip(teacher, student, strict=True)]
    if teacher[0].shape != student[0].shape:
        raise ValueError(
            f"The ensemble's {where(path)} has the shape {tuple(teacher[0].shape)}, and the student's "
            f"{tuple(student[0].shape)}. Use a student with the same outputs, or drop this one with None in `average`."
        )
    return measure(*teacher, *student)


def _distribution_term(teacher: Any, student: Any, path: Path, temperature: float) -> Iterator[Term]:
    while isinstance(student, Independent):
        student = student.base_dist
    if isinstance(student, Normal):
        return _term(_gaussian, [teacher.mean, teacher.variance], [student.mean, student.variance], path)
    if isinstance(student, Categorical | OneHotCategorical | Bernoulli) and type(teacher) is type(student):
        sigmoid = partial(divergence.sigmoid_kl, temperature=temperature)
        kl = sigmoid if isinstance(student, Bernoulli) else partial(_softmax, -1, temperature)
        return _term(kl, [teacher.logits], [student.logits], path)
    raise ValueError(
        f"The student's {where(path)} is a {type(student).__name__}, whose divergence from a mixture has no closed "
        "form. Set the ensemble's `target` to the submodule that gives its parameters."
    )


def _softmax(class_dim: int | None, temperature: float, teacher: Tensor, student: Tensor) -> Tensor:
    return divergence.softmax_kl(teacher, student, class_dimension(teacher.shape, class_dim), temperature)


def _gaussian(teacher_mean: Tensor, teacher_variance: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return divergence.gaussian_kl((teacher_mean, teacher_variance), (mean, variance))
