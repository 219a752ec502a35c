"""The user's rows with our columns beside them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from iclscope.auditing.choice import Choice
from iclscope.auditing.questions import Questions
from iclscope.auditing.split import Split
from iclscope.files.tables import unused
from iclscope.llm.interface import Scores

Row = dict[str, Any]


def audit_rows(
    labels: Sequence[str], split: Split, questions: Questions, choice: Choice, first: Scores
) -> list[Row]:
    """The rows of items.csv: those with no answer, and then the others, riskiest first.

    `chosen`, `risk` and `unanswered` are what `predict` makes of a row. The others come from
    `first`, the first prompt's scores.
    """
    names: list[Any] = [*labels, None]  # The answer −1 is no answer.
    tested = dict.fromkeys([*split.test_rows, *split.test_texts], "test")
    used_to = dict.fromkeys(split.choosing, "choose") | tested
    chosen = choice.best.answers
    rows = []
    for index in np.argsort(-chosen.risks, kind="stable").tolist():
        item, reason = split.items[index], chosen.unanswered[index]
        answers = {kind: names[given[index]] for kind, given in questions.answers.items()}
        label = None if item.label is None else names[item.label]
        figures = {name: float(scores[index]) for name, scores in questions.risks.items()}
        figures |= probabilities(labels, questions.probs[index])
        ours = {
            "label": label,
            "chosen": names[chosen.labels[index]],
            "risk": None if reason else float(chosen.risks[index]),
            "unanswered": reason,
            "used_to": used_to.get(index),
            **answers,
            "correct": None if label is None else label == answers["prediction"],
            **(dict.fromkeys(figures) if first.unscored[index] else figures),
            "unlisted": None if first.unscored[index] else unlisted(labels, first.exact[index]),
        }
        ours.setdefault("laplace", None)
        row = {"row": item.row} | renamed(item.fields, ["row", *ours]) | ours
        rows.append(row | renamed(item.others, row))
    return rows


def probabilities(labels: Sequence[str], values: Iterable[float]) -> dict[str, float]:
    return {f"p({label})": float(p) for label, p in zip(labels, values, strict=True)}


def unlisted(labels: Sequence[str], exact: Iterable[Any]) -> list[str] | None:
    """The labels whose probability rests on an upper bound."""
    return [label for label, known in zip(labels, exact, strict=True) if not known] or None


def renamed(cells: Mapping[str, str], taken: Collection[str]) -> Row:
    """The user's own columns keep their names, unless one of ours has it."""
    return {
        unused(f"input_{name}", {*taken, *cells}) if name in taken else name: cell
        for name, cell in cells.items()
    }
