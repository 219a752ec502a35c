"""Numbers as the page and the terminal both write them."""

_UNITS = (("years", 365 * 86_400), ("days", 86_400), ("h", 3600), ("min", 60), ("s", 1))


def duration(seconds: float) -> str:
    """In the largest unit that gives at least 1.5, such as `2.5 min` or `140 days`."""
    for unit, size in _UNITS:
        if seconds >= 1.5 * size:
            return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def metric(value: float | None) -> str:
    """Three decimals, or two figures where those would show nothing. A dash for no value."""
    if value is None:
        return "–"
    return f"{value:.1e}" if 1e-12 < abs(value) < 1e-3 else f"{value:.3f}"
