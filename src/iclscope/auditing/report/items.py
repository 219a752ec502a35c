"""The rows of `items.csv`."""

from collections.abc import Sequence

import numpy as np

from iclscope.auditing.choice import Contest
from iclscope.auditing.columns import TableRow, probability_columns, renamed, unlisted
from iclscope.auditing.questions import Questions
from iclscope.llm.interface import Scores


def item_rows(
    labels: Sequence[str], contest: Contest, questions: Questions | None
) -> list[TableRow]:
    """Return the items with no guess, and then the others, riskiest first.

    `chosen`, `risk` and `unanswered` are what `predict` makes of a row. The columns after `used_to`
    are of the first prompt, and a quick audit has none of them.
    """
    split = contest.split
    answers = contest.winner.answers
    used_to = dict.fromkeys(split.choosing, "choose")
    used_to |= dict.fromkeys([*split.test_rows, *split.test_texts], "test")
    rows = []
    for index in np.argsort(-answers.risks, kind="stable").tolist():
        item = split.items[index]
        guess = answers.guesses[index]
        ours: TableRow = {
            "label": None if item.label is None else labels[item.label],
            "chosen": None if guess < 0 else labels[guess],
            "risk": None if guess < 0 else float(answers.risks[index]),
            "unanswered": answers.unanswered[index],
            "used_to": used_to.get(index),
        }
        if questions:
            first = contest.candidates[0].scored.items
            ours |= _first_prompts_columns(labels, questions, first, index, item.label)
        row: TableRow = {"row": item.row, **renamed(item.fields, ["row", *ours]), **ours}
        rows.append({**row, **renamed(item.others, row)})
    return rows


def _first_prompts_columns(
    labels: Sequence[str], questions: Questions, scores: Scores, index: int, truth: int | None
) -> TableRow:
    columns: TableRow = {}
    for kind, answers in questions.answers.items():
        columns[kind] = None if answers[index] < 0 else labels[answers[index]]
    columns["correct"] = None if truth is None else labels[truth] == columns["prediction"]
    figures: TableRow = {name: float(risks[index]) for name, risks in questions.risks.items()}
    figures.update(zip(probability_columns(labels), questions.probs[index].tolist(), strict=True))
    figures["unlisted"] = unlisted(labels, scores.exact[index].tolist())
    columns |= dict.fromkeys(figures) if scores.unscored[index] else figures
    columns.setdefault("laplace", None)
    return columns
