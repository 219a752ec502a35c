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
