"""The seeds of a study, and claims that are judged across them."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from iclscope.errors import UserError
from iclscope.intervals import student
from iclscope.studies.base import Claim, Request, judge

_MAX_SEEDS = 100


def chosen_seeds(request: Request, default: Sequence[int]) -> Sequence[int]:
    if (text := request.options.get("seeds")) is None:
        return default
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 16 for part in parts):
        raise UserError(f"--seeds {text} is not a list of whole numbers. Write it like 0,1,2.")
    seeds = list(map(int, parts))
    if len(set(seeds)) < len(seeds) or len(seeds) > _MAX_SEEDS:
        raise UserError(
            f"--seeds {text[:60]} repeats a seed or has over {_MAX_SEEDS}. Give each one once."
        )
    return seeds


def gain_claim(name: str, paper: str, measure: str, gains: ArrayLike) -> Claim:
    """A claim that `measure`, a difference in accuracy with one value a seed, is positive."""
    rule = (
        "It holds if the 95% interval over seeds lies above 0, and does not hold if it lies below."
    )
    return Claim(name, paper, rule, judge(student(gains)), _evidence(measure, gains))


def flat_claim(name: str, paper: str, measure: str, gains: ArrayLike, margin: float) -> Claim:
    """A claim that there is no gain to speak of. An interval that merely holds 0 is not enough."""
    low, high = student(gains)
    rule = (
        f"It holds if the 95% interval over seeds lies below {100 * margin:g} points, and does not "
        "hold if it lies above."
    )
    return Claim(name, paper, rule, judge((margin - high, margin - low)), _evidence(measure, gains))


def _evidence(measure: str, gains: ArrayLike) -> str:
    points = 100 * np.asarray(gains, float)
    low, high = student(points)
    if math.isinf(high):
        return f"{measure}: {points.mean():+.1f} points, on one seed, which gives no interval."
    return (
        f"{measure}: {points.mean():+.1f} points ({low:+.1f} to {high:+.1f}, {len(points)} seeds)."
    )
