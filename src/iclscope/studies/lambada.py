"""The study `lambada`: whether longer examples help, as Xie et al. found for GPT-3."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NotRequired

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from iclscope.auditing.data import shuffled
from iclscope.auditing.estimates import clustered_difference
from iclscope.cache import Cache
from iclscope.errors import UserError
from iclscope.files.tables import ColumnSpec, read_table
from iclscope.intervals import Estimate, estimate_proportion
from iclscope.llm.interface import Request
from iclscope.llm.local import LocalModel
from iclscope.llm.spec import ModelSpec, open_model
from iclscope.llm.tokens import Encoder, TokenQuery
from iclscope.progress import ProgressDisplay, Tally
from iclscope.report.style import BLUE, GREY, RED, WIDTH, key
from iclscope.runs.migrations import import_score_files
from iclscope.studies.base import Outcome, StudyClaim, StudyRow, StudySpec

# The conditions, by the examples that come before a test passage.
NO_EXAMPLES = "no examples"
FIVE_SHORT = "5 short"
FIVE_LONG = "5 long"
FIVE_TWICE = "5 short, each twice"
TEN_SHORT = "10 independent short"

_GPT3_ACCURACY = {FIVE_SHORT: 0.698, FIVE_LONG: 0.707, FIVE_TWICE: 0.696, TEN_SHORT: 0.714}
_SHORT_CHARACTERS = range(200, 301)
_LONG_CHARACTERS = range(500, 601)
_MAX_EXAMPLE_POOL = 200  # The most short passages that are set aside as examples.
_TESTS_PER_DRAW = 25
_LAPTOP_TESTS = 1000
_SEPARATOR = "\n\n"
_FILE = "lambada_test.jsonl, OpenAI's version of the test split, with a passage under the key text"


class _Comparison(NamedTuple):
    """The paper's claim that one condition is `better` than another."""

    name: str
    words: str
    better: str
    worse: str


_COMPARISONS = (
    _Comparison("length", "Five long examples beat five short ones", FIVE_LONG, FIVE_SHORT),
    _Comparison(
        "length, not repeats",
        "Five long examples beat five short ones shown twice",
        FIVE_LONG,
        FIVE_TWICE,
    ),
    _Comparison("number", "Ten short examples beat five", TEN_SHORT, FIVE_SHORT),
    _Comparison(
        "number, not repeats", "Ten short examples beat five shown twice", TEN_SHORT, FIVE_TWICE
    ),
)


class ConditionRow(StudyRow):
    """The accuracy in one condition with its interval, and how many prompts lost examples."""

    condition: str
    passages: int
    accuracy: float
    low: float
    high: float
    prompts_shortened: NotRequired[int]


@dataclass(frozen=True)
class ExampleDraw:
    """One draw of examples for each condition, and the test passages that follow them.

    Passages are given by their index in the file.
    """

    tests: list[int]
    examples: dict[str, list[int]]


class _Answers(NamedTuple):
    """For each test passage, whether its last word was right, and how many examples had to go."""

    right: np.ndarray
    dropped: np.ndarray


@dataclass(frozen=True)
class _Scored:
    """All that a model answered.

    Attributes:
        conditions: Its answers to the test passages, in each condition.
        draw_of: For each test passage, the number of its draw of examples.
        whole_file: Whether it was right on each passage of the file with no examples, if asked.
        window: The most tokens that it reads.
    """

    conditions: Mapping[str, _Answers]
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
    if spec.flags.data is None:
        raise UserError(f"This study needs LAMBADA. Pass --data with your copy of {_FILE}.")
    if limit is not None and limit < 2:
        raise UserError(f"--limit {limit} leaves nothing to compare. Use at least 2.")
    passages = read_passages(spec.flags.data.expanduser())
    draws = draw_examples(passages, limit or (_LAPTOP_TESTS if spec.scale == "laptop" else None))
    name = spec.flags.model or "gpt2"
    model_spec = ModelSpec(name, device=spec.flags.device or "auto")
    with (
        Cache(spec.folder / "scores" / "replies.sqlite") as cache,
        open_model(model_spec, cache, chat=False) as model,
    ):
        assert isinstance(model, LocalModel)
        import_score_files(spec.folder / "scores", cache)
        if model.encoder.seq2seq:
            raise UserError(f"{name} is an encoder-decoder, and continues no passage. Try gpt2.")
        scored = _score(spec, model, passages, draws)
    return _outcome(scored, name)


def read_passages(path: Path) -> list[str]:
    """The passages of LAMBADA's file."""
    table = read_table(path, ColumnSpec(str(path), ["text"], remedy=f"Pass {_FILE}."))
    for number, row in table.rows.items():
        if " " not in row.get("text", ""):
            raise UserError(
                f"{path}, row {number} is not a passage of several words. Pass {_FILE}."
            )
    return [row["text"] for row in table.rows.values()]


def draw_examples(passages: Sequence[str], limit: int | None) -> list[ExampleDraw]:
    """Choose up to `limit` test passages, and draw examples for each group of them.

    No passage is both an example and a test, and one that the file repeats is used once.
    """
    distinct = sorted({passage: index for index, passage in enumerate(passages)}.values())
    short = [index for index in distinct if len(passages[index]) in _SHORT_CHARACTERS]
    long = [index for index in distinct if len(passages[index]) in _LONG_CHARACTERS]
    if len(short) < 20 or len(long) < 5:
        raise UserError(
            f"The file has {len(short):,} passages of 200 to 300 characters and {len(long):,} of "
            f"500 to 600, and the study needs 20 and 5. Pass the whole of {_FILE}."
        )
    short = shuffled(short, 0, "lambada", "split")
    pool = short[: min(_MAX_EXAMPLE_POOL, len(short) // 2)]
    tests = short[len(pool) :][:limit]
    group_size = min(_TESTS_PER_DRAW, max(1, len(tests) // 4))
    draws = []
    for number, start in enumerate(range(0, len(tests), group_size)):
        ten = shuffled(pool, 0, "lambada", "short", number)[:10]
        five = ten[5:]
        examples = {
            FIVE_SHORT: five,
            FIVE_LONG: shuffled(long, 0, "lambada", "long", number)[:5],
            FIVE_TWICE: shuffled(five * 2, 0, "lambada", "twice", number),
            TEN_SHORT: ten,
        }
        draws.append(ExampleDraw(tests[start : start + group_size], examples))
    return draws


def last_word_query(
    encoder: Encoder, examples: Sequence[str], passage: str, window: int
) -> tuple[TokenQuery, int]:
    """The query for a passage's last word, and how many of the first examples had to go."""
    context, _, word = encoder.literal(passage).rpartition(" ")
    for dropped in range(len(examples) + 1):
        prompt = _SEPARATOR.join([*map(encoder.literal, examples[dropped:]), context])
        query = encoder.query(Request(prompt, (f" {word}",)))
        if query.length <= window:
            break
    return query, dropped


def _score(
    spec: StudySpec, model: LocalModel, passages: Sequence[str], draws: Sequence[ExampleDraw]
) -> _Scored:
    tests = [index for draw in draws for index in draw.tests]
    scores_whole_file = spec.flags.limit is None
    alone = list(passages) if scores_whole_file else [passages[index] for index in tests]
    spec.say(f"Scoring {model.name} on {len(tests):,} passages, with examples and without.")
    by_condition: dict[str, list[_Answers]] = {condition: [] for condition in _GPT3_ACCURACY}
    with ProgressDisplay(spec.say) as display:
        tally = Tally(len(alone) + len(by_condition) * len(tests), display.scored)
        zero_shot = _ask(model, [], alone, tally).right
        for draw in draws:
            asked = [passages[index] for index in draw.tests]
            for condition, answers in by_condition.items():
                examples = [passages[index] for index in draw.examples[condition]]
                answers.append(_ask(model, examples, asked, tally))
    zero_shot_on_tests = zero_shot[tests] if scores_whole_file else zero_shot
    conditions = {NO_EXAMPLES: _Answers(zero_shot_on_tests, np.zeros(len(tests), int))}
    for condition, answers in by_condition.items():
        conditions[condition] = _Answers(
            np.concatenate([own.right for own in answers]),
            np.concatenate([own.dropped for own in answers]),
        )
    return _Scored(
        conditions,
        draw_of=np.repeat(range(len(draws)), [len(draw.tests) for draw in draws]),
        whole_file=zero_shot if scores_whole_file else None,
        window=model.scorer.window,
    )


def _ask(
    model: LocalModel, examples: Sequence[str], tests: Sequence[str], tally: Tally
) -> _Answers:
    """Whether greedy decoding writes each test passage's last word, after the same examples."""
    fitted = [last_word_query(model.encoder, examples, test, model.scorer.window) for test in tests]
    queries = [query for query, _ in fitted]
    dropped = np.array([count for _, count in fitted])
    right = np.zeros(len(tests), bool)
    for count in np.unique(dropped):  # Prompts that lost as many examples still share a prefix.
        group = np.flatnonzero(dropped == count)
        scores = model.score_tokens((queries[index] for index in group), tally).complete()
        right[group] = scores.greedy[:, 0].numpy()
    return _Answers(right, dropped)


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
    claims = [_claim(comparison, scored) for comparison in _COMPARISONS]
    return Outcome(claims, _draw(scored), caption, rows, differences)


def _accuracy(right: np.ndarray) -> Estimate:
    return estimate_proportion(right.mean(), len(right))


def _row(condition: str, right: np.ndarray) -> ConditionRow:
    value, low, high = _accuracy(right)
    return ConditionRow(
        condition=condition, passages=len(right), accuracy=value, low=low, high=high
    )


def _claim(comparison: _Comparison, scored: _Scored) -> StudyClaim:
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
        paper=f"{words} (GPT-3: {_GPT3_ACCURACY[better]:.1%} against {_GPT3_ACCURACY[worse]:.1%}).",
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
        if condition in _GPT3_ACCURACY:
            points = 100 * (_GPT3_ACCURACY[condition] - _GPT3_ACCURACY[FIVE_SHORT])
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
