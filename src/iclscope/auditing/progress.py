"""How far a long scoring has come."""

import time
from collections.abc import Callable

from iclscope.report.words import duration

_FIRST_WORD, _NEXT_WORD = 5.0, 30.0  # Seconds of scoring before a line of progress.

Progress = Callable[[int, int, float], None]  # Queries done, their total, and seconds left.


def progress_line(done: int, total: int, left: float) -> str:
    return f"Scored {done:,} of {total:,} prompts. Estimated time left: {duration(left)}."


def in_lines(say: Callable[[str], None]) -> Progress:
    """Progress as a line now and then, for a log."""
    due: float | None = None

    def show(done: int, total: int, left: float) -> None:
        nonlocal due
        now = time.monotonic()
        due = due or now + _FIRST_WORD
        if now >= due:
            say(progress_line(done, total, left))
            due = now + _NEXT_WORD

    return show


class Tally:
    """An `Advance` that counts towards `total`, and tells `progress` of all but stored work."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._total, self._progress = total, progress
        self._began = time.monotonic()
        self._computed = self._done = 0

    def __call__(self, count: int, stored: bool) -> None:
        self._done = min(self._done + count, self._total)
        if stored:
            if not self._computed:  # Catching up says nothing of how fast the model is.
                self._began = time.monotonic()
            return
        self._computed += count
        each = (time.monotonic() - self._began) / self._computed
        if self._progress:
            self._progress(self._done, self._total, each * (self._total - self._done))
