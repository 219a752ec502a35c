"""Errors whose message alone tells a user what went wrong and what to do."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake in what the user asked for. The command line prints it and exits with 2."""


class NonFiniteError(ValueError):
    """Numbers that should be finite are not: as a rule, the model has diverged."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or lists them if none is near."""
    options = list(choices)
    nearest = get_close_matches(word.lower(), options, n=1, cutoff=0.6)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(options)}."
