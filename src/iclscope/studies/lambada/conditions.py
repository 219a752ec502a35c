"""The study `lambada`: whether longer examples help, as Xie et al. found for GPT-3."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NotRequired

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from iclscope.auditing.estimates import clustered_difference
from iclscope.errors import UserError
from iclscope.intervals import Estimate, estimate_proportion
from iclscope.llm.local import LocalModel
from iclscope.progress import ProgressDisplay, Tally
from iclscope.report.style import BLUE, GREY, RED, WIDTH, key
from iclscope.studies.base import Outcome, StudyClaim, StudyRow, StudySpec
from iclscope.studies.lambada.answers import Answers, ask, ask_draws, opened
from iclscope.studies.lambada.design import (
    COMPARISONS,
    FIVE_SHORT,
    GPT3_ACCURACY,
    NO_EXAMPLES,
    Comparison,
    ExampleDraw,
    draw_examples,
    read_passages,
)

_LAPTOP_TESTS = 1000


class ConditionRow(StudyRow):
    """The accuracy in one condition with its interval, and how many prompts lost examples."""

    condition: str
    passages: int
    accuracy: float
    low: float
    high: float
    prompts_shortened: NotRequired[int]


@dataclass(frozen=True)
class _Scored:
    """All that a model answered.

    Attributes:
        conditions: Its answers to the test passages, in each condition.
        draw_of: For each test passage, the number of its draw of examples.
        whole_file: Whether it was right on each passage of the file with no examples, if asked.
        window: The most tokens that it reads.
    """

    conditions: Mapping[str, Answers]
    draw_of: np.ndarray
    whole_file: np.ndarray | None
    window: int

    def accuracy(self, condition: str) -> float:
        return float(self.conditions[condition].right.mean())

    def gap(self, first: str, second: str) -> Estimate:
        """The first condition's accuracy less the second's, clustered by draw."""
        return clustered_difference(
            self.conditions[first].right, self.conditions[second].right, self.draw_of
        )


def run(spec: StudySpec) -> Outcome:
    """Do longer examples help a pretrained language model?

    With `--limit`, only that many passages are tested, and the whole file is not scored.
    """
    limit = spec.flags.limit
    if limit is not None and limit < 2:
        raise UserError(f"--limit {limit} leaves nothing to compare. Use at least 2.")
    passages = read_passages(spec.flags.data)
    draws = draw_examples(passages, limit or (_LAPTOP_TESTS if spec.scale == "laptop" else None))
    name = spec.flags.model or "gpt2"
    with opened(spec, name) as model:
        scored = _score(spec, model, passages, draws)
    return _outcome(scored, name)


def _score(
    spec: StudySpec, model: LocalModel, passages: Sequence[str], draws: Sequence[ExampleDraw]
) -> _Scored:
    tests = [index for draw in draws for index in draw.tests]
    scores_whole_file = spec.flags.limit is None
    alone = list(passages) if scores_whole_file else [passages[index] for index in tests]
    spec.say(f"Scoring {model.name} on {len(tests):,} passages, with examples and without.")
    with ProgressDisplay(spec.say) as display:
        tally = Tally(len(alone) + len(GPT3_ACCURACY) * len(tests), display.scored)
        zero_shot = ask(model, [], alone, tally)
        by_condition = ask_draws(model, passages, draws, GPT3_ACCURACY, tally)
    on_tests = tests if scores_whole_file else slice(None)
    conditions = {NO_EXAMPLES: Answers(*(column[on_tests] for column in zero_shot))}
    for condition, answers in by_condition.items():
        conditions[condition] = Answers(*map(np.concatenate, zip(*answers, strict=True)))
    return _Scored(
        conditions,
        draw_of=np.repeat(range(len(draws)), [len(draw.tests) for draw in draws]),
        whole_file=zero_shot.right if scores_whole_file else None,
        window=model.scorer.window,
    )


def _outcome(scored: _Scored, model: str) -> Outcome:
    rows = []
    shortened = []
    for condition, answers in scored.conditions.items():
        row = _row(condition, answers.right)
        if condition != NO_EXAMPLES:
            row["prompts_shortened"] = int(np.count_nonzero(answers.dropped))
        if answers.dropped.any():
            shortened.append(f"{row['prompts_shortened']:,} with {condition}")
        rows.append(row)

    tests = len(scored.draw_of)
    differences = [
        f"{model} in place of GPT-3",
        f"{tests:,} test passages",
        "examples set aside from the test file",
    ]
    fit = "no prompt passed the model's window"
    if shortened:
        fit = (
            f"prompts that lost their first examples to the window of {scored.window:,} tokens: "
            f"{', '.join(shortened)}"
        )
        differences.append(fit)
    caption = (
        f"{model} on {tests:,} short passages, under {scored.draw_of[-1] + 1} draws of examples. "
        "The whole last word must be right by greedy decoding. Bars are 95% intervals, paired on "
        f"the right; {fit}."
    )
    if scored.whole_file is not None:
        whole = _row("no examples, whole file", scored.whole_file)
        rows.append(whole)
        caption += (
            f" With no examples, it scores {whole['accuracy']:.1%} on all {whole['passages']:,} "
            "passages."
        )
    claims = [_claim(comparison, scored) for comparison in COMPARISONS]
    return Outcome(claims, _draw(scored), caption, rows, differences)


def _accuracy(right: np.ndarray) -> Estimate:
    return estimate_proportion(right.mean(), len(right))


def _row(condition: str, right: np.ndarray) -> ConditionRow:
    value, low, high = _accuracy(right)
    return ConditionRow(
        condition=condition, passages=len(right), accuracy=value, low=low, high=high
    )


def _claim(comparison: Comparison, scored: _Scored) -> StudyClaim:
    name, words, better, worse = comparison
    gap = scored.gap(better, worse)
    sentences = [
        f"{scored.accuracy(better):.1%} against {scored.accuracy(worse):.1%}: "
        f"{100 * gap.value:+z.1f} points ({100 * gap.low:+z.1f} to {100 * gap.high:+z.1f})."
    ]
    if gap.low <= 0 <= gap.high:
        sentences.append("The gap is within noise.")
        middle = (gap.low + gap.high) / 2
        if middle:
            factor = ((gap.high - middle) / middle) ** 2
            sentences.append(f"It would take {factor:,.1f} times the passages and draws to settle.")
    elif gap.high < 0:
        sentences.append("The gap runs the other way.")
    if all(scored.gap(condition, NO_EXAMPLES).high < 0 for condition in (better, worse)):
        sentences.append(f"Both are worse than no examples, at {scored.accuracy(NO_EXAMPLES):.1%}.")
    return StudyClaim(
        name=name,
        paper=f"{words} (GPT-3: {GPT3_ACCURACY[better]:.1%} against {GPT3_ACCURACY[worse]:.1%}).",
        rule="The paired 95% interval of the gap, clustered by draw of examples, is above zero.",
        verdict=gap.verdict(above=0),
        evidence=" ".join(sentences),
    )


def _draw(scored: _Scored) -> Figure:
    figure = Figure((WIDTH, 2.7))
    levels, gaps = figure.subplots(1, 2, sharey=True)
    for condition, answers in scored.conditions.items():
        _error_bar(levels, condition, _accuracy(answers.right))
        if condition == FIVE_SHORT:
            continue
        _error_bar(gaps, condition, scored.gap(condition, FIVE_SHORT), scale=100)
        if condition in GPT3_ACCURACY:
            points = 100 * (GPT3_ACCURACY[condition] - GPT3_ACCURACY[FIVE_SHORT])
            gaps.plot([points], [condition], "x", color=RED)
    levels.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    levels.set_title("Accuracy on the last word")
    levels.invert_yaxis()
    gaps.axvline(0, color=GREY, linewidth=1)
    gaps.set_title(f"Points over {FIVE_SHORT}")
    keys = [
        key("here", color=BLUE, marker="o", markersize=4),
        key("GPT-3, in Xie et al.", color=RED, marker="x", linestyle=""),
    ]
    figure.legend(handles=keys, loc="outside upper right", ncols=2)
    return figure


def _error_bar(panel: Axes, condition: str, estimate: Estimate, scale: float = 1) -> None:
    value, low, high = scale * np.array(estimate)
    arms = np.abs([[value - low], [high - value]])
    panel.errorbar([value], [condition], xerr=arms, fmt="o", color=BLUE, markersize=4, capsize=2)
