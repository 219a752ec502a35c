"""A sweep from start to end: its plan, or its runs and their summaries."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from iclscope.outputs import FolderKind, claim_folder
from iclscope.progress import Say
from iclscope.runs.folder import RunFolder
from iclscope.sweeps import local
from iclscope.sweeps.driver import execute
from iclscope.sweeps.estimate import seconds_left
from iclscope.sweeps.grid import GridPoint
from iclscope.sweeps.jobs import FINISHED, PLANNED, Job, JobResult
from iclscope.sweeps.placement import Placement
from iclscope.sweeps.records import (
    RECORD,
    CostEstimate,
    PlanEntry,
    SweepPlan,
    SweepResult,
    read_sweep,
    write_sweep,
)
from iclscope.sweeps.summary import PAGE, TABLE, RunDigest, digest, grid_entry, write_summaries
from iclscope.training.preparing import check_runnable

SWEEP_FOLDER = FolderKind("a sweep", (RECORD,))


def plan_sweep(points: Sequence[GridPoint], placement: Placement) -> SweepPlan:
    """The grid, and the cost of what is left of it. Nothing is written."""
    jobs = [point.job for point in points if point.job and not point.job.finished_run()]
    seconds = seconds_left(jobs, placement.threads)
    entries: list[PlanEntry] = []
    for point in points:
        if point.job is None:
            result = JobResult("failed", point.error)
        else:
            result = PLANNED if point.path in seconds else FINISHED
        entries.append({**grid_entry(point, result), "seconds": seconds.get(point.path, 0.0)})
    return {"runs": entries, "estimate": _total_cost(jobs, list(seconds.values()), placement)}


def run_sweep(
    points: Sequence[GridPoint], placement: Placement, folder: Path, say: Say
) -> SweepResult:
    """Finish every run that can be finished. The summaries are written even after Ctrl-C."""
    jobs = [replace(point.job, name=point.name) for point in points if point.job]
    if placement.on == "local":
        _check_runnable(jobs)
    if (folder / RECORD).exists():
        read_sweep(folder)  # A later release's sweep is not ours to replace.
    with claim_folder(folder, SWEEP_FOLDER):
        if not (folder / RECORD).exists():
            write_sweep(folder, {"runs": []})
        finished = _finished_runs(points)
        try:
            results = execute(jobs, placement, folder, say, finished=finished)
        except KeyboardInterrupt:
            finished |= _finished_runs([point for point in points if point.path not in finished])
            write_summaries(_digests(points, finished, {}), folder)
            raise
        digests = _digests(points, finished, results)
        write_summaries(digests, folder)
    return {
        "runs": [own.entry for own in digests],
        "dir": str(folder),
        "table": str(folder / TABLE),
        "report": str(folder / PAGE),
    }


def _total_cost(
    jobs: Sequence[Job], seconds: Sequence[float], placement: Placement
) -> CostEstimate:
    if not jobs:
        return {"seconds": 0, "workers": 0, "wall_seconds": 0.0}
    if placement.on == "local":
        workers = local.worker_count(jobs, placement)
    else:
        workers = min(placement.workers or len(jobs), len(jobs))
    total = sum(seconds)
    return {"seconds": total, "workers": workers, "wall_seconds": max(total / workers, *seconds)}


def _check_runnable(jobs: Sequence[Job]) -> None:
    """Refuse what this machine cannot train, before any run has begun.

    Each worker checks its own run again, so here one seed stands for all.
    """
    distinct = {replace(job.config, seed=0): job for job in jobs}
    for job in distinct.values():
        check_runnable(job.config, RunFolder(job.path))


def _finished_runs(points: Sequence[GridPoint]) -> dict[Path, RunDigest]:
    finished = {}
    for point in points:
        run = point.job.finished_run() if point.job else None
        if run:
            finished[point.path] = digest(point, FINISHED, run)
    return finished


def _digests(
    points: Sequence[GridPoint],
    finished: Mapping[Path, RunDigest],
    results: Mapping[Path, JobResult],
) -> list[RunDigest]:
    """A digest for each point. Those that were `finished` beforehand are not read again."""
    digests = []
    for point in points:
        if point.path in finished:
            digests.append(finished[point.path])
        elif point.job:
            result = results.get(point.path, PLANNED)
            digests.append(digest(point, result, point.job.stored_run()))
        else:
            digests.append(digest(point, JobResult("failed", point.error), None))
    return digests
