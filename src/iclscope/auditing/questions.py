"""How the model uses its examples: the audit's five questions, answered from the measurements.

An estimate that needs labels is null where no item has one.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import TypedDict

import numpy as np
from jaxtyping import Float, Int
from scipy.special import log_softmax, logsumexp
from torch import Tensor

from iclscope.auditing.estimates import (
    FEWEST_TO_RANK,
    auroc,
    balanced_share,
    crossed_mean,
    share,
    share_difference,
)
from iclscope.auditing.measuring import Measurements
from iclscope.auditing.risk import prompt_risks
from iclscope.intervals import Estimate, StoredEstimate, estimate_mean

UNEVEN = 2  # Labels are uneven if one is so many times as common as another.

LogProbs = Float[np.ndarray, "*prompts items labels"]


class Quality(TypedDict):
    """The accuracy and the log-loss of some prompts."""

    accuracy: StoredEstimate | None
    loss: StoredEstimate | None


class Change(TypedDict):
    """The paired difference between two groups of prompts, in accuracy and in log-loss."""

    accuracy: StoredEstimate
    loss: StoredEstimate


class ShotsResult(Quality):
    """Prompts with some number of examples, against those with none and those with the most.

    Attributes:
        changed: The share of answers that differ from those with the most.
    """

    shots: int
    over_none: Change | None
    over_most: Change | None
    changed: StoredEstimate


class OrderResult(TypedDict):
    """What the order of the examples does.

    Attributes:
        changed: The share of answers that differ between two orders of a set.
        changed_by_set: The share that differ between two sets.
        accuracies: Of each set, in each order.
        range: The gap in accuracy between a set's best and worst order.
    """

    changed: StoredEstimate
    changed_by_set: float | None
    accuracies: list[list[float]] | None
    range: StoredEstimate | None


class CorruptionResult(Quality):
    """Prompts with the share `wrong` of their labels changed, against the right ones.

    Attributes:
        changed_beyond_order: By how much more that changes the answers than a new order does.
    """

    wrong: float
    over_clean: Change | None
    changed: StoredEstimate
    changed_beyond_order: StoredEstimate | None


class BiasResult(TypedDict):
    """A lean to some label, and what dividing it out does. Lists have an entry for each label.

    Attributes:
        empty: The first prompt's prediction for an empty input.
        predicted: The shares of its answers.
        true: The shares of the true labels.
    """

    empty: list[float]
    empty_over_prompts: list[StoredEstimate]
    predicted: list[float]
    true: list[float] | None
    raw: Quality
    calibrated: Quality
    over_raw: Change | None
    changed: StoredEstimate


class RankingResult(TypedDict):
    """How well a score ranks the errors, and its lead over plain entropy."""

    auroc: StoredEstimate
    over_entropy: StoredEstimate


class LabelCounts(TypedDict):
    """The different texts that were compared, and the labels that they have."""

    distinct: int
    labelled: int
    label_counts: list[int]
    uneven: bool
    majority: float | None


class PromptFindings(LabelCounts):
    """The answers to the five questions. A quick audit leaves them null or empty.

    Attributes:
        accuracy: Of the first prompt, on every item that has a label.
        accuracies: The same with intervals, for each of its kinds of answer.
        label_mass: Its mean probability for all the labels together.
        ranking: By kind of answer, and then by score.
    """

    accuracy: float | None
    accuracies: dict[str, StoredEstimate] | None
    balanced_accuracy: StoredEstimate | None
    label_mass: float
    examples: list[ShotsResult]
    order: OrderResult | None
    corruption: list[CorruptionResult]
    bias: BiasResult | None
    ranking: dict[str, dict[str, RankingResult] | None]


class Questions:
    """Compares the prompts, on the texts that all of them could score and the first one answers.

    Args:
        truth: Each item's label, or −1.
        counted: The items that the findings count, one for each text. By default, all.
        unanswered: The items to which the first prompt gives no answer.

    Attributes:
        probs: The first prompt's probabilities for each item, normalised over the labels.
        answers: Each item's answer, by its kind. It is −1 if there is none, and counts as wrong.
        risks: Each item's scores of how unsafe its answer is, by name.
    """

    def __init__(
        self,
        measured: Measurements,
        truth: Int[np.ndarray, " items"],
        shots: int,
        counted: Sequence[int] | None = None,
        unanswered: Sequence[int] = (),
    ) -> None:
        grid = _normalised(measured.grid)
        self._empty = log_softmax(logsumexp(_normalised(measured.empty), axis=2), axis=-1)
        calibrated = log_softmax(grid - self._empty[:, :, None], axis=-1)
        self.probs = np.exp(grid[0, 0])
        self.answers = {
            "prediction": grid[0, 0].argmax(-1),
            "consensus": np.exp(grid).mean((0, 1)).argmax(-1),
            "calibrated": calibrated[0, 0].argmax(-1),
        }
        for answers in self.answers.values():
            if measured.offered:
                listed = measured.offered[0].items.exact.numpy()
                answers[~listed[np.arange(len(answers)), answers]] = -1
            answers[list(unanswered)] = -1
        risks = prompt_risks(measured.grid) | {"laplace": measured.laplace}
        self.risks = {name: scores.numpy() for name, scores in risks.items() if scores is not None}

        distinct = list(range(len(truth)) if counted is None else counted)
        self._all_truth = truth
        self._distinct = [row for row in distinct if truth[row] >= 0]
        scored = [row for row in distinct if row not in measured.unscored]
        rows = np.setdiff1d(scored, unanswered).astype(int).tolist() or scored
        self._counts = count_labels(truth[rows], grid.shape[-1])
        self._labelled = np.flatnonzero(truth[rows] >= 0)
        self._truth = truth[rows][self._labelled]
        self._mass = measured.grid[0, 0, rows].double().exp().sum(-1).clamp(max=1).mean().item()
        self._grid = grid[:, :, rows]
        self._calibrated = calibrated[:, :, rows]
        self._curve = {k: _normalised(scores[:, rows]) for k, scores in measured.fewer.items()}
        self._curve[shots] = self._grid[:, 0]
        self._corrupted = {
            wrong: _normalised(scores[:, rows]) for wrong, scores in measured.corrupted.items()
        }
        self._answers = {name: answers[rows] for name, answers in self.answers.items()}
        self._risks = {name: scores[rows] for name, scores in self.risks.items()}

    def findings(self) -> PromptFindings:
        findings = unasked(self._counts, self._mass)
        if len(self._truth):
            accuracies = {name: self._accuracy(answers) for name, answers in self.answers.items()}
            right = self._answers["prediction"][self._labelled] == self._truth
            findings["accuracy"] = accuracies["prediction"].value
            findings["accuracies"] = {name: found.record() for name, found in accuracies.items()}
            findings["balanced_accuracy"] = balanced_share(right, self._truth).record()
        findings["examples"] = self._examples()
        findings["order"] = self._order()
        findings["corruption"] = self._corruption()
        findings["bias"] = self._bias()
        findings["ranking"] = {kind: self._ranking(kind) for kind in findings["ranking"]}
        return findings

    def _accuracy(self, answers: Int[np.ndarray, " items"]) -> Estimate:
        """The accuracy over all rows, with an interval that also holds for each text once."""
        right = answers == self._all_truth
        return share(right[self._all_truth >= 0]).widened_to(share(right[self._distinct]))

    def _examples(self) -> list[ShotsResult]:
        none = self._curve[min(self._curve)]
        most = self._curve[max(self._curve)]
        return [
            {
                "shots": shots,
                **self._quality(log_probs),
                "over_none": self._change(log_probs, none),
                "over_most": self._change(log_probs, most),
                "changed": share(_differ(log_probs, most)).record(),
            }
            for shots, log_probs in self._curve.items()
        ]

    def _order(self) -> OrderResult | None:
        sets, orders = self._grid.shape[:2]
        if orders < 2:
            return None
        across = [_differ(one, other).mean() for one, other in combinations(self._grid, 2)]
        result: OrderResult = {
            "changed": share(self._reordered()).record(),
            "changed_by_set": float(np.mean(across)) if sets > 1 else None,
            "accuracies": None,
            "range": None,
        }
        if len(self._truth):
            accuracies = self._right(self._grid).mean(-1)
            result["accuracies"] = accuracies.tolist()
            result["range"] = estimate_mean(np.ptp(accuracies, axis=1)).within(0, 1).record()
        return result

    def _reordered(self) -> Float[np.ndarray, "sets items"]:
        """How often two orders of one set give different answers."""
        pairs = combinations(self._grid.swapaxes(0, 1), 2)
        return np.mean([_differ(one, other) for one, other in pairs], axis=0)

    def _corruption(self) -> list[CorruptionResult]:
        if not self._corrupted:
            return []
        clean = self._grid[:, 0]
        results: list[CorruptionResult] = []
        for wrong, log_probs in ({0.0: clean} | self._corrupted).items():
            changed = _differ(log_probs, clean)
            beyond = None
            if self._grid.shape[1] > 1:
                beyond = share_difference(changed, self._reordered()).record()
            results.append(
                {
                    "wrong": wrong,
                    **self._quality(log_probs),
                    "over_clean": self._change(log_probs, clean),
                    "changed": share(changed).record(),
                    "changed_beyond_order": beyond,
                }
            )
        return results

    def _bias(self) -> BiasResult:
        """Zhao et al.'s calibration divides each prompt's prediction by its own for no input."""
        labels = self._grid.shape[-1]
        by_label = np.exp(self._empty).mean(1).T
        return {
            "empty": np.exp(self._empty[0, 0]).tolist(),
            "empty_over_prompts": [estimate_mean(own).within(0, 1).record() for own in by_label],
            "predicted": _shares(self._answers["prediction"], labels),
            "true": _shares(self._truth, labels) if len(self._truth) else None,
            "raw": self._quality(self._grid),
            "calibrated": self._quality(self._calibrated),
            "over_raw": self._change(self._calibrated, self._grid),
            "changed": share(_differ(self._calibrated, self._grid).mean(1)).record(),
        }

    def _ranking(self, kind: str) -> dict[str, RankingResult] | None:
        given = self._answers[kind][self._labelled]
        rows = self._labelled[given >= 0]
        wrong = (given != self._truth)[given >= 0]
        if min(wrong.sum(), (~wrong).sum()) < FEWEST_TO_RANK:
            return None
        risks = dict(self._risks)
        if kind == "consensus":  # This risk is of an answer, so it follows the one judged.
            risks["consensus_risk"] = 1 - np.exp(self._grid).mean((0, 1)).max(-1)
        return {
            name: {
                "auroc": auroc(scores[rows], wrong).record(),
                "over_entropy": auroc(scores[rows], wrong, risks["entropy"][rows]).record(),
            }
            for name, scores in risks.items()
        }

    def _quality(self, log_probs: LogProbs) -> Quality:
        if not len(self._truth):
            return {"accuracy": None, "loss": None}
        return {
            "accuracy": share(_by_set(self._right(log_probs))).record(),
            "loss": crossed_mean(_by_set(self._loss(log_probs))).within(0, np.inf).record(),
        }

    def _change(self, new: LogProbs, old: LogProbs) -> Change | None:
        if not len(self._truth):
            return None
        right = (_by_set(self._right(log_probs)) for log_probs in (new, old))
        return {
            "accuracy": share_difference(*right).record(),
            "loss": crossed_mean(_by_set(self._loss(new) - self._loss(old))).record(),
        }

    def _right(self, log_probs: LogProbs) -> np.ndarray:
        """One where the answer is right. Labels that tie, as sampled replies can, share it."""
        leads = log_probs == log_probs.max(-1, keepdims=True)
        return (leads / leads.sum(-1, keepdims=True))[..., self._labelled, self._truth]

    def _loss(self, log_probs: LogProbs) -> np.ndarray:
        return -log_probs[..., self._labelled, self._truth]


def count_labels(truth: Int[np.ndarray, " texts"], labels: int) -> LabelCounts:
    """Count the labels of some texts, of which those with none have −1."""
    counts = np.bincount(truth[truth >= 0], minlength=labels)
    labelled = int(counts.sum())
    return {
        "distinct": len(truth),
        "labelled": labelled,
        "label_counts": counts.tolist(),
        "uneven": bool(labelled and counts.max() >= UNEVEN * counts.min()),
        "majority": int(counts.max()) / labelled if labelled else None,
    }


def unasked(counts: LabelCounts, label_mass: float) -> PromptFindings:
    """Return the findings of an audit that asks none of the questions."""
    return {
        **counts,
        "accuracy": None,
        "accuracies": None,
        "balanced_accuracy": None,
        "label_mass": label_mass,
        "examples": [],
        "order": None,
        "corruption": [],
        "bias": None,
        "ranking": {"prediction": None, "consensus": None},
    }


def _normalised(log_probs: Tensor) -> np.ndarray:
    return log_probs.double().log_softmax(-1).numpy()


def _by_set(values: np.ndarray) -> Float[np.ndarray, "sets items"]:
    """The mean over each set's orders, which are not independent draws."""
    return values.mean(1) if values.ndim == 3 else values


def _differ(first: LogProbs, second: LogProbs) -> np.ndarray:
    return first.argmax(-1) != second.argmax(-1)


def _shares(labels: np.ndarray, count: int) -> list[float]:
    return (np.bincount(labels[labels >= 0], minlength=count) / len(labels)).tolist()
