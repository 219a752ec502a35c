"""Whole commands beside the first release, which is taken from this clone's history.

    python benchmarks/released.py [NAME…]

The two take turns on all the cores, each with the same settings and its own choice of precision.
The quality is the last held-out accuracy or loss, and for a sweep its mean over the seeds.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from race import SHAPES, measured

ROOT, RELEASE, ROUNDS = Path(__file__).parents[1], "bfad875", 1
SWEEP = "seed=4..11 --no-reports"
# Our arguments. In the release, these recipes had other names.
COMMANDS = {
    "grok": "run grok",
    "regression": "run regression-mean",
    "regression-study": f"sweep {SHAPES['regression study']} {SWEEP}",
    "grokking-study": f"sweep {SHAPES['grokking study']} {SWEEP}",
}
FORMERLY = {"regression-mean": "regression", "grok-short": "grok"}


def once(source, words, out):
    """Seconds on the clock, peak megabytes and the quality."""
    os.environ["PYTHONPATH"], start = str(source), time.perf_counter()
    _, megabytes = measured([sys.executable, "-m", "iclscope", *words, "--out", str(out)])
    seconds = time.perf_counter() - start
    rows = [json.loads(p.read_text())["final"]["ood_val"] for p in out.rglob("summary.json")]
    return seconds, megabytes, statistics.mean(row["accuracy"] or row["loss"] for row in rows)


def unpacked(commit, folder):
    """The source of an earlier commit, written into `folder`."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "src"])
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    return folder / "src"


def main(*names):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        release = unpacked(RELEASE, folder)
        for name in names or COMMANDS:
            ours = COMMANDS[name].split()
            sides = (ROOT / "src", ours), (release, [FORMERLY.get(w, w) for w in ours])
            rounds = [
                [once(*side, folder / f"{name}-{n}-{i}") for i, side in enumerate(sides)]
                for n in range(ROUNDS)
            ]
            now, then = (min(side) for side in zip(*rounds, strict=True))
            print(
                f"| {name} | {now[0]:.1f} s | {then[0]:.1f} s | {now[0] / then[0]:.2f} | "
                f"{now[1]:.0f} MB, {then[1]:.0f} MB | {now[2]:.3f}, {then[2]:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
