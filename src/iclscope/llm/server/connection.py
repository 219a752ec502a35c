"""Requests to one address, with the key, a deadline, retries, and each failure put into words."""

import json
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import urlsplit

from iclscope.errors import UserError
from iclscope.files.extras import require
from iclscope.llm.interface import REJECTED, TOO_LONG

KEY = "OPENAI_API_KEY"
AGAIN = "Replies so far are kept, so repeat the command to go on."

_RETRIES = 6
_FIRST_RETRIES = 2  # Until the server has once been heard from.
_DEADLINES = 3  # How often one request may run out of time.
_LONGEST_REASON = 200
# How llama.cpp fails when its model has written what it cannot read, such as half a character.
_UNPARSED = re.compile("Failed to parse input at pos|model produced output that does not match")
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|too (long|many tokens)|maximum.{0,30}(length|tokens)"
    r"|`inputs`.{0,40}tokens",
    re.IGNORECASE,
)


class StatusError(UserError):
    """The server answered, but not with what was asked. It might answer another request."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason

    @property
    def no_route(self) -> bool:
        """Whether the server has no such path, or no such model on it."""
        return self.status in (404, 405, 501)

    @property
    def invalid(self) -> bool:
        """Whether the server found fault with the request, so that sending it again is useless."""
        return self.no_route or (400 <= self.status < 500 and self.status not in (403, 408, 409))

    @property
    def too_long(self) -> bool:
        """Whether the prompt, or the prompt with room for the reply, passes the window."""
        return self.status == 413 or (self.invalid and bool(_TOO_LONG.search(self.reason)))

    @property
    def blames_token_limit(self) -> bool:
        """Whether the server found fault with the number of tokens that it was to write."""
        return self.invalid and bool(re.search(r"max_\w*tokens", self.reason))

    @property
    def ran_out_of_tokens(self) -> bool:
        """Whether this is OpenAI's error for a model that reached the limit while it thought."""
        return self.blames_token_limit and "limit was reached" in self.reason

    @property
    def reply_was_garbled(self) -> bool:
        """Whether the server could not read a reply that its own model wrote."""
        return self.status == 500 and bool(_UNPARSED.search(self.reason))

    def as_reason(self, server_is_well: Callable[[], bool]) -> str:
        """Say why the one request is unscored, or raise this error if the server is at fault."""
        if self.too_long:
            return TOO_LONG
        if not server_is_well():
            raise self
        return REJECTED + self.reason


class Connection:
    """Threads may share it. The key is read from the environment, and goes to `url` alone."""

    def __init__(self, url: str, timeout: float) -> None:
        self._openai = openai = require("openai", "server")
        self.url = checked_url(url)
        self.stopped = False  # While it is set, nothing more is sent.
        self._key = os.environ.get(KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY} holds characters that no key has. Set it again.")
        self._client = openai.AsyncOpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            timeout=None,
            max_retries=_FIRST_RETRIES,
            http_client=_http_client(openai, timeout),
        )
        self._held = ExitStack()
        threads = require("anyio.from_thread", "server")
        self._portal = self._held.enter_context(threads.start_blocking_portal())

    def close(self) -> None:
        with self._held:
            self._portal.call(self._client.close)

    def post(self, path: str, body: Mapping[str, object], retries: int | None = None) -> object:
        """Return the response's JSON. No error is chained, since the client's own hold the key."""
        if self.stopped:
            raise CancelledError
        openai = self._openai
        options = {} if retries is None else {"max_retries": retries}
        try:
            content = self._portal.call(
                lambda: self._client.post(path, cast_to=bytes, body=body, options=options)
            )
        except openai.APITimeoutError:
            raise UserError(
                f"{self.url} did not answer in time. Raise --timeout or lower --concurrency. "
                + AGAIN
            ) from None
        except openai.APIConnectionError:
            raise UserError(
                f"{self.url} cannot be reached, or drops the connection. Check the address, and "
                f"that the server is running. {AGAIN}"
            ) from None
        except openai.APIStatusError as error:
            self._client.max_retries = _RETRIES
            raise self._explained(error.status_code, error.body) from None
        self._client.max_retries = _RETRIES
        with suppress(ValueError, RecursionError):
            response = json.loads(content)
            if isinstance(response, dict):
                return response
        raise self.unusable("a reply that is not JSON")

    def unusable(self, what: str) -> StatusError:
        """Return the error for a reply that came with status 200, and is `what` in words."""
        message = f"{self.url} gave {what}. Check that it is an OpenAI-compatible server. {AGAIN}"
        return StatusError(message, 200, what)

    def _explained(self, status: int, body: object) -> UserError:
        if status in (401, 403):  # What the server says then often quotes a part of the key.
            fault = "did not accept the key" if self._key else "wants a key"
            message = f"{self.url} {fault} ({status}). Set {KEY} to one for this server."
            return UserError(message) if status == 401 else StatusError(message, 403, "forbidden")
        if status < 400:
            return UserError(f"{self.url} redirects elsewhere. Pass the final address as --server.")
        reason = self._reason(body) or str(status)
        message = f"{self.url} answered {status}: “{reason}”."
        if status == 429 and "request too large" in reason.lower():  # No wait would help this one.
            return StatusError(message, 413, reason)
        if status == 429:
            return UserError(f"{message} Lower --concurrency, or check your quota. {AGAIN}")
        return StatusError(f"{message} Check the server and --model. {AGAIN}", status, reason)

    def _reason(self, body: object) -> str:
        said = str(dig(body, "message") or dig(body, "detail") or body or "")
        code = dig(body, "code")
        if isinstance(code, str) and not code.isdigit():
            said = f"{code}: {said}"
        if self._key:
            said = said.replace(self._key, "[key]")
        return " ".join(said.split())[:_LONGEST_REASON]


def checked_url(url: str) -> str:
    """Return the address, tidied. A bad one is refused and not quoted, since it may hold a key."""
    if any(mark in url for mark in "@?#"):
        raise UserError(
            f"--server has a user name or a query. Pass the bare address, and the key in {KEY}."
        )
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.geturl().rstrip("/")
    raise UserError("--server is not an address. Write it like http://localhost:8000/v1.")


def dig(tree: Any, *path: str | int) -> Any:
    """Return the value at `path` in parsed JSON, or None if there is none."""
    try:
        for step in path:
            tree = tree[step]
    except (LookupError, TypeError):
        return None
    return tree


def _http_client(openai: Any, timeout: float) -> Any:
    """Return a client that follows no redirect, and gives up a reply not whole by `timeout`.

    An HTTP client's own timeout starts again with each byte, so a trickle would never meet it.
    """
    anyio = require("anyio", "server")

    class DeadlineClient(openai.DefaultAsyncHttpxClient):
        async def send(self, request: Any, **options: Any) -> Any:
            for _ in range(_DEADLINES):
                with anyio.move_on_after(timeout):
                    response = await super().send(request, **options)
                    is_garbled = response.status_code == 500 and _UNPARSED.search(response.text)
                    if is_garbled and "seed" in json.loads(request.content):
                        response.headers["x-should-retry"] = "false"  # It would be drawn again.
                    return response
            raise openai.APITimeoutError(request)

    return DeadlineClient(follow_redirects=False)
