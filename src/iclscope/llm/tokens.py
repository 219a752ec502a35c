"""Prompts and their candidate answers as tokens, cut where the tokenizer itself would cut them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from iclscope.errors import UserError

Tokens = tuple[int, ...]

_BREAK = "\ufdd0"  # A Unicode noncharacter, which is reserved for use inside a program.
_TAIL = 48  # Characters of a prompt that are tokenised again with each answer.
_OVERLAP = 2  # Tokens before the cut on which the tail must agree with the whole prompt.


@dataclass(frozen=True)
class Query:
    """A context of at least one token, and the answers whose probability is asked after it."""

    context: Tokens
    answers: tuple[Tokens, ...]

    @property
    def length(self) -> int:
        """The positions that the model must read. An answer's last token is only predicted."""
        return len(self.context) + max(map(len, self.answers)) - 1

    @cached_property
    def stems(self) -> dict[Tokens, list[int]]:
        """Each beginning of an answer, from the empty one on, with the tokens that can follow."""
        following: dict[Tokens, set[int]] = {}
        for answer in self.answers:
            for index, token in enumerate(answer):
                following.setdefault(answer[:index], set()).add(token)
        return {stem: sorted(following[stem]) for stem in sorted(following)}

    @property
    def forks(self) -> list[Tokens]:
        """The stems at which answers part."""
        return [stem for stem, following in self.stems.items() if len(following) > 1]


def shared_length(sequences: Sequence[Tokens]) -> int:
    """The length of the longest beginning that all the sequences have."""
    first, last = min(sequences), max(sequences)
    pairs = enumerate(zip(first, last, strict=False))
    return next((index for index, (a, b) in pairs if a != b), len(first))


class Encoder:
    """A Hugging Face tokenizer, used so that no boundary or special token is misplaced."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._special = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special
        }
        names = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True))) or "(?!)"
        self._names, self._initials = re.compile(f"({names})"), re.compile(f"(?={names})(?s:.)")
        # What the tokenizer puts before a text. What it puts after one would end the prompt.
        marked, (bare,) = tokenizer("a")["input_ids"], self._plain(["a"])
        self._opening: Tokens = tuple(marked[: marked.index(bare[0])]) if bare else ()

    def literal(self, text: str) -> str:
        """`text`, marked so that a special token's name in it is encoded as the characters."""
        return self._initials.sub(rf"\g<0>{_BREAK}", text)

    @staticmethod
    def readable(text: str) -> str:
        """`text` without the marks of `literal`."""
        return text.replace(_BREAK, "")

    def queries(
        self, prompts: Sequence[str], answers: Sequence[str], after: str = ""
    ) -> list[Query]:
        """A query for each prompt, whose answers are the tokens that `prompt + answer` ends in.

        A token that spans the boundary belongs to the answer, and all answers start at the same
        position, so their probabilities can be compared. An answer that begins another could never
        be the less likely, so then each answer also takes the first token of `after`.
        """
        found = []
        for prompt, tokens in zip(prompts, self._encode(prompts), strict=True):
            cut, tails = self._continue(prompt, tokens, answers)
            if len(set(tails)) < len(tails) or not all(tails):
                raise UserError(_indistinct([self.readable(answer) for answer in answers], tails))
            if any(b[: len(a)] == a for a, b in pairwise(sorted(tails))):
                ended = self._encode([prompt + answer + after for answer in answers])
                tails = [e[cut : cut + len(t) + 1] for e, t in zip(ended, tails, strict=True)]
            found.append(Query(self._opened(tokens[:cut]), tuple(tails)))
        return found

    def _continue(
        self, prompt: str, tokens: Tokens, answers: Sequence[str]
    ) -> tuple[int, list[Tokens]]:
        """How many of the prompt's tokens every answer leaves alone, and what follows them."""
        alone, *joined = self._encode([prompt[-_TAIL:] + answer for answer in ("", *answers)])
        cut = shared_length([alone, *joined])
        if cut < _OVERLAP or tokens[cut - _OVERLAP - len(alone) :] != alone[cut - _OVERLAP :]:
            alone, joined = tokens, self._encode([prompt + answer for answer in answers])
            cut = shared_length([alone, *joined])
        return len(tokens) - len(alone) + cut, [sequence[cut:] for sequence in joined]

    def _opened(self, tokens: Tokens) -> Tokens:
        """With the beginning-of-text token once, even if a chat template has written it."""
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

    def _encode(self, texts: Sequence[str]) -> list[Tokens]:
        whole = zip(texts, self._plain(texts), strict=True)
        return [self._in_pieces(text) if _BREAK in text else tokens for text, tokens in whole]

    def _in_pieces(self, text: str) -> Tokens:
        tokens: list[int] = []
        for piece in filter(None, self._names.split(text)):
            if piece in self._special:
                tokens.append(self._special[piece])
            else:
                tokens.extend(self._plain([self.readable(piece)], literal=True)[0])
        return tuple(tokens)

    def _plain(self, texts: Sequence[str], literal: bool = False) -> list[Tokens]:
        encoded = self.tokenizer(
            list(texts),
            add_special_tokens=False,
            split_special_tokens=literal,
            return_attention_mask=False,
            verbose=False,
        )
        return [tuple(ids) for ids in encoded["input_ids"]]


def _indistinct(answers: Sequence[str], tails: Sequence[Tokens]) -> str:
    lost = [a for a, tail in zip(answers, tails, strict=True) if not tail or tails.count(tail) > 1]
    return (
        f"The tokenizer drops or cannot tell apart the labels {', '.join(map(repr, lost))}. "
        "Give them other names with --label-names."
    )
