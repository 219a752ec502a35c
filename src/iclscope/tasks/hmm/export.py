"""A task's concepts, documents and prompts, in the form of the GINC release."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from jaxtyping import Int
from torch import Tensor

from iclscope.seeds import stream
from iclscope.tasks.hmm.concept_file import mixture_json
from iclscope.tasks.hmm.task import EXAMPLES, LENGTHS, HMMTask

_VALIDATION = 100, 1024  # Documents, and tokens in each.


def export_files(task: HMMTask, prompts: int, seed: int) -> Iterator[tuple[str, str]]:
    """The name and text of each file. The prompts cover the paper's grid, `prompts` to a cell."""
    yield "concepts.json", mixture_json(task.mixture)
    if not task.config.corpus:
        yield "train.jsonl", _lines(_documents(task, *task.draw_corpus()))
    generator = stream(seed, "validation")
    concepts = task.pretraining.draw_concepts(_VALIDATION[0], generator)
    drawn = task.pretraining.sample(concepts, _VALIDATION[1], generator)
    yield "val.jsonl", _lines(_documents(task, concepts, *drawn))
    for length in LENGTHS:
        yield f"prompts_k{length}.jsonl", _lines(_prompts(task, prompts, length, seed))


def _documents(
    task: HMMTask,
    concepts: Int[Tensor, " documents"],
    tokens: Int[Tensor, "documents length"],
    states: Int[Tensor, "documents length"],
) -> Iterator[dict[str, Any]]:
    for concept, text, hiddens in zip(concepts.tolist(), tokens, states, strict=True):
        record = {"text": _spell(task, text)}
        if task.pretraining is task.mixture:
            yield record | {"hmm_idx": concept, "hmm_type": "ID", "hiddens": hiddens.tolist()}
        else:
            yield record


def _prompts(task: HMMTask, size: int, length: int, seed: int) -> Iterator[dict[str, Any]]:
    words = task.mixture.vocabulary
    for examples in EXAMPLES:
        drawn = task.prompts("id_val", size, examples, length, stream(seed, "readings", "id_val"))
        texts, labels = drawn.text(task.delimiter), drawn.labels.tolist()
        for text, label, concept in zip(texts, labels, drawn.concepts.tolist(), strict=True):
            yield {
                "text": _spell(task, text),
                "label": words[label],
                "n_examples": examples,
                "hmm_id": concept,
                "hmm_type": "ID_sample",
            }


def _spell(task: HMMTask, tokens: Int[Tensor, " length"]) -> str:
    return " ".join(map(task.mixture.vocabulary.__getitem__, tokens.tolist()))


def _lines(records: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records)
