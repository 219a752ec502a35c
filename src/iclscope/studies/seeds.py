"""The seeds of a study, and the looks (interim analyses) that it takes at their results.

With `--looks K`, a study doubles its seeds while a verdict is inconclusive, and judges its claims
at most K times. Each look may err with a chance of 5%/K, so whichever look ends the study, a
verdict is wrong with a chance of at most 5%.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from iclscope.errors import UserError
from iclscope.studies.base import StudySpec

_MAX_SEEDS = 100
_MAX_SEED_DIGITS = 15
_MAX_LOOKS = 6
_TOTAL_ERROR_RATE = 0.05

_error_rate = ContextVar("error_rate", default=_TOTAL_ERROR_RATE)


@contextmanager
def corrected_for(looks: int) -> Iterator[None]:
    """Widen the intervals of the claims judged inside, by Bonferroni's correction for `looks`."""
    if not 1 <= looks <= _MAX_LOOKS:
        raise UserError(f"--looks {looks} is out of range. Choose from 1 to {_MAX_LOOKS}.")
    token = _error_rate.set(_TOTAL_ERROR_RATE / looks)
    try:
        yield
    finally:
        _error_rate.reset(token)


def error_rate() -> float:
    """The chance that an interval of the present look misses the true value."""
    return _error_rate.get()


def chosen_seeds(spec: StudySpec, default: Sequence[int]) -> list[int]:
    """The seeds of the present look: `--seeds` or else `default`, doubled for each earlier look.

    The added seeds count on from the highest.
    """
    initial = default if spec.flags.seeds is None else _parse_seeds(spec.flags.seeds)
    total = len(initial) * 2 ** (spec.look - 1)
    first_added = max(initial) + 1
    return [*initial, *range(first_added, first_added + total - len(initial))]


def _parse_seeds(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) <= _MAX_SEED_DIGITS for part in parts):
        raise UserError(f"--seeds {text} is not a list of whole numbers. Write it like 0,1,2.")
    seeds = [int(part) for part in parts]
    if len(set(seeds)) < len(seeds) or len(seeds) > _MAX_SEEDS:
        raise UserError(
            f"--seeds {text[:60]} repeats a seed or has over {_MAX_SEEDS}. Give each one once."
        )
    return seeds
