"""How far a long job has come, on standard error: a live bar on a terminal, and lines elsewhere."""

import time
from collections.abc import Callable
from typing import Self

from iclscope import terminal

Say = Callable[[str], None]
Progress = Callable[[int, int, float], None]  # Items done, their total, and seconds left.

_UNITS = (("years", 365 * 86_400), ("days", 86_400), ("h", 3600), ("min", 60), ("s", 1))
_FIRST_LINE_SECONDS = 5.0
_NEXT_LINE_SECONDS = 30.0


def duration(seconds: float) -> str:
    """A time in the largest unit that gives at least 1.5, such as `2.5 min` or `140 days`."""
    for unit, size in _UNITS:
        if seconds >= 1.5 * size:
            return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds * 1000:.0f} ms"


class ProgressDisplay:
    """Shows one job's progress until its `with` block ends.

    On a terminal it is a live bar. In a log, or when `say` is given, it is a line now and then.
    """

    def __init__(self, say: Say | None = None) -> None:
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        self._say = say or terminal.say
        self._is_live = say is None and console.is_terminal
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=4,
            transient=True,
        )
        self._task = self._bar.add_task("")
        self._next_line_at: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def update(self, done: int, total: int, text: str, *, is_milestone: bool = False) -> None:
        """Show `text`. A log gets it only at a milestone, or when it has been quiet for a while."""
        if self._is_live:
            self._bar.update(self._task, completed=done, total=total, description=text)
            self._bar.start()
            return
        now = time.monotonic()
        if self._next_line_at is None:
            self._next_line_at = now + _FIRST_LINE_SECONDS
        if is_milestone or now >= self._next_line_at:
            self._say(text)
            self._next_line_at = now + _NEXT_LINE_SECONDS

    def scored(self, done: int, total: int, left: float) -> None:
        """A `Progress` for work that scores prompts."""
        text = f"Scored {done:,} of {total:,} prompts. Estimated time left: {duration(left)}."
        self.update(done, total, text)


class Tally:
    """Counts work towards `total`, and tells `progress` of all that did not come from a cache."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._total = total
        self._progress = progress
        self._began = time.monotonic()
        self._computed = 0
        self._done = 0

    def __call__(self, count: int, stored: bool) -> None:
        self._done = min(self._done + count, self._total)
        if stored:
            if not self._computed:  # Catching up says nothing of how fast the model is.
                self._began = time.monotonic()
            return
        self._computed += count
        seconds_each = (time.monotonic() - self._began) / self._computed
        if self._progress:
            self._progress(self._done, self._total, seconds_each * (self._total - self._done))
