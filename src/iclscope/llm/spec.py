"""`open_model`: from what a user says of a model to a `LanguageModel`, here or behind a server."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import date
from typing import Any

from iclscope.cache import Cache
from iclscope.errors import UserError
from iclscope.llm import models, served
from iclscope.llm.interface import LanguageModel, ModelRecord
from iclscope.llm.local import LocalModel
from iclscope.llm.server.capabilities import NoLogProbsError
from iclscope.llm.server.connection import Connection, checked_url
from iclscope.llm.server.endpoint import Endpoint

_RANGES = {
    "batch_size": (1, 10**9),
    "concurrency": (1, 256),
    "timeout": (0.01, 86400),
    "replies": (1, 1000),
}
_LOCAL_ONLY = ("tokenizer", "device", "dtype", "batch_size", "trust_remote_code")


@dataclass(frozen=True)
class ModelSpec:
    """What a user says of a model, checked at once. The fields are the arguments of `audit`.

    Attributes:
        model: A name on the hub, a folder or a loaded model. With `server`, the name that it knows.
        replies: Score a served model by so many sampled replies to each prompt. With None, it is
            sampled only if it gives no log-probabilities.
    """

    model: Any
    tokenizer: Any = None
    server: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    batch_size: int | None = None
    trust_remote_code: bool = False
    concurrency: int = 8
    timeout: float = 120
    replies: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            check_range(name, getattr(self, name), low, high)
        if self.server is None:
            if self.replies is not None:
                raise UserError(
                    "--replies is for a model on a server, since a local one gives its "
                    "probabilities. Leave it out, or pass --server."
                )
            return
        checked_url(self.server)
        for name in _LOCAL_ONLY:
            if getattr(self, name) != getattr(ModelSpec, name):
                raise UserError(f"{_flag(name)} is not for a model on a server. Leave it out.")
        if not isinstance(self.model, str):
            raise UserError("With a server, model is the name that the server knows it by.")


@contextmanager
def open_model(
    spec: ModelSpec,
    cache: Cache | None = None,
    *,
    chat: bool | None = None,
    today: date | None = None,
    like: ModelRecord | None = None,
    needs_log_probs: str | None = None,
) -> Iterator[LanguageModel]:
    """Load a model or connect to its server, for as long as the `with` block lasts.

    Args:
        cache: Keeps a local model's scores or a server's replies, so that none is paid for twice.
            A local model does not touch it until it scores.
        chat: Whether to send chats or texts. With None, a local model gets chats if it has a chat
            template, and a server's route is found by a few small requests.
        today: The date for a local model's chat template, if that prints one.
        like: What `describe` returned for a model that is to be scored in just the same way
            again: on that date, and by log-probabilities or by replies sampled as they were then.
        needs_log_probs: Why sampled replies will not do, and what will. A server that gives no
            log-probabilities is then refused with these sentences.
    """
    if spec.server is None:
        yield _load(spec, cache, chat, today, like)
        return
    with ExitStack() as held:
        connection = held.enter_context(closing(Connection(spec.server, spec.timeout)))
        endpoint = Endpoint(connection, spec.model, cache or held.enter_context(Cache()))
        yield _connect(spec, endpoint, chat, like, needs_log_probs)


def _connect(
    spec: ModelSpec,
    endpoint: Endpoint,
    chat: bool | None,
    like: ModelRecord | None,
    needs_log_probs: str | None,
) -> LanguageModel:
    if like and "sampling" in like:
        return served.by_sampling(endpoint, chat, spec.concurrency, like["sampling"])
    if like:
        needs_log_probs = (
            "The audit used log-probabilities, and what it measured holds for those alone. Use a "
            "server that gives them, or audit this one."
        )
    if needs_log_probs:
        try:
            return served.by_log_probs(endpoint, chat, spec.concurrency)
        except NoLogProbsError as error:
            raise UserError(f"{error} {needs_log_probs}") from error
    if spec.replies:
        return served.by_sampling(endpoint, chat, spec.concurrency, spec.replies)
    return served.by_either(endpoint, chat, spec.concurrency)


def _load(
    spec: ModelSpec,
    cache: Cache | None,
    chat: bool | None,
    today: date | None,
    like: ModelRecord | None,
) -> LocalModel:
    if like and "sampling" in like:
        raise UserError(
            f"{like['name']} was audited by a server's sampled replies, and what the audit "
            "measured holds for those alone. Pass --server, or audit the local model."
        )
    if like and "date" in like:
        today = date.fromisoformat(like["date"])
    name, network, tokenizer = models.obtain(
        spec.model, spec.tokenizer, spec.device, spec.dtype, spec.trust_remote_code
    )
    return LocalModel(name, network, tokenizer, chat, spec.batch_size, cache, today)


def check_range(name: str, value: float | None, low: float, high: float) -> None:
    """Refuse a value of the argument `name` that is not None and lies outside the range."""
    if value is not None and not low <= value <= high:
        raise UserError(f"{_flag(name)} {value} is out of range. Use {low:,} to {high:,}.")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
