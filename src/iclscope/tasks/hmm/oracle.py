"""Scoring a file of documents or prompts with the exact predictor."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypedDict

import torch

from iclscope.errors import UserError
from iclscope.intervals import estimate_proportion
from iclscope.tasks.hmm.document_file import Document
from iclscope.tasks.hmm.filter import Belief, Filter


class DocumentScore(TypedDict):
    """What the exact predictor makes of one document, which is a line of `oracle hmm --out`.

    Attributes:
        tokens: Its length.
        loss: Its loss, in nats a token.
        posterior: The probability of each concept after it.
        concept_correct: Whether the likeliest concept is the true one, if that is known.
        prediction: The likeliest next token.
        correct: Whether that is the label, if it has one.
        n_examples: Its number of examples, if that is known.
        r_n: Each concept's log-likelihood ratio to the true one, for each example.
        total: The entropy of the next token.
        aleatoric: The part of that which would be left if the concept were known.
        epistemic: The rest, which is uncertainty about the concept.
        next: The probability of each next token.
    """

    tokens: int
    loss: float
    posterior: list[float]
    concept_correct: bool | None
    prediction: str
    correct: bool | None
    n_examples: int | None
    r_n: list[float | None] | None
    total: float
    aleatoric: float
    epistemic: float
    next: list[float]


class NextTokenScores(TypedDict):
    """Means over documents of the prediction after each. The accuracy needs labels."""

    accuracy: float | None
    accuracy_interval: list[float] | None
    total: float | None
    aleatoric: float | None
    epistemic: float | None


class ScoresByExamples(NextTokenScores):
    """The scores of the labelled prompts that have so many examples."""

    n_examples: int
    prompts: int


class FileScores(NextTokenScores):
    """The scores of a whole file. `loss` is in nats a token."""

    loss: float
    documents: int
    tokens: int
    concept_accuracy: float | None
    by_examples: list[ScoresByExamples]


class OracleRecord(FileScores):
    """The result of `oracle hmm`: the scores, and the options that they were made with."""

    smoothing: float
    restart: bool
    out: str | None


def score_documents(exact: Filter, documents: Sequence[Document]) -> list[DocumentScore]:
    """Score each document. One of probability zero is an error that names the token at fault."""
    count = exact.mixture.concepts
    for document in documents:
        if document.concept is not None and document.concept >= count:
            raise UserError(
                f"{document.place} names concept {document.concept}, but the mixture has {count}, "
                "numbered from 0. Check that the concepts are those of these documents."
            )
    by_length = defaultdict(list)
    for index, document in enumerate(documents):
        by_length[len(document.tokens)].append(index)
    scores: list[DocumentScore | None] = [None] * len(documents)
    for indices in by_length.values():
        waiting = iter(indices)
        for belief in exact.pieces(torch.stack([documents[index].tokens for index in indices])):
            piece = [next(waiting) for _ in belief.states]
            piece_scores = _scores(belief, [documents[index] for index in piece])
            for index, score in zip(piece, piece_scores, strict=True):
                scores[index] = score
    impossible = [own for own, score in zip(documents, scores, strict=True) if score is None]
    if impossible:
        raise _impossible(exact, impossible, len(documents))
    return [score for score in scores if score is not None]


def summarise(scores: Sequence[DocumentScore]) -> FileScores:
    """The means over a file's documents."""
    tokens = sum(score["tokens"] for score in scores)
    by_examples = defaultdict(list)
    for score in scores:
        if score["correct"] is not None and score["n_examples"] is not None:
            by_examples[score["n_examples"]].append(score)
    return {
        "loss": math.fsum(score["loss"] * score["tokens"] for score in scores) / tokens,
        "documents": len(scores),
        "tokens": tokens,
        "concept_accuracy": _mean(score["concept_correct"] for score in scores),
        **_next_token_scores(scores),
        "by_examples": [
            {"n_examples": examples, "prompts": len(own), **_next_token_scores(own)}
            for examples, own in sorted(by_examples.items())
        ],
    }


def _scores(belief: Belief, documents: Sequence[Document]) -> Iterable[DocumentScore | None]:
    """The score of each document that `belief` has read, or None for one of probability zero."""
    prediction = belief.predict()
    columns = zip(
        documents,
        belief.log_probability.tolist(),
        belief.posterior,
        prediction.log_probs.exp(),
        belief.log_ratio(torch.tensor([document.concept or 0 for document in documents]), 1),
        torch.stack([prediction.total, prediction.aleatoric, prediction.epistemic], 1).tolist(),
        strict=True,
    )
    for document, log_probability, posterior, following, log_ratios, entropies in columns:
        if log_probability == -math.inf:
            yield None
            continue
        has_concept = document.concept is not None
        answer = int(following.argmax())
        total, aleatoric, epistemic = entropies
        r_n = None
        if has_concept and document.examples:
            r_n = [r / document.examples if math.isfinite(r) else None for r in log_ratios.tolist()]
        yield {
            "tokens": len(document.tokens),
            "loss": 0.0 - log_probability / len(document.tokens),
            "posterior": posterior.tolist(),
            "concept_correct": int(posterior.argmax()) == document.concept if has_concept else None,
            "prediction": belief.mixture.vocabulary[answer],
            "correct": None if document.label is None else answer == document.label,
            "n_examples": document.examples,
            "r_n": r_n,
            "total": total,
            "aleatoric": aleatoric,
            "epistemic": epistemic,
            "next": following.tolist(),
        }


def _next_token_scores(scores: Sequence[DocumentScore]) -> NextTokenScores:
    labelled = [score["correct"] for score in scores if score["correct"] is not None]
    accuracy = _mean(labelled)
    estimate = None if accuracy is None else estimate_proportion(accuracy, len(labelled))
    return {
        "accuracy": accuracy,
        "accuracy_interval": [estimate.low, estimate.high] if estimate else None,
        "total": _mean(score["total"] for score in scores),
        "aleatoric": _mean(score["aleatoric"] for score in scores),
        "epistemic": _mean(score["epistemic"] for score in scores),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return math.fsum(known) / len(known) if known else None


def _impossible(exact: Filter, documents: Sequence[Document], of: int) -> UserError:
    """Name the token at which the last concept drops out of the first such document."""
    mixture = exact.mixture
    tokens = documents[0].tokens
    _, log_likelihoods = exact.read(tokens[None])
    is_possible = (log_likelihoods[0].cumsum(0) + mixture.prior.log()).isfinite().any(-1)
    place = int(is_possible.sum())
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
