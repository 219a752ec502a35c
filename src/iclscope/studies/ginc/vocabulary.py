"""Accuracy against the size of the vocabulary. A seed keeps its concepts across the sizes."""

import numpy as np

from iclscope.studies.base import Outcome, Request
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.ginc.design import Variants, results
from iclscope.studies.ginc.panels import CAPTION, grid_panels, last_cell
from iclscope.studies.training import departures

_SIZES = {f"{size} tokens": (f"task.vocabulary={size}",) for size in (50, 100, 150)}
VARIANTS: dict[str, Variants] = {"laptop": _SIZES, "paper": _SIZES}


def run(request: Request) -> Outcome:
    variants = results(request, VARIANTS[request.scale])
    cells, accuracies = zip(*map(last_cell, variants.values()), strict=True)
    means = ", ".join(
        f"{np.mean(a):.1%} with {n}" for n, a in zip(variants, accuracies, strict=True)
    )
    claim = effects_claim(
        "vocabulary",
        "A larger vocabulary gives higher accuracy.",
        [
            Effect.gain(
                f"At {cells[0]}, {means}. From the smallest to the largest",
                np.subtract(accuracies[-1], accuracies[0]),
                above=0,
            )
        ],
    )
    figure, rows = grid_panels(variants)
    return Outcome([claim], figure, CAPTION, rows, departures(variants["50 tokens"]))
