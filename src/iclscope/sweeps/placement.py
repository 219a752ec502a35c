"""Where a sweep runs, and what each run is given."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from iclscope.errors import UserError, suggestion

BACKENDS = ("local", "ray", "slurm")
_MOST = 4096  # Workers, or threads or GPUs for one of them.


@dataclass(frozen=True)
class Placement:
    """`workers` is how many runs go at once. With 0 they go in turn, in this process.

    `slurm` holds `sbatch` options, as `name=value`.
    """

    on: str = "local"
    workers: int | None = None
    threads: int = 1
    gpus: int = 0
    address: str | None = None
    slurm: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.on not in BACKENDS:
            raise UserError(f"--on {self.on} is not an option. {suggestion(self.on, BACKENDS)}")
        least = {"workers": 0 if self.on == "local" else 1, "threads": 1, "gpus": 0}
        for flag, low in least.items():
            if (value := getattr(self, flag)) is not None and not low <= value <= _MOST:
                raise UserError(f"--{flag} {value} is out of range. Choose {low} to {_MOST:,}.")
        for flag, backends in {"address": "ray", "slurm": "slurm", "gpus": "ray or slurm"}.items():
            if getattr(self, flag) and self.on not in backends.split():
                raise UserError(f"--{flag} is for --on {backends}. Add that, or leave it out.")
        for option in self.slurm:
            if not (re.fullmatch(r"[a-z][a-z_-]*=.+", option) and option.isprintable()):
                raise UserError(
                    f"--slurm {option[:60]!r} is not NAME=VALUE. Give one of sbatch's long "
                    "options, like --slurm partition=gpu."
                )

    @property
    def fitting(self) -> int:
        """The workers asked for, or else as many as this machine has cores for."""
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        return max(1, cores // self.threads if self.workers is None else self.workers)
