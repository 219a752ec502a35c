"""SST-2 and TREC for the benchmarks of an audit, and models that score no row of them twice."""

import random
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from benchmarks.bounds import SimulatedModel, ordinary
from iclscope.cache import Cache
from iclscope.llm.interface import Scores
from iclscope.llm.spec import ModelSpec, open_model

POOL = 1300  # Rows of each task that a language model scores.
EXAMPLES = 12
STRONG = "google/flan-t5-small"
WEAK = "EleutherAI/pythia-70m"
SHOTS = {STRONG: 0, WEAK: 6}


@dataclass(frozen=True)
class TextTask:
    """A file of public data, the words for its labels, and how a prompt puts it."""

    path: Path
    encoding: str
    names: dict[str, str]
    template: str
    instruction: str

    @cached_property
    def rows(self):
        """Every different text with its label, in a fixed random order."""
        rows = {}
        for line in self.path.read_text(encoding=self.encoding).splitlines():
            label, _, text = line.partition(" ")
            row = {"text": text.strip(), "label": self.names[label.partition(":")[0]]}
            rows.setdefault(row["text"].lower(), row)
        return random_order(list(rows.values()))

    @property
    def pool(self):
        return self.rows[:POOL]

    @cached_property
    def examples(self):
        """A few rows of each label from outside the pool, which give every audit one prompt."""
        examples = []
        for name in self.names.values():
            own = [row for row in self.rows[POOL:] if row["label"] == name]
            examples += own[: EXAMPLES // len(self.names)]
        return examples

    def options(self, model):
        """The arguments of a quick audit with one set of examples."""
        return {
            "examples": self.examples,
            "template": self.template,
            "instruction": self.instruction,
            "shots": SHOTS[model],
            "sets": 1,
            "quick": True,
        }


def random_order(rows):
    random.Random(0).shuffle(rows)
    return rows


def tasks(folder):
    """The two tasks, from a folder with sst2/stsa.binary.train and trec/train.txt."""
    kinds = {"ABBR": "abbreviation", "DESC": "description", "ENTY": "entity"}
    kinds |= {"HUM": "human", "LOC": "location", "NUM": "numeric"}
    options = ", ".join(kinds.values())
    return {
        "SST-2": TextTask(
            folder / "sst2/stsa.binary.train",
            "utf-8",
            {"0": "negative", "1": "positive"},
            "Review: {text}\nSentiment: {label}",
            "Is the review negative or positive?",
        ),
        "TREC": TextTask(
            folder / "trec/train.txt",
            "latin-1",
            kinds,
            "Question: {text}\nAnswer type: {label}",
            f"What type of thing is the question asking about? Options: {options}.",
        ),
    }


class RememberedModel:
    """A language model that keeps each request's scores, whichever audit made it.

    Attributes:
        noise: The spread of a fixed noise on each score, to make a good model a middling one.
    """

    def __init__(self, model, cache):
        self._model = model
        self._cache = cache
        self.noise = 0

    def __getattr__(self, name):
        return getattr(self._model, name)

    def size(self, request):
        return len(request.prompt)

    def score(self, requests, advance=None, *, draw=0):
        keys = [[self.name, request.prompt] for request in requests]
        new = [place for place, key in enumerate(keys) if self._cache.get(key) is None]
        if new:
            found = self._model.score([requests[place] for place in new]).complete().log_probs
            self._cache.put(zip([keys[place] for place in new], found.tolist(), strict=True))
        log_probs = torch.tensor([self._cache.get(key) for key in keys])
        if self.noise:
            seeds = (zlib.crc32(request.prompt.encode()) for request in requests)
            noise = [np.random.default_rng(seed).normal(size=log_probs.shape[1]) for seed in seeds]
            noisy = log_probs + self.noise * torch.tensor(np.array(noise), dtype=torch.float32)
            log_probs = noisy.log_softmax(-1) + log_probs.logsumexp(-1, keepdim=True)
        exact = torch.ones_like(log_probs, dtype=torch.bool)
        return Scores(log_probs, exact, exact[:0], torch.empty(0, 0))


def knowing_nothing(task):
    """A model that costs nothing and finds all labels equally likely, for an audit of a rival."""
    return SimulatedModel(ordinary(classes=len(task.names)))


@contextmanager
def remembered(name, scores):
    """Open a model whose scores are kept in the file `scores`."""
    with Cache(scores) as cache, open_model(ModelSpec(name)) as model:
        yield RememberedModel(model, cache)
