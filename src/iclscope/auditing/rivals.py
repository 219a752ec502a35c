"""A prompt's rivals: logistic regressions on the same labels, and the blend of one with a prompt.

Each is a record of plain numbers, and the audit tests what that record gives.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NotRequired, TypedDict

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg, optimize, sparse, special

from iclscope.auditing.answers import Answers
from iclscope.auditing.features import EncoderRecord, NgramRecord, Ngrams, SentenceEncoder
from iclscope.files.extras import require
from iclscope.llm.interface import UNREADABLE

NGRAMS = "n-grams"
FOLDS = 5
FLOOR = -20.0  # The lowest log-probability that a blend takes from either of its parts.

Labels = Int[np.ndarray, " rows"]

_DOMINANT = 2 / 3  # The share of one label, past which plain accuracy rewards always giving it.
_MOST_TERMS = 20_000
_MOST_WEIGHTS = 1_000_000  # With many labels the vocabulary shrinks, to keep the file small.
_NGRAM_VARIANCE = 50  # Of the prior on a weight: scikit-learn's C.
_ENCODER_VARIANCE = 20
_UNSEEN = -5.0  # The logit of a label that no training row has.
_SCALES = (0.1, 10)  # The least and the most by which a rival's logits are multiplied.
_DECIMALS = 4
_MOST_IN_DUAL = 2000
_BLEND_VARIANCE = 4  # Of the prior on each of a blend's two weights. An offset's is one.


class RivalRecord(TypedDict):
    """A linear classifier on `ngrams` or on an `encoder`. `weights` has a row for each label."""

    name: str
    ngrams: NotRequired[NgramRecord]
    encoder: NotRequired[EncoderRecord]
    weights: list[list[float]]
    intercepts: list[float]


class BlendRecord(TypedDict):
    """The weights on a rival's and a prompt's log-probabilities, and an offset for each label."""

    rival: float
    prompt: float
    offsets: list[float]


@dataclass(frozen=True)
class Rival:
    """A logistic regression on the features of a text."""

    reader: Ngrams | SentenceEncoder
    weights: Float[np.ndarray, "features labels"]
    intercepts: Float[np.ndarray, " labels"]

    @property
    def name(self) -> str:
        return NGRAMS if isinstance(self.reader, Ngrams) else self.reader.name

    def logits(self, texts: Sequence[str]) -> Float[np.ndarray, "texts labels"]:
        return self.reader.features(texts) @ self.weights + self.intercepts

    def answers(self, texts: Sequence[str]) -> Answers:
        """Return the answers. A text with none of the known n-grams is unreadable."""
        features = self.reader.features(texts)
        is_blank = abs(features).sum(axis=1) == 0
        reasons = np.where(is_blank, UNREADABLE, "").tolist()
        return Answers.from_logits(features @ self.weights + self.intercepts, reasons)

    def record(self) -> RivalRecord:
        record: RivalRecord = {
            "name": self.name,
            "weights": self.weights.T.tolist(),
            "intercepts": self.intercepts.tolist(),
        }
        if isinstance(self.reader, Ngrams):
            record["ngrams"] = self.reader.record
        else:
            record["encoder"] = self.reader.record
        return record


@dataclass(frozen=True)
class RivalTraining:
    """Labelled texts, in a random order, and the kind of rival to train on them.

    Attributes:
        labels: The number of labels, of which some may have no text.
        encoder: None for a rival on n-grams.
    """

    texts: Sequence[str]
    truth: Labels
    labels: int
    encoder: SentenceEncoder | None

    def first(self, count: int) -> "RivalTraining":
        """Return the same training on fewer texts."""
        return replace(self, texts=self.texts[:count], truth=self.truth[:count])

    @cached_property
    def rival(self) -> Rival:
        """The rival that all the texts train, as sure of itself as `held_out` bears out."""
        rival = self._fit(np.arange(len(self.texts)))
        weights = (self._scale * rival.weights).round(_DECIMALS)
        return Rival(rival.reader, weights, (self._scale * rival.intercepts).round(_DECIMALS))

    @cached_property
    def held_out(self) -> Answers:
        """The answer to each text of a rival that was trained on others."""
        return Answers.from_logits(self._scale * self._held_out_logits)

    @cached_property
    def _held_out_logits(self) -> Float[np.ndarray, "texts labels"]:
        logits = np.zeros((len(self.texts), self.labels))
        for fitting, held in folds(len(self.texts)):
            logits[held] = self._fit(fitting).logits([self.texts[row] for row in held])
        return logits

    @cached_property
    def _scale(self) -> float:
        """The inverse temperature that gives the held-out texts the least log-loss."""
        weights = row_weights(self.truth)

        def loss(scale: float) -> float:
            log_probs = special.log_softmax(scale * self._held_out_logits, axis=-1)
            return -weights @ log_probs[np.arange(len(weights)), self.truth]

        return float(optimize.minimize_scalar(loss, bounds=_SCALES, options={"xatol": 0.01}).x)

    def _fit(self, rows: Int[np.ndarray, " rows"]) -> Rival:
        texts = [self.texts[row] for row in rows]
        most = min(_MOST_TERMS, _MOST_WEIGHTS // (2 * self.labels))
        reader = self.encoder or Ngrams.fit(texts, most)
        variance = _ENCODER_VARIANCE if self.encoder else _NGRAM_VARIANCE
        features = reader.features(texts)
        weights = np.zeros((features.shape[1], self.labels))
        intercepts = np.full(self.labels, _UNSEEN)
        seen = np.unique(self.truth[rows])
        intercepts[seen] = 0
        if len(seen) > 1:
            weights[:, seen], intercepts[seen] = _regress(features, self.truth[rows], variance)
        return Rival(reader, weights, intercepts)


def fit_blend(rival: Answers, prompt: Answers, truth: Labels) -> BlendRecord:
    """Return the logistic regression of the truth on two predictors' log-probabilities.

    The labels share one weight for each predictor, so a few dozen rows are enough. The answers
    must be to rows that neither predictor was trained on.
    """
    weights = np.where(prompt.guesses < 0, 0, row_weights(truth))
    inputs = np.stack([rival.log_probs, prompt.log_probs]).clip(FLOOR)
    # The prompt's lean is taken out, so that the prior on the offsets does not keep it in.
    lean = weights @ inputs[1] / max(weights.sum(), 1)
    inputs[1] -= lean
    targets = np.eye(len(lean))[truth]
    variances = np.r_[_BLEND_VARIANCE, _BLEND_VARIANCE, np.ones(len(lean))]

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        logits = np.tensordot(values[:2], inputs, 1) + values[2:]
        log_probs = special.log_softmax(logits, axis=-1)
        residuals = weights[:, None] * (np.exp(log_probs) - targets)
        loss = -weights @ (log_probs * targets).sum(-1) + (values**2 / variances).sum() / 2
        gradient = np.r_[(inputs * residuals).sum((1, 2)), residuals.sum(0)]
        return loss, gradient + values / variances

    bounds = [(0, None)] * 2 + [(None, None)] * len(lean)
    values = optimize.minimize(loss_and_gradient, 0 * variances, jac=True, bounds=bounds).x
    offsets = values[2:] - values[1] * lean
    return {"rival": float(values[0]), "prompt": float(values[1]), "offsets": offsets.tolist()}


def blended(blend: BlendRecord, rival: Answers, prompt: Answers) -> Answers:
    """Return the blend's answers. A row has no guess if the prompt gives it none."""
    logits = (
        blend["rival"] * rival.log_probs.clip(FLOOR)
        + blend["prompt"] * prompt.log_probs.clip(FLOOR)
        + blend["offsets"]
    )
    log_probs = special.log_softmax(logits, axis=-1)
    return replace(prompt, log_probs=log_probs, too_close=np.zeros(len(prompt), bool))


def folds(count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each fold's rows to fit on and rows to hold out, of rows in a random order."""
    fold_of = np.arange(count) % FOLDS
    return [
        (np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold))
        for fold in range(min(FOLDS, count))
    ]


def is_dominated(truth: Labels) -> bool:
    """Whether one label is so common that predictors are judged by balanced accuracy."""
    return bool(np.bincount(truth, minlength=1).max() > _DOMINANT * len(truth))


def row_weights(truth: Labels) -> Float[np.ndarray, " rows"]:
    """Return weights with a mean of one: equal, or if one label dominates, equal by label."""
    if not is_dominated(truth):
        return np.ones(len(truth))
    weights = 1 / np.bincount(truth)[truth]
    return weights / weights.mean()


def _regress(
    features: np.ndarray | sparse.csr_array, truth: Labels, variance: float
) -> tuple[np.ndarray, np.ndarray]:
    """The weights and intercepts of a logistic regression, for each label that `truth` has."""
    rows, width = features.shape
    if sparse.issparse(features) and rows < min(width, _MOST_IN_DUAL):
        # The weights lie in the span of the rows, where there are far fewer numbers to fit.
        gram = sparse.csr_array(features @ features.T).toarray()
        factor = linalg.cholesky(gram + 1e-6 * np.eye(rows), lower=True)
        weights, intercepts = _regress(factor, truth, variance)
        return features.T @ linalg.solve_triangular(factor.T, weights), intercepts

    model = require("sklearn.linear_model", "llm").LogisticRegression(C=variance, max_iter=200)
    with warnings.catch_warnings():
        # A rival is judged on the test rows as it is, whatever scikit-learn thinks of its fit.
        warnings.simplefilter("ignore", UserWarning)
        model.fit(features, truth, sample_weight=row_weights(truth))
    if len(model.classes_) == 2:  # scikit-learn then gives only the difference of the two logits.
        halves = np.array([-0.5, 0.5])
        return model.coef_.T * halves, model.intercept_ * halves
    return model.coef_.T, model.intercept_
