"""Find the mildest forgetting and tempering that `iclscope.bayes` detects at its default effort.

    python benchmarks/bayes_power.py [--seeds 3]

Each family is at its default size. A learner departs from the exact predictor by an amount from a
ladder, and is detected if `bayesian` does not hold on every seed. The ladder is searched by
bisection, since a larger departure is easier to detect. It also gives the mildest departure that
is never called Bayesian.
"""

import argparse
from bisect import bisect_left
from functools import cache, partial

from bayes_battery import bigrams, dirichlet, ridge, tempered
from torch.distributions import Normal

import iclscope

LADDER = [1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5]


def ridge_density(x, y, query, kept=1.0, power=1.0):
    """Ridge, with its likelihood raised to a power. A scaled variance would still be Bayesian."""
    noise = 0.25
    mean, variance = ridge(x, y, query, noise=noise / power, kept=kept)
    return Normal(mean, (variance - noise / power + noise).sqrt())


# For each family and departure, the learner that departs by an amount.
LEARNERS = {
    ("urn", "forgetting"): lambda amount: dirichlet(1, 1, kept=1 - amount),
    ("urn", "tempering"): lambda amount: tempered(dirichlet(1, 1), 1 + amount),
    ("markov", "forgetting"): lambda amount: partial(bigrams, kept=1 - amount),
    ("markov", "tempering"): lambda amount: tempered(bigrams, 1 + amount),
    ("regression", "forgetting"): lambda amount: partial(ridge_density, kept=1 - amount),
    ("regression", "tempering"): lambda amount: partial(ridge_density, power=1 + amount),
}


@cache
def verdict(family, departure, amount, seed):
    learner = LEARNERS[family, departure](amount)
    return iclscope.bayes(learner, family, rollouts=0, seed=seed).summary["bayesian"]["verdict"]


def mildest(family, departure, seeds, accepted):
    """The least amount at which every seed's verdict is among those accepted."""

    def is_enough(amount):
        return all(verdict(family, departure, amount, seed) in accepted for seed in range(seeds))

    index = bisect_left(LADDER, True, key=is_enough)
    return f"{LADDER[index]:g}" if index < len(LADDER) else "none"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    seeds = parser.parse_args().seeds
    print(f"{'Family':12}{'Departure':12}{'Detected from':15}Never called Bayesian from")
    for family, departure in LEARNERS:
        detected = mildest(family, departure, seeds, {"does not hold"})
        doubted = mildest(family, departure, seeds, {"does not hold", "inconclusive"})
        print(f"{family:12}{departure:12}{detected:15}{doubted}", flush=True)


if __name__ == "__main__":
    main()
