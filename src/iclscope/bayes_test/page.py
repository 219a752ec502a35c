"""The folder that `iclscope bayes` writes for one learner: its record, its figures and its page."""

from dataclasses import replace
from pathlib import Path

from iclscope.bayes_test import figures
from iclscope.bayes_test.records import Summary
from iclscope.bayes_test.tolerance import as_number, rounded
from iclscope.files.atomic import write_atomically
from iclscope.outputs import FolderKind
from iclscope.report.style import remove_figure, render, save_figure, styled
from iclscope.report.words import TERMS, Terms
from iclscope.runs.formats import write_record

STORE, RECORD, PAGE = "progress.sqlite", "summary.json", "report.html"
FOLDER = FolderKind("a folder of `iclscope bayes`", (STORE,))


def write_diagnosis(summary: Summary, folder: Path) -> dict[str, str]:
    """Write the files, and return where the folder and the page are."""
    write_record(folder / RECORD, summary)
    terms = _terms(summary)
    with styled():
        drawn = {
            "bayes": figures.verdicts(summary, terms),
            "prior": figures.prior(summary, terms),
        }
        images = {}
        for name, figure in drawn.items():
            if figure:
                images[name] = save_figure(figure, folder / "figures", name)
            else:
                remove_figure(folder / "figures", name)
    helpers = {"terms": terms, "as_number": as_number, "rounded": rounded}
    page = render("bayes_test/page.html.jinja", images=images, **helpers, **summary)
    write_atomically(folder / PAGE, page)
    return {"dir": str(folder), "report": str(folder / PAGE)}


def _terms(summary: Summary) -> Terms:
    """A run's Δ is divided by its task's unit, and these gaps are not."""
    terms = TERMS[summary["likelihood"]]
    symbol = terms.symbol.replace("Δ", "mean squared gap")
    return replace(terms, titles=summary["titles"], symbol=symbol)
