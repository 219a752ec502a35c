"""A language model behind a server, scored by its log-probabilities or else by sampled replies."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Generic, TypedDict, TypeVar, cast

import torch

from iclscope.errors import UserError
from iclscope.identity import fingerprint
from iclscope.llm import letter_case
from iclscope.llm.interface import (
    CUT_OFF,
    MISSES,
    REFUSED,
    TOO_LONG,
    UNREADABLE,
    Advance,
    ExportedRequest,
    ModelRecord,
    ReplySampling,
    Request,
    Score,
    Scores,
    as_turns,
    is_unicode,
    spaced,
    texts_of,
    unheeded,
)
from iclscope.llm.sameness import model_difference, stored_scores
from iclscope.llm.server import sampling
from iclscope.llm.server.capabilities import Capabilities, Discovery, NoLogProbsError
from iclscope.llm.server.connection import StatusError
from iclscope.llm.server.endpoint import Endpoint, UnscoredError, path_of
from iclscope.llm.server.labels import read_label
from iclscope.llm.server.log_probs import LogProbClient
from iclscope.llm.server.replies import Reply
from iclscope.llm.server.sampling import ReplyQuestion, Sampler, SamplingCapabilities
from iclscope.llm.server.spelling import Speller
from iclscope.llm.server.walk import Walk

REPLIES = 8  # For each prompt, where a server gives no log-probabilities and the user no number.

_AT_ONCE = 1000  # Requests that are held in memory.
_CHARACTERS = 4  # In a token, roughly.
_LONGEST_PROMPT = 4_000_000  # Characters, or about a million tokens. No longer one is sent.
_WITNESSES = 8  # Earlier requests that are sent again, to see that the model is the same.
_SPARE_TOKENS = 16  # That a continued text may take beyond its longest answer.

Outcome = TypeVar("Outcome")  # What a server's replies to one request come to.


class _StoredRequest(TypedDict):
    prompt: str | Sequence[Sequence[str]]
    answers: Sequence[str]
    after: str
    any_case: bool


class _Witness(TypedDict, Generic[Outcome]):
    """A request of an earlier command, with what it came to then."""

    request: _StoredRequest
    scores: Outcome


class ServedModel(ABC, Generic[Outcome]):
    """A `LanguageModel` that keeps up to `concurrency` requests under way.

    Args:
        method: What, beside the address and the model's name, sets its stored replies apart.
    """

    def __init__(
        self, endpoint: Endpoint, chat: bool, concurrency: int, method: Sequence[object] = ()
    ) -> None:
        self.name = endpoint.model
        self.chat = chat
        self._endpoint = endpoint
        self._concurrency = concurrency
        self._witnesses_key = ["witnesses", chat, *method]
        self._witnesses: dict[str, _Witness[Outcome]] = endpoint.recall(self._witnesses_key) or {}
        self._verified = not self._witnesses

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Covers the address, the name and the settings. Only `score` sees what model is there."""

    @abstractmethod
    def export(self, request: Request) -> ExportedRequest: ...

    @abstractmethod
    def _ask(self, request: Request, draw: int | None) -> Outcome:
        """Send what one request needs, but for the replies that are kept."""

    @abstractmethod
    def _cost(self, requests: Iterable[Request]) -> str | None:
        """Say what these requests would send, or return None if their replies are all kept."""

    @abstractmethod
    def _is_stored(self, request: Request) -> bool: ...

    @abstractmethod
    def _as_scores(self, outcomes: Sequence[Outcome | str], answers: int) -> Scores:
        """Return the scores of some requests. A text is the reason why one has none."""

    @abstractmethod
    def _blame(self, error: StatusError) -> str:
        """Say why one request is unscored, or raise if a harmless one fails too."""

    def literal(self, text: str) -> str:
        """The server does the tokenising, and decides whether a special token's name is one."""
        return text

    def text(self, request: Request) -> str:
        if isinstance(request.prompt, str):
            return request.prompt
        return "\n\n".join(f"{role}:\n{text}" for role, text in request.prompt)

    def size(self, request: Request) -> int:
        return sum(map(len, texts_of(request.prompt)))

    def overflow(self, request: Request) -> str | None:
        """Send the request, to see whether the server refuses it or cuts it."""
        return "the server's window" if self.score([request]).unscored == (TOO_LONG,) else None

    def cost(self, requests: Iterable[Request]) -> str:
        sendable = (request for request in requests if not self._unsendable(request))
        said = self._cost(sendable) or "Every reply is stored already."
        if self._verified:
            return said
        return (
            f"{said} {len(self._witnesses)} earlier prompts are sent again, to check that the "
            "model is still the same."
        )

    def score(
        self, requests: Iterable[Request], advance: Advance = unheeded, *, draw: int | None = 0
    ) -> Scores:
        if draw is not None and not self._verified:
            self._verify()
            self._verified = True
        stream = iter(requests)
        parts = []
        while chunk := list(islice(stream, _AT_ONCE)):
            outcomes = self._outcomes(chunk, advance, draw)
            parts.append(self._as_scores(outcomes, len(chunk[0].answers)))
        return Scores.join(parts)

    def describe(self) -> ModelRecord:
        return {
            "name": self.name,
            "server": self._endpoint.url,
            "route": "chat" if self.chat else "completions",
        }

    def _sending(self, requests: int, characters: int) -> str:
        return (
            f"Sending about {requests:,} requests with about {characters // _CHARACTERS:,} tokens "
            f"of prompt to {self._endpoint.url}, {self._concurrency} at a time."
        )

    def _exported(self, request: Request, options: object, scoring: str) -> ExportedRequest:
        """`options` is the dictionary of settings that go with the request."""
        exported = cast(ExportedRequest, options).copy()
        if isinstance(request.prompt, str):
            exported["prompt"], exported["answers"] = spaced(request.prompt, request.answers)
        else:
            exported["messages"] = as_turns(request.prompt)
            exported["answers"] = list(request.answers)
        sent = "messages" if self.chat else "prompt"
        exported["after"] = request.after
        exported["scoring"] = f"Send the {sent} to {path_of(self.chat)} {scoring}"
        return exported

    def _outcomes(
        self, chunk: Sequence[Request], advance: Advance, draw: int | None
    ) -> list[Outcome | str]:
        """After a failure nothing more is sent, and requests under way are awaited and kept."""
        distinct = list(dict.fromkeys(chunk))
        sendable = [request for request in distinct if not self._unsendable(request)]
        stored = set(filter(self._is_stored, sendable)) if draw == 0 else set()
        found: dict[Request, Outcome | str] = {}
        with ThreadPoolExecutor(self._concurrency) as pool:
            try:
                jobs = {pool.submit(self._outcome, request, draw): request for request in distinct}
                for job in as_completed(jobs):
                    request = jobs[job]
                    outcome = found[request] = job.result()
                    if draw == 0 and not isinstance(outcome, str):
                        self._consider_as_witness(request, outcome)
                    advance(1, request in stored)
            except BaseException:
                self._endpoint.connection.stopped = True
                pool.shutdown(cancel_futures=True)
                self._endpoint.connection.stopped = False
                raise
        advance(len(chunk) - len(distinct), True)
        return [found[request] for request in chunk]

    def _outcome(self, request: Request, draw: int | None) -> Outcome | str:
        if reason := self._unsendable(request):
            return reason
        try:
            return self._ask(request, draw)
        except UnscoredError as error:
            return str(error)
        except StatusError as error:
            return self._blame(error)

    def _unsendable(self, request: Request) -> str | None:
        if self.size(request) > _LONGEST_PROMPT:
            return TOO_LONG
        return None if is_unicode(request.prompt) else UNREADABLE

    def _consider_as_witness(self, request: Request, outcome: Outcome) -> None:
        """Keep the requests with the lowest fingerprints, which are a fair sample of them all."""
        name = fingerprint(request.prompt, request.answers)
        is_full = len(self._witnesses) == _WITNESSES
        if name in self._witnesses or (is_full and name > max(self._witnesses)):
            return
        if is_full:
            del self._witnesses[max(self._witnesses)]
        stored: _StoredRequest = {
            "prompt": request.prompt,
            "answers": request.answers,
            "after": request.after,
            "any_case": request.any_case,
        }
        self._witnesses[name] = {"request": stored, "scores": outcome}
        self._endpoint.remember(self._witnesses_key, self._witnesses)

    def _verify(self) -> None:
        """Send some requests of earlier commands again, since a name on a server says little."""
        by_answers: dict[int, list[_Witness[Outcome]]] = {}
        for witness in self._witnesses.values():
            by_answers.setdefault(len(witness["request"]["answers"]), []).append(witness)
        for answers, witnesses in by_answers.items():
            requests = [_restored(witness["request"]) for witness in witnesses]
            scores = self._as_scores([witness["scores"] for witness in witnesses], answers)
            difference = model_difference(self, self.describe(), requests, stored_scores(scores))
            if difference:
                raise UserError(
                    f"{self._endpoint.url} no longer answers as it did when the stored replies "
                    f"were made ({difference}), so {self.name} is another model now. Serve the "
                    "old one, or pass another --out."
                )


class LogProbModel(ServedModel[Sequence[Score]]):
    """Scores each answer as a local model would, or else marks its score as an upper bound."""

    _SCORING = (
        "at temperature 1 with no penalty, and ask for log-probabilities. An answer's score is the "
        "sum of the log-probabilities of the tokens in which the model's tokenizer writes it, each "
        "given those before it. If one answer's tokens begin another's, each also takes the token "
        "that follows it: the first of after, or else the end of the turn."
    )

    def __init__(self, client: LogProbClient, concurrency: int) -> None:
        super().__init__(client.endpoint, client.capabilities.chat, concurrency)
        self._client = client
        self._speller = Speller(client)

    @property
    def fingerprint(self) -> str:
        return fingerprint(self._endpoint.fingerprint, self.chat, self._client.capabilities.options)

    def _cost(self, requests: Iterable[Request]) -> str | None:
        count = characters = 0
        for request in requests:
            if not self._is_stored(request):
                count += 1
                characters += self.size(request)
        if not count:
            return None
        further = " A label that is not one listed token takes further requests."
        return self._sending(count, characters) + (
            further if self._client.capabilities.continues else ""
        )

    def export(self, request: Request) -> ExportedRequest:
        scoring = f"{self._SCORING} {letter_case.IN_WORDS}" if request.any_case else self._SCORING
        return self._exported(request, self._client.capabilities.options, scoring)

    def _ask(self, request: Request, draw: int | None) -> list[Score]:
        walk = self._walk(request, draw)
        scores = walk.scores()
        opening, log_prob = walk.first.likeliest
        others = letter_case.in_other_cases(request, opening)
        if not others or log_prob <= letter_case.LIKELY:
            return scores
        scored = [(other, self._walk(other, draw).scores()) for other in others]
        return letter_case.add_cases([(request, scores), *scored])

    def _walk(self, request: Request, draw: int | None) -> Walk:
        return Walk(self._client, request, self._speller.spell(request), draw)

    def _is_stored(self, request: Request) -> bool:
        return self._client.has(self._walk(request, 0).question)

    def _as_scores(self, outcomes: Sequence[Sequence[Score] | str], answers: int) -> Scores:
        return Scores.from_outcomes(outcomes, answers)

    def _blame(self, error: StatusError) -> str:
        return self._client.blame(error)


class _Votes(TypedDict):
    """One request's row of `Scores.counts`, and of `Scores.greedy`."""

    counts: list[int]
    greedy: list[bool]


class SampledModel(ServedModel[_Votes]):
    """Scores each answer by the share of some sampled replies that give it.

    Args:
        cause: Why it is sampled, as a sentence, unless the user asked for that.
    """

    def __init__(self, sampler: Sampler, concurrency: int, cause: str | None) -> None:
        method = ["sampled", sampler.sampling["options"]]
        super().__init__(sampler.endpoint, sampler.capabilities.chat, concurrency, method)
        self._sampler = sampler
        self._cause = cause

    @property
    def fingerprint(self) -> str:
        return fingerprint(self._endpoint.fingerprint, self.chat, self._sampler.sampling)

    def describe(self) -> ModelRecord:
        record = super().describe()
        record["sampling"] = self._sampler.sampling
        return record

    def _cost(self, requests: Iterable[Request]) -> str | None:
        capabilities = self._sampler.capabilities
        count = characters = replies = most_tokens = 0
        unfinished = []  # The size of each prompt that lacks replies.
        for request in requests:
            question = self._question(request)
            missing = self._sampler.missing(question)
            batches = math.ceil(missing / capabilities.choices)
            count += batches
            characters += batches * self.size(request)
            replies += missing
            if missing:
                unfinished.append(self.size(request))
            most_tokens = max(most_tokens, question.tokens)
        if not count:
            return None
        sentences = [
            self._sending(count, characters),
            f"They ask for {replies:,} sampled replies, {self._sampler.sampling['replies']} for "
            f"each prompt, of up to {most_tokens:,} tokens each.",
        ]
        if self._sampler.sampling.get("greedy"):
            sentences.append(
                f"Prompts whose replies differ take up to {len(unfinished):,} more requests, with "
                f"about {sum(unfinished) // _CHARACTERS:,} tokens."
            )
        if capabilities.thinking_tokens > 1:
            sentences.append(
                f"The model thinks first, and took {capabilities.thinking_tokens:,} tokens over a "
                f"trivial question, so expect at least {replies * capabilities.thinking_tokens:,} "
                "tokens of reply."
            )
        return "\n".join(filter(None, [self._cause, " ".join(sentences)]))

    def export(self, request: Request) -> ExportedRequest:
        settings = self._sampler.sampling
        part = "after any thinking" if self.chat else "on its first line"
        unless = "a one-sided sign test of the two highest counts passes at 5%"
        if settings.get("greedy"):
            unless = (
                f"a reply at temperature 0 gives the leading answer, or gives none and {unless}"
            )
        scoring = (
            f"for {settings['replies']} replies, with the settings that stand here and up to "
            f"{self._question(request).tokens:,} tokens. Count the whole replies that give one "
            f"answer and name no other, {part} and whatever their letter case. The answers have "
            "between them the share of the replies that count, and divide it by their counts, with "
            "1/2 added to each. An answer's score is the logarithm of its part. If the replies "
            f"differ, give no answer unless {unless}."
        )
        return self._exported(request, settings["options"], scoring)

    def _ask(self, request: Request, draw: int | None) -> _Votes:
        question = self._question(request)
        answers = range(len(request.answers))
        read = partial(self._read, question=question, answers=request.answers)
        outcomes = list(map(read, self._sampler.replies(question, draw)))
        counts = [outcomes.count(outcome) for outcome in (*answers, *MISSES)]
        greedy = None
        is_divided = 0 < max(counts[: len(answers)]) < len(outcomes)
        if is_divided and self._sampler.sampling.get("greedy"):
            greedy = read(self._sampler.greedy_reply(question, draw))
        return {"counts": counts, "greedy": [greedy == answer for answer in answers]}

    def _question(self, request: Request) -> ReplyQuestion:
        if not isinstance(request.prompt, str):
            thinks = self._sampler.sampling["thinks"]
            tokens = sampling.THINKING_TOKENS if thinks else sampling.CHAT_TOKENS
            return ReplyQuestion(request.prompt, tokens)
        # The last character of `after` stands for the start of the next example.
        ending, line_break, _ = request.after[:-1].partition("\n")
        stop = ending + line_break
        if request.after and not stop.strip(" "):
            raise UserError(
                "A sampled reply would not show where its label ends, since only spaces follow a "
                "label. Use a --separator with a line break, or --chat."
            )
        longest = max(len(answer.encode(errors="replace")) for answer in request.answers)
        return ReplyQuestion(request.prompt.rstrip(" "), longest + _SPARE_TOKENS, stop)

    def _read(self, reply: Reply, question: ReplyQuestion, answers: tuple[str, ...]) -> int | str:
        """Return the index of the answer that a reply gives, or which of `MISSES` it is."""
        if reply["ending"] == "refused":
            return REFUSED
        text = reply["text"].lstrip()
        is_whole = reply["ending"] == "finished"
        if not self.chat:  # A model that continues a text goes on to invent the next example.
            for end in filter(None, (question.stop, "\n")):
                text, found, _ = text.partition(end)
                is_whole = is_whole or bool(found)
        return read_label(text, answers) if is_whole else CUT_OFF

    def _is_stored(self, request: Request) -> bool:
        return not self._sampler.missing(self._question(request))

    def _as_scores(self, outcomes: Sequence[_Votes | str], answers: int) -> Scores:
        no_reply: _Votes = {"counts": [0] * (answers + len(MISSES)), "greedy": [False] * answers}
        rows = [no_reply if isinstance(outcome, str) else outcome for outcome in outcomes]
        return Scores.from_counts(
            torch.tensor([row["counts"] for row in rows]),
            [outcome if isinstance(outcome, str) else None for outcome in outcomes],
            torch.tensor([row["greedy"] for row in rows]),
        )

    def _blame(self, error: StatusError) -> str:
        return error.as_reason(self._sampler.answers_probe)


def by_log_probs(endpoint: Endpoint, chat: bool | None, concurrency: int) -> LogProbModel:
    """Return the model, or raise `NoLogProbsError` if the server gives none for it."""
    discovery = Discovery(endpoint.connection, endpoint.model)
    stored = endpoint.kept(["capabilities", chat], lambda: asdict(discovery.find(chat)))
    return LogProbModel(LogProbClient(endpoint, Capabilities(**stored)), concurrency)


def by_sampling(
    endpoint: Endpoint,
    chat: bool | None,
    concurrency: int,
    replies: int | ReplySampling,
    cause: str | None = None,
) -> SampledModel:
    """Return the model, given the number of replies or the record of an earlier sampling."""
    key = ["sampling capabilities", chat]
    if stored := endpoint.recall(key):
        capabilities = SamplingCapabilities(**stored)
    else:
        capabilities = sampling.find_sampling(endpoint, chat)
        endpoint.remember(key, asdict(capabilities))
    if isinstance(replies, int):
        settings = sampling.sampling_of(capabilities, replies)
    else:
        settings = sampling.sampling_like(replies, capabilities, endpoint.url)
    return SampledModel(Sampler(endpoint, capabilities, settings), concurrency, cause)


def by_either(
    endpoint: Endpoint, chat: bool | None, concurrency: int
) -> LogProbModel | SampledModel:
    """Return the model by its log-probabilities if the server gives them, and else by sampling.

    The choice is kept with the replies, so that a command goes on as it began.
    """
    key = ["no log-probabilities", chat]
    cause = endpoint.recall(key)
    if cause is None:
        try:
            return by_log_probs(endpoint, chat, concurrency)
        except NoLogProbsError as error:
            cause = f"{error} Its replies are sampled."
    model = by_sampling(endpoint, chat, concurrency, REPLIES, cause)
    endpoint.remember(key, cause)
    return model


def _restored(stored: _StoredRequest) -> Request:
    prompt = stored["prompt"]
    return Request(
        prompt if isinstance(prompt, str) else tuple((role, text) for role, text in prompt),
        tuple(stored["answers"]),
        stored["after"],
        any_case=stored["any_case"],
    )
