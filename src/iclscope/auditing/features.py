"""From texts to the numbers that a rival is trained on: n-grams, or a sentence encoder's output."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from jaxtyping import Float
from scipy import sparse

from iclscope.errors import UserError
from iclscope.llm.fingerprint import weights_fingerprint
from iclscope.llm.models import load_encoder

# Chinese and Japanese have no spaces, so each of their characters is a word. A long run of
# letters, as in an encoded file, is cut into several.
WORD = r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]{1,30}|[^\w\s]"
_PIECE_LENGTHS = (3, 4, 5)
LONGEST_TEXT = 20_000  # Characters of a text that are read.

_WORD = re.compile(WORD)
_REMEMBERED_WORDS = 2**16
_LONGEST_INPUT = 512  # Tokens, for an encoder that does not state its own limit.
_BATCH = 32


class NgramRecord(TypedDict):
    """A vocabulary, with the inverse document frequency of each term and then of each piece.

    Attributes:
        terms: Words, and pairs of neighbouring words.
        pieces: Runs of characters within a word.
    """

    terms: list[str]
    pieces: list[str]
    idf: list[float]


class EncoderRecord(TypedDict):
    """A sentence encoder's name, and the checksum of its weights."""

    name: str
    weights: str


def text_of(fields: Mapping[str, str]) -> str:
    """Return the one text that stands for a row, outside a prompt."""
    return "\n".join(fields.values())[:LONGEST_TEXT]


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def terms_of(words: Sequence[str]) -> list[str]:
    """Return the words, and each with the one before it. The first has nothing before it."""
    return [*words, *map(" ".join, zip(["", *words], words, strict=False))]


def presence_matrix(rows: Iterable[Iterable[int]], width: int) -> sparse.csr_array:
    """Return a matrix with a one in each of the columns that a row lists."""
    columns = [sorted(row) for row in rows]
    ends = np.cumsum([0, *map(len, columns)], dtype=np.int32)
    flat = np.fromiter(chain.from_iterable(columns), np.int32, ends[-1])
    return sparse.csr_array((np.ones(len(flat)), flat, ends), shape=(len(columns), width))


def unit_rows(matrix: sparse.csr_array) -> sparse.csr_array:
    """Scale each row that is not empty to a length of one, in place."""
    lengths = np.sqrt(matrix.power(2).sum(axis=1))
    matrix.data /= np.repeat(lengths, np.diff(matrix.indptr))
    return matrix


class Ngrams:
    """TF-IDF on which terms, and which pieces of words, a text has."""

    def __init__(self, record: NgramRecord) -> None:
        self.record = record
        self._terms = {term: column for column, term in enumerate(record["terms"])}
        self._pieces = {piece: column for column, piece in enumerate(record["pieces"])}
        self._idf = np.split(np.array(record["idf"], float), [len(self._terms)])
        self._piece_columns = lru_cache(_REMEMBERED_WORDS)(self._find_piece_columns)

    @staticmethod
    def fit(texts: Sequence[str], most: int) -> "Ngrams":
        """Return the vocabulary of the `most` commonest terms, and as many pieces."""
        term_counts: Counter[str] = Counter()
        piece_counts: Counter[str] = Counter()
        for words in map(words_of, texts):
            term_counts.update(iter(dict.fromkeys(terms_of(words))))
            piece_counts.update(iter(dict.fromkeys(chain.from_iterable(map(_pieces_of, words)))))
        terms = dict(term_counts.most_common(most))
        pieces = dict(piece_counts.most_common(most))
        counts = np.array([*terms.values(), *pieces.values()])
        idf = 1 + np.log((1 + len(texts)) / (1 + counts))
        return Ngrams({"terms": list(terms), "pieces": list(pieces), "idf": idf.round(3).tolist()})

    def features(self, texts: Sequence[str]) -> sparse.csr_array:
        """Return a row for each text, in which the terms and the pieces each have length one."""
        words = list(map(words_of, texts))
        terms = map(self._term_columns, words)
        pieces = (set().union(*map(self._piece_columns, own)) for own in words)
        blocks = []
        for columns, idf in zip((terms, pieces), self._idf, strict=True):
            block = presence_matrix(columns, len(idf))
            block.data = idf[block.indices]
            blocks.append(unit_rows(block))
        return sparse.hstack(blocks, format="csr")

    def _term_columns(self, words: Sequence[str]) -> set[int]:
        return {self._terms[term] for term in terms_of(words) if term in self._terms}

    def _find_piece_columns(self, word: str) -> list[int]:
        return [self._pieces[piece] for piece in _pieces_of(word) if piece in self._pieces]


class SentenceEncoder:
    """A pretrained encoder. A text's features are the mean of its last layer, at length one."""

    def __init__(self, name: str, device: str = "auto", trust_remote_code: bool = False) -> None:
        self._model, self._tokenizer = load_encoder(name, device, trust_remote_code)
        if self._tokenizer.pad_token is None or self._model.config.is_encoder_decoder:
            raise UserError(
                f"{name} is not a sentence encoder. For --encoder, use one such as "
                "sentence-transformers/all-MiniLM-L6-v2."
            )
        folder = Path(name).expanduser()
        self.name = str(folder.resolve()) if folder.is_dir() else name
        self._known: dict[str, np.ndarray] = {}

    @cached_property
    def record(self) -> EncoderRecord:
        return {"name": self.name, "weights": weights_fingerprint(self._model)}

    def remember(self, texts: Iterable[str]) -> None:
        """Keep the features of texts that will be asked for many times."""
        distinct = list(dict.fromkeys(texts))
        self._known |= dict(zip(distinct, self.features(distinct), strict=True))

    def features(self, texts: Sequence[str]) -> Float[np.ndarray, "texts width"]:
        new = sorted({text for text in texts if text not in self._known}, key=lambda t: (len(t), t))
        found: dict[str, np.ndarray] = {}
        for start in range(0, len(new), _BATCH):
            batch = new[start : start + _BATCH]
            found |= dict(zip(batch, self._encode(batch), strict=True))
        return np.array([found[text] if text in found else self._known[text] for text in texts])

    @torch.no_grad()
    def _encode(self, texts: list[str]) -> Float[np.ndarray, "texts width"]:
        longest = min(self._tokenizer.model_max_length, _LONGEST_INPUT)
        inputs = self._tokenizer(
            texts, padding=True, truncation=True, max_length=longest, return_tensors="pt"
        ).to(self._model.device)
        states = self._model(**inputs).last_hidden_state.float()
        total = (states * inputs["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(total, dim=-1).cpu().double().numpy()


@lru_cache(_REMEMBERED_WORDS)
def _pieces_of(word: str) -> list[str]:
    spaced = f" {word} "
    return [
        spaced[start : start + length]
        for length in _PIECE_LENGTHS
        for start in range(len(spaced) - length + 1)
    ]
