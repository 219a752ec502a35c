"""The audit's five questions, answered from the measurements as plain JSON values.

An estimate is `{"value", "low", "high"}`. One that needs labels is None where no item has one.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.special import log_softmax, logsumexp
from torch import Tensor

from iclscope.auditing.estimates import (
    FEWEST_TO_RANK,
    Estimate,
    auroc,
    balanced_share,
    crossed_mean,
    share,
    share_difference,
)
from iclscope.auditing.measuring import Measurements
from iclscope.auditing.risk import prompt_risks
from iclscope.intervals import t_interval

UNEVEN = 2  # Labels are uneven if one is so many times as common as another.

Record = dict[str, Any]
LogProbs = Float[np.ndarray, "*prompts items labels"]


class Questions:
    """Probabilities are normalised over the labels.

    `probs`, `answers` and `risks` are of every item. An answer is −1 where there is none, and
    then counts as wrong. Prompts are compared on the texts that all of them could score, and that
    the first one answers.

    Args:
        truth: Each item's label, or None.
        counted: The items that the summary counts, one for each text. By default, all.
        unanswered: The items to which the first prompt gives no answer.
    """

    def __init__(
        self,
        measured: Measurements,
        truth: Sequence[int | None],
        shots: int,
        counted: Sequence[int] | None = None,
        unanswered: Sequence[int] = (),
    ) -> None:
        whole = _normalised(measured.grid)
        self._empty = log_softmax(logsumexp(_normalised(measured.empty), axis=2), axis=-1)
        calibrated = log_softmax(whole - self._empty[:, :, None], axis=-1)
        self.probs = np.exp(whole[0, 0])
        self.answers = {
            "prediction": whole[0, 0].argmax(-1),
            "consensus": np.exp(whole).mean((0, 1)).argmax(-1),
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
        self._all_truth = np.array([-1 if label is None else label for label in truth])
        self._distinct = [row for row in distinct if truth[row] is not None]
        scored = [row for row in distinct if row not in measured.unscored]
        rows = np.setdiff1d(scored, unanswered).astype(int).tolist() or scored
        self._labelled = np.flatnonzero([truth[row] is not None for row in rows])
        self._truth = np.array([truth[row] for row in rows if truth[row] is not None], int)
        self._mass = measured.grid[0, 0, rows].double().exp().sum(-1).mean().item()
        self._grid, self._calibrated = whole[:, :, rows], calibrated[:, :, rows]
        self._curve = {k: _normalised(scores[:, rows]) for k, scores in measured.fewer.items()}
        self._curve[shots] = self._grid[:, 0]
        self._corrupted = {f: _normalised(s[:, rows]) for f, s in measured.corrupted.items()}
        self._answers = {name: answers[rows] for name, answers in self.answers.items()}
        self._risks = {name: scores[rows] for name, scores in self.risks.items()}

    def summary(self) -> Record:
        counts = np.bincount(self._truth, minlength=self._grid.shape[-1])
        graded: Record = dict.fromkeys(("accuracy", "accuracies", "balanced_accuracy", "majority"))
        if len(self._truth):
            accuracies = {name: self._accuracy(answers) for name, answers in self.answers.items()}
            right = self._answers["prediction"][self._labelled] == self._truth
            graded = {
                "accuracy": accuracies["prediction"].value,
                "accuracies": {name: found.record() for name, found in accuracies.items()},
                "balanced_accuracy": balanced_share(right, self._truth).record(),
                "majority": counts.max().item() / len(self._truth),
            }
        return {
            "distinct": self._grid.shape[2],
            "labelled": len(self._truth),
            "label_counts": counts.tolist(),
            "uneven": bool(counts.any() and counts.max() >= UNEVEN * counts.min()),
            **graded,
            "label_mass": self._mass,
            "examples": self._examples(),
            "order": self._order(),
            "corruption": self._corruption(),
            "bias": self._bias(),
            "ranking": {name: self._ranking(name) for name in ("prediction", "consensus")},
        }

    def _accuracy(self, answers: Int[np.ndarray, " items"]) -> Estimate:
        """With every row counted, and an interval that also holds with each text counted once."""
        right = answers == self._all_truth
        return share(right[self._all_truth >= 0]).widened_to(share(right[self._distinct]))

    def _examples(self) -> list[Record]:
        """Each number of examples against none, and against the most."""
        none, most = self._curve[min(self._curve)], self._curve[max(self._curve)]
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

    def _order(self) -> Record | None:
        sets, orders = self._grid.shape[:2]
        if orders < 2:
            return None
        accuracies = spread = None
        if len(self._truth):
            table = self._right(self._grid).mean(-1)
            ranges = np.ptp(table, axis=1)
            accuracies = table.tolist()
            spread = Estimate(ranges.mean(), *t_interval(ranges)).within(0, 1).record()
        across = [_differ(a, b).mean() for a, b in combinations(self._grid, 2)]
        return {
            "changed": share(self._reordered()).record(),
            "changed_by_set": float(np.mean(across)) if sets > 1 else None,
            "accuracies": accuracies,
            "range": spread,
        }

    def _reordered(self) -> Float[np.ndarray, "sets items"]:
        """How often two orders of one set give different answers."""
        pairs = combinations(self._grid.swapaxes(0, 1), 2)
        return np.mean([_differ(a, b) for a, b in pairs], axis=0)

    def _corruption(self) -> list[Record]:
        """With no labels to judge by, wrong labels must change more answers than a new order."""
        if not self._corrupted:
            return []
        clean, rows = self._grid[:, 0], []
        for wrong, log_probs in ({0.0: clean} | self._corrupted).items():
            changed = _differ(log_probs, clean)
            beyond = None
            if self._grid.shape[1] > 1:
                beyond = share_difference(changed, self._reordered()).record()
            rows.append(
                {
                    "wrong": wrong,
                    **self._quality(log_probs),
                    "over_clean": self._change(log_probs, clean),
                    "changed": share(changed).record(),
                    "changed_beyond_order": beyond,
                }
            )
        return rows

    def _bias(self) -> Record:
        """Zhao et al.'s calibration divides each prompt's prediction by its own for no input."""
        labels = self._grid.shape[-1]
        by_set = np.exp(self._empty).mean(1)
        return {
            "empty": np.exp(self._empty[0, 0]).tolist(),
            "empty_over_prompts": [
                Estimate(p.mean(), *t_interval(p)).within(0, 1).record() for p in by_set.T
            ],
            "predicted": _shares(self._answers["prediction"], labels),
            "true": _shares(self._truth, labels) if len(self._truth) else None,
            "raw": self._quality(self._grid),
            "calibrated": self._quality(self._calibrated),
            "over_raw": self._change(self._calibrated, self._grid),
            "changed": share(_differ(self._calibrated, self._grid).mean(1)).record(),
        }

    def _ranking(self, answers: str) -> Record | None:
        given = self._answers[answers][self._labelled]
        rows, wrong = self._labelled[given >= 0], (given != self._truth)[given >= 0]
        if min(wrong.sum(), (~wrong).sum()) < FEWEST_TO_RANK:
            return None
        risks: Mapping[str, np.ndarray] = self._risks
        if answers == "consensus":  # This risk is of an answer, so it follows the one judged.
            risks = {**risks, "consensus_risk": 1 - np.exp(self._grid).mean((0, 1)).max(-1)}
        risks = {name: scores[rows] for name, scores in risks.items()}
        return {
            name: {
                "auroc": auroc(scores, wrong).record(),
                "over_entropy": auroc(scores, wrong, risks["entropy"]).record(),
            }
            for name, scores in risks.items()
        }

    def _quality(self, log_probs: LogProbs) -> Record:
        if not len(self._truth):
            return {"accuracy": None, "loss": None}
        return {
            "accuracy": share(_by_set(self._right(log_probs))).record(),
            "loss": crossed_mean(_by_set(self._loss(log_probs))).within(0, np.inf).record(),
        }

    def _change(self, new: LogProbs, old: LogProbs) -> Record | None:
        if not len(self._truth):
            return None
        right = (_by_set(self._right(log_probs)) for log_probs in (new, old))
        return {
            "accuracy": share_difference(*right).record(),
            "loss": crossed_mean(_by_set(self._loss(new) - self._loss(old))).record(),
        }

    def _right(self, log_probs: LogProbs) -> np.ndarray:
        return log_probs[..., self._labelled, :].argmax(-1) == self._truth

    def _loss(self, log_probs: LogProbs) -> np.ndarray:
        return -log_probs[..., self._labelled, self._truth]


def _normalised(log_probs: Tensor) -> np.ndarray:
    return log_probs.double().log_softmax(-1).numpy()


def _by_set(values: np.ndarray) -> Float[np.ndarray, "sets items"]:
    """Orders of one set are not independent draws, so they are averaged first."""
    return values.mean(1) if values.ndim == 3 else values


def _differ(first: LogProbs, second: LogProbs) -> np.ndarray:
    return first.argmax(-1) != second.argmax(-1)


def _shares(labels: np.ndarray, count: int) -> list[float]:
    return (np.bincount(labels[labels >= 0], minlength=count) / len(labels)).tolist()
