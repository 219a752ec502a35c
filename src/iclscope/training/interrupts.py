"""Ctrl-C and SIGTERM as requests to stop at the end of the step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """The first signal sets the event. A second one raises `KeyboardInterrupt` at once."""
    asked = threading.Event()

    def handle(_number: int, _frame: FrameType | None) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in _SIGNALS if in_main}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
