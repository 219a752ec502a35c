"""The user's rows with our columns beside them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from iclscope.auditing.choice import Choice
from iclscope.auditing.data import Dataset
from iclscope.auditing.questions import Questions
from iclscope.files.tables import unused
from iclscope.llm.interface import Scores

Row = dict[str, Any]


def audit_rows(
    data: Dataset, questions: Questions, choice: Choice, served: Scores | None
) -> list[Row]:
    """Riskiest first. `served` are the first prompt's scores, if a server gave them."""
    names: list[Any] = [*data.labels, None]  # The answer −1 is no answer.
    parts = {"choose": choice.choosing, "test": choice.testing}
    part_of = {data.items[index].key: part for part, rows in parts.items() for index in rows}
    rows = []
    for index, item in enumerate(data.items):
        answers = {kind: names[given[index]] for kind, given in questions.answers.items()}
        label = None if item.label is None else names[item.label]
        ours = {
            "label": label,
            "prediction": answers["prediction"],
            "correct": None if label is None else label == answers["prediction"],
            **{name: float(scores[index]) for name, scores in questions.risks.items()},
            **answers,
            **probabilities(data.labels, questions.probs[index]),
            **({"unlisted": unlisted(data.labels, served.exact[index])} if served else {}),
            "chosen": names[choice.best.answers.labels[index]],
            "used_to": part_of.get(item.key),
        }
        ours.setdefault("laplace", None)
        row = {"row": item.row} | renamed(item.fields, ["row", *ours]) | ours
        rows.append(row | renamed(item.others, row))
    return sorted(rows, key=lambda row: -row["risk"])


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
