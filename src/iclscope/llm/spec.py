"""From what a user says of a model to a `LanguageModel`, here or behind a server."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from iclscope.errors import UserError
from iclscope.llm import models
from iclscope.llm.connection import Connection, checked_url
from iclscope.llm.local import LocalModel
from iclscope.llm.served import ServedModel
from iclscope.llm.server import Server
from iclscope.llm.store import Store

_RANGES = {"batch_size": (1, 10**9), "concurrency": (1, 256), "timeout": (0.01, 86400)}
_LOCAL = ("tokenizer", "device", "dtype", "batch_size", "trust_remote_code")


@dataclass(frozen=True)
class ModelSpec:
    """`model` is a name, a folder or a loaded model, and with `server` the name that it knows."""

    model: Any
    tokenizer: Any = None
    server: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    batch_size: int | None = None
    trust_remote_code: bool = False
    concurrency: int = 8
    timeout: float = 120

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            check_range(name, getattr(self, name), low, high)
        if self.server is None:
            return
        checked_url(self.server)
        for name in _LOCAL:
            if getattr(self, name) != getattr(ModelSpec, name):
                raise UserError(f"{_flag(name)} is not for a model on a server. Leave it out.")
        if not isinstance(self.model, str):
            raise UserError("With a server, model is the name that the server knows it by.")

    def local(self, chat: bool | None, folder: Path | None, today: date | None) -> LocalModel:
        loaded = models.obtain(
            self.model, self.tokenizer, self.device, self.dtype, self.trust_remote_code
        )
        return LocalModel(*loaded, chat, self.batch_size, folder, today)

    @contextmanager
    def served(self, chat: bool | None, store: Store) -> Iterator[ServedModel]:
        with closing(Connection(self.server or "", self.timeout)) as connection:
            server = Server(connection, self.model, chat, store)
            yield ServedModel(self.model, server, self.concurrency)


def check_range(name: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        raise UserError(f"{_flag(name)} {value} is out of range. Use {low:,} to {high:,}.")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
