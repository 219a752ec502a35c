"""Whole commands beside the last release, which is taken from this clone's history.

    python benchmarks/released.py [NAME…] [--rounds 2]

The two take turns on all the cores, with the same arguments, and each one's quickest round counts.
Memory is the peak of the sum over a command's processes. The quality is the last held-out accuracy
or loss, and for a sweep its mean over the seeds. The estimate is the one that `run` prints first.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from race import SHAPES

ROOT = Path(__file__).parents[1]
RELEASE = "885d5ef"
COMMANDS = {
    "grok": "run grok",
    "markov": "run markov",
    "sweep": f"sweep {SHAPES['regression study']} seed=4..11 --no-reports",
}


class Timing(NamedTuple):
    seconds: float
    megabytes: float
    quality: float
    estimate: str


def timed(source, words, out):
    command = [sys.executable, "-m", "iclscope", *words, "--out", str(out)]
    environment = os.environ | {"PYTHONPATH": str(source)}
    with tempfile.TemporaryFile("w+") as said:
        start = time.perf_counter()
        process = psutil.Popen(command, env=environment, stdout=said, stderr=said)
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
                process.wait(0.25)
        seconds = time.perf_counter() - start
        said.seek(0)
        text = said.read()
    if process.returncode:
        sys.exit(text)
    estimate = re.search(r"Estimated time: (.+?),", text)
    return Timing(seconds, peak / 2**20, quality_in(out), estimate[1] if estimate else "")


def quality_in(out):
    scores = []
    for path in out.rglob("summary.json"):
        held_out = json.loads(path.with_name("setup.json").read_text())["task"]["held_out"]
        last = json.loads(path.read_text())["final"][held_out]
        scores.append(last["accuracy"] or last["loss"])
    return statistics.mean(scores)


def unpacked(commit, folder):
    """The source of an earlier commit, written into `folder`."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "src"])
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    return folder / "src"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(COMMANDS)}")
    parser.add_argument("--rounds", type=int, default=2)
    asked = parser.parse_args()
    print("| Command | Ours | The release | Speed-up | Memory | Quality | Our estimate |")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sources = {"ours": ROOT / "src", "release": unpacked(RELEASE, folder)}
        for source in sources.values():  # So that neither is timed compiling its bytecode.
            subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
        for name in asked.names or COMMANDS:
            timings = {side: [] for side in sources}
            for number in range(asked.rounds):
                for side, source in sources.items():
                    out = folder / f"{name}-{side}-{number}"
                    timings[side].append(timed(source, COMMANDS[name].split(), out))
            ours, theirs = min(timings["ours"]), min(timings["release"])
            print(
                f"| {name} | {ours.seconds:.1f} s | {theirs.seconds:.1f} s "
                f"| {theirs.seconds / ours.seconds:.2f}× "
                f"| {ours.megabytes:.0f} MB, {theirs.megabytes:.0f} MB "
                f"| {ours.quality:.3f}, {theirs.quality:.3f} | {ours.estimate} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
