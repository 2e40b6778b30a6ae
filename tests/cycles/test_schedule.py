import math
import random
from itertools import pairwise

import pytest

from lightning_snapshot.cycles.schedule import Cycles


@pytest.mark.parametrize("seed", range(50))
def test_any_budget_is_cut_into_whole_cycles_that_fall_from_the_peak(seed):
    rng = random.Random(seed)
    count, start = rng.randint(1, 9), rng.randint(0, 20)
    span = rng.randint(count, 200)
    cycles = Cycles(start, span, count, warmup=0)
    ends = [start + math.floor(c * span / count + 1e-9) for c in range(2 * count + 1)]
    for cycle, (first, end) in enumerate(pairwise(ends), 1):
        shares = [cycles.share_of_peak(step) for step in range(first, end)]
        assert shares[0] == 1
        assert shares == sorted(shares, reverse=True)
        assert shares[-1] > 0
        assert (cycles.finished(end - 1), cycles.finished(end), cycles.end(cycle)) == (cycle - 1, cycle, end)
    assert cycles.finished(0) == 0
