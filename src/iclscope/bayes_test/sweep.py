"""`iclscope bayes` on a sweep's folder: each finished run, and a table over seeds."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from iclscope.bayes_test.page import PAGE, RECORD
from iclscope.bayes_test.records import Bayesian, Estimate, Finding, Summary
from iclscope.bayes_test.tolerance import as_number, rounded
from iclscope.files.atomic import write_atomically
from iclscope.intervals import Verdict, t_interval
from iclscope.report.style import render
from iclscope.runs.formats import write_record
from iclscope.settings import spelled


@dataclass(frozen=True)
class Tested:
    """A run of a sweep, with the settings that the sweep varies. `name` is its page's folder."""

    name: str
    settings: dict[str, Any]
    summary: Summary


class RunEntry(TypedDict):
    run: str
    settings: dict[str, Any]
    headline: str
    bayesian: Bayesian
    suited: Finding


class OverSeeds(TypedDict):
    """A mean over seeds. Its 95% interval is None for one seed."""

    mean: float
    interval: list[float] | None


class Cell(TypedDict):
    """The runs that differ only in their seed. `bayesian`, `suited` and `near` count seeds.

    `near` is by the name of the Bayesian, and `distance` is from each run's nearest.
    """

    settings: dict[str, Any]
    seeds: int
    bayesian: dict[Verdict, int]
    suited: dict[Verdict, int]
    near: dict[str, int]
    gap: OverSeeds | None
    distance: OverSeeds | None


class SweepSummary(TypedDict):
    """A verdict on the whole sweep is the one that all its runs share, or else inconclusive."""

    learner: str
    headline: str
    finding: str
    bayesian: Finding
    suited: Finding
    table: list[Cell]
    runs: list[RunEntry]
    notes: list[str]


TITLES = ("Settings", "Seeds", "bayesian", "suited", "Near Bayes", "Distance (nats)", "Gap (nats)")


def summarise(name: str, runs: Sequence[Tested], unfinished: int) -> SweepSummary:
    summaries = [run.summary for run in runs]
    bayesian = _shared([summary["bayesian"]["verdict"] for summary in summaries])
    suited = _shared([summary["suited"]["verdict"] for summary in summaries])
    cells: dict[str, list[Tested]] = defaultdict(list)
    for run in runs:
        cells[repr(_but_seed(run.settings))].append(run)
    table = [_cell(own) for own in cells.values()]
    exact = sum(cell["bayesian"].get("holds", 0) for cell in table)
    near = sum(sum(cell["near"].values()) for cell in table)
    fitting = sum(cell["suited"].get("holds", 0) for cell in table)
    headline = (
        f"Of the {len(runs):,} runs in {name}, Bayes' rule holds for {exact:,}, and "
        f"{near:,} come near a known Bayesian. The prior suits the prompts in {fitting:,}."
    )
    return {
        "learner": name,
        "headline": headline,
        "finding": headline,
        "bayesian": bayesian,
        "suited": suited,
        "table": table,
        "runs": [_entry(run) for run in runs],
        "notes": [f"Runs that are not finished were left out: {unfinished:,}."]
        if unfinished
        else [],
    }


def in_words(cell: Cell) -> list[str]:
    """A row of the table, under `TITLES`."""
    settings = " ".join(f"{key}={spelled(value)}" for key, value in cell["settings"].items())
    counts = [_counted(cell["bayesian"]), _counted(cell["suited"]), _counted(cell["near"])]
    return [
        settings or "all",
        str(cell["seeds"]),
        *counts,
        *map(_spread, (cell["distance"], cell["gap"])),
    ]


def write_sweep(summary: SweepSummary, folder: Path) -> dict[str, str]:
    """Write the record and the page, and return where the folder and the page are."""
    write_record(folder / RECORD, summary)
    rows = [in_words(cell) for cell in summary["table"]]
    page = render("bayes_test/sweep.html.jinja", titles=TITLES, rows=rows, page=PAGE, **summary)
    write_atomically(folder / PAGE, page)
    return {"dir": str(folder), "report": str(folder / PAGE)}


def _but_seed(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != "seed"}


def _entry(run: Tested) -> RunEntry:
    return {
        "run": run.name,
        "settings": run.settings,
        "headline": run.summary["headline"],
        "bayesian": run.summary["bayesian"],
        "suited": run.summary["suited"],
    }


def _cell(runs: Sequence[Tested]) -> Cell:
    results = [run.summary["bayesian"] for run in runs]
    nearest = [result["nearest"] for result in results]
    return {
        "settings": _but_seed(runs[0].settings),
        "seeds": len(runs),
        "bayesian": dict(Counter(result["verdict"] for result in results)),
        "suited": dict(Counter(run.summary["suited"]["verdict"] for run in runs)),
        "near": dict(Counter(one["name"] for one in nearest if one and one["near"])),
        "gap": _over_seeds([result["gap"] for result in results]),
        "distance": _over_seeds([one["distance"] if one else None for one in nearest]),
    }


def _over_seeds(estimates: Sequence[Estimate | None]) -> OverSeeds | None:
    values = [estimate["value"] for estimate in estimates if estimate]
    if len(values) < len(estimates):
        return None
    interval = [max(0.0, end) for end in t_interval(values)] if len(values) > 1 else None
    return {"mean": sum(values) / len(values), "interval": interval}


def _shared(verdicts: Sequence[Verdict]) -> Finding:
    counts = Counter(verdicts)
    verdict = verdicts[0] if len(counts) == 1 else "inconclusive"
    return {"verdict": verdict, "evidence": f"By run: {_counted(counts)}."}


def _counted(counts: dict[Any, int]) -> str:
    return ", ".join(f"{name} on {count}" for name, count in counts.items()) or "–"


def _spread(found: OverSeeds | None) -> str:
    if found is None:
        return "–"
    if found["interval"] is None:
        return rounded(found["mean"])
    low, high = found["interval"]
    return as_number({"value": found["mean"], "low": low, "high": high})
