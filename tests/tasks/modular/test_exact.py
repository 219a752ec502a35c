from fractions import Fraction
from itertools import product

import pytest
import torch

from iclscope.tasks.modular.config import ModularConfig
from iclscope.tasks.modular.task import ModularTask


def enumerate_posterior(tasks, context, query, p, noise):
    """Bayes' rule in exact fractions. All zeros where no task fits."""
    mass = [Fraction(0)] * p
    for a, b in tasks:
        weight = Fraction(1)
        for (x, y), z in context:
            weight *= (1 - noise) * ((a * x + b * y) % p == z) + noise / p
        mass[(a * query[0] + b * query[1]) % p] += weight
    return [float(m / (sum(mass) or 1)) for m in mass]


@pytest.mark.parametrize("layout", ["packed", "tokens"])
@pytest.mark.parametrize("noise", [Fraction(0), Fraction(3, 10), Fraction(1)])
@pytest.mark.parametrize(("p", "split"), [(5, "train"), (5, "ood_val"), (6, "ood_val")])
def test_both_predictors_agree_with_enumeration_at_every_prefix(layout, noise, p, split):
    task = ModularTask(ModularConfig(p=p, tasks=9, examples=5, layout=layout), seed=1)
    condition = task.condition(split, 12, torch.Generator().manual_seed(0), noise=float(noise))
    inputs, answers = (part.tolist() for part in task.codec.decode(condition.prompts.tokens))
    priors = {
        "memorising": [divmod(number, p) for number in task.tasks.seen.tolist()],
        "generalising": list(product(range(p), repeat=2)),
    }
    for name, tasks in priors.items():
        expected = [
            [
                enumerate_posterior(tasks, list(zip(xs[:n], zs[:n], strict=True)), xs[n], p, noise)
                for n in range(5)
            ]
            for xs, zs in zip(inputs, answers, strict=True)
        ]
        actual = condition.references[name](condition.prompts.tokens).exp()
        torch.testing.assert_close(actual, torch.tensor(expected, dtype=torch.float64))


def test_where_no_task_fits_every_class_is_minus_infinity():
    condition = ModularTask(ModularConfig(), 0).condition("ood_val", 20, torch.Generator())
    tokens = condition.prompts.tokens
    assert condition.references["memorising"](tokens)[:, -1].isneginf().all()
    general = condition.references["generalising"](tokens)[:, -1]
    assert torch.equal(general.argmax(-1), condition.prompts.targets[:, -1])


def test_a_long_noisy_context_does_not_underflow():
    task = ModularTask(ModularConfig(p=5, tasks=4, examples=1000, noise=1e-6), 0)
    condition = task.condition("ood_val", 3, torch.Generator())
    mass = condition.references["memorising"](condition.prompts.tokens).exp().sum(-1)
    torch.testing.assert_close(mass, torch.ones_like(mass))
