"""The time and memory that `iclscope predict` takes with a trained rival, as the file grows.

python -m benchmarks.million_rows DATA [--rows 50000 1000000]

DATA holds sst2/. The rival is audited on 1,000 of its reviews. The new rows are drawn from the
others, and each gets a word that no other row has. Linux only.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import iclscope
from benchmarks.bounds import standing_in
from benchmarks.public_texts import knowing_nothing, tasks

AUDITED = 1000


def write_rows(path, rows, count):
    chance = random.Random(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text"])
        writer.writerows([n, f"{chance.choice(rows)['text']} q{n}"] for n in range(count))


def measure(audit, data):
    """The command's summary, its CPU seconds and its peak memory in MB."""
    flags = ["--max-error", "0.3", "--accept-drift", "--json", "--out", data.with_stem("labelled")]
    command = [sys.executable, "-m", "iclscope", "predict", audit, data, *flags]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    printed = process.stdout.read()
    _, _, usage = os.wait4(process.pid, 0)
    return json.loads(printed), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 1_000_000])
    options = parser.parse_args()

    task = tasks(options.data)["SST-2"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with standing_in(knowing_nothing(task)):
            settings = {"shots": 0, "quick": True, "ship": "rival", "out": folder / "audit"}
            iclscope.audit(task.rows[:AUDITED], "none", **settings)
        print("| Rows | Answered | CPU seconds | Peak memory, MB |")
        for count in options.rows:
            write_rows(folder / "new.csv", task.rows[AUDITED:], count)
            summary, seconds, memory = measure(folder / "audit", folder / "new.csv")
            answered = summary["answered"] / summary["items"]
            print(f"| {summary['items']:,} | {answered:.0%} | {seconds:.0f} | {memory:.0f} |")


if __name__ == "__main__":
    main()
