"""What an audit leaves in its folder: the page, the items as CSV, the prompt and the numbers."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from iclscope.files.atomic import write_atomically
from iclscope.files.delimited import to_csv
from iclscope.report.audit import figures
from iclscope.report.audit.advice import RISKS, Record, points, written
from iclscope.report.style import remove_figure, render, save_figure, styled
from iclscope.runs.formats import write_record

_RISKIEST = 10


def write_audit(summary: Record, rows: Sequence[Record], folder: Path) -> dict[str, str]:
    """Returns where the folder, the page and the CSV are."""
    page, table, prints = folder / "report.html", folder / "items.csv", folder / "figures"
    write_record(folder / "summary.json", summary)
    write_atomically(folder / "prompt.txt", summary["prompt"])
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = ([_rounded(row.get(name)) for name in columns] for row in rows)
    write_atomically(table, to_csv([columns, *cells]))
    with styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The table gives labels that the font lacks.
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


def _rounded(cell: object) -> object:
    """The model's arithmetic has no more than six figures."""
    return float(f"{cell:.6g}") if isinstance(cell, float) else cell
