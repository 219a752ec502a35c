"""How to ask a server for log-probabilities, found by a few small requests."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from iclscope.errors import UserError
from iclscope.llm.interface import Messages, as_turns
from iclscope.llm.server.connection import Connection, StatusError, dig
from iclscope.llm.server.endpoint import GREEDY, NEUTRAL_OPTIONS, PROBE, path_of, probe
from iclscope.llm.server.listings import Listing, Token, echoed, read_listings
from iclscope.llm.server.replies import (
    THOUGHT_BEGINS,
    is_from_llama_cpp,
    prompt_tokens,
    shows_reasoning,
)
from iclscope.llm.server.truncation import PADDING
from iclscope.llm.tokens import CHAT_OPTIONS

Prompt = str | Messages | list[str | int]  # The last is a text, and the numbers of further tokens.

_TOPS = (2000, 20, 5)  # Own servers list any number, most others 20, TGI 5.
_FIRST_TOP = 100
_WHOLE_VOCABULARY = 1_000_000
_NO_EFFORT = {"reasoning_effort": "none"}
_NO_THINKING = {"chat_template_kwargs": CHAT_OPTIONS, **_NO_EFFORT}
_PREFILL = {"continue_final_message": True, "add_generation_prompt": False}
_SAME_LIST = 0.5  # Nats within which a list is the same one, and not scaled by the temperature.


class NoLogProbsError(UserError):
    """No route gives the log-probabilities of a label. The text is one sentence that says why."""


@dataclass(frozen=True)
class Capabilities:
    """How to ask a server, and what can be had of it.

    Attributes:
        top: The most tokens that a reply may list.
        limit: Its name for the number of tokens to write.
        options: What goes with every request, so that it lists the model's own probabilities.
        greedy: It can be made to write its likeliest tokens.
        lists_when_greedy: It then still lists the model's own probabilities.
        echo: It gives the log-probabilities of the prompt's own tokens.
        spaces: What it echoes keeps the space that begins a token.
        letter: For llama.cpp, the number of a token that is a whole letter.
        padding_tokens: How many tokens it counts for `PADDING`, or 0 if it does not count them.
        counts_exactly: It counts one more token for each that is added to a reply.
        prefill: The options with which a chat's last turn is continued, if it can be.
    """

    chat: bool
    top: int
    limit: str = "max_tokens"
    options: Mapping[str, object] = field(default_factory=dict)
    greedy: bool = False
    lists_when_greedy: bool = False
    echo: bool = False
    spaces: bool = True
    letter: int | None = None
    padding_tokens: int = 0
    counts_exactly: bool = False
    prefill: Mapping[str, bool] | None = None

    @property
    def path(self) -> str:
        return path_of(self.chat)

    @property
    def numbers(self) -> bool:
        """Whether its tokenizer can be asked, and a prompt may end in token numbers."""
        return self.letter is not None and not self.chat

    @property
    def continues(self) -> bool:
        """Whether it can be asked what follows the beginning of an answer."""
        return not self.chat or self.prefill is not None

    @property
    def tops(self) -> list[int]:
        """How many tokens to ask for at first, and then if a label is not among them."""
        whole = [] if self.letter is None else [_WHOLE_VOCABULARY]
        return sorted({min(self.top, _FIRST_TOP), self.top, *whole})

    def body(self, model: str, prompt: Prompt, top: int, length: int = 1) -> dict[str, object]:
        """Return the request for `length` tokens, with a list of `top` at each."""
        body: dict[str, object] = {
            "model": model,
            "temperature": 1,
            self.limit: length,
            **self.options,
        }
        if length > 1 and self.lists_when_greedy:
            body |= GREEDY
        if length == 1 and self.letter is not None:
            # llama.cpp lists nothing if the token that it draws is part of a character. Its list
            # is made before any bias, so it is made to draw a letter.
            body["logit_bias"] = {str(self.letter): 100}
        if not isinstance(prompt, tuple):
            return body | {"prompt": prompt, "logprobs": top}
        if prompt[-1][0] == "assistant":
            body |= self.prefill or {}
        return body | {"messages": as_turns(prompt), "logprobs": True, "top_logprobs": top}


def continued(prompt: str | Messages, reply: str) -> str | Messages:
    """Return the prompt with its reply begun. A chat template writes any space before that."""
    if isinstance(prompt, str):
        return prompt + reply
    return (*prompt, ("assistant", reply.removeprefix(" ")))


def tokenize(connection: Connection, model: str, text: str) -> list[tuple[int, bytes]]:
    """Return the number and the bytes of each token of a text, by llama.cpp's tokenizer."""
    body = {"model": model, "content": text, "add_special": False, "with_pieces": True}
    response = connection.post(f"{connection.url.removesuffix('/v1')}/tokenize", body)
    try:
        return [(int(token["id"]), _piece(token["piece"])) for token in dig(response, "tokens")]
    except (LookupError, TypeError, ValueError):
        raise connection.unusable("no tokens for a text") from None


def _piece(shown: str | list[int]) -> bytes:
    return shown.encode() if isinstance(shown, str) else bytes(shown)


class Discovery:
    """Tries the ways of asking, most telling first. A rejected request costs nothing."""

    def __init__(self, connection: Connection, model: str) -> None:
        self._connection = connection
        self._model = model

    def find(self, chat: bool | None) -> Capabilities:
        """With `chat=None`, completions if they give log-probabilities, and otherwise a chat."""
        reasons = []
        for route in [False, True] if chat is None else [chat]:
            found = self._try_route(route)
            if isinstance(found, Capabilities):
                return found
            reasons.append(f"{path_of(route)} {found}")
        raise NoLogProbsError(
            f"{self._connection.url} gives no log-probabilities for {self._model}: "
            f"{', and '.join(reasons)}."
        )

    def _try_route(self, chat: bool) -> Capabilities | str:
        """Return what the route can do, or in words why it is of no use."""
        for way in _ways(chat):
            try:
                response = self._post(way, probe(chat))
            except StatusError as error:
                # OpenAI refuses log-probabilities with a 403, and some gateways with a 500.
                if not (error.invalid or error.status == 403 or "logprobs" in error.reason):
                    raise
                reason = "forbids it (403)" if error.status == 403 else f"says “{error.reason}”"
                if error.no_route or not error.invalid:
                    break
            else:
                return self._examined(way, response)
        return reason

    def _examined(self, way: Capabilities, response: object) -> Capabilities | str:
        if is_from_llama_cpp(response):
            with suppress(StatusError, IndexError):
                way = replace(way, letter=tokenize(self._connection, self._model, "a")[-1][0])
        way = self._with_options(way, {**NEUTRAL_OPTIONS, **(_NO_THINKING if way.chat else {})})
        for _ in range(3):  # A server lists nothing if the token that it draws ends the text.
            response = self._post(way, probe(way.chat))
            found = read_listings(response, way.top, way.numbers)
            if found:
                break
        if not found or len(found[0].scores) < 2:
            return "leaves them out"
        if way.chat and _thinks(response, found[0]):
            return "gives only those of its thinking"
        if len(found[0].scores) <= 21:  # Some give fewer than were asked for, and say nothing.
            way = replace(way, top=min(way.top, 20))
        way = self._with_counts(way, prompt_tokens(response))
        if way.numbers:
            return way
        way = way if way.chat else self._with_echo(way)
        return way if way.echo else self._with_greedy(way, found[0])

    def _with_options(self, way: Capabilities, options: Mapping[str, object]) -> Capabilities:
        """Add those of the options that the server accepts."""
        fuller = replace(way, options={**way.options, **options})
        if not isinstance(self._ask(fuller, probe(way.chat)), StatusError):
            return fuller
        if len(options) > 1:
            for name, value in options.items():
                way = self._with_options(way, {name: value})
        return way

    def _with_counts(self, way: Capabilities, count: int | None) -> Capabilities:
        """Find whether `usage` shows a prompt that was cut, and a reply that was continued."""
        padded = self._count(way, probe(way.chat, PADDING))
        if not count or not padded or padded <= count:
            return way
        way = replace(way, padding_tokens=padded - count)
        start = probe(way.chat, "" if way.chat else "\n")
        count = self._count(way, start) or 0
        for prefill in (_PREFILL, {}) if way.chat else (None,):
            trial = replace(way, prefill=prefill, counts_exactly=True)
            added = enumerate(("A", "A?"), start=1)
            if all(self._count(trial, continued(start, text)) == count + n for n, text in added):
                return trial
        return way

    def _with_echo(self, way: Capabilities) -> Capabilities:
        response = self._ask(replace(way, top=1), PROBE, echo=True)
        tokens = [] if isinstance(response, StatusError) else echoed(response)
        if not tokens or tokens[-1][1] is None:  # Some servers ignore `echo`.
            return way
        text = "".join(token for token, _ in tokens)
        return replace(way, echo=text.endswith(","), spaces=text.endswith(PROBE))

    def _with_greedy(self, way: Capabilities, sampled: Listing) -> Capabilities:
        body = way.body(self._model, probe(way.chat), way.top) | GREEDY
        try:
            response = self._connection.post(way.path, body, retries=1)
        except UserError:  # However it fails, scores need no greedy reply to be right.
            return way
        found = read_listings(response, way.top, way.numbers)
        same = bool(found) and _agree(sampled, found[0])
        return replace(way, greedy=True, lists_when_greedy=same)

    def _count(self, way: Capabilities, prompt: Prompt) -> int | None:
        response = self._ask(replace(way, top=1), prompt)
        return None if isinstance(response, StatusError) else prompt_tokens(response)

    def _post(self, way: Capabilities, prompt: Prompt, **more: object) -> object:
        body = way.body(self._model, prompt, way.top) | more
        try:
            return self._connection.post(way.path, body)
        except StatusError as error:
            if error.status != 500 or "\ufffd" not in error.reason:
                raise
        # llama.cpp fails if it draws part of a character. Its list does not depend on the draw.
        return self._connection.post(way.path, body | {"temperature": 0})

    def _ask(self, way: Capabilities, prompt: Prompt, **more: object) -> object:
        """Return the response, or the `StatusError` with which the server objects to it."""
        try:
            return self._post(way, prompt, **more)
        except StatusError as error:
            if not error.invalid:
                raise
            return error


def _ways(chat: bool) -> Iterator[Capabilities]:
    for top in _TOPS:
        yield Capabilities(chat, top)
        if chat:
            yield Capabilities(chat, top, "max_completion_tokens")
            yield Capabilities(chat, top, "max_completion_tokens", _NO_EFFORT)


def _thinks(response: object, first: Listing) -> bool:
    """Whether a chat's reply opens with thinking, and so not with a label."""
    opening = first.likeliest[0].strip()
    return shows_reasoning(dig(response, "choices", 0, "message")) or bool(
        THOUGHT_BEGINS.match(opening)
    )


def _agree(first: Listing, second: Listing) -> bool:
    """Whether the two likeliest tokens of one list have the same log-probabilities in another."""
    likeliest: Sequence[Token] = sorted(first.scores, key=first.scores.__getitem__)[-2:]
    return all(
        token in second.scores
        and abs(first.scores[token].log_prob - second.scores[token].log_prob) < _SAME_LIST
        for token in likeliest
    )
