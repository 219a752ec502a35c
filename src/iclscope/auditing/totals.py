"""Running totals of `predict`'s rows, and of how they compare with any labels in the data."""

from collections import Counter
from dataclasses import dataclass, field

from iclscope.auditing.rows import Row


@dataclass
class Totals:
    """Counts of rows. A row is `graded` if it has a label and an answer."""

    items: int = 0
    unanswered: Counter[str] = field(default_factory=Counter)
    graded: int = 0
    right: int = 0
    sets: int = 0
    set_sizes: int = 0
    graded_sets: int = 0
    covered: int = 0

    def add(self, row: Row, truth: str | None) -> None:
        self.items += 1
        if row["prediction"] is None:
            self.unanswered[row["unanswered"]] += 1
        elif truth is not None:
            self.graded += 1
            self.right += row["prediction"] == truth
        if (labels := row.get("label_set")) is not None:
            self.sets += 1
            self.set_sizes += len(labels)
            self.graded_sets += truth is not None
            self.covered += truth in labels

    def summary(self) -> Row:
        return {
            "items": self.items,
            "answered": self.items - self.unanswered.total(),
            "unanswered": dict(self.unanswered),
            "graded": self.graded,
            "accuracy": _share(self.right, self.graded),
        }

    def set_summary(self) -> Row:
        return {
            "mean_size": _share(self.set_sizes, self.sets),
            "covered": _share(self.covered, self.graded_sets),
        }


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
