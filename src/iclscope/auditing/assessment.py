"""What the test rows say of the winner, of each of its classes, and of its rivals.

A row with no guess counts as wrong. Every interval holds both with each test row counted, and on
the sample of different texts.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from typing import TypedDict

import numpy as np
from jaxtyping import Bool

from iclscope.auditing import guarantee
from iclscope.auditing.answers import Answers, Rows
from iclscope.auditing.choice import Contender, Contest, Kind
from iclscope.auditing.estimates import (
    FEWEST_TO_RANK,
    auroc,
    exact_share,
    mean_over_labels,
    share,
    share_difference,
)
from iclscope.auditing.features import text_of
from iclscope.auditing.guarantee import CalibrationRecord, FixedSequence, GradedRows
from iclscope.auditing.rivals import RivalTraining, blended, fit_blend, is_dominated
from iclscope.auditing.split import FEWEST, FEWEST_TO_CHOOSE
from iclscope.intervals import Estimate, StoredEstimate, Verdict

Marks = Bool[np.ndarray, " items"]

_LIKELY = 0.8  # The forecast chance of passing, from which a bound is worth naming.
_CURVE_PARTS = (16, 8, 4, 2)  # A learning curve divides the training rows by each of these.
_WORTHWHILE = 0.02  # A gain in accuracy under this is not worth a language model's cost.


class BalancedAccuracy(StoredEstimate):
    """The mean over labels of the share that is right, and what `chance` scores in it."""

    chance: float


class BoundResult(TypedDict):
    """The share of rows that `predict` answers within a bound, or null if it answers none.

    Attributes:
        per_class_share: The share with a bound on each label's answers.
        never_given: The labels that no row is then given.
        trivial: Whether always giving the commonest label might keep this bound too.
    """

    max_error: float
    rows_needed: int
    share: StoredEstimate | None
    per_class_share: StoredEstimate | None
    never_given: list[str]
    trivial: bool


class LevelResult(guarantee.Level):
    """A level, with the share of rows that it answers."""

    share: StoredEstimate


class SelectiveResult(TypedDict):
    """What can be answered within each of some bounds.

    Attributes:
        named: The bound that was fixed before the test rows were seen, and that the advice is for.
        lowest_supported: About the lowest bound within which some rows are answered.
    """

    confidence: float
    named: float
    lowest_supported: float
    levels: list[LevelResult]
    at: list[BoundResult]


class ChosenSummary(TypedDict):
    """The shipped predictor. `accuracy` and all after it are of the test rows, or else null.

    Attributes:
        prompt: The best prompt, which has `shots` examples, whether or not it is shipped.
        calibrated: Whether that prompt's bias is divided out.
        candidates: The prompts that it was the best of, with and without their bias.
        rows_needed: The labelled items that it takes to choose anything.
        over_first: The gain over the first prompt, which a quick audit does not test.
        only_answer: Its answer to every test row, if it has but one.
        missed: The labels of which it gets most test rows wrong.
    """

    kind: Kind
    name: str
    prompt: str
    shots: int
    calibrated: bool
    candidates: int
    chosen_by: str
    chosen_on: int
    tested_on: int
    tested_texts: int
    rows_needed: int
    accuracy: float | None
    interval: list[float] | None
    balanced: BalancedAccuracy | None
    majority: float | None
    over_majority: StoredEstimate | None
    over_first: StoredEstimate | None
    unanswered: float | None
    only_answer: str | None
    missed: list[str] | None
    risk_auroc: StoredEstimate | None
    selective: SelectiveResult | None


class CurvePoint(TypedDict):
    """The accuracy on the test rows of a predictor that was given so many labels."""

    labels: int
    accuracy: StoredEstimate


class ContenderResult(TypedDict):
    """A predictor's accuracy on the test rows, or null without any, and its learning curve."""

    name: str
    kind: Kind
    accuracy: float | None
    interval: list[float] | None
    curve: list[CurvePoint]


class WorthResult(TypedDict):
    """Whether the language model adds enough to the best rival to be worth its cost.

    Attributes:
        name: The prompt, or the blend if that is shipped or is the only one to beat the rival.
        gain: By how much its `score` in `measure` leads the rival's, on the test rows.
    """

    name: str
    rival: str
    measure: str
    score: float
    rival_score: float
    gain: StoredEstimate
    verdict: Verdict


class ClassResult(TypedDict):
    """How the shipped predictor does on one label. A share of no rows is null.

    Attributes:
        rows: The test rows that have the label.
        guessed: The test rows that are given it.
        precision: The share of the guessed rows that have it.
        recall: The share of its rows that are given it.
    """

    label: str
    rows: int
    guessed: int
    precision: float | None
    precision_interval: list[float] | None
    recall: float | None
    recall_interval: list[float] | None


class Assessment:
    """Tests the outcome of a contest.

    Args:
        first: The first prompt's answers to every item, if it scored them all.
        max_error: The bound to advise on. With None, the choosing rows name one.
    """

    def __init__(
        self,
        contest: Contest,
        labels: Sequence[str],
        first: Answers | None,
        max_error: float | None,
    ) -> None:
        self._contest = contest
        self._labels = labels
        self._first = first
        self._max_error = max_error
        self._split = contest.split
        self._truth = contest.split.truth
        self._answers = contest.winner.answers
        self._right = self._answers.guesses == self._truth
        self._is_tested = len(self._split.test_rows) > 0
        self._is_balanced = is_dominated(self._truth[self._split.choosing])

    @cached_property
    def calibration(self) -> CalibrationRecord:
        """All that `predict` needs for its promises."""
        sequence = self._sequence
        by_rows, by_texts = (
            guarantee.conformity(self._answers.subset(rows), self._truth[rows])
            for rows in (self._split.test_rows, self._split.test_texts)
        )
        return {
            "confidence": guarantee.CONFIDENCE,
            "rows": len(self._split.test_rows),
            "levels": sequence.levels(),
            "thresholds": {str(error): sequence.select_threshold(error) for error in self._errors},
            "conformity": by_rows,
            "conformity_of_texts": by_texts,
            "choosing": sequence.guide.record(),
            "test_rows": sequence.samples[0].record(),
            "test_texts": sequence.samples[1].record(),
        }

    def chosen(self, prompt: str) -> ChosenSummary:
        """Return the summary of the winner, given the best prompt as it is written."""
        contest = self._contest
        split = self._split
        chosen: ChosenSummary = {
            "kind": contest.winner.kind,
            "name": contest.winner.name,
            "prompt": prompt,
            "shots": len(contest.best_prompt.scored.prompt),
            "calibrated": contest.best_prompt.calibrated,
            "candidates": len(contest.candidates) if len(split.choosing) else 1,
            "chosen_by": self._measure,
            "chosen_on": len(split.choosing),
            "tested_on": len(split.test_rows),
            "tested_texts": len(split.test_texts),
            "rows_needed": FEWEST,
            "accuracy": None,
            "interval": None,
            "balanced": None,
            "majority": None,
            "over_majority": None,
            "over_first": None,
            "unanswered": None,
            "only_answer": None,
            "missed": None,
            "risk_auroc": None,
            "selective": None,
        }
        if self._is_tested:
            self._add_tests(chosen)
        return chosen

    def best_prompt(self) -> ContenderResult:
        """Return the best prompt's result. Its curve is the mean of the prompts of each size."""
        contest = self._contest
        by_shots = {len(contest.best_prompt.scored.prompt): [contest.prompt.answers]}
        if self._first is not None:
            by_shots = {}
            for candidate in contest.candidates:
                if candidate.calibrated == contest.best_prompt.calibrated:
                    answers = candidate.answers(candidate.scored.items)
                    by_shots.setdefault(len(candidate.scored.prompt), []).append(answers)

        def point(shots: int) -> CurvePoint:
            right = np.array([answers.guesses == self._truth for answers in by_shots[shots]])
            accuracy = self._estimate(lambda rows: share(right[:, rows]))
            return {"labels": shots, "accuracy": accuracy.record()}

        curve = list(map(point, sorted(by_shots))) if self._is_tested else []
        return self._result(contest.prompt, curve)

    def rivals(self) -> list[ContenderResult]:
        """Return the result of each rival, and of the blend."""
        contest = self._contest
        results = []
        blend_curve: list[CurvePoint] = []
        for rival, training in zip(contest.rivals, contest.trainings, strict=True):
            curve = []
            for smaller in self._smaller(training):
                answers = smaller.rival.answers(self._tested_texts)
                curve.append(self._point(smaller, answers))
                if rival is contest.best_rival and contest.blend:
                    blend_curve += self._blend_points(smaller, answers)
            results.append(self._trained_result(rival, curve))
        if contest.blend:
            results.append(self._trained_result(contest.blend, blend_curve))
        return results

    def worth(self) -> WorthResult | None:
        """Return whether the language model is worth its cost, or None with no rival to ask."""
        contest = self._contest
        if not (self._is_tested and contest.best_rival):
            return None
        rival = contest.best_rival
        entrant = contest.prompt
        gain = self._gain(entrant, rival)
        if contest.blend and (contest.prompt_adds or contest.winner is contest.blend):
            blend_gain = self._gain(contest.blend, rival)
            # A prompt that loses by itself may still add to the rival.
            if contest.winner is contest.blend or gain.low <= 0 < blend_gain.low:
                entrant = contest.blend
                gain = blend_gain
        verdict: Verdict = "inconclusive"
        if gain.low > 0:
            verdict = "holds"
        elif gain.high < _WORTHWHILE and not (self._is_balanced and self._lacks_a_label):
            verdict = "does not hold"
        return {
            "name": entrant.name,
            "rival": rival.name,
            "measure": self._measure,
            "score": self._score(entrant, self._is_balanced).value,
            "rival_score": self._score(rival, self._is_balanced).value,
            "gain": gain.record(),
            "verdict": verdict,
        }

    @cached_property
    def classes(self) -> list[ClassResult]:
        """The winner's precision and recall for each label. It is empty with no test rows."""
        if not self._is_tested:
            return []
        return [self._class(label) for label in range(len(self._labels))]

    def confusion(self) -> list[list[int]]:
        """Count the test rows by true label, and then by guess, with a last column for none."""
        rows = self._split.test_rows
        counts = np.zeros((len(self._labels), len(self._labels) + 1), int)
        np.add.at(counts, (self._truth[rows], self._answers.guesses[rows]), 1)
        return counts.tolist() if self._is_tested else []

    @property
    def _lacks_a_label(self) -> bool:
        return any(not one["rows"] for one in self.classes)

    @property
    def _measure(self) -> str:
        return "balanced accuracy" if self._is_balanced else "accuracy"

    @cached_property
    def _sequence(self) -> FixedSequence:
        split = self._split
        choosing = GradedRows.of(self._contest.winner.held_out, self._truth[split.choosing])
        samples = [
            GradedRows.of(self._answers.subset(rows), self._truth[rows])
            for rows in (split.test_rows, split.test_texts)
        ]
        return FixedSequence(samples, choosing, choosing)

    @property
    def _errors(self) -> list[float]:
        return sorted({*guarantee.USUAL_ERRORS, self._max_error or guarantee.USUAL_ERRORS[0]})

    @cached_property
    def _tested(self) -> Rows:
        """The items that either sample holds."""
        return np.union1d(self._split.test_rows, self._split.test_texts)

    @cached_property
    def _tested_texts(self) -> list[str]:
        return [text_of(self._split.items[index].fields) for index in self._tested]

    def _estimate(self, estimate: Callable[[Rows], Estimate], least: float = 0) -> Estimate:
        """The estimate on the test rows, with an interval that also holds on the test texts."""
        by_rows = estimate(self._split.test_rows)
        if not len(self._split.test_texts):
            return Estimate(by_rows.value, least, 1)
        return by_rows.widened_to(estimate(self._split.test_texts))

    def _share_right(self, right: Marks, among: Marks | None = None) -> Estimate:
        """The share of the test rows that are right, or of those of them that `among` marks."""
        counted = np.ones_like(right) if among is None else among
        return self._estimate(lambda rows: exact_share(right[rows][counted[rows]]))

    def _lead_over(self, other: Marks) -> StoredEstimate:
        """The winner's gain in accuracy over a predictor that is right on these items."""
        lead = self._estimate(lambda rows: share_difference(self._right[rows], other[rows]), -1)
        return lead.record()

    def _gain(self, first: Contender, second: Contender) -> Estimate:
        """The first one's lead over the second, in the measure that chose the winner."""
        own, other = (one.answers.guesses == self._truth for one in (first, second))

        def gain_on(rows: Rows) -> Estimate:
            return share_difference(own[rows], other[rows]) if len(rows) else Estimate(0, -1, 1)

        return self._measured(gain_on, self._is_balanced, least=-1)

    def _measured(
        self, estimate: Callable[[Rows], Estimate], by_label: bool, least: float = 0
    ) -> Estimate:
        """The estimate on all the test rows, or its mean over the labels that they have."""
        if not by_label:
            return self._estimate(estimate, least)
        labels = np.unique(self._truth[self._split.test_rows])

        def balanced(rows: Rows) -> Estimate:
            return mean_over_labels([estimate(rows[self._truth[rows] == k]) for k in labels])

        return self._estimate(balanced, least)

    def _score(self, contender: Contender, by_label: bool) -> Estimate:
        """A predictor's plain or balanced accuracy."""
        right = contender.answers.guesses == self._truth
        return self._measured(lambda rows: exact_share(right[rows]), by_label)

    def _add_tests(self, chosen: ChosenSummary) -> None:
        truth = self._truth
        tested = truth[self._split.test_rows]
        guesses = self._answers.guesses[self._split.test_rows]
        given = np.unique(guesses[guesses >= 0])
        is_commonest = truth == np.bincount(tested).argmax()
        majority = self._share_right(is_commonest)
        accuracy = self._share_right(self._right)
        balanced = self._score(self._contest.winner, by_label=True)

        chosen["accuracy"] = accuracy.value
        chosen["interval"] = [accuracy.low, accuracy.high]
        chosen["balanced"] = {**balanced.record(), "chance": 1 / len(set(tested))}
        chosen["majority"] = majority.value
        chosen["over_majority"] = self._lead_over(is_commonest)
        if self._first is not None:
            chosen["over_first"] = self._lead_over(self._first.guesses == truth)
        chosen["unanswered"] = float(np.mean(guesses < 0))
        chosen["only_answer"] = self._labels[given[0]] if len(given) == 1 else None
        chosen["missed"] = [
            one["label"] for one in self.classes if one["rows"] and (one["recall"] or 0) < 0.5
        ]
        chosen["risk_auroc"] = self._risk_auroc()
        chosen["selective"] = self._selective(1 - majority.high)

    def _risk_auroc(self) -> StoredEstimate | None:
        """How well the risk ranks the errors among the test texts that have a guess."""
        rows = self._split.test_texts
        rows = rows[self._answers.guesses[rows] >= 0]
        wrong = ~self._right[rows]
        if min(wrong.sum(), (~wrong).sum()) < FEWEST_TO_RANK:
            return None
        return auroc(self._answers.risks[rows], wrong).record()

    def _selective(self, baseline_error: float) -> SelectiveResult:
        sequence = self._sequence
        labels = len(self._labels)

        return {
            "confidence": guarantee.CONFIDENCE,
            "named": self._max_error or self._likely_bound(),
            "lowest_supported": sequence.lowest_error(),
            "levels": [
                {**level, "share": self._share_answered(np.full(labels, level["threshold"]))}
                for level in self.calibration["levels"]
            ],
            "at": [self._bound_result(error, baseline_error) for error in self._errors],
        }

    def _bound_result(self, max_error: float, baseline_error: float) -> BoundResult:
        overall, by_label = (
            guarantee.label_thresholds(self._sequence, max_error, len(self._labels), per_class)
            for per_class in (False, True)
        )
        return {
            "max_error": max_error,
            "rows_needed": self._sequence.rows_needed(max_error),
            "share": self._share_answered(overall) if overall.max() >= 0 else None,
            "per_class_share": self._share_answered(by_label) if by_label.max() >= 0 else None,
            "never_given": list(compress(self._labels, by_label < 0)),
            "trivial": baseline_error <= max_error,
        }

    def _likely_bound(self) -> float:
        """The strictest usual bound that the choosing rows expect to pass, or else the loosest."""
        for error in guarantee.USUAL_ERRORS:
            if self._sequence.forecast(error).max() >= _LIKELY:
                return error
        return guarantee.USUAL_ERRORS[-1]

    def _share_answered(self, thresholds: np.ndarray) -> StoredEstimate:
        """The share of rows within the thresholds. The test rows pick them, so others count it."""
        split = self._split
        rows = split.untested if len(split.choosing) else split.test_rows
        return share(guarantee.is_answered(self._contest.unseen_answers, thresholds)[rows]).record()

    def _class(self, label: int) -> ClassResult:
        has_label = self._truth == label
        is_guessed = self._answers.guesses == label
        rows = int(has_label[self._split.test_rows].sum())
        guessed = int(is_guessed[self._split.test_rows].sum())
        precision = self._share_right(self._right, is_guessed)
        recall = self._share_right(self._right, has_label)
        return {
            "label": self._labels[label],
            "rows": rows,
            "guessed": guessed,
            "precision": precision.value if guessed else None,
            "precision_interval": [precision.low, precision.high] if guessed else None,
            "recall": recall.value if rows else None,
            "recall_interval": [recall.low, recall.high] if rows else None,
        }

    def _result(self, contender: Contender, curve: list[CurvePoint]) -> ContenderResult:
        accuracy = self._share_right(contender.answers.guesses == self._truth)
        return {
            "name": contender.name,
            "kind": contender.kind,
            "accuracy": accuracy.value if self._is_tested else None,
            "interval": [accuracy.low, accuracy.high] if self._is_tested else None,
            "curve": curve,
        }

    def _trained_result(self, contender: Contender, curve: list[CurvePoint]) -> ContenderResult:
        """The result of a rival or a blend, whose curve ends with the one that all labels train."""
        if self._is_tested:
            whole = self._contest.trainings[0]
            curve = [*curve, self._point(whole, contender.answers.subset(self._tested))]
        return self._result(contender, curve)

    def _smaller(self, training: RivalTraining) -> list[RivalTraining]:
        """The trainings on fewer labels that a learning curve shows."""
        sizes = [len(training.texts) // part for part in _CURVE_PARTS]
        fewest = max(FEWEST_TO_CHOOSE, 2 * len(self._labels))
        return [training.first(size) for size in sizes if size >= fewest and self._is_tested]

    def _blend_points(self, training: RivalTraining, answers: Answers) -> list[CurvePoint]:
        """The point for a smaller rival blended with the best prompt, if it has rows to fit on."""
        contest = self._contest
        is_given = contest.rows.choosing < len(training.texts)
        if is_given.sum() < FEWEST_TO_CHOOSE:
            return []
        places = contest.rows.choosing[is_given]
        prompt = contest.best_prompt.choosing.subset(is_given)
        blend = fit_blend(training.held_out.subset(places), prompt, training.truth[places])
        together = blended(blend, answers, contest.prompt.answers.subset(self._tested))
        return [self._point(training, together)]

    def _point(self, training: RivalTraining, answers: Answers) -> CurvePoint:
        """The point for a predictor that gives these answers to the tested items."""
        right = np.zeros(len(self._truth), bool)
        right[self._tested] = answers.guesses == self._truth[self._tested]
        return {"labels": len(training.texts), "accuracy": self._share_right(right).record()}
