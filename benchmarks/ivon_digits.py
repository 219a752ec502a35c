"""What IVON's settings do to an MLP of 64-64-64-10 on scikit-learn's digits.

    OMP_NUM_THREADS=1 python benchmarks/ivon_digits.py

It trains on 1,000 rows for 1,500 steps of 64, and is scored at its mean weights on the other 797.
Each cell has one figure for each seed.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from iclscope import IVON
from iclscope.posteriors.divergence import DivergenceError

ROWS, STEPS, BATCH, SEEDS = 1000, 1500, 64, (1, 2, 3)
SETTINGS = (
    {},
    {"beta2": 0.995},
    {"beta2": 0.995, "hess_init": 0.1, "ess": 10 * ROWS, "clip_radius": 0.1},
)


def trained(settings, seed):
    """The held-out accuracy and log-loss, and the share of the curvature that is still initial."""
    torch.manual_seed(seed)
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, y = torch.tensor(images / 16).float()[order], torch.tensor(labels)[order]
    model = nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    optimizer = IVON(model.parameters(), **{"lr": 0.1, "ess": ROWS, **settings})
    for step in range(1, STEPS + 1):
        rows = torch.randint(ROWS, (BATCH,))
        optimizer.zero_grad()
        with optimizer.sampled_params(train=True):
            F.cross_entropy(model(x[rows]), y[rows]).backward()
        try:
            optimizer.step()
        except DivergenceError:
            return f"stopped at step {step:,}", "–", "–"
    logits, answers = model(x[ROWS:]).detach(), y[ROWS:]
    accuracy = (logits.argmax(-1) == answers).float().mean()
    figures = accuracy, F.cross_entropy(logits, answers), optimizer.initial_share()
    return tuple(f"{figure:.2f}" for figure in figures)


if __name__ == "__main__":
    print("| Settings | Accuracy | Log-loss | Curvature still initial |")
    for settings in SETTINGS:
        name = ", ".join(f"{key}={value}" for key, value in settings.items()) or "The defaults"
        columns = zip(*(trained(settings, seed) for seed in SEEDS), strict=True)
        print(f"| {name} | {' | '.join(map(', '.join, columns))} |", flush=True)
