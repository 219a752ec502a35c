"""The seeds of a study, and the looks that it takes at them.

With `--looks K`, a study doubles its seeds while a verdict is inconclusive, and judges its claims
at most K times. Each look may err with a chance of 5%/K, so whichever look ends the study, a
verdict is wrong with a chance of at most 5%.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from iclscope.errors import UserError
from iclscope.studies.base import Request

_MAX_SEEDS, _MAX_LOOKS, _ERROR = 100, 6, 0.05
_error = ContextVar("error", default=_ERROR)


@contextmanager
def looking(looks: int) -> Iterator[None]:
    """Widen the intervals of the claims that are judged inside, to allow for so many looks."""
    if not 1 <= looks <= _MAX_LOOKS:
        raise UserError(f"--looks {looks} is out of range. Choose from 1 to {_MAX_LOOKS}.")
    token = _error.set(_ERROR / looks)
    try:
        yield
    finally:
        _error.reset(token)


def error_rate() -> float:
    """The chance that an interval of the present look misses."""
    return _error.get()


def chosen_seeds(request: Request, default: Sequence[int]) -> Sequence[int]:
    """Those of the present look. The added ones count on from the highest."""
    first = _parsed(request.options["seeds"]) if "seeds" in request.options else default
    start, added = max(first) + 1, len(first) * (2 ** (request.look - 1) - 1)
    return [*first, *range(start, start + added)]


def _parsed(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 16 for part in parts):
        raise UserError(f"--seeds {text} is not a list of whole numbers. Write it like 0,1,2.")
    seeds = list(map(int, parts))
    if len(set(seeds)) < len(seeds) or len(seeds) > _MAX_SEEDS:
        raise UserError(
            f"--seeds {text[:60]} repeats a seed or has over {_MAX_SEEDS}. Give each one once."
        )
    return seeds
