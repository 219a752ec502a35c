"""The tokens in which a served model writes each answer, learnt from the server itself.

They cannot be told from the answer's letters. A vocabulary may hold " sadness", "sad" and "sa",
and the tokenizer still write "sadness" as "s", "ad", "ness".
"""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

from iclscope.errors import UserError
from iclscope.llm.interface import Messages, Request, spaced
from iclscope.llm.server.connection import StatusError
from iclscope.llm.server.listings import Token
from iclscope.llm.server.log_probs import LogProbClient
from iclscope.llm.tokens import shared_length

_CUE = "Label"
_COPIES = 4  # How often a model is shown an answer before it is to write it.
_ECHOED = 256  # More tokens than a cue and an answer have.
_MERGING = 8  # Characters at the end of a prompt that may share a token with the answer.

Form = tuple[Token, ...] | bytes  # An answer's tokens, or its text where they are not known.


@dataclass(frozen=True)
class Echo:
    """`text` is sent after the prompt, and ends in `tokens`. The first `counted` are the score."""

    text: str
    tokens: tuple[str, ...]
    counted: int


@dataclass(frozen=True)
class Spelling:
    """How one answer is written, and if the server can echo it, how to ask for that.

    Two `forms` are the answer without a space before it and with one, if it is not known which a
    chat's reply has.
    """

    forms: tuple[Form, ...]
    echo: Echo | None = None


@dataclass(frozen=True)
class Spellings:
    """The spelling of each answer of a request.

    Attributes:
        closed: Each answer must still take the token that follows it, since one begins another.
        merged: How many characters at the end of the prompt, such as a space, belong to the
            answers' first tokens.
    """

    answers: tuple[Spelling, ...]
    closed: bool = False
    merged: int = 0


class Speller:
    """Learns each set of answers once. Threads may share it."""

    def __init__(self, client: LogProbClient) -> None:
        self._client = client
        self._capabilities = client.capabilities
        self._lock = threading.Lock()
        self._known: dict[tuple[object, ...], Spellings] = {}

    def spell(self, request: Request) -> Spellings:
        cue = _cue(request.prompt) if isinstance(request.prompt, str) else None
        key = (cue, request.answers, request.after)
        with self._lock:
            if key not in self._known:
                self._known[key] = self._learn(cue, request.answers, request.after)
            return self._known[key]

    def _learn(self, cue: str | None, answers: Sequence[str], after: str) -> Spellings:
        if cue is None:
            return self._by_copies(None, answers, after)
        if self._capabilities.numbers:
            return self._by_tokenizer(cue, answers, after)
        if self._capabilities.echo:
            return self._by_echo(cue, answers, after)
        return self._by_copies(cue, answers, after)

    def _by_tokenizer(self, cue: str, answers: Sequence[str], after: str) -> Spellings:
        def numbers(text: str) -> tuple[int, ...]:
            return tuple(number for number, _ in self._client.tokenize(text))

        joined = [numbers(cue + answer) for answer in answers]
        cut = shared_length([numbers(cue), *joined])
        if any(_begins(joined[a], joined[b]) for a, b in _nested_texts(answers)):
            ended = [numbers(cue + answer + after) for answer in answers]
            joined = [whole[: len(own) + 1] for whole, own in zip(ended, joined, strict=True)]
        merged = b"".join(piece for _, piece in self._client.tokenize(cue)[cut:])
        spellings = tuple(Spelling((tokens[cut:],)) for tokens in joined)
        return Spellings(spellings, merged=len(merged.decode(errors="ignore")))

    def _by_echo(self, cue: str, answers: Sequence[str], after: str) -> Spellings:
        def tokens_of(text: str) -> tuple[str, ...]:
            return tuple(token for token, _ in self._client.echo(text, _ECHOED))

        joined = [tokens_of(cue + answer) for answer in answers]
        starts = {_start_of(answer, tokens) for answer, tokens in zip(answers, joined, strict=True)}
        cut = starts.pop() if len(starts) == 1 else None
        if cut is None:
            cut = shared_length([tokens_of(cue), *joined])
        bare, texts = spaced(cue, answers)
        space = cue[len(bare) :]
        if space and all(tokens[cut - 1] == space for tokens in joined):
            space = ""  # It is a token of its own, and so the prompt's.
            texts = list(answers)
        closed = bool(after) and any(_begins(joined[a], joined[b]) for a, b in _nested_texts(texts))
        spellings = []
        for answer, text, tokens in zip(answers, texts, joined, strict=True):
            own = tokens[cut:]
            if closed:
                whole = tokens_of(cue + answer + after)[cut:]
                spellings.append(Spelling((), Echo(answer + after, whole, len(own) + 1)))
            else:
                # A list costs no further request, but it shows a token only by its text.
                listed = own == (text,) and self._capabilities.spaces
                forms = ((text.encode(),),) if listed else ()
                spellings.append(Spelling(forms, Echo(answer, own, len(own))))
        return Spellings(tuple(spellings), merged=len(space))

    def _by_copies(self, cue: str | None, answers: Sequence[str], after: str) -> Spellings:
        bare, texts = (None, answers) if cue is None else spaced(cue, answers)
        forms = [self._copied(bare, text) for text in texts]
        space = (cue or "")[len(bare or "") :].encode()
        if space and all(own[0][:1] == (space,) for own in forms):
            space = b""
            forms = [(own[0][1:],) for own in forms]
        closed = False
        for a, b in _nested_texts(answers):
            first, second = forms[a][0], forms[b][0]
            if isinstance(first, bytes) or isinstance(second, bytes):
                # Tokenizers part words from spaces and marks.
                nested = not answers[b][len(answers[a])].isalnum()
            else:
                nested = _begins(first, second)
            if nested and not self._capabilities.continues and not after:
                raise UserError(
                    f"The label {answers[a]!r} begins the label {answers[b]!r}, and this server "
                    "does not show how likely a reply is to end. Give them names of which none "
                    "begins another, with --label-names."
                )
            closed |= nested
        return Spellings(tuple(map(Spelling, forms)), closed, len(space))

    def _copied(self, cue: str | None, answer: str) -> tuple[Form, ...]:
        """Show the model the answer a few times, and see in which tokens it writes it again."""
        text = answer.encode()
        # A chat template may write a space before a reply, and teach the model to.
        texts = (text, b" " + text) if cue is None else (text,)
        try:
            listings = self._client.write(_copying(cue, answer), len(text) + 1)
        except StatusError as error:
            self._client.blame(error)
            return texts
        written: list[bytes] = []
        for listing in listings:
            if not isinstance(listing.written, bytes):
                break
            written.append(listing.written)
            if b"".join(written) in texts:
                return (tuple(written),)
        listed = listings[0].scores if listings else {}
        return tuple((whole,) if whole in listed else whole for whole in texts)


def _cue(prompt: str) -> str:
    """A short text after which an answer has the same tokens as after `prompt`."""
    end = prompt[-_MERGING:]
    bare = end.rstrip(" ")
    if bare != end and not bare[-1:].isspace():  # No token reaches back across a space.
        return f"{_CUE}:{end[len(bare) :]}"
    marks = re.split(r"\w", end)[-1]
    return _CUE + marks if marks else end


def _copying(cue: str | None, answer: str) -> str | Messages:
    if cue is not None:
        return f"{cue}{answer}\n" * _COPIES + cue
    asked = ("user", f"Reply with exactly this: {answer}")
    return (asked, ("assistant", answer)) * _COPIES + (asked,)


def _nested_texts(answers: Sequence[str]) -> list[tuple[int, int]]:
    """The indices of each pair of answers of which the first begins the second."""
    pairs = permutations(range(len(answers)), 2)
    return [(a, b) for a, b in pairs if answers[b] != answers[a] == answers[b][: len(answers[a])]]


def _begins(first: Sequence[object], second: Sequence[object]) -> bool:
    return second[: len(first)] == first


def _start_of(answer: str, tokens: Sequence[str]) -> int | None:
    """Where in `tokens`, which end in the answer, it begins. None if their text does not show it.

    Spaces are ignored, since servers differ in whether a token shows the one before it.
    """
    rest = answer.replace(" ", "").encode()
    for index in reversed(range(len(tokens))):
        text = tokens[index].replace(" ", "")
        readings = (text.encode(), text.encode("latin-1", errors="backslashreplace"))
        piece = next(filter(rest.endswith, readings), None)
        if piece is None:
            break
        rest = rest.removesuffix(piece)
        if not rest:
            # A token with no text may be a dropped space, or the first part of a character.
            return index if index and tokens[index - 1] else None
    return None
