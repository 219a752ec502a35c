"""What the benchmarks share: timing rivals in turn, and measuring a process's memory."""

import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

_REGRESSION_STUDY = (
    "regression-mean task.dim=4 task.examples=4 task.noise_variance=0.125 task.tasks=32 "
    "model.layers=2 model.width=32 muon.weight_decay=0 adamw.lr=0.006 train.warmup=50 "
    "train.batch_size=128 train.steps=4000 laplace.prompts=128 readings.every=50 "
    "readings.prompts=2048"
)
_GROKKING_STUDY = (
    "grok-short task.p=7 task.tasks=36 task.examples=28 model.width=48 model.heads=6 "
    "train.optimizer=adamw train.steps=2000 train.batch_size=20 adamw.lr=0.008 "
    "adamw.weight_decay=0.3 laplace.prompts=64 readings.every=100 readings.prompts=512"
)
_RECIPES = "grok grok-short grok-delayed grok-29 regression regression-mean ginc urn markov"
# A recipe and its keys. The papers' batches are cut, so that a step takes about a second.
SHAPES = {name: name for name in _RECIPES.split()} | {
    "regression study": _REGRESSION_STUDY,
    "regression study, large batch": f"{_REGRESSION_STUDY} train.batch_size=1024",
    "grokking study": _GROKKING_STUDY,
    "GINC study": "ginc model.kind=transformer",
    "grok-paper": "grok-paper train.batch_size=8",
    "regression-paper": "regression-paper train.batch_size=64",
    "ginc-paper": "ginc-paper train.batch_size=1 task.documents=10",
}


@dataclass
class Times:
    """Seconds for each entrant in each round."""

    rounds: list[dict[str, float]]

    def median(self, name: str) -> float:
        return statistics.median(times[name] for times in self.rounds)

    def speed_up(self, ours: str, peer: str) -> str:
        """The median of the rounds' ratios, with its quartiles."""
        ratios = [times[peer] / times[ours] for times in self.rounds]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        return f"{middle:.2f}× ({low:.2f} to {high:.2f})"

    def row(self, work: str, ours: str = "ours", peer: str = "peer") -> str:
        sides = (spoken(self.median(name)) for name in (ours, peer))
        return f"| {' | '.join([work, *sides, self.speed_up(ours, peer)])} |"


def race(entrants: Mapping[str, Callable[[], object]], rounds: int, repeats: int = 1) -> Times:
    """The entrants take turns, so that a change in the machine's load reaches all of them. One
    untimed round comes first."""

    def seconds(work: Callable[[], object]) -> float:
        start = now()
        for _ in range(repeats):
            work()
        return (now() - start) / repeats

    timed = [{name: seconds(work) for name, work in entrants.items()} for _ in range(rounds + 1)]
    return Times(timed[1:])


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def spoken(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def measured(command: list[str]) -> tuple[float, float]:
    """The CPU seconds and the peak resident megabytes of a command, on Linux.

    A child's peak counts from its parent's size, so call this before holding anything large.
    """
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        said = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{shlex.join(command)} failed:\n{said[-2000:].decode(errors='replace')}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
