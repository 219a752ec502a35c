"""What an audit leaves in its folder: the page, the items as CSV, the prompt and the numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from iclscope.auditing.columns import TableRow, csv_text
from iclscope.auditing.folder import ITEMS, PAGE
from iclscope.auditing.report import figures
from iclscope.auditing.report.words import RISKS, percent, points, written, written_share
from iclscope.auditing.summary import AuditSummary
from iclscope.report.style import remove_figure, render, save_figure, styled
from iclscope.runs.formats import record_text

_RISKIEST = 10
_COMMONEST = 10  # Confusions that are listed, where labels are too many for a matrix.


class Confusion(NamedTuple):
    """The number of test rows of one label that are given another."""

    rows: int
    label: str
    guess: str


def audit_files(summary: AuditSummary, rows: Sequence[TableRow], prints: Path) -> dict[str, str]:
    """Return the text of each file, by its name. The page's figures are also saved in `prints`."""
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
        confusions=_confusions(summary)[:_COMMONEST],
        images=images,
        risks=RISKS,
        written=written,
        written_share=written_share,
        points=points,
        named=percent,
    )
    return {
        "summary.json": record_text(summary),
        "prompt.txt": summary["chosen"]["prompt"],
        ITEMS: "".join(csv_text({name: row.get(name) for name in columns} for row in rows)),
        PAGE: page,
    }


def _confusions(summary: AuditSummary) -> list[Confusion]:
    """Each way in which the test rows are confused, commonest first."""
    found = []
    for label, counts in zip(summary["labels"], summary["confusion"], strict=False):
        for guess, count in zip(summary["labels"], counts, strict=False):
            if count and guess != label:
                found.append(Confusion(count, label, guess))
    return sorted(found, key=lambda confusion: -confusion.rows)
