"""The grid of few-shot prompts: n examples of k tokens each, at the final weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.evaluation.records import ProbeRow, number_of
from iclscope.intervals import wilson_interval
from iclscope.report.style import DASHED, PALETTE, key


@dataclass(frozen=True)
class Rise:
    """Accuracy at the two ends of one side of the grid, each on `prompts` prompts."""

    first: float
    last: float
    prompts: int

    @property
    def gain(self) -> float:
        """How much the accuracy rose."""
        return self.last - self.first

    @property
    def clear(self) -> bool:
        """Whether the later 95% interval lies wholly above the earlier one."""
        _, earlier_high = wilson_interval(self.first, self.prompts)
        later_low, _ = wilson_interval(self.last, self.prompts)
        return bool(later_low > earlier_high)


def by_length(rows: Sequence[ProbeRow]) -> dict[int, list[ProbeRow]]:
    """Return the grid's rows for each length of the examples, shortest first."""
    lengths = sorted({row["length"] for row in rows})
    return {k: [row for row in rows if row["length"] == k] for k in lengths}


def rise_with_examples(rows: Sequence[ProbeRow]) -> Rise:
    """Return the rise from no example to the most that fit, averaged over k.

    The lines share their questions, so the average is given the interval of one line.
    """
    lines = by_length(rows).values()
    first = sum(number_of(line[0], "accuracy") for line in lines) / len(lines)
    last = sum(number_of(line[-1], "accuracy") for line in lines) / len(lines)
    return Rise(first, last, rows[0]["prompts"])


def shared_examples(rows: Sequence[ProbeRow]) -> int:
    """Return the most examples that fit at every k."""
    return int(min(line[-1]["value"] for line in by_length(rows).values()))


def rise_with_length(rows: Sequence[ProbeRow]) -> Rise:
    """Return the rise from the shortest examples to the longest, at `shared_examples`."""
    examples = shared_examples(rows)
    accuracies = [number_of(row, "accuracy") for row in rows if row["value"] == examples]
    return Rise(accuracies[0], accuracies[-1], rows[0]["prompts"])


def examples_axis(panel: Axes, values: Sequence[float]) -> None:
    """Make the x axis one of examples, with doublings evenly spaced and room for zero."""
    panel.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
    panel.set_xticks(sorted(set(values)), [f"{value:g}" for value in sorted(set(values))])
    panel.set(xlabel="Examples n", xlim=(-0.25, 1.2 * max(1, *values)))


def grid_legend(figure: Figure, lengths: Iterable[int]) -> None:
    """Add the legend of lines that take the palette's colours in order of k."""
    keys = [key(f"k = {k}", color=colour) for k, colour in zip(lengths, PALETTE, strict=False)]
    keys += [key("model"), key("exact predictor", **DASHED)]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys))
