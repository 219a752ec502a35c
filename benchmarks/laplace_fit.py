"""A last-layer Laplace fit, its prior and 64 samples, beside `laplace-torch`.

    python benchmarks/laplace_fit.py

Both sides get one float32 network with flat features, Kronecker factors, and the prior by marginal
likelihood, each by its defaults. Before any timing, they must agree on the logits' covariance at
one prior, and our prior must be at least as good as the peer's by the peer's own measure.
"""

import time
import warnings

import numpy as np
import torch
from laplace import Laplace
from race import race, spoken
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from iclscope import LastLayerLaplace
from iclscope.hardware import keep_freed_memory

WIDTH, SAMPLES = 64, 64
# Classes, positions to fit, queries and rounds. The first is about the size of a reading.
CASES = [(29, 3072, 1024, 5), (1000, 256, 2, 2)]


def compare(classes, positions, queries, rounds):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, classes, bias=False))
    model[2].weight.data *= 4  # Predictions that are far from uniform.
    x, new = torch.randn(positions, WIDTH), torch.randn(queries, WIDTH)
    batches = DataLoader(TensorDataset(x, model(x).argmax(-1)), batch_size=256)
    stages = {}

    def ours():
        laplace = LastLayerLaplace(model, model[2]).fit(batches)
        return laplace, laplace.predict(new, SAMPLES)

    def peer():
        marks = [time.perf_counter()]
        laplace = Laplace(model, "classification", "last_layer", "kron")
        laplace.fit(batches)
        marks.append(time.perf_counter())
        laplace.optimize_prior_precision(pred_type="glm", method="marglik")
        marks.append(time.perf_counter())
        samples = laplace.predictive_samples(new, pred_type="glm", n_samples=SAMPLES)
        marks.append(time.perf_counter())
        stages.update(zip(("fit", "prior", "samples"), np.diff(marks), strict=True))
        return laplace, samples

    (mine, _), (theirs, _) = ours(), peer()
    best = torch.tensor([mine.prior_precision])
    evidence = [theirs.log_marginal_likelihood(prior) for prior in (theirs.prior_precision, best)]
    assert evidence[1] >= evidence[0] - 1e-5 * evidence[0].abs(), evidence
    theirs.prior_precision = best
    _, covariance = theirs._glm_predictive_distribution(new[:2])
    torch.testing.assert_close(mine.logit_covariance(new[:2]), covariance, atol=1e-3, rtol=1e-2)

    times = race({"ours": ours, "peer": peer}, rounds)
    print(times.row(f"Laplace, {classes:,} classes, {positions:,} positions, {queries:,} queries"))
    print("The peer's stages:", ", ".join(f"{k} {spoken(v)}" for k, v in stages.items()))


if __name__ == "__main__":
    keep_freed_memory()
    warnings.simplefilter("ignore")
    for case in CASES:
        compare(*case)
