"""The user's copy of the GINC release, and a model's scores on its documents and prompts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.cache import Cache
from iclscope.errors import UserError
from iclscope.identity import fingerprint
from iclscope.seeds import stream
from iclscope.studies.ginc.answers import (
    NextTokenScores,
    are_right,
    exact_predictor,
    hmm_task,
    model_predictor,
)
from iclscope.tasks.hmm.concept_file import read_mixture
from iclscope.tasks.hmm.document_file import read_documents
from iclscope.tasks.hmm.filter import Filter
from iclscope.training.member import weights_of
from iclscope.training.trainer import Trainer
from iclscope.version import __version__

_CONCEPTS = "concepts.json"
_VALIDATION = ("val.jsonl", "val.json")  # The release has the second name, for the same format.
_FOLDER = f"a folder with GINC's released concepts as {_CONCEPTS}, and its {_VALIDATION[1]}"
_RELEASED_LOSS = 1.32242  # The exact predictor's, on the release with 50 tokens.
_LOSS_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Release:
    """The files that the user gave.

    Attributes:
        concepts: The file of concepts.
        documents: The validation documents, each cut to the length of the shortest.
        exact_losses: The exact predictor's mean loss on each, after its first token.
        is_the_papers: Whether the exact loss is that of the paper's own files.
    """

    concepts: Path
    documents: Int[Tensor, "documents length"]
    exact_losses: Float[Tensor, " documents"]
    is_the_papers: bool


class Cell(NamedTuple):
    """Prompts of one split, with so many examples of so many tokens each."""

    split: str
    length: int
    examples: int


@dataclass(frozen=True)
class Scores:
    """One model's scores.

    Attributes:
        excess_losses: Its loss on each validation document, less the exact predictor's.
        model: For each cell, 1 for each prompt that it answers rightly and 0 for the others.
        exact: The same for the exact predictor, on the prompts of seen concepts.
    """

    excess_losses: np.ndarray
    model: Mapping[Cell, np.ndarray]
    exact: Mapping[Cell, np.ndarray]


def read_release(folder: Path | None) -> Release:
    """Read `--data`, and check that its concepts could have written its documents."""
    if folder is None:
        raise UserError(f"This study needs the GINC release. Pass --data with {_FOLDER}.")
    folder = folder.expanduser()
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {problem}. Pass --data with {_FOLDER}.")
    concepts = folder / _CONCEPTS
    validation = next((folder / name for name in _VALIDATION if (folder / name).is_file()), None)
    if not concepts.is_file() or validation is None:
        missing = " or ".join(_VALIDATION) if concepts.is_file() else _CONCEPTS
        raise UserError(f"{folder} has no {missing}. Pass --data with {_FOLDER}.")
    mixture = read_mixture(concepts)
    if mixture.memory is None:
        raise UserError(f"{concepts} has no `memory`, so it is not in GINC's form. Pass {_FOLDER}.")
    documents = read_documents(validation, mixture.vocabulary)
    length = min(len(document.tokens) for document in documents)
    if length < 2:
        raise UserError(f"{validation} has a document of one token. Pass {_FOLDER}.")
    tokens = torch.stack([document.tokens[:length] for document in documents]).long()
    exact = Filter(mixture)
    whole = exact(tokens)
    if not whole.defined.all():
        place = documents[int(whole.defined.int().argmin())].place
        raise UserError(f"No concept of {concepts} could have written {place}. Pass {_FOLDER}.")
    losses = (exact(tokens[:, :1]).log_probability - whole.log_probability) / (length - 1)
    loss = -whole.log_probability.mean().item() / length
    return Release(concepts, tokens, losses, abs(loss - _RELEASED_LOSS) < _LOSS_TOLERANCE)


def score(trainer: Trainer, release: Release, counts: Mapping[Cell, int], cache: Cache) -> Scores:
    """Score a model on the documents, and on so many prompts of each cell. The cache keeps all."""
    task = hmm_task(trainer)
    source = fingerprint(__version__, weights_of(trainer.model), release.concepts, task.config)

    def kept(name: object, measure: Callable[[], Tensor]) -> np.ndarray:
        key = [source, task.seed, name]
        if cache.get(key) is None:
            cache.put([(key, measure().tolist())])
        return np.array(cache.get(key), float)

    def answers(cell: Cell, name: str, predict: NextTokenScores) -> np.ndarray:
        def measure() -> Tensor:
            # Cells of one split, length and size share their test inputs, whatever their examples.
            generator = stream(task.seed, "release", cell.split, cell.length)
            prompts = task.prompts(cell.split, counts[cell], cell.examples, cell.length, generator)
            return are_right(predict, prompts, task.delimiter)

        return kept([name, cell, counts[cell]], measure)

    losses = kept(fingerprint(release.documents), lambda: _losses(trainer, release.documents))
    model = model_predictor(trainer)
    exact = exact_predictor(task)
    return Scores(
        losses - release.exact_losses.numpy(),
        {cell: answers(cell, "model", model) for cell in counts},
        {cell: answers(cell, "exact", exact) for cell in counts if cell.split == "id_val"},
    )


@torch.no_grad()
def _losses(
    trainer: Trainer, documents: Int[Tensor, "documents length"]
) -> Float[Tensor, " documents"]:
    """The model's mean loss on each document, after its first token."""
    model = trainer.model.eval()
    losses = []
    for batch in documents.to(trainer.hardware.device).split(trainer.config.train.pass_size):
        logits = model(batch[:, :-1, None])
        losses.append(F.cross_entropy(logits.mT, batch[:, 1:], reduction="none").mean(1))
    return torch.cat(losses).cpu()
