"""Asking a server for sampled replies, and finding by a few small requests how to.

Servers differ in the name of the token limit, and in whether they refuse, ignore or obey the
temperature, `n`, `seed` and `stop`. Nothing rests on their obeying: replies are asked for until
there are enough, and each is read as it came.
"""

import secrets
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from iclscope.errors import UserError
from iclscope.llm.interface import TOO_LONG, Messages, ReplySampling, as_turns
from iclscope.llm.server.connection import StatusError, dig
from iclscope.llm.server.endpoint import (
    GREEDY,
    NEUTRAL_OPTIONS,
    Endpoint,
    UnscoredError,
    path_of,
    probe,
)
from iclscope.llm.server.replies import Reply, is_from_llama_cpp, prompt_tokens, read_replies
from iclscope.llm.server.truncation import PADDING, TruncationCheck

CHAT_TOKENS = 256  # Room for a label, and for a few sentences around it.
THINKING_TOKENS = 8192

_PROBE_TOKENS = 64
_THINKING_PROBE_TOKENS = 2048
_LEAST_TOKENS = 16  # The least that every server takes as a limit.
_ONE_WORD = (("user", "What follows one, two and three? Reply with one word."),)
_BRIEF = 12  # Words, past which a reply to that is a model's that was not tuned to chat.
_OPEN_QUESTION = "Make up a name of two words for a ship, and write nothing else.\n"
_CHOICES = (8, 4, 2)  # The numbers of replies to a request that are tried.
_SEEDS = 2**31 - 2**10  # A server may add the number of each choice to the seed.


@dataclass(frozen=True)
class SamplingCapabilities:
    """How to ask a server for replies.

    Attributes:
        limit: Its name for the number of tokens to write.
        options: Those that it accepts of the settings which leave the model's probabilities alone.
        thinking_tokens: What the model wrote for a trivial question, if it thinks, and otherwise 0.
        choices: The most independent replies that it gives to one request.
        greedy: Whether it obeys a temperature of 0, for a model that does not think. One that
            thinks may well reach its usual answer less often by its likeliest thoughts.
        takes_seed: Each request then has a seed of its own, so that neither a fixed seed of the
            server's nor a cache before it can repeat one reply.
        takes_stop: Whether it accepts a text at which to end a continuation.
        padding_tokens: How many tokens it counts for `PADDING`, or 0 if it does not count them.
    """

    chat: bool
    limit: str = "max_tokens"
    options: dict[str, float] = field(default_factory=dict)
    thinking_tokens: int = 0
    choices: int = 1
    greedy: bool = False
    takes_seed: bool = False
    takes_stop: bool = False
    padding_tokens: int = 0


@dataclass(frozen=True)
class ReplyQuestion:
    """A prompt, the most tokens to write after it, and the text that would end them."""

    prompt: str | Messages
    tokens: int
    stop: str = ""


class Sampler:
    """Draws the replies to prompts. Threads may share it.

    Attributes:
        sampling: How it samples, for the record.
    """

    def __init__(
        self, endpoint: Endpoint, capabilities: SamplingCapabilities, sampling: ReplySampling
    ) -> None:
        self.endpoint = endpoint
        self.capabilities = replace(capabilities, options=sampling["options"])
        self.sampling = sampling
        self._truncation = TruncationCheck(
            capabilities.chat, capabilities.padding_tokens, self._count
        )

    def replies(self, question: ReplyQuestion, draw: int | None) -> list[Reply]:
        """Return as many replies as `sampling` asks for, first those that are kept."""
        wanted = self.sampling["replies"]
        found: list[Reply] = []
        while len(found) < wanted:
            found += self._batch(question, len(found), draw)
        return found[:wanted]

    def greedy_reply(self, question: ReplyQuestion, draw: int | None) -> Reply:
        """Return the reply at temperature 0."""
        ask = partial(self._ask, _greedy(self.capabilities), question)
        return self.endpoint.kept(["greedy", self._key(question, 0)], ask, draw)[0]

    def missing(self, question: ReplyQuestion) -> int:
        """Return how many of the replies to a question are not kept."""
        wanted = self.sampling["replies"]
        kept = 0
        while kept < wanted:
            batch = self.endpoint.recall(self._key(question, kept))
            if batch is None:
                break
            kept += len(batch)
        return max(0, wanted - kept)

    def answers_probe(self) -> bool:
        """Whether the server still replies to a harmless request."""
        question = ReplyQuestion(probe(self.capabilities.chat), _LEAST_TOKENS)
        return bool(read_replies(_post(self.endpoint, self.capabilities, question)))

    def _batch(self, question: ReplyQuestion, start: int, draw: int | None) -> list[Reply]:
        """Return the replies of one request, of which the first is number `start`."""
        key = self._key(question, start)
        count = min(self.capabilities.choices, self.sampling["replies"] - start)
        fixed = zlib.crc32(ascii([key, draw]).encode())
        seed = (secrets.randbits(32) if draw is None else fixed) % _SEEDS
        ask = partial(self._ask, self.capabilities, question, count, seed, is_first=start == 0)
        return self.endpoint.kept(key, ask, draw)

    def _ask(
        self,
        way: SamplingCapabilities,
        question: ReplyQuestion,
        count: int = 1,
        seed: int = 0,
        *,
        is_first: bool = False,
    ) -> list[Reply]:
        """Send one request. The first for a prompt also shows whether the server cut it."""
        response = _post(self.endpoint, way, question, count, seed)
        if is_first and self._truncation.was_cut(question.prompt, prompt_tokens(response)):
            raise UnscoredError(TOO_LONG)
        replies = read_replies(response)
        if self._needs_room_to_think(question, replies):
            return self._ask(way, replace(question, tokens=THINKING_TOKENS), count, seed)
        if not replies:
            raise self.endpoint.connection.unusable("a reply with no text")
        return replies

    def _needs_room_to_think(self, question: ReplyQuestion, replies: list[Reply]) -> bool:
        """A model may answer a trivial question at once, and think about a real one."""
        cut_short = any(reply["thought"] and reply["ending"] == "cut off" for reply in replies)
        return cut_short and self.capabilities.chat and question.tokens < THINKING_TOKENS

    def _key(self, question: ReplyQuestion, start: int) -> object:
        """The number of replies is no part of it, so a larger number reuses a smaller one's."""
        return ["replies", asdict(question), self.capabilities.options, start]

    def _count(self, prompt: str | Messages) -> int | None:
        return _count(self.endpoint, self.capabilities, prompt)


def find_sampling(endpoint: Endpoint, chat: bool | None) -> SamplingCapabilities:
    """Find how to ask a server for replies.

    With `chat=None`, chats are sent to a model that thinks or that answers a short question
    briefly. Any other gets texts, if the server takes them.
    """
    in_chat = None if chat is False else _first_reply(endpoint, chat=True)
    if isinstance(in_chat, _Attempt) and (chat or in_chat.is_tuned_to_chat):
        return _examined(endpoint, in_chat)
    as_text = None if chat else _first_reply(endpoint, chat=False)
    for attempt in (as_text, in_chat):
        if isinstance(attempt, _Attempt):
            return _examined(endpoint, attempt)
    reasons = ", and ".join(str(reason) for reason in (as_text, in_chat) if reason)
    other = "" if chat is None else f", or leave out --{'chat' if chat else 'no-chat'}"
    raise UserError(
        f"{endpoint.url} gives no reply from {endpoint.model}: {reasons}. Check --model, and that "
        f"the URL ends in /v1{other}."
    )


@dataclass(frozen=True)
class _Attempt:
    """A way of asking that the server accepted, and its response, which holds a reply."""

    way: SamplingCapabilities
    response: object

    @property
    def reply(self) -> Reply:
        return read_replies(self.response)[0]

    @property
    def is_tuned_to_chat(self) -> bool:
        is_brief = 0 < len(self.reply["text"].split()) <= _BRIEF
        return self.reply["thought"] or (self.reply["ending"] == "finished" and is_brief)


def _first_reply(endpoint: Endpoint, chat: bool) -> _Attempt | str:
    """Return the first way of asking that the route accepts, or in words why there is none."""
    reason = ""
    for limit in ("max_tokens", "max_completion_tokens") if chat else ("max_tokens",):
        way = SamplingCapabilities(chat, limit)
        try:
            response = _send(endpoint, chat, _body(endpoint, way, _short_question(way)))
        except StatusError as error:
            if error.ran_out_of_tokens:
                return _Attempt(way, {"choices": [{"text": "", "finish_reason": "length"}]})
            if not error.invalid:
                raise
            reason = f"says “{error.reason}”"
            continue
        if read_replies(response):
            return _Attempt(way, response)
        reason = "gives no text"
    return f"{path_of(chat)} {reason}"


def _examined(endpoint: Endpoint, attempt: _Attempt) -> SamplingCapabilities:
    """Find all else that can be had of a route."""
    way = attempt.way
    if way.chat and attempt.reply["ending"] == "cut off":  # Thinking may show only where it ends.
        response = _post(endpoint, way, ReplyQuestion(_ONE_WORD, _THINKING_PROBE_TOKENS))
        attempt = _Attempt(way, response) if read_replies(response) else attempt
    if way.chat and attempt.reply["thought"]:
        tokens = dig(attempt.response, "usage", "completion_tokens")
        way = replace(way, thinking_tokens=max(1, tokens) if isinstance(tokens, int) else 1)
    way = _with_all_accepted(endpoint, way)
    way = replace(way, greedy=_can_be_greedy(endpoint, way))
    # llama.cpp can abort if it is asked for several replies to a prompt that passes its window. It
    # caches a prompt, so single requests cost it little.
    if not is_from_llama_cpp(attempt.response):
        way = replace(way, choices=_most_choices(endpoint, way))
    plain = _count(endpoint, way, probe(way.chat))
    padded = _count(endpoint, way, probe(way.chat, PADDING))
    return replace(way, padding_tokens=max(0, padded - plain)) if plain and padded else way


def _with_all_accepted(endpoint: Endpoint, way: SamplingCapabilities) -> SamplingCapabilities:
    """Add every setting that the server accepts: all at once, or else one by one."""
    options = {"temperature": 1, **NEUTRAL_OPTIONS}
    fullest = replace(way, options=options, takes_seed=True, takes_stop=not way.chat)
    if _try(endpoint, fullest, _short_question(way)):
        return fullest

    def additions() -> Iterator[SamplingCapabilities]:
        for name, value in options.items():
            yield replace(way, options=way.options | {name: value})
        yield replace(way, takes_seed=True)
        if not way.chat:
            yield replace(way, takes_stop=True)

    for fuller in additions():
        if _try(endpoint, fuller, _short_question(way)):
            way = fuller
    return way


def _most_choices(endpoint: Endpoint, way: SamplingCapabilities) -> int:
    """Return how many replies one request gives. Copies of one reply count as one, unless the
    server gives that reply to a request with another seed too."""
    question = _open_question(way)
    for count in _CHOICES:
        texts = [reply["text"] for reply in _try(endpoint, way, question, count)]
        if len(texts) > 1 and len(set(texts)) == 1:
            others = [reply for seed in (1, 2) for reply in _try(endpoint, way, question, 1, seed)]
            return len(texts) if all(reply["text"] == texts[0] for reply in others) else 1
        if texts:
            return len(texts)
    return 1


def _can_be_greedy(endpoint: Endpoint, way: SamplingCapabilities) -> bool:
    """Whether three replies to an open question are the same at temperature 0."""
    if way.thinking_tokens or "temperature" not in way.options:
        return False
    batches = [_try(endpoint, _greedy(way), _open_question(way), 1, seed) for seed in range(3)]
    return all(batches) and len({batch[0]["text"] for batch in batches}) == 1


def _greedy(way: SamplingCapabilities) -> SamplingCapabilities:
    return replace(way, options=way.options | GREEDY)


def _open_question(way: SamplingCapabilities) -> ReplyQuestion:
    prompt = (("user", _OPEN_QUESTION),) if way.chat else _OPEN_QUESTION
    return ReplyQuestion(prompt, _THINKING_PROBE_TOKENS if way.thinking_tokens else _LEAST_TOKENS)


def _short_question(way: SamplingCapabilities) -> ReplyQuestion:
    if not way.chat:
        return ReplyQuestion(probe(False), _LEAST_TOKENS, stop="\n")
    return ReplyQuestion(
        _ONE_WORD, _THINKING_PROBE_TOKENS if way.thinking_tokens else _PROBE_TOKENS
    )


def _try(
    endpoint: Endpoint,
    way: SamplingCapabilities,
    question: ReplyQuestion,
    count: int = 1,
    seed: int = 0,
) -> list[Reply]:
    """Return the replies, or none if the request is refused. Some gateways refuse with a 500."""
    with suppress(StatusError):
        return read_replies(_post(endpoint, way, question, count, seed, retries=1))
    return []


def _count(endpoint: Endpoint, way: SamplingCapabilities, prompt: str | Messages) -> int | None:
    return prompt_tokens(_post(endpoint, way, ReplyQuestion(prompt, _LEAST_TOKENS)))


def _post(
    endpoint: Endpoint,
    way: SamplingCapabilities,
    question: ReplyQuestion,
    count: int = 1,
    seed: int = 0,
    retries: int | None = None,
) -> object:
    """Send a question. A chat whose token limit is at fault is sent again with none, since the
    limit may be more than the model writes at once, or than the prompt leaves of its window."""
    body = _body(endpoint, way, question, count, seed)
    try:
        return _send(endpoint, way.chat, body, retries)
    except StatusError as error:
        if not (way.chat and (error.too_long or error.blames_token_limit)):
            raise
    del body[way.limit]
    return _send(endpoint, way.chat, body, retries)


def _send(
    endpoint: Endpoint, chat: bool, body: dict[str, object], retries: int | None = None
) -> object:
    """Return the response. One reply that llama.cpp could not read is made an empty one."""
    try:
        return endpoint.connection.post(path_of(chat), body, retries)
    except StatusError as error:
        if not error.reply_was_garbled:
            raise
    return {"choices": [{"text": "", "finish_reason": "stop"}], "timings": {}}


def _body(
    endpoint: Endpoint,
    way: SamplingCapabilities,
    question: ReplyQuestion,
    count: int = 1,
    seed: int = 0,
) -> dict[str, object]:
    body: dict[str, object] = {"model": endpoint.model, way.limit: question.tokens, **way.options}
    if isinstance(question.prompt, str):
        body["prompt"] = question.prompt
    else:
        body["messages"] = as_turns(question.prompt)
    if count > 1:
        body["n"] = count
    if way.takes_seed:
        body["seed"] = seed
    if way.takes_stop and question.stop:
        body["stop"] = [question.stop]
    return body


def sampling_of(capabilities: SamplingCapabilities, replies: int) -> ReplySampling:
    """Return the settings for so many replies, with all that the server can do."""
    settings: ReplySampling = {
        "replies": replies,
        "options": capabilities.options,
        "thinks": capabilities.thinking_tokens > 0,
    }
    if capabilities.greedy:
        settings["greedy"] = True
    return settings


def sampling_like(
    earlier: ReplySampling, capabilities: SamplingCapabilities, url: str
) -> ReplySampling:
    """Return `earlier`, once the server is seen to accept all its settings."""
    for name, value in earlier["options"].items():
        if capabilities.options.get(name) != value:
            raise UserError(
                f"{url} does not accept {name}={value:g}, with which the audit sampled its "
                "replies. Pass the audit's server, or audit this one."
            )
    settings = earlier.copy()  # Its values may have become floats, which some servers refuse.
    settings["options"] = {name: capabilities.options[name] for name in earlier["options"]}
    return settings
