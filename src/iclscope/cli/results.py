"""A run's result and its probes, in the terminal."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from iclscope.cli.display import paragraph, print_table
from iclscope.evaluation.records import Metric, Metrics, ProbeRecord, ProbeRow, value_of
from iclscope.progress import duration
from iclscope.report.words import metric
from iclscope.runs.records import RunSummary
from iclscope.terminal import printable

if TYPE_CHECKING:
    from iclscope.comparing.compare import Comparison

_TITLES: dict[Metric, str] = {
    "accuracy": "accuracy",
    "loss": "loss",
    "aleatoric": "AU",
    "epistemic": "EU",
}


def print_run(summary: RunSummary) -> None:
    """Print each split's last metrics, the finding with its caveats, and the phase."""
    final = summary["final"]
    titles = _titles_for(next(iter(final.values())))
    rows = [[split, *_cells(row, titles)] for split, row in final.items()]
    print_table(["split", *titles.values()], rows)
    paragraph(summary["finding"], style="bold")
    for caveat in summary["caveats"]:
        paragraph(caveat)
    print(
        f"\n{summary['steps']:,} steps in {duration(summary['seconds'])}. "
        f"Phase: {summary['phase']} (without held-out labels: {summary['label_free_phase']})."
    )
    if summary["report"]:
        print(printable(f"Report: {summary['report']}"))


def print_comparison(comparison: "Comparison") -> None:
    """Print each run's last metrics on its held-out split."""
    rows = [
        [run["dir"], f"{run['steps']:,}", *_cells(run["final"][run["held_out"]], _TITLES)]
        for run in comparison["runs"]
    ]
    print_table(["run, on held-out prompts", "steps", *_TITLES.values()], rows)
    print(printable(f"Report: {comparison['report']}"))


def print_probe(probe: ProbeRecord) -> None:
    """Print the model's metrics at each value, and each exact predictor's accuracy or loss."""
    paragraph(f"{probe['label']}, on {probe['split']} at step {probe['step']:,}")
    first = probe["rows"][0]
    titles = _titles_for(first)
    score = next(iter(titles))
    rows = []
    for row in probe["rows"]:
        exact = [_exact_cell(own, score) for own in row["references"].values()]
        rows.append([_value_label(row), *_cells(row, titles), *exact])
    exact_titles = [f"{name}\n{score}" for name in first["references"]]
    print_table(["value", *titles.values(), *exact_titles], rows)


def _titles_for(row: Metrics) -> dict[Metric, str]:
    """The columns that the row has values for. Only a Monitor measures doubt."""
    titles: dict[Metric, str] = {**_TITLES, "doubt": "doubt"}
    return {name: title for name, title in titles.items() if value_of(row, name) is not None}


def _cells(row: Metrics, titles: Mapping[Metric, str]) -> list[str]:
    return [metric(value_of(row, name)) for name in titles]


def _exact_cell(exact: Metrics, score: Metric) -> str:
    return "undefined" if value_of(exact, "undefined") == 1 else metric(value_of(exact, score))


def _value_label(row: ProbeRow) -> str:
    return f"n={row['value']} k={row['length']}" if "length" in row else f"{row['value']:g}"
