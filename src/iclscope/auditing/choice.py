"""Choosing a prompt on some of the labelled rows, and testing it on the others."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax, logsumexp

from iclscope.auditing import guarantee
from iclscope.auditing.answers import Answers, label_mass, least_mass
from iclscope.auditing.design import Prompt
from iclscope.auditing.estimates import (
    FEWEST_TO_RANK,
    Estimate,
    auroc,
    balanced_share,
    exact_share,
    share,
    share_difference,
)
from iclscope.auditing.split import FEWEST, Rows, Split
from iclscope.intervals import StoredEstimate
from iclscope.llm.interface import Scores

_DOMINANT = 2 / 3  # The share of one label, past which plain accuracy rewards always giving it.
_TESTED = (
    *("accuracy", "interval", "balanced", "majority", "over_majority", "over_first"),
    *("unanswered", "only_answer", "missed", "risk_auroc", "selective"),
)
_ERRORS = (0.05, 0.1, 0.2)  # The bounds for which the share answered is reported.


@dataclass(frozen=True)
class ScoredPrompt:
    """A prompt's scores on the items, and on the empty inputs."""

    prompt: Prompt
    items: Scores
    empty: Scores


@dataclass(frozen=True)
class Candidate:
    """A prompt as it could be shipped. `calibrated` says whether its bias is divided out."""

    scored: ScoredPrompt
    calibrated: bool
    answers: Answers


def candidates(prompts: Sequence[ScoredPrompt], split: Split) -> Iterator[Candidate]:
    """Each prompt as it is, and with its prediction for empty inputs divided out."""
    ordinary = split.choosing if len(split.choosing) else split.distinct
    for scored in prompts:
        items, empty = scored.items, scored.empty
        least = least_mass(label_mass(items)[ordinary][items.scored.numpy()[ordinary]])
        yield Candidate(scored, False, Answers(items, np.zeros(items.log_probs.shape[1]), least))
        if empty.exact.all():
            each = log_softmax(empty.log_probs.double().numpy(), axis=-1)
            bias = log_softmax(logsumexp(each, axis=0))
            yield Candidate(scored, True, Answers(items, bias, least))


class Choice:
    """The candidate that does best on the choosing rows, as judged by the test rows.

    Args:
        offered: The first is taken if the rows are too few to choose.
        split: The part that each item plays.
    """

    def __init__(self, offered: Sequence[Candidate], split: Split) -> None:
        self._split, self._truth, self._offered = split, split.truth, offered
        self._counts = np.bincount(self._truth[split.choosing], minlength=1)
        self._balanced = bool(self._counts.max() > _DOMINANT * len(split.choosing))
        self.best = max(offered, key=self._merit) if len(split.choosing) else offered[0]
        self._right = self.best.answers.labels == self._truth
        self.calibration = guarantee.calibrate(self.best.answers, split)

    def summary(self, labels: Sequence[str]) -> dict[str, Any]:
        """`accuracy` and all that follows it are of the test rows, and None without any.

        A row with no answer counts as wrong.
        """
        split = self._split
        found = {
            "shots": len(self.best.scored.prompt),
            "calibrated": self.best.calibrated,
            "candidates": len(self._offered) if len(split.choosing) else 1,
            "chosen_by": "balanced accuracy" if self._balanced else "accuracy",
            "chosen_on": len(split.choosing),
            "tested_on": len(split.test_rows),
            "tested_texts": len(split.test_texts),
            "rows_needed": FEWEST,
        }
        if not len(split.test_rows):
            return found | dict.fromkeys(_TESTED)

        truth, right = self._truth, self._right
        tested = truth[split.test_rows]
        commonest = truth == np.bincount(tested).argmax()
        first = self._offered[0].answers.labels == truth
        given = set(self.best.answers.labels[split.test_rows].tolist()) - {-1}
        accuracy = self._tested(lambda rows: exact_share(right[rows]))
        majority = self._tested(lambda rows: exact_share(commonest[rows]))
        balanced = self._tested(lambda rows: balanced_share(right[rows], truth[rows]))
        return found | {
            "accuracy": accuracy.value,
            "interval": [accuracy.low, accuracy.high],
            "balanced": {**balanced.record(), "chance": 1 / len(set(tested))},
            "majority": majority.value,
            "over_majority": self._lead_over(commonest),
            "over_first": self._lead_over(first),
            "unanswered": float(np.mean(self.best.answers.labels[split.test_rows] < 0)),
            "only_answer": labels[given.pop()] if len(given) == 1 else None,
            "missed": [labels[k] for k in np.unique(tested) if self._misses(k)],
            "risk_auroc": self._risk_auroc(),
            "selective": {
                "confidence": guarantee.CONFIDENCE,
                "levels": [level | {"share": self._share(level)} for level in self._levels],
                "at": [self._at(error, 1 - majority.high) for error in _ERRORS],
            },
        }

    @property
    def _levels(self) -> list[guarantee.Level]:
        return self.calibration["levels"]

    def _tested(self, estimate: Callable[[Rows], Estimate], least: float = 0) -> Estimate:
        """The estimate on the test rows, with an interval that also holds on the test texts."""
        by_rows = estimate(self._split.test_rows)
        if not len(self._split.test_texts):
            return Estimate(by_rows.value, least, 1)
        return by_rows.widened_to(estimate(self._split.test_texts))

    def _lead_over(self, rival: np.ndarray) -> StoredEstimate:
        """The gain in accuracy over a rival that is right on these items."""
        lead = self._tested(lambda rows: share_difference(self._right[rows], rival[rows]), -1)
        return lead.record()

    def _misses(self, label: int) -> bool:
        """Whether the test rows show that most rows of this label are given another."""
        answers = self.best.answers.labels
        counted = (self._truth == label) & (answers >= 0)
        return self._tested(lambda rows: exact_share(self._right[rows][counted[rows]])).high < 0.5

    def _risk_auroc(self) -> StoredEstimate | None:
        """How well the risk ranks the errors among the answered test texts."""
        answers, rows = self.best.answers, self._split.test_texts
        rows = rows[answers.labels[rows] >= 0]
        wrong = ~self._right[rows]
        if min(wrong.sum(), (~wrong).sum()) < FEWEST_TO_RANK:
            return None
        return auroc(answers.risks[rows], wrong).record()

    def _share(self, level: guarantee.Level) -> StoredEstimate:
        """The share of rows that a level answers. The test rows pick it, so others measure it."""
        split = self._split
        rows = split.untested if len(split.choosing) else split.test_rows
        return share(self.best.answers.risks[rows] <= level["threshold"]).record()

    def _at(self, max_error: float, baseline_error: float) -> dict[str, Any]:
        """`trivial` says whether always giving the commonest label might keep this bound too."""
        level = guarantee.select_level(self._levels, max_error)
        return {
            "max_error": max_error,
            "rows_needed": guarantee.rows_needed(max_error),
            "share": self._share(level) if level else None,
            "trivial": baseline_error <= max_error,
        }

    def _merit(self, candidate: Candidate) -> tuple[float, float, float]:
        """Balanced or plain accuracy. Among equals, plain accuracy and then the log-likelihood."""
        rows, answers = self._split.choosing, candidate.answers
        truth = self._truth[rows]
        weights = 1 / self._counts[truth] if self._balanced else np.ones(len(rows))
        right = answers.labels[rows] == truth
        likelihood = float(weights @ answers.log_probs[rows, truth])
        return round(float(weights @ right), 9), float(right.mean()), likelihood
