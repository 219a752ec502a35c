"""What a sweep gains from a second worker, and how its cost grows with the number of runs.

python benchmarks/sweep.py workers    8 runs on one worker and on two, with two idle cores
python benchmarks/sweep.py growth     100 and 1,000 tiny runs, and the same commands repeated

Each time is that of the whole command, start-up included.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL = "grok-delayed train.steps=1200 readings.every=600 readings.prompts=128 seed=0..7"
TINY = (
    "regression task.dim=1 task.examples=2 task.tasks=2 model.layers=1 model.width=4 model.heads=1 "
    "train.steps=1 train.batch_size=2 readings.prompts=2 laplace.prompts=2"
)


def sweep(arguments, out):
    """Seconds on the clock, and seconds of CPU over the driver and its workers."""
    fixed = ["device=cpu", "train.precision=float32", "--no-reports", "--out", out]
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [sys.executable, "-m", "iclscope", "sweep", *arguments.split(), *fixed]
    subprocess.run(command, check=True, capture_output=True)
    after, wall = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter() - start
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def workers(scratch):
    one, two = (sweep(f"{SMALL} --workers {n}", scratch / str(n))[0] for n in (1, 2))
    tables = {(scratch / str(n) / "results.parquet").read_bytes() for n in (1, 2)}
    assert len(tables) == 1, "The two sweeps disagree."
    print(f"One worker: {one:.1f} s. Two: {two:.1f} s. {one / two:.2f}x")


def growth(scratch):
    for runs in (1, 100, 1000):
        arguments, out = f"{TINY} seed=1..{runs} --workers 1", scratch / str(runs)
        (_, first), (_, again) = sweep(arguments, out), sweep(arguments, out)
        if runs == 1:
            start_up, restart = first, again
            print(f"1 run: {first:.1f} s of CPU, and {again:.1f} s to repeat")
            continue
        size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
        each, repeat = (1e3 * more / (runs - 1) for more in (first - start_up, again - restart))
        print(
            f"{runs:,} runs, for each after the first: {each:.0f} ms of CPU, {repeat:.0f} ms to "
            f"repeat, {size / runs / 1e3:.0f} kB"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for part in sys.argv[1:] or ("workers", "growth"):
            {"workers": workers, "growth": growth}[part](Path(folder, part))
