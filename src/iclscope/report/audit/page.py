"""What an audit leaves in its folder: the page, the items as CSV, the prompt and the numbers."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from iclscope.files.atomic import write_atomically
from iclscope.files.tables import to_csv
from iclscope.report.audit import figures
from iclscope.report.audit.advice import RISKS, Record, points, written
from iclscope.report.style import remove_figure, render, save_figure, styled
from iclscope.runs.formats import write_record

_RISKIEST = 10


def write_audit(summary: Record, rows: Sequence[Record], folder: Path) -> dict[str, str]:
    """Returns where the folder, the page and the CSV are."""
    page, table, prints = folder / "report.html", folder / "items.csv", folder / "figures"
    write_record(folder / "summary.json", summary)
    write_atomically(folder / "prompt.txt", summary["chosen"]["prompt"])
    columns = list(dict.fromkeys(name for row in rows for name in row))
    write_atomically(table, csv_lines({name: row.get(name) for name in columns} for row in rows))
    with styled():
        drawn = figures.draw(summary)
        images = {name: save_figure(figure, prints, name) for name, figure in drawn.items()}
    for name in figures.NAMES - drawn.keys():  # Left by an audit with other settings.
        remove_figure(prints, name)
    html = render(
        "audit.html.jinja",
        audit=summary,
        riskiest=rows[:_RISKIEST],
        texts=columns[1 : columns.index("label")],
        images=images,
        risks=RISKS,
        written=written,
        points=points,
    )
    write_atomically(page, html)
    return {"dir": str(folder), "report": str(page), "csv": str(table)}


def csv_lines(rows: Iterable[Record]) -> Iterator[str]:
    """The header and then each row, of rows that all have the same keys."""
    for number, row in enumerate(rows):
        if not number:
            yield to_csv([list(row)])
        yield to_csv([list(map(_cell, row.values()))]).removeprefix("\ufeff")


def _cell(value: object) -> object:
    """The model's arithmetic has no more than six figures. A list of labels is written as JSON."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return float(f"{value:.6g}") if isinstance(value, float) else value
