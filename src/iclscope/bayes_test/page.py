"""The folder that `iclscope bayes` writes: its cache, its record, its figures and its page."""

from dataclasses import replace
from pathlib import Path

from iclscope.bayes_test import figures, sweep
from iclscope.bayes_test.records import LearnerSummary, SweepSummary
from iclscope.bayes_test.tolerance import as_number, rounded
from iclscope.cache import Cache
from iclscope.files.atomic import write_atomically
from iclscope.outputs import FolderKind, claim_folder
from iclscope.report.style import remove_figure, render, save_figure, styled
from iclscope.report.words import TERMS, Terms
from iclscope.runs.formats import write_record

CACHE = "progress.sqlite"
RECORD = "summary.json"
PAGE = "report.html"
FOLDER = FolderKind("a folder of `iclscope bayes`", (CACHE,))


def cache_in(folder: Path | None) -> Cache:
    """Return the folder's cache, whose first use claims the folder. With none, it is temporary."""
    return Cache(folder / CACHE, claim_folder(folder, FOLDER)) if folder else Cache()


def write_learner(summary: LearnerSummary, folder: Path) -> None:
    """Write the files for one learner, and then add to the summary where they are."""
    folder.mkdir(exist_ok=True)
    write_record(folder / RECORD, summary)
    terms = _terms(summary)
    images = {}
    with styled():
        drawn = {"bayes": figures.verdicts(summary, terms), "prior": figures.prior(summary, terms)}
        for name, figure in drawn.items():
            if figure:
                images[name] = save_figure(figure, folder / "figures", name)
            else:
                remove_figure(folder / "figures", name)
    helpers = {"terms": terms, "as_number": as_number, "rounded": rounded}
    page = render("bayes_test/page.html.jinja", images=images, **helpers, **summary)
    _write_page(page, summary, folder)


def write_sweep(summary: SweepSummary, folder: Path) -> None:
    """Write the record and the page of a sweep, and then add to the summary where they are."""
    write_record(folder / RECORD, summary)
    rows = [sweep.in_words(row) for row in summary["table"]]
    page = render(
        "bayes_test/sweep.html.jinja", titles=sweep.TITLES, rows=rows, page=PAGE, **summary
    )
    _write_page(page, summary, folder)


def _write_page(page: str, summary: LearnerSummary | SweepSummary, folder: Path) -> None:
    write_atomically(folder / PAGE, page)
    summary["dir"] = str(folder)
    summary["report"] = str(folder / PAGE)


def _terms(summary: LearnerSummary) -> Terms:
    """A run's Δ is divided by its task's unit, and these gaps are not."""
    terms = TERMS[summary["likelihood"]]
    symbol = terms.symbol.replace("Δ", "mean squared gap")
    return replace(terms, titles=summary["titles"], symbol=symbol)
