"""Prompts and their candidate answers as tokens, cut where the tokenizer itself would cut them."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from itertools import pairwise
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from jinja2 import TemplateError

from iclscope.errors import UserError
from iclscope.llm.interface import Messages, Request, as_turns, spaced

TokenIds = tuple[int, ...]

# A model that would think first is asked for its answer at once. Other templates ignore this.
CHAT_OPTIONS = {"enable_thinking": False}

# Unicode noncharacters, which are reserved for use inside a program.
_BREAK = "\ufdd0"  # Parts a special token's name in a user's text.
_ANSWER = "\ufdd2"  # Stands for the answer in a chat template.
_OPEN_THOUGHT = re.compile(r"([<\[])([\w:]*think\w*[>\]])\s*\Z", re.IGNORECASE)
_EMPTY_THOUGHT = re.compile(r"\s*<([\w:]*think\w*)>\s*</\1>\s*")
_TAIL = 48  # Characters of a prompt that are tokenised again with each answer.
_OPENING = 8  # Characters by which the opening of a reply is known again.
_OVERLAP = 2  # Tokens before the cut on which the tail must agree with the whole prompt.
_PIECE = 20_000  # Characters that are tokenised at once, when a long text is only measured.
_SEAM = 8  # Tokens that a cut between two such pieces may add.
_WIDEST = 100  # Characters for each token of the window, past which no text is read.
_FEW_LOST = 3  # Characters that a tokenizer may lose of a row that is still readable.
_SHARE_LOST = 0.1  # The share that it may lose of a longer one.


@dataclass(frozen=True)
class TokenQuery:
    """A context of at least one token, and the answers whose probability is asked after it."""

    context: TokenIds
    answers: tuple[TokenIds, ...]

    @property
    def length(self) -> int:
        """The positions that the model must read. An answer's last token is only predicted."""
        return len(self.context) + max(map(len, self.answers)) - 1

    @cached_property
    def stems(self) -> dict[TokenIds, list[int]]:
        """Each beginning of an answer, from the empty one on, with the tokens that can follow."""
        following: dict[TokenIds, set[int]] = {}
        for answer in self.answers:
            for index, token in enumerate(answer):
                following.setdefault(answer[:index], set()).add(token)
        return {stem: sorted(following[stem]) for stem in sorted(following)}

    @property
    def forks(self) -> list[TokenIds]:
        """The stems at which answers part."""
        return [stem for stem, following in self.stems.items() if len(following) > 1]


def shared_length(sequences: Sequence[tuple[Any, ...]]) -> int:
    """Return the length of the longest beginning that all the sequences have."""
    first = min(sequences)
    pairs = enumerate(zip(first, max(sequences), strict=False))
    return next((index for index, (a, b) in pairs if a != b), len(first))


def _lead_in(opened: str, before: str) -> str:
    """Return what a reply needs before its answer, where a template ignores `CHAT_OPTIONS`.

    Args:
        opened: The chat up to the opening of the model's turn.
        before: The chat up to the answer, as the template writes it for a finished turn.
    """
    if thought := _OPEN_THOUGHT.search(opened[-_TAIL:]):
        closing = f"{thought[1]}/{thought[2]}"
        return f"\n{closing}\n\n" if opened.endswith("\n") else closing
    header = before[len(opened) :] if before.startswith(opened) else ""
    # Some models that never think have a template that writes an empty thought all the same.
    return header.rstrip(" ") if header.strip() and not _EMPTY_THOUGHT.fullmatch(header) else ""


def _pieces(texts: Sequence[str]) -> Iterator[str]:
    for text in texts:
        for start in range(0, len(text), _PIECE):
            yield text[start : start + _PIECE]


def _visible(text: str) -> int:
    """Count the characters that print, alike in each Unicode form."""
    return sum(c.isprintable() and c != " " for c in unicodedata.normalize("NFKC", text))


class Encoder:
    """A Hugging Face tokenizer, used so that no boundary or special token is misplaced.

    Args:
        today: The date for a chat template that prints one.
        seq2seq: Whether the answers go to a decoder of their own.
    """

    def __init__(self, tokenizer: Any, today: date | None = None, seq2seq: bool = False) -> None:
        self.tokenizer = tokenizer
        self.today = today or date.today()
        self.seq2seq = seq2seq
        self._special = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special
        }
        names = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True))) or "(?!)"
        self._names = re.compile(f"({names})")
        self._initials = re.compile(f"(?={names})(?s:.)")
        # What the tokenizer puts before and after a text. The second would end a causal prompt.
        marked = tokenizer("a")["input_ids"]
        (bare,) = self._plain(["a"])
        self._opening: TokenIds = tuple(marked[: marked.index(bare[0])]) if bare else ()
        self._closing: TokenIds = tuple(marked[len(self._opening) + len(bare) :])
        self.can_write = lru_cache(4096)(self._can_write)

    @cached_property
    def settings(self) -> list[Any]:
        """All that decides which tokens a request becomes."""
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = json.loads(backend.to_str()) if backend else {"vocabulary": tokenizer.get_vocab()}
        for per_call in ("truncation", "padding"):
            rules.pop(per_call, None)
        dated = "strftime_now" in str(tokenizer.chat_template)
        today = self.today.isoformat() if dated else None
        return [
            json.dumps(rules, sort_keys=True),
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            today,
        ]

    def literal(self, text: str) -> str:
        """Return `text`, marked so that a special token's name is encoded as its characters."""
        return self._initials.sub(rf"\g<0>{_BREAK}", text)

    @staticmethod
    def readable(text: str) -> str:
        """Return `text` without the marks of `literal`."""
        return text.replace(_BREAK, "")

    def query(self, request: Request) -> TokenQuery:
        """Return the request as tokens, with every answer starting at the same position."""
        prompt = request.prompt
        answers = request.answers
        if not isinstance(prompt, str):
            return self._reply(prompt, answers, request.after)
        if self.seq2seq:
            context, *targets = self._encode([prompt.rstrip(), *answers])
            whole = [self._opening + tokens + self._closing for tokens in (context, *targets)]
            self._check_distinct(answers, targets)
            return TokenQuery(whole[0], tuple(whole[1:]))
        # A token that spans the boundary belongs to the answer.
        (tokens,) = self._encode([prompt])
        cut, tails = self._continue(prompt, tokens, answers)
        ended = self._ended(prompt, answers, request.after, cut, tails)
        return TokenQuery(self._opened(tokens[:cut]), ended)

    def size_past(self, texts: Sequence[str], window: int) -> int | None:
        """Estimate the tokens of texts that are plainly past `window`, from their start alone.

        A tokenizer takes hundreds of bytes for each character, so it never gets a huge text whole.
        """
        length = sum(map(len, texts))
        if length <= _PIECE:
            return None
        tokens = read = 0
        for piece in _pieces(texts):
            tokens += max(0, len(self._plain([self.readable(piece)])[0]) - _SEAM)
            read += len(piece)
            if tokens > window or read > _PIECE + _WIDEST * window:
                return max(window + 1, tokens * length // read)
        return None

    @cached_property
    def _unknown(self) -> set[int | None]:
        """The tokens that stand for unknown text. Some tokenizers name one only in their model."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        name = backend and getattr(backend.model, "unk_token", None)
        return {
            self.tokenizer.unk_token_id,
            backend.token_to_id(name) if backend and name else None,
        }

    def _can_write(self, cells: tuple[str, ...]) -> bool:
        """Whether the cells' tokens still spell them, but for a few characters such as an emoji."""
        written = kept = 0
        for piece in _pieces(cells):
            (tokens,) = self._plain([piece], literal=True)
            known = [token for token in tokens if token not in self._unknown]
            written += _visible(piece)
            kept += _visible(self.tokenizer.decode(known))
        return written - kept <= min(written / 2, max(_FEW_LOST, _SHARE_LOST * written))

    def rendered(self, messages: Messages, reply: bool = True) -> str:
        """Return the chat as its template writes it, and with `reply` open the model's turn."""
        clock = SimpleNamespace(now=lambda: self.today)  # A template is passed no function of ours.
        try:
            with patch("transformers.utils.chat_template_utils.datetime", clock):
                return self.tokenizer.apply_chat_template(
                    as_turns(messages), tokenize=False, add_generation_prompt=reply, **CHAT_OPTIONS
                )
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"The model's chat template cannot write these turns ({error}). Use --no-chat."
            ) from error

    def lead_in(self, messages: Messages) -> str:
        """Return what must stand between the opening of the model's turn and the answer."""
        return _lead_in(self.rendered(messages), self._finished(messages, "")[0])

    def _finished(self, messages: Messages, ending: str) -> tuple[str, str]:
        """Return what the template writes before the answer of a finished reply, and after it."""
        finished = self.rendered((*messages, ("assistant", _ANSWER + ending)), reply=False)
        before, _, after = finished.partition(_ANSWER)
        return before, after

    def _reply(self, messages: Messages, answers: Sequence[str], ending: str) -> TokenQuery:
        """The context is what a server would feed the model, up to where the answer goes.

        A template that writes a space before a finished reply has taught the model to write one.
        """
        prompt = self.rendered(messages)
        before, after = self._finished(messages, ending)
        prompt += _lead_in(prompt, before)
        bare, with_spaces = spaced(before, answers)
        if bare[-_OPENING:] == prompt[-_OPENING:]:
            answers = with_spaces
        (tokens,) = self._encode([prompt])
        cut, tails = self._continue(prompt, tokens, answers)
        if cut < len(tokens):  # The template's last token is fed as it is, so none can span it.
            return TokenQuery(tokens, self._ended("", answers, after, 0, self._encode(answers)))
        return TokenQuery(tokens, self._ended(prompt, answers, after, cut, tails))

    def _ended(
        self, prompt: str, answers: Sequence[str], after: str, cut: int, tails: list[TokenIds]
    ) -> tuple[TokenIds, ...]:
        """An answer that begins another could never be the less likely, so then each answer also
        takes the first token of `after`."""
        self._check_distinct(answers, tails)
        if any(b[: len(a)] == a for a, b in pairwise(sorted(tails))):
            ended = self._encode([prompt + answer + after for answer in answers])
            pairs = zip(ended, tails, strict=True)
            return tuple(whole[cut : cut + len(tail) + 1] for whole, tail in pairs)
        return tuple(tails)

    def _check_distinct(self, answers: Sequence[str], tails: Sequence[TokenIds]) -> None:
        if len(set(tails)) == len(tails) and all(tails):
            return
        pairs = zip(answers, tails, strict=True)
        lost = [answer for answer, tail in pairs if not tail or tails.count(tail) > 1]
        raise UserError(
            "The tokenizer drops or cannot tell apart the labels "
            f"{', '.join(repr(self.readable(answer)) for answer in lost)}. "
            "Give them other names with --label-names."
        )

    def _continue(
        self, prompt: str, tokens: TokenIds, answers: Sequence[str]
    ) -> tuple[int, list[TokenIds]]:
        """Return how many of the prompt's tokens every answer leaves alone, and what follows."""
        alone, *joined = self._encode([prompt[-_TAIL:] + answer for answer in ("", *answers)])
        cut = shared_length([alone, *joined])
        if cut < _OVERLAP or tokens[cut - _OVERLAP - len(alone) :] != alone[cut - _OVERLAP :]:
            alone = tokens
            joined = self._encode([prompt + answer for answer in answers])
            cut = shared_length([alone, *joined])
        return len(tokens) - len(alone) + cut, [sequence[cut:] for sequence in joined]

    def _opened(self, tokens: TokenIds) -> TokenIds:
        """Begin the tokens with the beginning-of-text token, unless the template has."""
        if tokens[: len(self._opening)] != self._opening:
            return self._opening + tokens
        if tokens:
            return tokens
        for start in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if start is not None:
                return (start,)
        raise UserError(
            "A prompt is empty, and the model has no token that begins a text. "
            "Use a template with words before {label}."
        )

    def _encode(self, texts: Sequence[str]) -> list[TokenIds]:
        whole = zip(texts, self._plain(texts), strict=True)
        return [self._in_pieces(text) if _BREAK in text else tokens for text, tokens in whole]

    def _in_pieces(self, text: str) -> TokenIds:
        tokens: list[int] = []
        for piece in filter(None, self._names.split(text)):
            if piece in self._special:
                tokens.append(self._special[piece])
            else:
                tokens.extend(self._plain([self.readable(piece)], literal=True)[0])
        return tuple(tokens)

    def _plain(self, texts: Sequence[str], literal: bool = False) -> list[TokenIds]:
        encoded = self.tokenizer(
            list(texts),
            add_special_tokens=False,
            split_special_tokens=literal,
            return_attention_mask=False,
            verbose=False,
        )
        return [tuple(ids) for ids in encoded["input_ids"]]
