"""Scoring a file of documents or prompts with the exact predictor."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from iclscope.errors import UserError
from iclscope.intervals import wilson_interval
from iclscope.tasks.hmm.document_file import Document
from iclscope.tasks.hmm.filter import Belief, Filter

Record = dict[str, Any]


def score_documents(exact: Filter, documents: Sequence[Document]) -> list[Record]:
    """For each document: its loss, the posterior over concepts, and the prediction after it."""
    count = exact.mixture.concepts
    for document in documents:
        if document.concept is not None and document.concept >= count:
            raise UserError(
                f"{document.place} names concept {document.concept}, but the mixture has {count}, "
                "numbered from 0. Check that the concepts are those of these documents."
            )
    lengths = defaultdict(list)
    for index, document in enumerate(documents):
        lengths[len(document.tokens)].append(index)
    records: dict[int, Record | None] = {}
    for indices in lengths.values():
        waiting = iter(indices)
        for belief in exact.pieces(torch.stack([documents[index].tokens for index in indices])):
            own = [next(waiting) for _ in belief.states]
            records |= zip(own, _records(belief, [documents[index] for index in own]), strict=True)
    impossible = [documents[index] for index in sorted(records) if records[index] is None]
    if impossible:
        raise _impossible(exact, impossible, len(documents))
    return [record for index in sorted(records) if (record := records[index])]


def summarise(records: Sequence[Record]) -> Record:
    """`loss` is in nats a token. `accuracy` needs labels, and `concept_accuracy` true concepts."""
    tokens = sum(record["tokens"] for record in records)
    groups = defaultdict(list)
    for record in records:
        if record["correct"] is not None:
            groups[record["n_examples"]].append(record)
    return {
        "loss": math.fsum(record["loss"] * record["tokens"] for record in records) / tokens,
        "documents": len(records),
        "tokens": tokens,
        "concept_accuracy": _mean(record["concept_correct"] for record in records),
        **_predictions(records),
        "by_examples": [
            {"n_examples": n, "prompts": len(groups[n]), **_predictions(groups[n])}
            for n in sorted(n for n in groups if n is not None)
        ],
    }


def _records(belief: Belief, documents: Sequence[Document]) -> Iterable[Record | None]:
    """None for a document of probability zero."""
    words, split = belief.mixture.vocabulary, belief.predict()
    columns = zip(
        documents,
        belief.log_probability.tolist(),
        belief.posterior,
        split.log_probs.exp(),
        belief.log_ratio(torch.tensor([document.concept or 0 for document in documents]), 1),
        torch.stack([split.total, split.aleatoric, split.epistemic], 1).tolist(),
        strict=True,
    )
    for document, log_probability, posterior, following, ratio, entropies in columns:
        if log_probability == -math.inf:
            yield None
            continue
        known, answer, n = document.concept is not None, int(following.argmax()), document.examples
        yield {
            "tokens": len(document.tokens),
            "loss": 0.0 - log_probability / len(document.tokens),
            "posterior": posterior.tolist(),
            "concept_correct": int(posterior.argmax()) == document.concept if known else None,
            "prediction": words[answer],
            "correct": None if document.label is None else answer == document.label,
            "n_examples": n,
            "r_n": [r / n if math.isfinite(r) else None for r in ratio.tolist()]
            if known and n
            else None,
            **dict(zip(("total", "aleatoric", "epistemic"), entropies, strict=True)),
            "next": following.tolist(),
        }


def _predictions(records: Sequence[Record]) -> Record:
    accuracy = _mean(record["correct"] for record in records)
    labelled = sum(record["correct"] is not None for record in records)
    return {
        "accuracy": accuracy,
        "accuracy_interval": None
        if accuracy is None
        else [*map(float, wilson_interval(accuracy, labelled))],
        **{key: _mean(r[key] for r in records) for key in ("total", "aleatoric", "epistemic")},
    }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return math.fsum(known) / len(known) if known else None


def _impossible(exact: Filter, documents: Sequence[Document], of: int) -> UserError:
    """Name the token at which the last concept drops out of the first such document."""
    mixture, tokens = exact.mixture, documents[0].tokens
    alive = (exact.read(tokens[None])[1][0].cumsum(0) + mixture.prior.log()).isfinite().any(-1)
    place = int(alive.sum())
    token = int(tokens[place])
    if not mixture.emission[..., token].any():
        remedy = "No state emits that token, so no remedy applies. Check the mixture's emissions."
    elif place == 0 or (exact.restart and tokens[place - 1] == mixture.delimiter):
        remedy = "No concept starts with that token. Give its state a positive `start`."
    elif exact.restart or mixture.delimiter is None:
        remedy = "Pass --smoothing 0.01 to make every transition possible."
    else:
        remedy = (
            "Pass --smoothing 0.01 to make every transition possible, or --restart to begin "
            "afresh at each delimiter."
        )
    return UserError(
        f"{documents[0].place} has probability zero under every concept, from token {place + 1:,} "
        f"({mixture.vocabulary[token]!r}). The exact predictor is undefined on {len(documents):,} "
        f"of the file's {of:,} documents. {remedy}"
    )
