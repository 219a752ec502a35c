"""The seeds of a study."""

from collections.abc import Sequence

from iclscope.errors import UserError
from iclscope.studies.base import Request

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
