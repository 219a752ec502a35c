"""Runs as Slurm array jobs, submitted by submitit.

A job leaves its answer in a JSON file, and `squeue` says whether it is alive. So this needs no
accounting database, and never opens submitit's pickled results. Jobs outlive a killed driver, and
the next one picks them up from `jobs.json`.
"""

import getpass
import hashlib
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Sequence
from pathlib import Path

from iclscope.errors import UserError
from iclscope.files.atomic import write_atomically
from iclscope.files.extras import require
from iclscope.runs.formats import read_record, write_record
from iclscope.sweeps.jobs import Job, Report, Result, Say, serve
from iclscope.sweeps.placement import Placement

_ARRAY = 1000  # Slurm's default limit on the jobs of one array is 1,001.
_AT_ONCE = 256
_MINUTES = 360
_POLL_SECONDS = 10
_FAILED_POLLS = 30


def run(
    jobs: Sequence[Job], placement: Placement, folder: Path, say: Say
) -> Generator[Report, None, None]:
    require("submitit", "slurm")
    if missing := [name for name in ("sbatch", "squeue", "srun") if not shutil.which(name)]:
        raise UserError(
            f"--on slurm needs {missing[0]}, which is not on the PATH. Run this on a cluster's "
            "login node, or leave --on out."
        )
    home = folder.absolute() / "slurm"
    home.mkdir(mode=0o700, exist_ok=True)
    ledger, named = home / "jobs.json", {_name(job): job for job in jobs}
    known = read_record(ledger, ("jobs",), "Delete it.")["jobs"] if ledger.exists() else {}
    alive = _queued(patience=1)
    ids = {name: number for name, number in known.items() if number in alive}
    new = [name for name in named if name not in ids]
    for start in range(0, len(new), _ARRAY):
        part = {name: named[name] for name in new[start : start + _ARRAY]}
        ids |= _submit(part, placement, home)
        write_record(ledger, {"jobs": ids})
    say(f"Submitted {len(new):,} jobs, and found {len(named) - len(new):,} already in the queue.")
    say(f"They go on if this command stops. Their logs are in {home}.")
    gone: set[str] = set()
    while named:
        time.sleep(_POLL_SECONDS)
        alive = _queued(_FAILED_POLLS)
        for name in list(named):
            if (answer := home / f"{name}.json").exists():
                yield named.pop(name), Result.parse(answer.read_text())
            elif name in gone:  # A poll later, since a shared file system can be slow to show it.
                yield named.pop(name), None
        gone = {name for name in named if ids[name] not in alive}


def _name(job: Job) -> str:
    return hashlib.sha256(f"{job.path.absolute()} {job.config}".encode()).hexdigest()[:16]


def _submit(jobs: dict[str, Job], placement: Placement, home: Path) -> dict[str, str]:
    submitit = require("submitit", "slurm")
    executor = submitit.SlurmExecutor(home)
    executor.update_parameters(
        job_name="iclscope",
        time=_MINUTES,
        ntasks_per_node=1,
        cpus_per_task=placement.threads,
        gpus_per_node=placement.gpus or None,
        array_parallelism=placement.workers or _AT_ONCE,
        stderr_to_stdout=True,
        srun_args=[f"--cpus-per-task={placement.threads}"],  # srun does not inherit it.
        additional_parameters={
            name.replace("-", "_"): value
            for name, _, value in (option.partition("=") for option in placement.slurm)
        },
    )
    answers = [home / f"{name}.json" for name in jobs]
    for answer in answers:
        answer.unlink(missing_ok=True)
    tickets = [job.ticket(placement.threads) for job in jobs.values()]
    refusals = submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError
    try:
        submitted = executor.map_array(_answer, tickets, list(map(str, answers)))
    except refusals as error:
        reason = " ".join(str(error).split())
        raise UserError(f"Slurm refused the jobs ({reason}). Check the --slurm options.") from error
    return {name: job.job_id for name, job in zip(jobs, submitted, strict=True)}


def _answer(ticket: str, path: str) -> None:
    """Slurm signals shortly before the time limit. submitit would raise an error there, which is a
    failed run. Here the run saves its step and leaves no answer, so it is submitted again."""
    warning = getattr(signal, f"SIG{require('submitit', 'slurm').JobEnvironment.USR_SIG}")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(warning, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        write_atomically(Path(path), serve(ticket, print))
    except KeyboardInterrupt:
        sys.exit("Stopped by Slurm. The sweep goes on from this run's last checkpoint.")


def _queued(patience: int) -> set[str]:
    """The ids of this user's pending and running jobs. A busy controller fails now and then."""
    command = ["squeue", "--noheader", "--array", "--all", "--format=%i", "-u", getpass.getuser()]
    for attempt in range(patience):
        time.sleep(_POLL_SECONDS if attempt else 0)
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            return set(done.stdout.split())
    raise UserError(
        f"squeue failed ({' '.join(done.stderr.split())}). Repeat the command when Slurm answers: "
        "submitted jobs go on meanwhile."
    )
