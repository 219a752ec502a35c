"""An OpenAI-compatible server: what it can do, and what it lists as a prompt's next token."""

import json
import math
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from iclscope.errors import UserError
from iclscope.files.extras import require
from iclscope.llm.interface import Messages, TooLongError, as_dicts
from iclscope.llm.store import Store
from iclscope.llm.tokens import CHAT_OPTIONS

KEY = "OPENAI_API_KEY"

Token = str | int  # By its text, or by its number where the server's tokenizer can be asked.
Prompt = str | Messages | list[Token]

_RETRIES, _FIRST_RETRIES = 6, 2  # The second until the server has once been heard from.
_TOPS = (2000, 20, 5)  # Own servers list any number, most others 20, OpenAI's completions 5.
_FIRST_TOP, _ALL = 100, 1_000_000
_UNLIKELY = -9999  # OpenAI's mark for a token whose log-probability it does not give.
_ROUNDING = 1e-6  # In the sum of the listed probabilities.
_PROBE = "One, two, three,"
_TOO_LONG = re.compile(r"context|too long|too many tokens|maximum.{0,30}(length|tokens)", re.I)


class RejectedError(UserError):
    """The server will not take this request, though it might another."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.no_route = status in (404, 405, 501)
        self.reason = reason


class _RejectedForLengthError(RejectedError, TooLongError):
    pass


@dataclass(frozen=True)
class Abilities:
    """`options` go with every request. `top` is the most tokens that a reply may list.

    With `echo` the server gives the log-probabilities of the prompt's own tokens. With `numbers`
    it is llama.cpp, whose tokenizer can be asked and whose prompts may end in token numbers.
    """

    chat: bool
    top: int
    options: dict[str, Any]
    echo: bool = False
    numbers: bool = False

    @property
    def tops(self) -> list[int]:
        """How many tokens to ask for at first, and then if a label is not among them."""
        return sorted({min(self.top, _FIRST_TOP), self.top, *[_ALL] * self.numbers})


@dataclass(frozen=True)
class Listed:
    """The wanted tokens that a reply lists, and the most that any unlisted token can have."""

    log_probs: dict[Token, float]
    bound: float
    best: Token


class Server:
    """Each reply is kept in `store` as it arrives, and is never asked for again.

    The key is read from the environment, and is sent to this address alone: a redirect is not
    followed. `chat=None` uses completions if they give log-probabilities, and a chat if not.
    """

    def __init__(
        self, url: str, model: str, chat: bool | None, store: Store, timeout: float
    ) -> None:
        self._openai = openai = require("openai", "server")
        self.url, self._model, self._store = checked_url(url), model, store
        self._key = os.environ.get(KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY} holds characters that no key has. Set it again.")
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            timeout=timeout,
            max_retries=_FIRST_RETRIES,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        self.stopped = False
        self.requests = self.tokens = 0
        self._counting = threading.Lock()
        self.is_new = store.is_empty()
        found = self._kept(["abilities", chat], lambda: asdict(self._discover(chat)))
        self.can = Abilities(**found)

    def close(self) -> None:
        self._client.close()

    def next_tokens(
        self, prompt: Prompt, top: int, wanted: Collection[Token], draw: int | None
    ) -> Listed:
        """`draw` numbers the repeats of one request. With None it is sent, and not kept."""

        def ask() -> list[Any]:
            for _ in range(3):  # A server lists nothing if the token that it draws ends the text.
                if entries := _entries(self._complete(self.can, prompt, top), self.can.numbers):
                    listed = [(token, p) for token, p in entries if p > _UNLIKELY]
                    return _summarised(listed, wanted, self.can.chat)
            raise UserError(self._unreadable("gave a reply with no log-probabilities"))

        found, bound, best = self._kept([prompt, top, sorted(wanted)], ask, draw)
        return Listed(dict(found), bound, best)

    def has(self, prompt: Prompt, top: int, wanted: Collection[Token]) -> bool:
        return self._store.get([self._model, [prompt, top, sorted(wanted)], 0]) is not None

    def echoed(self, prompt: str, answer: str, draw: int | None) -> float | None:
        """The answer's log-probability, or None if no token begins where the answer does."""

        def ask() -> list[float | None]:
            reply = self._complete(self.can, prompt + answer, 1, echo=True)
            return [_sum_of_ending(_echo(reply), answer)]

        return self._kept(["echo", prompt, answer], ask, draw)[0]

    def tokenised(self, text: str) -> list[int]:
        def ask() -> list[int]:
            body = {"model": self._model, "content": text, "add_special": False}
            tokens = self._post(f"{self.url.removesuffix('/v1')}/tokenize", body).get("tokens")
            if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
                raise RejectedError(self._unreadable("gave no tokens for a text"), 404, "")
            return tokens

        return self._kept(["tokens", text], ask)

    def _kept(self, question: Any, ask: Callable[[], Any], draw: int | None = 0) -> Any:
        if draw is None:
            return ask()
        if (value := self._store.get([self._model, question, draw])) is None:
            self._store.put([([self._model, question, draw], value := ask())])
        return value

    def _discover(self, chat: bool | None) -> Abilities:
        """Tries the ways of asking, most telling first. A rejected request costs nothing."""
        reasons = []
        for route in [False, True] if chat is None else [chat]:
            for way in _ways(route):
                try:
                    found = self._try(way)
                except RejectedError as error:
                    reason = f"says “{error.reason}”"
                    if error.no_route:
                        break
                else:
                    if found:
                        return found
                    reason = "leaves them out"
                    break
            reasons.append(f"{_path(route)} {reason}")
        other = "" if chat is None else f", or leave out --{'chat' if chat else 'no-chat'}"
        raise UserError(
            f"{self.url} gives no log-probabilities for {self._model}: {', and '.join(reasons)}. "
            "Check --model, and that the URL ends in /v1. Reasoning models give none, so use a "
            f"model and a server that do{other}."
        )

    def _try(self, way: Abilities) -> Abilities | None:
        prompt = (("user", _PROBE),) if way.chat else _PROBE
        reply = self._complete(way, prompt, way.top)
        if "timings" in reply:
            # llama.cpp lists nothing if the token that it draws is part of a character. Its list
            # is made before any bias, so it is made to draw a letter.
            with suppress(RejectedError, IndexError):
                bias = {"logit_bias": {str(self.tokenised("a")[-1]): 100}}
                way = replace(way, options=way.options | bias, numbers=not way.chat)
                reply = self._complete(way, prompt, way.top)
        if len(entries := _entries(reply, way.numbers)) < 2:
            return None
        if len(entries) <= 21:  # Some servers give fewer than were asked for, and say nothing.
            way = replace(way, top=min(way.top, 20))
        if not way.chat and not way.numbers:
            with suppress(RejectedError):  # Others ignore `echo`.
                echoed = _echo(self._complete(way, _PROBE, 1, echo=True))
                way = replace(way, echo=_sum_of_ending(echoed, ",") is not None)
        return way

    def _complete(self, way: Abilities, prompt: Prompt, top: int, **more: Any) -> dict[str, Any]:
        """At temperature 1, it does not matter whether a server scales what it lists."""
        if isinstance(prompt, tuple):
            asked = {"messages": as_dicts(prompt), "logprobs": True, "top_logprobs": top}
        else:
            asked = {"prompt": prompt, "logprobs": top}
        body = {"model": self._model, "temperature": 1, "top_p": 1, **way.options, **asked, **more}
        reply = self._post(_path(way.chat), body)
        used = _dig(reply, "usage", "prompt_tokens")
        with self._counting:
            self.requests += 1
            self.tokens += used if isinstance(used, int) else 0
        return reply

    def _post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """No error is chained, since the client's own hold the request and its key."""
        if self.stopped:
            raise CancelledError
        openai = self._openai
        again = "Replies so far are kept, so repeat the command to go on."
        try:
            content = self._client.post(path, cast_to=bytes, body=body)
        except openai.APITimeoutError:
            raise UserError(
                f"{self.url} did not answer in time. Raise --timeout or lower --concurrency. "
                + again
            ) from None
        except openai.APIConnectionError:
            raise UserError(
                f"{self.url} cannot be reached, or drops the connection. Check the address, and "
                f"that the server is running. {again}"
            ) from None
        except openai.APIStatusError as error:
            self._client.max_retries = _RETRIES
            raise self._refusal(error, again) from None
        self._client.max_retries = _RETRIES
        with suppress(ValueError, RecursionError):
            if isinstance(reply := json.loads(content), dict):
                return reply
        raise UserError(self._unreadable("gave a reply that is not JSON"))

    def _refusal(self, error: Any, again: str) -> UserError:
        status = error.status_code
        if status in (401, 403):  # What the server says then often quotes a part of the key.
            fault = "did not accept the key" if self._key else "wants a key"
            return UserError(f"{self.url} {fault} ({status}). Set {KEY} to one for this server.")
        if status < 400:
            return UserError(f"{self.url} redirects elsewhere. Pass the final address as --server.")
        said = str(
            _dig(error.body, "message") or _dig(error.body, "detail") or error.body or status
        )
        reason = " ".join((said.replace(self._key, "[key]") if self._key else said).split())[:300]
        message = f"{self.url} answered {status}: “{reason}”."
        if status == 429:
            return UserError(f"{message} Lower --concurrency, or check your quota. {again}")
        if status in (408, 409) or (status >= 500 and status != 501):
            return UserError(f"{message} Check the server. {again}")
        if status == 413 or _TOO_LONG.search(reason):
            return _RejectedForLengthError(f"{message} Lower --shots.", status, reason)
        return RejectedError(f"{message} Check --model, the prompt and the text.", status, reason)

    def _unreadable(self, fault: str) -> str:
        return (
            f"{self.url} {fault}. Check that it is an OpenAI-compatible server. Replies so far "
            "are kept, so repeat the command to go on."
        )


def checked_url(url: str) -> str:
    """A bad address is not quoted, since it may hold a key."""
    if any(mark in url for mark in "@?#"):
        raise UserError(
            f"--server has a user name or a query. Pass the bare address, and the key in {KEY}."
        )
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.geturl().rstrip("/")
    raise UserError("--server is not an address. Write it like http://localhost:8000/v1.")


def _path(chat: bool) -> str:
    return "/chat/completions" if chat else "/completions"


def _ways(chat: bool) -> Iterator[Abilities]:
    one: dict[str, Any] = {"max_tokens": 1}
    chats = [one | {"chat_template_kwargs": CHAT_OPTIONS}, one, {"max_completion_tokens": 1}]
    for top in _TOPS:
        yield from (Abilities(chat, top, options) for options in (chats if chat else [one]))


def _dig(tree: Any, *path: str | int) -> Any:
    try:
        for step in path:
            tree = tree[step]
    except (LookupError, TypeError):
        return None
    return tree


def _entries(reply: Any, numbers: bool) -> list[tuple[Token, float]]:
    """The first token's list, from either shape of reply. Empty unless all of it makes sense."""
    given = _dig(reply, "choices", 0, "logprobs")
    entries: list[Any] = []
    if isinstance(top := _dig(given, "content", 0, "top_logprobs"), list):
        entries = [(_dig(e, "id" if numbers else "token"), _dig(e, "logprob")) for e in top]
    elif isinstance(top := _dig(given, "top_logprobs", 0), dict):
        entries = list(top.items())
    entries = [(token, -math.inf if p is None else p) for token, p in entries]  # JSON has no -inf.
    if not all(isinstance(t, str | int) and isinstance(p, float | int) for t, p in entries):
        return []
    total = sum(math.exp(min(p, 1)) for _, p in entries)
    return entries if 0 < total < 1.01 else []


def _summarised(
    entries: Sequence[tuple[Token, float]], wanted: Collection[Token], stripped: bool
) -> list[Any]:
    """An unlisted token has no more than the least listed, nor than all that is left over."""
    found: dict[Token, float] = {}
    for token, log_prob in sorted(entries, key=lambda entry: entry[1]):
        best = str(token).lstrip() if stripped else token
        if best in wanted:
            found[best] = log_prob
    left = max(0, 1 - math.fsum(math.exp(p) for _, p in entries)) + _ROUNDING
    return [list(found.items()), min(math.log(left), *(p for _, p in entries)), best]


def _echo(reply: Any) -> list[tuple[Any, Any]]:
    """The prompt's own tokens and their log-probabilities, less the one token that was written."""
    lists = [_dig(reply, "choices", 0, "logprobs", key) for key in ("tokens", "token_logprobs")]
    if not all(isinstance(values, list) for values in lists) or len(lists[0]) != len(lists[1]):
        return []
    return list(zip(*lists, strict=True))[:-1]


def _sum_of_ending(tokens: Sequence[tuple[Any, Any]], answer: str) -> float | None:
    """Spaces are ignored, since servers differ in whether a token shows the one before it."""
    wanted, text, total = answer.replace(" ", ""), "", 0.0
    for token, log_prob in reversed(tokens):
        if text == wanted and str(token).strip(" "):
            return total
        if not isinstance(log_prob, float | int) or not _UNLIKELY < log_prob <= _ROUNDING:
            break
        text, total = str(token).replace(" ", "") + text, total + log_prob
    return None
