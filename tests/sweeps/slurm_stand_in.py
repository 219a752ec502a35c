"""`sbatch`, `squeue` and `srun` for the tests, by the name that it is called by.

A queued job is a file beside this one. While `held` exists, jobs wait for a `squeue` that finds
`release`. The job named in `lose` leaves the queue without running.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

HOME = Path(sys.argv[0]).parent


def sbatch(path):
    script = Path(path).read_text()
    if "--partition=absent" in script:
        sys.exit("sbatch: error: invalid partition specified: absent")
    if "--partition=mute" in script:
        return
    number = str(len(list(HOME.glob("*.sh"))) + 1)
    (HOME / f"{number}.sh").write_text(script)
    array = re.search(r"--array=0-(\d+)", script)
    jobs = [f"{number}_{i}" for i in range(int(array[1]) + 1)] if array else [number]
    for job in jobs:
        (HOME / f"{job}.job").touch()
    print(f"Submitted batch job {number}", flush=True)
    if os.fork() == 0:
        for stream in (1, 2):
            os.dup2(os.open(HOME / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        deadline = time.monotonic() + 120
        while (HOME / "held").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        for job in jobs:
            run(job)


def run(job):
    number, _, index = job.partition("_")
    env = os.environ | {"SLURM_JOB_ID": number, "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}
    if index:
        env |= {"SLURM_ARRAY_JOB_ID": number, "SLURM_ARRAY_TASK_ID": index}
    if not ((HOME / "lose").exists() and (HOME / "lose").read_text() == job):
        subprocess.run(["bash", HOME / f"{number}.sh"], env=env, check=False)
    (HOME / f"{job}.job").unlink()


def squeue(*_):
    print(*(path.stem for path in HOME.glob("*.job")), sep="\n")
    if (HOME / "release").exists():
        (HOME / "held").unlink(missing_ok=True)


def srun(*arguments):
    command = arguments[arguments.index("-u") - 1 :]
    os.execv(command[0], command)


{"sbatch": sbatch, "squeue": squeue, "srun": srun}[Path(sys.argv[0]).name](*sys.argv[1:])
