"""A language model whose weights are here, with scores that can be kept in the cache."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from iclscope.cache import Cache
from iclscope.errors import UserError
from iclscope.identity import fingerprint
from iclscope.llm import letter_case
from iclscope.llm.fingerprint import settings_fingerprint, weights_fingerprint
from iclscope.llm.interface import (
    TOO_LONG,
    UNREADABLE,
    Advance,
    ExportedRequest,
    ModelRecord,
    Request,
    Score,
    Scores,
    as_turns,
    is_unicode,
    spaced,
    texts_of,
    unheeded,
)
from iclscope.llm.models import is_seq2seq
from iclscope.llm.scorer import Scorer, Seq2SeqScorer
from iclscope.llm.tokens import CHAT_OPTIONS, Encoder, TokenQuery

FORMAT_VERSION = 2

_CHUNK = 100  # Queries that are cached together, and so the most that an interruption loses.
_SUM = "The answer's score is the sum of the log-probabilities of"
_AS_TEXT = (
    "Tokenise the prompt and an answer as one text, less any token that the tokenizer adds at the "
    f"end. {_SUM} all the tokens."
)
_AS_CHAT = (
    "Tokenise the messages by apply_chat_template, with add_generation_prompt=True and "
    f"chat_template_kwargs, on the model's date, and with any lead_in after them. Append an "
    f"answer's answer_tokens. {_SUM} those."
)
_AS_TARGET = (
    "Tokenise the prompt for the encoder, and pass an answer's answer_tokens as labels. "
    f"{_SUM} those."
)


class LocalModel:
    """A `LanguageModel` from a loaded model and its tokenizer.

    With a `cache`, no chunk of queries is ever scored twice. A chunk is kept under a hash of the
    model and the tokens, so other data, templates, weights or adapters are never answered from an
    old result. `chat=None` uses a chat if the model has a template.

    Attributes:
        network: The `transformers` model.
    """

    def __init__(
        self,
        name: str,
        model: Any,
        tokenizer: Any,
        chat: bool | None = None,
        batch_size: int | None = None,
        cache: Cache | None = None,
        today: date | None = None,
    ) -> None:
        seq2seq = is_seq2seq(model.config)
        has_chat = bool(tokenizer.chat_template) and not seq2seq
        if chat and not has_chat:
            raise UserError("The model has no chat template. Leave out --chat.")
        self.name = name
        self.chat = has_chat if chat is None else chat
        self._cache = cache
        self.network = model
        self.tokenizer = tokenizer
        self.encoder = Encoder(tokenizer, today, seq2seq)
        self.scorer = (Seq2SeqScorer if seq2seq else Scorer)(model, batch_size)

    @cached_property
    def fingerprint(self) -> str:
        """Covers the weights, the config, the active adapters, the tokenizer and its template."""
        return fingerprint(self._network_fingerprint, self.encoder.settings, self.chat)

    def literal(self, text: str) -> str:
        return self.encoder.literal(text)

    def text(self, request: Request) -> str:
        prompt = request.prompt
        if not isinstance(prompt, str):
            prompt = self.encoder.rendered(prompt) + self.encoder.lead_in(prompt)
        return self.encoder.readable(prompt)

    def size(self, request: Request) -> int:
        if not is_unicode(request.prompt):
            return 0
        estimate = self.encoder.size_past(texts_of(request.prompt), self.scorer.window)
        return estimate or self.scorer.length(self.encoder.query(request))

    def overflow(self, request: Request) -> str | None:
        window = self.scorer.window
        return f"the model's window of {window:,} tokens" if self.size(request) > window else None

    def cost(self, requests: Iterable[Request]) -> None:
        return None

    def score(
        self,
        requests: Iterable[Request],
        advance: Advance = unheeded,
        *,
        draw: int | None = 0,
        features: bool = False,
    ) -> Scores:
        """`features` are large, so they are dropped unless asked for. Every `draw` is alike."""
        stream = iter(requests)
        parts = []
        while chunk := list(islice(stream, _CHUNK)):
            scores = self._score_requests(chunk, advance, features)
            self._add_other_cases(chunk, scores)
            parts.append(scores)
        return Scores.join(parts)

    def score_tokens(
        self, queries: Iterable[TokenQuery], advance: Advance, features: bool = False
    ) -> Scores:
        """Score queries that are already tokens. One that is past the window raises."""
        stream = iter(queries)
        parts = []
        while chunk := list(islice(stream, _CHUNK)):
            parts.append(self._score_chunk(chunk, advance, features))
        return Scores.join(parts)

    def describe(self) -> ModelRecord:
        folder = Path(self.name).expanduser()
        return {
            "name": str(folder.resolve()) if folder.is_dir() else self.name,
            "server": None,
            "weights": self._weights,
            "device": str(self.scorer.device),
            "dtype": str(self.network.dtype).removeprefix("torch."),
            "date": self.encoder.today.isoformat(),
        }

    def export(self, request: Request) -> ExportedRequest:
        exported = self._exported(request)
        if request.any_case:
            exported["scoring"] += f" {letter_case.IN_WORDS}"
        return exported

    def _exported(self, request: Request) -> ExportedRequest:
        query = self.encoder.query(request)
        prompt = request.prompt
        plain = self.encoder.readable
        tokens = [list(answer) for answer in query.answers]
        if not isinstance(prompt, str):
            messages = as_turns(tuple((role, plain(text)) for role, text in prompt))
            exported: ExportedRequest = {
                "messages": messages,
                "chat_template_kwargs": CHAT_OPTIONS,
                "answer_tokens": tokens,
                "scoring": _AS_CHAT,
            }
            if lead_in := self.encoder.lead_in(prompt):
                exported["lead_in"] = lead_in
            return exported
        if self.encoder.seq2seq:
            return {
                "prompt": plain(prompt).rstrip(),
                "answer_tokens": tokens,
                "scoring": _AS_TARGET,
            }
        bare, answers = spaced(plain(prompt), list(map(plain, request.answers)))
        if query != self.encoder.query(replace(request, after="")):
            decode = self.encoder.tokenizer.decode
            ends = (decode(whole)[len(decode(whole[:-1])) :] for whole in query.answers)
            answers = [answer + end for answer, end in zip(answers, ends, strict=True)]
        return {"prompt": bare, "answers": answers, "scoring": _AS_TEXT}

    @cached_property
    def _weights(self) -> str:
        return weights_fingerprint(self.network)

    @cached_property
    def _network_fingerprint(self) -> str:
        """A fingerprint of all that turns tokens into scores."""
        settings = settings_fingerprint(self.network)
        return fingerprint(FORMAT_VERSION, self._weights, settings, self.network.dtype)

    def _query_or_reason(self, request: Request) -> TokenQuery | str:
        if not is_unicode(request.prompt):
            return UNREADABLE
        if self.encoder.size_past(texts_of(request.prompt), self.scorer.window):
            return TOO_LONG
        query = self.encoder.query(request)
        if self.scorer.length(query) > self.scorer.window:
            return TOO_LONG
        return query if self.encoder.can_write(request.row) else UNREADABLE

    def _score_requests(self, chunk: list[Request], advance: Advance, features: bool) -> Scores:
        outcomes = [self._query_or_reason(request) for request in chunk]
        queries = [outcome for outcome in outcomes if isinstance(outcome, TokenQuery)]
        if len(queries) == len(chunk):
            return self._score_chunk(queries, advance, features)
        advance(len(chunk) - len(queries), True)
        bounds = torch.zeros(len(chunk), len(chunk[0].answers))
        reasons = tuple(outcome if isinstance(outcome, str) else None for outcome in outcomes)
        scores = Scores(bounds, bounds.bool(), bounds.bool(), torch.empty(0, 0), reasons)
        if not queries:
            return scores
        found = self._score_chunk(queries, advance, features)
        scores.log_probs[scores.scored] = found.log_probs
        scores.exact[scores.scored] = found.exact
        scores.greedy[scores.scored] = found.greedy
        openings = iter(found.openings)
        placed = tuple(-1 if reason else next(openings) for reason in reasons)
        return replace(scores, features=found.features, openings=placed)

    def _add_other_cases(self, chunk: list[Request], scores: Scores) -> None:
        """Change the scores of each reply that opens with an answer in another letter case."""
        others: dict[int, list[Request]] = {}
        for index, token in enumerate(scores.openings):
            opening = self.encoder.tokenizer.decode([token]) if token >= 0 else ""
            cases = letter_case.in_other_cases(chunk[index], opening)
            # To a tokenizer that ignores case, they are all one.
            if cases and self.encoder.query(cases[0]) != self.encoder.query(chunk[index]):
                others[index] = cases
        if not others:
            return
        asked = [request for cases in others.values() for request in cases]
        found = self._score_requests(asked, unheeded, features=False)
        rows = {request: _row(found, n) for n, request in enumerate(asked) if found.scored[n]}
        for index, cases in others.items():
            scored = [(chunk[index], _row(scores, index))]
            scored += [(request, rows[request]) for request in cases if request in rows]
            totals = letter_case.add_cases(scored)
            scores.log_probs[index] = torch.tensor([total.log_prob for total in totals])

    def _score_chunk(self, chunk: list[TokenQuery], advance: Advance, features: bool) -> Scores:
        if self._cache is None:
            return self._compute(chunk, advance, features)
        tokens = [(query.context, query.answers) for query in chunk]
        key = scores_key(fingerprint(self._network_fingerprint, features, repr(tokens)))
        if stored := self._cache.get(key):
            with suppress(SafetensorError):  # A damaged entry is made again.
                scores = _decoded(stored)
                advance(len(chunk), True)
                return scores
        scores = self._compute(chunk, advance, features)
        self._cache.put([(key, _encoded(scores))])
        return scores

    def _compute(self, chunk: list[TokenQuery], advance: Advance, features: bool) -> Scores:
        scores = self.scorer.score(chunk, lambda count: advance(count, False))
        return scores if features else replace(scores, features=scores.features[:0].clone())


def scores_key(name: str) -> list[str]:
    """Return the cache's key for the scores of the chunk of queries that has this fingerprint."""
    return ["scores", name]


def _encoded(scores: Scores) -> bytes:
    tensors = {
        "log_probs": scores.log_probs,
        "greedy": scores.greedy,
        "features": scores.features,
        "openings": torch.tensor(scores.openings),
    }
    return safetensors.torch.save(tensors)


def _decoded(stored: bytes) -> Scores:
    tensors = safetensors.torch.load(stored)
    return Scores(
        log_probs=tensors["log_probs"],
        exact=torch.ones_like(tensors["greedy"]),
        greedy=tensors["greedy"],
        features=tensors["features"],
        openings=tuple(tensors["openings"].tolist()),
    )


def _row(scores: Scores, index: int) -> list[Score]:
    return [Score(log_prob, True) for log_prob in scores.log_probs[index].tolist()]
