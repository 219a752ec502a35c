"""The one cache: results that were costly to get, each kept under a hash of its key."""

import errno
import hashlib
import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

from iclscope.errors import UserError

FORMAT_VERSION = 1

# A killed process loses nothing. The exclusive log needs no shared memory, which network file
# systems lack.
_SETTINGS = ("locking_mode=EXCLUSIVE", "journal_mode=WAL", "synchronous=NORMAL")


class Cache:
    """An SQLite file that keeps each value as it arrives. Threads may share it, processes not.

    A key is anything that JSON can hold. So is a value, which may also be bytes. Nothing is written
    before the first use, so a command that is refused earlier leaves no trace.

    Args:
        path: The file, or None for a temporary one.
        claim: Entered just before the file is opened, and held until it is closed. It is how a
            command takes its output folder.
    """

    def __init__(
        self, path: Path | None = None, claim: AbstractContextManager[object] | None = None
    ) -> None:
        self.path = path
        self._claim = claim or nullcontext()
        self._held = ExitStack()
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self) -> None:
        """Take the claim and open the file now, unless a use of the cache has already."""
        with self._explained():
            self._opened()

    def get(self, key: object) -> Any:
        """Return the value that is kept under `key`, or None."""
        with self._explained():
            cursor = self._opened().execute("SELECT value FROM kept WHERE key=?", [_hashed(key)])
            row = cursor.fetchone()
        if row is None:
            return None
        (value,) = row
        return value if isinstance(value, bytes) else json.loads(value)

    def put(self, pairs: Iterable[tuple[object, object]]) -> None:
        """Keep each value under its key: all of them, or if the process is killed none."""
        rows = [(_hashed(key), _encoded(value)) for key, value in pairs]
        with self._explained(), self._opened() as database:
            database.executemany("INSERT OR REPLACE INTO kept VALUES (?, ?)", rows)

    def close(self) -> None:
        with self._explained():
            self._held.close()

    def _opened(self) -> sqlite3.Connection:
        if self._database is not None:
            return self._database
        self._held.enter_context(self._claim)
        self._claim = nullcontext()
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(self.path or "", timeout=0, check_same_thread=False)
        self._held.enter_context(closing(database))
        for setting in _SETTINGS:
            database.execute(f"PRAGMA {setting}")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise UserError(f"A later release wrote {self.path}. Upgrade iclscope to open it.")
        database.execute("CREATE TABLE IF NOT EXISTS kept (key BLOB PRIMARY KEY, value TEXT)")
        database.execute(f"PRAGMA user_version={FORMAT_VERSION}")
        self._database = database
        return database

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Hold the lock, and put SQLite's errors into words."""
        try:
            with self._lock:
                yield
        except sqlite3.DatabaseError as error:
            kind = getattr(error, "sqlite_errorname", "")
            if kind == "SQLITE_FULL":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path)) from error
            if kind == "SQLITE_BUSY":
                raise UserError(
                    f"Another command is writing {self.path}. Wait for it, or pass another --out."
                ) from error
            raise UserError(
                f"{self.path} cannot be used ({error}). Check that its folder can be written. "
                "If it is damaged, delete it, and what it held is scored again."
            ) from error


def _hashed(key: object) -> bytes:
    return hashlib.blake2b(json.dumps(key, sort_keys=True).encode(), digest_size=16).digest()


def _encoded(value: object) -> bytes | str:
    return value if isinstance(value, bytes) else json.dumps(value)
