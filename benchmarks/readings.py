"""Whether readings cost in proportion to their number, in time and in bytes written.

    python benchmarks/readings.py [FEW]

The models are tiny, so that the bookkeeping is as large a share as it can be. It fails if eight
times the readings cost more than ten times as much.
"""

import sys
import tempfile
import time

import psutil
import torch
from torch import nn

import iclscope

TINY = (
    "device=cpu task.p=5 task.tasks=12 task.examples=4 model.width=8 model.heads=1 model.layers=1 "
    "train.batch_size=4 train.precision=float32 readings.every=1 readings.prompts=8 "
    "laplace.prompts=4 laplace.samples=2"
)


def run(readings, out):
    iclscope.run("grok", [*TINY.split(), f"train.steps={readings - 1}"], out=out, progress=False)


def monitor(readings, out):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    seen, held_out = torch.randn(2, 32, 4)
    watcher = iclscope.Monitor(model, seen=seen, held_out=held_out, samples=2, out=out)
    for step in range(readings):
        watcher.observe(step)


def cost(work, readings):
    with tempfile.TemporaryDirectory() as out:
        start, written = time.perf_counter(), psutil.Process().io_counters().write_chars
        work(readings, out)
        return time.perf_counter() - start, psutil.Process().io_counters().write_chars - written


def main(few=250):
    worst = 0
    for work in (run, monitor):
        cost(work, 4)  # Imports and fonts.
        small, large = cost(work, few), cost(work, 8 * few)
        seconds, written = (b / a for a, b in zip(small, large, strict=True))
        print(
            f"{work.__name__}: {few} readings take {small[0]:.1f} s and {small[1] / 1e6:.1f} MB. "
            f"{8 * few} take {seconds:.1f} times as long, and {written:.1f} times the bytes."
        )
        worst = max(worst, seconds, written)
    return worst > 10


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
