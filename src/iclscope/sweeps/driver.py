"""Seeing a set of jobs through, on any backend."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path

from iclscope.runs.folder import RunFolder
from iclscope.sweeps import local, on_ray, on_slurm
from iclscope.sweeps.jobs import Job, Report, Result, Say
from iclscope.sweeps.placement import Placement

# Reports each job once, as it ends. It may keep files of its own in the folder.
Backend = Callable[[Sequence[Job], Placement, Path, Say], Generator[Report, None, None]]

_BACKENDS: dict[str, Backend] = {"local": local.run, "ray": on_ray.run, "slurm": on_slurm.run}
_LIVES = 3


def execute(
    jobs: Sequence[Job], placement: Placement, folder: Path, say: Say, finished: Iterable[Path] = ()
) -> dict[Path, Result]:
    """Run the jobs that are not `finished`, and give every job's result by its path.

    A job whose worker dies is tried again, until it has died three times at one checkpoint. So a
    long run outlasts any number of time limits, and one that always crashes is given up.
    """
    results = dict.fromkeys(finished, Result("finished"))
    pending = [job for job in jobs if job.path not in results]
    if pending and results:
        say(f"{len(results):,} of {len(jobs):,} runs are already finished.")
    deaths: dict[Path, list[int]] = {}
    while pending:
        with closing(_BACKENDS[placement.on](pending, placement, folder, say)) as reports:
            for job, answer in reports:
                result = _confirmed(job, answer) if answer else _died(job, deaths)
                if result is None:
                    say(f"{job.name}: its worker died. It will be tried again.")
                    continue
                results[job.path] = result
                ending = f"failed. {result.error}" if result.error else "finished."
                say(f"[{len(results):,}/{len(jobs):,}] {job.name}: {ending}")
        pending = [job for job in pending if job.path not in results]
    return results


def _confirmed(job: Job, result: Result) -> Result:
    if result.status == "finished" and not RunFolder(job.path).config_file.exists():
        advice = "Put --out on a file system that every node shares, at the same path."
        return Result("failed", f"Its worker wrote {job.path} on another machine. {advice}")
    return result


def _died(job: Job, deaths: dict[Path, list[int]]) -> Result | None:
    history = deaths.setdefault(job.path, [])
    history.append(job.saved_step())
    if history.count(history[-1]) < _LIVES:
        return None
    return Result(
        "failed",
        f"Its worker died {_LIVES} times at the same step. If memory ran out, lower --workers or "
        "train.micro_batch. To see the cause, repeat the command with --workers 0.",
    )
