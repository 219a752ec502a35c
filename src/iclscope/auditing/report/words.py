"""How an audit writes its numbers and names, and when it calls a difference real."""

from collections.abc import Sequence

from iclscope.auditing.data import listed
from iclscope.auditing.estimates import from_stored
from iclscope.intervals import StoredEstimate

RISKS = {
    "consensus_risk": "Consensus risk",
    "entropy": "Plain entropy",
    "total": "Total entropy",
    "aleatoric": "Aleatoric part",
    "epistemic": "Epistemic part",
    "epistemic_sets": "Epistemic part from sets",
    "epistemic_order": "Epistemic part from order",
    "laplace": "Laplace EU",
}

_NOTHING = 1e-4  # A difference in a share or a loss that rounding alone can make.


def written(estimate: StoredEstimate | None, form: str = ".0%", scale: float = 1) -> str:
    """Write an estimate with its interval, such as `71% (64% to 77%)`."""
    if estimate is None:
        return "–"
    value, low, high = (f"{scale * number:{form}}" for number in from_stored(estimate))
    is_bounded = estimate["low"] is not None and estimate["high"] is not None
    return (f"{value} ({low} to {high})" if is_bounded else value).replace("-", "−")


def written_share(value: float | None, interval: Sequence[float] | None) -> str:
    """Write a share whose interval is stored beside it."""
    if interval is None:
        return "–"
    return written({"value": value, "low": interval[0], "high": interval[1]})


def points(estimate: StoredEstimate | None) -> str:
    """Write a difference of shares in percentage points."""
    return written(estimate, "+z.1f", 100)


def percent(share: float) -> str:
    """Write a share that the user may have named, with no rounding: `5%` or `2.5%`."""
    return f"{100 * share:g}%"


def quoted(labels: Sequence[str], conjunction: str = "and") -> str:
    """Write some labels in quotes, as in `“a” and “b”`."""
    names = [f"“{label}”" for label in labels]
    return f" {conjunction} ".join(names) if len(names) < 3 else listed(names)


def sign(estimate: StoredEstimate, level: float = 0) -> int:
    """Return 1 if the whole interval is above the level, −1 if it is below, and otherwise 0."""
    _, low, high = from_stored(estimate)
    if low > level + _NOTHING:
        return 1
    return -1 if high < level - _NOTHING else 0
