"""Small results that were costly to get, each kept as it arrives under a hash of its question."""

import errno
import hashlib
import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from iclscope.errors import UserError

FORMAT_VERSION = 1


class Store:
    """An SQLite file, or with no `path` a temporary one. Threads may share it, processes not."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._lock = path, threading.Lock()
        with self._guarded():
            self._db = sqlite3.connect(path or "", timeout=0, check_same_thread=False)
            # A killed process loses nothing. The exclusive log needs no shared memory, which
            # network file systems lack.
            for setting in ("locking_mode=EXCLUSIVE", "journal_mode=WAL", "synchronous=NORMAL"):
                self._db.execute(f"PRAGMA {setting}")
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise UserError(f"A later release wrote {path}. Upgrade iclscope to open it.")
            self._db.execute("CREATE TABLE IF NOT EXISTS kept (key BLOB PRIMARY KEY, value TEXT)")
            self._db.execute(f"PRAGMA user_version={FORMAT_VERSION}")

    def get(self, question: Any) -> Any:
        """What was kept for `question`, or None."""
        with self._guarded():
            found = self._db.execute("SELECT value FROM kept WHERE key=?", [_key(question)])
            row = found.fetchone()
        return row and json.loads(row[0])

    def put(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        rows = [(_key(question), json.dumps(value)) for question, value in pairs]
        with self._guarded(), self._db:
            self._db.executemany("INSERT OR REPLACE INTO kept VALUES (?, ?)", rows)

    def close(self) -> None:
        with self._guarded():
            self._db.close()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.DatabaseError as error:
            kind = getattr(error, "sqlite_errorname", "")
            if kind == "SQLITE_FULL":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._path)) from error
            if kind == "SQLITE_BUSY":
                raise UserError(
                    f"Another command is writing {self._path}. Wait for it, or pass another --out."
                ) from error
            raise UserError(
                f"{self._path} cannot be used ({error}). Check that its folder can be written. "
                "If it is damaged, delete it, and what it held is scored again."
            ) from error


def _key(question: Any) -> bytes:
    return hashlib.blake2b(json.dumps(question, sort_keys=True).encode(), digest_size=16).digest()
