"""The monitor on hard cases at its default cadence: when it declines, and what its answers cost.

    OMP_NUM_THREADS=1 python benchmarks/monitor_limits.py

Each case trains a small MLP on each seed. The score is held-out accuracy, or R². The gain is that
of `best_step` over the last step, in the runs where there is one.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from sklearn import datasets
from torch import Tensor, nn

from iclscope import Monitor

SEEDS, STEPS, BATCH = (7, 8, 9), 640, 128


class Problem(NamedTuple):
    x: Tensor
    y: Tensor
    new: Tensor
    truth: Tensor
    class_weights: Tensor | None = None


def rare_positives(seed, apart=0.8, class_weights=None):
    settings = {"n_informative": 6, "weights": [0.95], "class_sep": apart, "random_state": seed}
    x, y = map(torch.tensor, datasets.make_classification(2000, 20, **settings))
    return Problem(x[:1000].float(), y[:1000], x[1000:].float(), y[1000:], class_weights)


def next_class(_, share):
    order = torch.randperm(1797)
    x, y = (torch.tensor(part)[order] for part in datasets.load_digits(return_X_y=True))
    x, moved = x.float() / 16, (y + (torch.rand(len(y)) < share)) % 10
    return Problem(x[:600], moved[:600], x[1000:], y[1000:])


def regression(_, rule, columns, noise):
    x, new = torch.randn(2, 600, columns)
    y, truth = (rule(rows)[:, None] + noise * torch.randn(600, 1) for rows in (x, new))
    return Problem(x, y, new, truth)


CASES = {
    "5% positives": rare_positives,
    "5% positives, weighted loss": partial(rare_positives, class_weights=torch.tensor([1.0, 19])),
    "5% positives, far apart": partial(rare_positives, apart=3),
    "15% moved to the next class": partial(next_class, share=0.15),
    "30% moved to the next class": partial(next_class, share=0.3),
    "A noisy line": partial(regression, rule=lambda x: 0.7 * x[:, 0], columns=12, noise=0.7),
    "A kink in one column of 30": partial(
        regression, rule=lambda x: 1.6 * x[:, 0].abs(), columns=30, noise=0.1
    ),
    "A fine wave across four columns": partial(
        regression,
        rule=lambda x: (1.5 * x[:, :4].sum(1)).sin() + 0.7 * x[:, 5],
        columns=6,
        noise=0.1,
    ),
}


class Outcome(NamedTuple):
    skill_error: float  # Of the last reading's estimate, or NaN if it gives none.
    gain: float | None  # Of `best_step` over the last step.
    possible_gain: float


def train(problem):
    x, y, new, truth, class_weights = problem
    real = y.is_floating_point()
    outputs = 1 if real else int(y.max()) + 1
    hidden = nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(64, outputs))
    loss = nn.MSELoss() if real else nn.CrossEntropyLoss(class_weights)
    optimizer = torch.optim.Adam(model.parameters(), 0.003, fused=True)
    monitor = Monitor(model, seen=(x, y), held_out=new, samples=2)

    @torch.no_grad()
    def score():
        if real:
            return 1 - (loss(model(new), truth) / truth.var()).item()
        return (model(new).argmax(1) == truth).float().mean().item()

    scores = {}
    for step in range(STEPS + 1):
        if step:
            rows = torch.randint(len(x), (BATCH,))
            optimizer.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        if monitor.tick(step):
            scores[step] = score()
    measured = Monitor(model, seen=(x, y), held_out=new, labels=truth).observe(STEPS).skill
    return Outcome(
        monitor.history[-1].skill - measured,
        None if monitor.best_step is None else scores[monitor.best_step] - scores[STEPS],
        max(scores.values()) - scores[STEPS],
    )


def report(name, make):
    outcomes = []
    for seed in SEEDS:
        torch.manual_seed(seed)
        outcomes.append(train(make(seed)))
    errors = [f"{own.skill_error:+.2f}" for own in outcomes if not math.isnan(own.skill_error)]
    gains = [f"{own.gain:+.3f}" for own in outcomes if own.gain is not None]
    possible = [f"{own.possible_gain:.3f}" for own in outcomes]
    print(
        f"{name}\n"
        f"  a skill in {len(errors)} of {len(SEEDS)} runs, off by {', '.join(errors) or '-'}\n"
        f"  a best step in {len(gains)}, which gains {', '.join(gains) or '-'}\n"
        f"  the best reading gains {', '.join(possible)}",
        flush=True,
    )


if __name__ == "__main__":
    for name, make in CASES.items():
        report(name, make)
