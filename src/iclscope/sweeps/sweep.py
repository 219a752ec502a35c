"""A sweep from start to end: its plan, its runs, and the table and page that sum them up."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import pyarrow as pa

from iclscope.files.atomic import write_atomically
from iclscope.outputs import FolderKind, claim_folder
from iclscope.report.style import render
from iclscope.runs.folder import Results, RunFolder
from iclscope.runs.formats import read_record, write_record
from iclscope.sweeps import local
from iclscope.sweeps.driver import execute
from iclscope.sweeps.estimate import estimate
from iclscope.sweeps.grid import Cell
from iclscope.sweeps.jobs import Result, Say
from iclscope.sweeps.placement import Placement
from iclscope.sweeps.table import readings, write_table
from iclscope.training.loop import check_runnable

RECORD, TABLE, PAGE = "sweep.json", "results.parquet", "runs.html"
SWEEP_FOLDER = FolderKind("a sweep", (RECORD,))
_SHOWN = ("accuracy", "loss", "aleatoric", "epistemic")


class _Digest(NamedTuple):
    """What the summaries need of a cell. It takes far less memory than the run's own rows."""

    entry: dict[str, Any]
    table: pa.Table
    measured: bool


def plan_sweep(cells: Sequence[Cell], placement: Placement) -> dict[str, Any]:
    """The grid and its cost. Nothing is written."""
    jobs = [cell.job for cell in cells if cell.job and not cell.job.finished_run()]
    seconds = {job.path: s for job, s in zip(jobs, estimate(jobs, placement.threads), strict=True)}
    runs = []
    for cell in cells:
        left = Result("planned" if cell.path in seconds else "finished")
        entry = _entry(cell, left if cell.job else Result("failed", cell.error))
        runs.append(entry | {"seconds": seconds.get(cell.path, 0.0)})
    workers = local.at_once(jobs, placement) if placement.on == "local" else placement.workers
    total, workers = sum(seconds.values()), min(workers or len(jobs), len(jobs))
    wall = max(total / workers, *seconds.values()) if jobs else 0.0
    return {"runs": runs, "estimate": {"seconds": total, "workers": workers, "wall_seconds": wall}}


def run_sweep(cells: Sequence[Cell], placement: Placement, out: Path, say: Say) -> dict[str, Any]:
    """Finish what can be finished. The summaries are written even if this is interrupted."""
    jobs = [replace(cell.job, name=cell.name) for cell in cells if cell.job]
    if placement.on == "local":
        # Each worker checks its own run. Here, before any has begun, one seed stands for all.
        for job in {replace(job.config, seed=0): job for job in jobs}.values():
            check_runnable(job.config, RunFolder(job.path))
    if (out / RECORD).exists():
        read_record(out / RECORD, ("runs",), "Delete it, and repeat the command.")
    with claim_folder(out, SWEEP_FOLDER):
        if not (out / RECORD).exists():
            write_record(out / RECORD, {"runs": []})  # It marks the folder as a sweep's.
        done = _finished(cells)
        try:
            results = execute(jobs, placement, out, say, finished=done)
        except KeyboardInterrupt:
            done |= _finished(cell for cell in cells if cell.path not in done)
            _summarise(cells, done, {}, out)
            raise
        runs = _summarise(cells, done, results, out)
    return {"runs": runs, "dir": str(out), "table": str(out / TABLE), "report": str(out / PAGE)}


def _finished(cells: Iterable[Cell]) -> dict[Path, _Digest]:
    runs = ((cell, cell.job.finished_run()) for cell in cells if cell.job)
    return {cell.path: _digest(cell, Result("finished"), run) for cell, run in runs if run}


def _digest(cell: Cell, result: Result, run: Results | None) -> _Digest:
    label = {"run": cell.path.name, "status": result.status, **cell.settings}
    return _Digest(_entry(cell, result) | _final(run), readings(label, run), run is not None)


def _summarise(
    cells: Sequence[Cell], done: Mapping[Path, _Digest], results: Mapping[Path, Result], out: Path
) -> list[dict[str, Any]]:
    """A failed run is listed with what it measured before it failed."""
    entries, parts, listed = [], [], []
    for cell in cells:
        if cell.path in done:
            digest = done[cell.path]
        elif cell.job:
            digest = _digest(cell, results.get(cell.path, Result("planned")), cell.job.stored_run())
        else:
            digest = _digest(cell, Result("failed", cell.error), None)
        entries.append(digest.entry)
        place = Path(os.path.relpath(cell.path, out)).as_posix()
        report = RunFolder(cell.path).report
        link = quote(f"{place}/{report.name}" if report.exists() else f"{place}/")
        listed.append(digest.entry | {"dir": place, "link": link if digest.measured else None})
        if cell.job:
            parts.append(digest.table)
    write_table(out / TABLE, parts)
    write_atomically(
        out / PAGE, render("sweeps/page.html.jinja", name=out.resolve().name, runs=listed)
    )
    write_record(out / RECORD, {"runs": listed})
    return entries


def _entry(cell: Cell, result: Result) -> dict[str, Any]:
    settings = dict(cell.settings)
    return {"dir": str(cell.path), "settings": settings, **vars(result)}


def _final(run: Results | None) -> dict[str, Any]:
    """The last reading of the held-out split."""
    if run is None:
        return {"steps": 0, "phase": None, "held_out": dict.fromkeys(_SHOWN)}
    shown = {name: run.last[name] for name in _SHOWN}
    return {"steps": run.summary["steps"], "phase": run.summary["phase"], "held_out": shown}
