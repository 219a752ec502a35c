"""Do longer examples help on LAMBADA, as Xie et al. found for GPT-3?"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from iclscope.auditing.data import shuffled
from iclscope.auditing.estimates import clustered_difference
from iclscope.auditing.report.advice import points
from iclscope.errors import UserError
from iclscope.files.tables import ColumnSpec, read_table
from iclscope.intervals import Estimate, judge, wilson_interval
from iclscope.llm import interface
from iclscope.llm.spec import ModelSpec
from iclscope.llm.tokens import Encoder, Query
from iclscope.progress import ProgressDisplay, Tally
from iclscope.report.style import BLUE, GREY, RED, WIDTH
from iclscope.studies.base import Outcome, StudyClaim, StudySpec

SHORT, LONG = range(200, 301), range(500, 601)  # Characters in a passage.
ZERO, FIVE, LONGER, TWICE, TEN = (
    "no examples",
    "5 short",
    "5 long",
    "5 short, each twice",
    "10 independent short",
)

_GPT3 = {FIVE: 0.698, LONGER: 0.707, TWICE: 0.696, TEN: 0.714}
_CLAIMS = {
    "length": ("Five long examples beat five short ones", LONGER, FIVE),
    "length, not repeats": ("Five long examples beat five short ones shown twice", LONGER, TWICE),
    "number": ("Ten short examples beat five", TEN, FIVE),
    "number, not repeats": ("Ten short examples beat five shown twice", TEN, TWICE),
}
_POOL = 200  # The most short passages that are set aside as examples.
_BLOCK = 25  # Test passages that share one draw of examples.
_LAPTOP_TESTS = 1000
_SEPARATOR = "\n\n"
_FILE = "lambada_test.jsonl, OpenAI's version of the test split, with a passage under the key text"


@dataclass(frozen=True)
class Block:
    """Test passages, and the examples that they follow in each condition, as indices."""

    tests: list[int]
    examples: dict[str, list[int]]


@dataclass(frozen=True)
class Results:
    """For each condition and test passage: was the word right, and how many examples had to go."""

    right: dict[str, np.ndarray]
    dropped: dict[str, np.ndarray]
    block_of: np.ndarray

    def gap(self, first: str, second: str) -> Estimate:
        return clustered_difference(self.right[first], self.right[second], self.block_of)


def run(spec: StudySpec) -> Outcome:
    """With `limit`, only that many passages are tested, and the whole file is not scored."""
    limit, name = spec.flags.limit, spec.flags.model or "gpt2"
    if spec.flags.data is None:
        raise UserError(f"This study needs LAMBADA. Pass --data with your copy of {_FILE}.")
    if limit is not None and limit < 2:
        raise UserError(f"--limit {limit} leaves nothing to compare. Use at least 2.")
    passages = read_passages(spec.flags.data.expanduser())
    blocks = draw_blocks(passages, limit or (_LAPTOP_TESTS if spec.scale == "laptop" else None))
    tests = [index for block in blocks for index in block.tests]
    alone = tests if limit else list(range(len(passages)))

    access = ModelSpec(name, device=spec.flags.device or "auto")
    model = access.local(False, spec.folder / "scores", None)
    scorer, encoder = model.scorer, model.encoder
    if encoder.seq2seq:
        raise UserError(f"{name} is an encoder-decoder, and continues no passage. Try gpt2.")
    tally = Tally(len(alone) + len(_GPT3) * len(tests), ProgressDisplay(spec.say).scored)

    def ask(examples: Sequence[int], indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        shown = [passages[index] for index in examples]
        asked = (last_word_query(encoder, shown, passages[i], scorer.window) for i in indices)
        queries, dropped = zip(*asked, strict=True)
        right, lost = np.zeros(len(indices), bool), np.array(dropped)
        for count in np.unique(lost):  # Prompts that lost as many examples still share a prefix.
            group = np.flatnonzero(lost == count)
            scores = model.score_tokens((queries[index] for index in group), tally).complete()
            right[group] = scores.greedy[:, 0].numpy()
        return right, lost

    spec.say(f"Scoring {name} on {len(tests):,} passages, with examples and without.")
    zero_shot, _ = ask([], alone)
    answers = [[ask(block.examples[kind], block.tests) for kind in _GPT3] for block in blocks]
    right, dropped = np.concatenate(answers, axis=-1).swapaxes(0, 1)
    results = Results(
        {ZERO: zero_shot if limit else zero_shot[tests]}
        | dict(zip(_GPT3, right.astype(bool), strict=True)),
        dict(zip(_GPT3, dropped, strict=True)),
        np.repeat(range(len(blocks)), [len(block.tests) for block in blocks]),
    )
    return _outcome(results, None if limit else zero_shot, name, scorer.window)


def read_passages(path: Path) -> list[str]:
    table = read_table(path, ColumnSpec(str(path), ["text"], remedy=f"Pass {_FILE}."))
    for number, row in table.rows.items():
        if " " not in row.get("text", ""):
            raise UserError(
                f"{path}, row {number} is not a passage of several words. Pass {_FILE}."
            )
    return [row["text"] for row in table.rows.values()]


def draw_blocks(passages: Sequence[str], limit: int | None) -> list[Block]:
    """No passage is both an example and a test, and a repeated one is used once."""
    distinct = sorted({passage: index for index, passage in enumerate(passages)}.values())
    short = shuffled([i for i in distinct if len(passages[i]) in SHORT], 0, "lambada", "split")
    long = [index for index in distinct if len(passages[index]) in LONG]
    if len(short) < 20 or len(long) < 5:
        raise UserError(
            f"The file has {len(short):,} passages of 200 to 300 characters and {len(long):,} of "
            f"500 to 600, and the study needs 20 and 5. Pass the whole of {_FILE}."
        )
    pool = short[: min(_POOL, len(short) // 2)]
    tests = short[len(pool) :][:limit]
    size = min(_BLOCK, max(1, len(tests) // 4))
    blocks = []
    for number, start in enumerate(range(0, len(tests), size)):
        ten = shuffled(pool, 0, "lambada", "short", number)[:10]
        examples = {
            FIVE: ten[5:],
            LONGER: shuffled(long, 0, "lambada", "long", number)[:5],
            TWICE: shuffled(ten[5:] * 2, 0, "lambada", "twice", number),
            TEN: ten,
        }
        blocks.append(Block(tests[start : start + size], examples))
    return blocks


def last_word_query(
    encoder: Encoder, examples: Sequence[str], passage: str, window: int
) -> tuple[Query, int]:
    """The query for a passage's last word, and how many of the first examples had to go."""
    context, _, word = encoder.literal(passage).rpartition(" ")
    for dropped in range(len(examples) + 1):
        prompt = _SEPARATOR.join([*map(encoder.literal, examples[dropped:]), context])
        query = encoder.query(interface.Request(prompt, (f" {word}",)))
        if query.length <= window:
            break
    return query, dropped


def _outcome(results: Results, whole: np.ndarray | None, model: str, window: int) -> Outcome:
    tests, draws = len(results.block_of), results.block_of[-1] + 1
    rows = [_accuracy(name, right) for name, right in results.right.items()]
    for row in rows[1:]:
        row["prompts_shortened"] = int(np.count_nonzero(results.dropped[row["condition"]]))
    shortened = [
        f"{r['prompts_shortened']:,} with {r['condition']}"
        for r in rows[1:]
        if r["prompts_shortened"]
    ]
    fit = (
        f"prompts that lost their first examples to the window of {window:,} tokens: "
        + ", ".join(shortened)
        if shortened
        else "no prompt passed the model's window"
    )
    caption = (
        f"{model} on {tests:,} short passages, under {draws} draws of examples. The whole last "
        f"word must be right by greedy decoding. Bars are 95% intervals, paired on the right; "
        f"{fit}."
    )
    figure = _figure(results, rows)
    if whole is not None:
        rows.append(_accuracy("no examples, whole file", whole))
        caption += (
            f" With no examples, it scores {whole.mean():.1%} on all {len(whole):,} passages."
        )
    departures = [
        f"{model} in place of GPT-3",
        f"{tests:,} test passages",
        "examples set aside from the test file",
        *([fit] if shortened else []),
    ]
    claims = [_claim(name, *claim, results) for name, claim in _CLAIMS.items()]
    return Outcome(claims, figure, caption, rows, departures)


def _accuracy(condition: str, right: np.ndarray) -> dict[str, Any]:
    low, high = wilson_interval(right.mean(), len(right))
    return {
        "condition": condition,
        "passages": len(right),
        "accuracy": float(right.mean()),
        "low": float(low),
        "high": float(high),
    }


def _claim(name: str, words: str, better: str, worse: str, results: Results) -> StudyClaim:
    gap = results.gap(better, worse)
    evidence = (
        f"{results.right[better].mean():.1%} against {results.right[worse].mean():.1%}: "
        f"{points(gap.record())} points."
    )
    if gap.low <= 0 <= gap.high:
        evidence += " The gap is noise."
        if middle := (gap.low + gap.high) / 2:
            more = ((gap.high - middle) / middle) ** 2
            evidence += f" It would take {more:,.1f} times the passages and draws to settle."
    elif gap.high < 0:
        evidence += " The gap runs the other way."
    if all(results.gap(condition, ZERO).high < 0 for condition in (better, worse)):
        evidence += f" Both are worse than no examples, at {results.right[ZERO].mean():.1%}."
    return StudyClaim(
        name=name,
        paper=f"{words} (GPT-3: {_GPT3[better]:.1%} against {_GPT3[worse]:.1%}).",
        rule="The paired 95% interval of the gap, clustered by draw of examples, is above zero.",
        verdict=judge((gap.low, gap.high)),
        evidence=evidence,
    )


def _figure(results: Results, rows: Sequence[dict[str, Any]]) -> Figure:
    figure = Figure((WIDTH, 2.7))
    levels, gaps = figure.subplots(1, 2, sharey=True)
    style: dict[str, Any] = {"fmt": "o", "color": BLUE, "markersize": 4, "capsize": 2}
    for row in rows:
        name, value = row["condition"], row["accuracy"]
        spread = np.abs([[value - row["low"]], [row["high"] - value]])
        levels.errorbar([value], [name], xerr=spread, **style)
        if name != FIVE:
            gap, low, high = 100 * np.array(results.gap(name, FIVE))
            ours = gaps.errorbar([gap], [name], xerr=[[gap - low], [high - gap]], **style)
        if name not in (FIVE, ZERO):
            (paper,) = gaps.plot([100 * (_GPT3[name] - _GPT3[FIVE])], [name], "x", color=RED)
    gaps.axvline(0, color=GREY, linewidth=1)
    levels.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    levels.set_title("Accuracy on the last word")
    gaps.set_title(f"Points over {FIVE}")
    levels.invert_yaxis()
    figure.legend(
        [ours, paper], ["here", "GPT-3, in Xie et al."], loc="outside upper right", ncols=2
    )
    return figure
