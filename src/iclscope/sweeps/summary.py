"""What sums a sweep up: `results.parquet`, `runs.html` and `sweep.json`."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet

from iclscope.files.atomic import write_atomically
from iclscope.report.style import render
from iclscope.runs.folder import RunFolder
from iclscope.runs.results import Results
from iclscope.settings import Setting
from iclscope.sweeps.grid import GridPoint
from iclscope.sweeps.jobs import JobResult
from iclscope.sweeps.records import (
    GridEntry,
    HeldOutMetrics,
    RunEntry,
    StoredEntry,
    write_sweep,
)

TABLE = "results.parquet"
PAGE = "runs.html"
_TABLE_FORMAT_VERSION = "1"


class RunDigest(NamedTuple):
    """What the summaries need of one run. It takes far less memory than the run's own rows.

    Attributes:
        entry: Its line in the record and on the page.
        table: Its rows of the table, or None for a point of the grid that cannot be trained.
        has_results: Whether anything was measured, so that the page can link to it.
    """

    entry: RunEntry
    table: pa.Table | None
    has_results: bool


def grid_entry(point: GridPoint, result: JobResult) -> GridEntry:
    """A point of the grid, and what became of it."""
    return {
        "dir": str(point.path),
        "settings": dict(point.settings),
        "status": result.status,
        "error": result.error,
    }


def digest(point: GridPoint, result: JobResult, run: Results | None) -> RunDigest:
    """Sum up one run. One that failed is listed with what it measured before it failed."""
    entry: RunEntry = {
        **grid_entry(point, result),
        "steps": run.summary["steps"] if run else 0,
        "phase": run.summary["phase"] if run else None,
        "held_out": _held_out_metrics(run),
    }
    labels = {"run": point.path.name, "status": result.status, **point.settings}
    table = _table_of(run, labels) if point.job else None
    return RunDigest(entry, table, has_results=run is not None)


def write_summaries(digests: Sequence[RunDigest], folder: Path) -> None:
    """Write the sweep's table, page and record into its folder."""
    _write_table(folder / TABLE, [own.table for own in digests if own.table is not None])
    entries = [_stored_entry(own, folder) for own in digests]
    page = render("sweeps/page.html.jinja", name=folder.resolve().name, runs=entries)
    write_atomically(folder / PAGE, page)
    write_sweep(folder, {"runs": entries})


def _held_out_metrics(run: Results | None) -> HeldOutMetrics:
    if run is None:
        return {"accuracy": None, "loss": None, "aleatoric": None, "epistemic": None}
    return {
        "accuracy": run.last["accuracy"],
        "loss": run.last["loss"],
        "aleatoric": run.last["aleatoric"],
        "epistemic": run.last["epistemic"],
    }


def _stored_entry(run: RunDigest, folder: Path) -> StoredEntry:
    path = Path(run.entry["dir"])
    relative = Path(os.path.relpath(path, folder)).as_posix()
    report = RunFolder(path).report
    target = f"{relative}/{report.name}" if report.exists() else f"{relative}/"
    return {**run.entry, "dir": relative, "link": quote(target) if run.has_results else None}


def _table_of(run: Results | None, labels: Mapping[str, Setting]) -> pa.Table:
    """A row for each step and split, or one empty row for a run that has not been evaluated."""
    if run is None:
        return pa.Table.from_pylist([{**labels, "final": True, "step": None, "split": None}])
    last_step = run.rows[-1]["step"]
    rows = [{**labels, "final": row["step"] == last_step, **row} for row in run.rows]
    columns = dict.fromkeys(name for row in rows for name in row)  # Splits differ in their metrics.
    return pa.table({name: [row.get(name) for row in rows] for name in columns})


def _write_table(path: Path, parts: Sequence[pa.Table]) -> None:
    table = pa.concat_tables(parts, promote_options="permissive").combine_chunks()
    table = table.replace_schema_metadata({"format_version": _TABLE_FORMAT_VERSION})
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(table, buffer)
    write_atomically(path, buffer.getvalue())
