"""A run's result and its probes, in the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

from iclscope.cli.display import paragraph, print_table
from iclscope.progress import duration
from iclscope.report.words import metric
from iclscope.terminal import printable

_METRICS = {"accuracy": "accuracy", "loss": "loss", "aleatoric": "AU", "epistemic": "EU"}


def print_run(record: dict[str, Any]) -> None:
    _print_metrics("split", record["final"].items())
    paragraph(record["finding"], style="bold")
    for caveat in record["caveats"]:
        paragraph(caveat)
    beside = record.get("label_free_phase")
    print(
        f"\n{record['steps']:,} steps in {duration(record['seconds'])}. Phase: {record['phase']}"
        + (f" (without held-out labels: {beside})." if beside else ".")
    )
    if record["report"]:
        print(printable(f"Report: {record['report']}"))


def print_comparison(record: dict[str, Any]) -> None:
    def cells(run: dict[str, Any]) -> list[str]:
        last = (metric(run["final"][run["held_out"]][name]) for name in _METRICS)
        return [run["dir"], f"{run['steps']:,}", *last]

    print_table(
        ("run, on held-out prompts", "steps", *_METRICS.values()), map(cells, record["runs"])
    )
    print(printable(f"Report: {record['report']}"))


def print_probe(sweep: dict[str, Any]) -> None:
    paragraph(f"{sweep['label']}, on {sweep['split']} at step {sweep['step']:,}")

    def label(row: dict[str, Any]) -> str:
        return f"n={row['value']} k={row['length']}" if "length" in row else f"{row['value']:g}"

    exact = list(sweep["rows"][0]["references"])
    _print_metrics("value", ((label(row), row) for row in sweep["rows"]), exact)


def _print_metrics(
    key: str, rows: Iterable[tuple[str, dict[str, Any]]], exact: Sequence[str] = ()
) -> None:
    """Real-valued answers have no accuracy, so their exact predictors are shown by loss."""
    labelled = list(rows)
    first = labelled[0][1]
    names = [name for name in (*_METRICS, "doubt") if first.get(name) is not None]

    def cells(label: str, row: dict[str, Any]) -> list[str]:
        references = (row["references"][name] for name in exact)
        return [
            label,
            *(metric(row[name]) for name in names),
            *("undefined" if r.get("undefined") == 1 else metric(r[names[0]]) for r in references),
        ]

    titles = (
        key,
        *(_METRICS.get(name, name) for name in names),
        *(f"{name}\n{names[0]}" for name in exact),
    )
    print_table(titles, (cells(*row) for row in labelled))
