from itertools import combinations

import pytest
import torch
from torch.distributions import Bernoulli, Categorical

from lightning_snapshot import PairwiseCorrelation, PairwiseDisagreement, SnapshotEnsembleModule, uncertainty
from tests.support import Net, assert_near, loader, members_of, one_by_one, trainer


def test_predict_pairs_the_users_own_result_with_its_uncertainty():
    class Deciding(Net):
        def predict_step(self, batch):
            return self(batch[0]).argmax(1)

    states, shares = members_of(Net(), scale=1), torch.tensor([0.5, 0.25, 0.25], dtype=torch.float64)
    ensemble = SnapshotEnsembleModule(
        Deciding(), states, average="softmax", weights=[2, 1, 1], predict_uncertainty="multiclass"
    )
    ((classes, doubt),) = trainer().predict(ensemble, loader(1))
    p = torch.stack(one_by_one(Net, states, lambda model: model(loader(1).dataset.tensors[0]))).double().softmax(-1)
    mean = torch.einsum("m,mbc->bc", shares, p)
    winning = p[:, range(8), mean.argmax(1)]
    entropy = Categorical(mean).entropy()
    spread = (shares @ (winning - shares @ winning) ** 2).sqrt()
    assert_near([classes, *doubt], [mean.argmax(1), entropy, entropy - shares @ Categorical(p).entropy(), spread])


def test_other_tasks_and_layouts():
    logits = torch.randn(4, 5, 3, 2, dtype=torch.float64)
    p = logits.sigmoid()
    entropy = Bernoulli(p.mean(0)).entropy()
    assert_near(
        uncertainty(logits, task="multilabel"),
        (entropy, entropy - Bernoulli(p).entropy().mean(0), p.std(0, correction=0)),
    )
    assert_near(uncertainty((logits, p), task="regression"), (None, None, logits.std(0, correction=0)))
    dense = uncertainty({"logits": logits}, task="multiclass", class_dim=1)
    assert_near(dense.entropy, Categorical(logits.softmax(2).mean(0).movedim(1, -1)).entropy())


def test_diversity_accumulates_over_batches():
    logits = torch.randn(3, 50, 4) + torch.randn(50, 4)
    metrics = [PairwiseDisagreement(3, task="multiclass"), PairwiseCorrelation(3, task="multiclass")]
    for metric in metrics:
        for batch in logits.split(16, 1):
            metric(batch)
    pairs = list(combinations(logits.double().softmax(-1), 2))
    disagreement = sum((a.argmax(1) != b.argmax(1)).double().mean() for a, b in pairs) / 3
    correlation = sum(torch.stack([a.flatten(), b.flatten()]).corrcoef()[0, 1] for a, b in pairs) / 3
    assert_near([metric.compute() for metric in metrics], [disagreement, correlation])
    with pytest.raises(ValueError, match="of 3 members"):
        metrics[0].update(logits[0])
