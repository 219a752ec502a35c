"""What an audit leaves in its folder: the page, the items as CSV, the prompt and the numbers."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from iclscope.auditing.report import figures
from iclscope.auditing.report.advice import RISKS, Record, points, written
from iclscope.files.tables import to_csv
from iclscope.report.style import remove_figure, render, save_figure, styled
from iclscope.runs.formats import record_text

PAGE, ITEMS = "report.html", "items.csv"

_RISKIEST = 10


def audit_files(summary: Record, rows: Sequence[Record], prints: Path) -> dict[str, str]:
    """The text of each file, by its name. The page's figures are also saved in `prints`."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    with styled():
        drawn = figures.draw(summary)
        images = {name: save_figure(figure, prints, name) for name, figure in drawn.items()}
    for name in figures.NAMES - drawn.keys():  # Left by an audit with other settings.
        remove_figure(prints, name)
    page = render(
        "auditing/report/page.html.jinja",
        audit=summary,
        riskiest=[row for row in rows if row["risk"] is not None][:_RISKIEST],
        texts=columns[1 : columns.index("label")],
        images=images,
        risks=RISKS,
        written=written,
        points=points,
    )
    return {
        "summary.json": record_text(summary),
        "prompt.txt": summary["chosen"]["prompt"],
        ITEMS: "".join(csv_lines({name: row.get(name) for name in columns} for row in rows)),
        PAGE: page,
    }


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
