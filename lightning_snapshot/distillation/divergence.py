"""How far a student's output is from the ensemble's, at each position. Gradients go to the student's only."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def softmax_kl(teacher: Tensor, student: Tensor, class_dim: int, temperature: float = 1.0) -> Tensor:
    """KL(teacher, student) between logits over classes, times the temperature squared.

    >>> softmax_kl(torch.tensor([[0.0, -torch.inf]]), torch.tensor([[0.0, 0.0]]), -1).exp()
    tensor([2.])
    """
    if temperature != 1:
        return softmax_kl(teacher / temperature, student / temperature, class_dim) * temperature**2
    return _kl_terms(teacher.log_softmax(class_dim), student.log_softmax(class_dim)).sum(class_dim)


def sigmoid_kl(teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
    """KL(teacher, student) between binary logits, times the temperature squared.

    >>> sigmoid_kl(torch.tensor([torch.inf]), torch.tensor([0.0])).exp()
    tensor([2.])
    """
    if temperature != 1:
        return sigmoid_kl(teacher / temperature, student / temperature) * temperature**2
    return _kl_terms(logsigmoid(teacher), logsigmoid(student)) + _kl_terms(logsigmoid(-teacher), logsigmoid(-student))


def gaussian_kl(teacher: tuple[Tensor, Tensor], student: tuple[Tensor, Tensor]) -> Tensor:
    """KL(teacher, student) between normal distributions, each given as its mean and variance.

    >>> gaussian_kl((torch.tensor(3.0), torch.tensor(1.0)), (torch.tensor(1.0), torch.tensor(1.0)))
    tensor(2.)
    """
    (teacher_mean, teacher_variance), (mean, variance) = teacher, student
    ratio = teacher_variance / variance
    return (ratio - ratio.log() - 1 + (teacher_mean - mean).square() / variance) / 2


def squared_error(teacher: Tensor, student: Tensor) -> Tensor:
    """The squared difference.

    >>> squared_error(torch.tensor([3.0]), torch.tensor([1.0]))
    tensor([4.])
    """
    difference = student - teacher
    return (difference.abs() if difference.is_complex() else difference).square()


def _kl_terms(log_p: Tensor, log_q: Tensor) -> Tensor:
    p = torch.exp(log_p)
    return p * (log_p - log_q).masked_fill_(p == 0, 0)  # A class that is masked out has two infinities.
