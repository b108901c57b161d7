"""The other tests run on one thread, and users on several."""

import torch

from rlpipe.plant.model.regression import solve
from rlpipe.training.compute.plan import threads


def test_a_batch_of_large_systems_is_solved_on_two_threads():
    random = torch.Generator().manual_seed(0)
    features = torch.randn(5, 400, 300, dtype=torch.float64, generator=random)
    weights = torch.randn(5, 300, 2, dtype=torch.float64, generator=random)
    gram = features.mT @ features
    with threads(2):
        torch.testing.assert_close(solve(gram, gram @ weights), weights)
