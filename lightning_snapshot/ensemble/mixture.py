"""The mixture of the members' distributions."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, OneHotCategorical, constraints

from lightning_snapshot.ensemble import averaging


def mixture(components: Sequence[Distribution], shares: Sequence[float]) -> Distribution:
    """The mixture. One of categorical or Bernoulli distributions is of their own class.

    >>> from torch.distributions import Normal
    >>> mixture([Normal(0.0, 1.0), Normal(2.0, 1.0)], [0.5, 0.5]).variance
    tensor(2.)
    """
    kind = type(components[-1])
    if len(components) == 1:
        return components[0]
    if kind in (Categorical, OneHotCategorical, Bernoulli) and all(type(each) is kind for each in components):
        logits = [each.logits for each in components]  # type: ignore[attr-defined]
        running = averaging.Sigmoid() if kind is Bernoulli else averaging.LogMean()
        return kind(logits=averaging.over(running, logits, shares))
    return Mixture(components, shares)


class Mixture(Distribution):
    """Each element of the batch is drawn from one of `components`, chosen by `shares`.

    torch's `MixtureSameFamily` needs the components stacked into one distribution, which not every class allows.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, components: Sequence[Distribution], shares: Sequence[float]) -> None:
        self.components, self.shares = list(components), list(shares)
        super().__init__(components[-1].batch_shape, components[-1].event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        supports = {id(each.support) for each in self.components}
        return self.components[-1].support if len(supports) == 1 else constraints.dependent

    @property
    def mean(self) -> Tensor:
        return averaging.mean([each.mean for each in self.components], self.shares)

    @property
    def variance(self) -> Tensor:
        means, variances = zip(*((each.mean, each.variance) for each in self.components), strict=True)
        return averaging.gaussian(means, variances, self.shares)[1]

    def log_prob(self, value: Tensor) -> Tensor:
        return averaging.log_mean_exp([each.log_prob(value) for each in self.components], self.shares)

    def cdf(self, value: Tensor) -> Tensor:
        return averaging.mean([each.cdf(value) for each in self.components], self.shares)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Mixture:
        return Mixture([each.expand(batch_shape) for each in self.components], self.shares)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = torch.Size(sample_shape)
        samples = torch.stack([each.sample(shape) for each in self.components])
        chosen = Categorical(torch.tensor(self.shares, device=samples.device)).sample(shape + self.batch_shape)
        return samples.take_along_dim(chosen.view(1, *chosen.shape, *[1] * len(self.event_shape)), 0)[0]

    def __repr__(self) -> str:
        return f"Mixture({self.components})"
