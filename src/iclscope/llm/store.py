"""The cache's former name, until its last callers import `iclscope.cache`."""

from pathlib import Path

from iclscope.cache import Cache


class Store(Cache):
    def __init__(self, path: Path | None) -> None:
        super().__init__(path)
        self.open()
