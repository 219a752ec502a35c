"""Where a sweep runs, and what each run is given."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from iclscope.errors import UserError, suggestion

BACKENDS = ("local", "ray", "slurm")
_CLUSTER_FLAGS = {"address": ["ray"], "slurm": ["slurm"], "gpus": ["ray", "slurm"]}
_MAX_COUNT = 4096  # Of workers, and of the threads or GPUs of one worker.


@dataclass(frozen=True)
class Placement:
    """Where a sweep's runs are trained. Each attribute is the flag of the same name.

    Attributes:
        on: The backend.
        workers: How many runs go at once. With 0 they go in turn, in this process.
        threads: The threads of each run.
        gpus: The GPUs that a cluster reserves for each run.
        address: The Ray cluster, as `HOST:PORT`.
        slurm: Options of `sbatch`, each as `name=value`.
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
        if self.workers is not None:
            _check_range("workers", self.workers, least=0 if self.on == "local" else 1)
        _check_range("threads", self.threads, least=1)
        _check_range("gpus", self.gpus, least=0)
        for flag, backends in _CLUSTER_FLAGS.items():
            if getattr(self, flag) and self.on not in backends:
                raise UserError(
                    f"--{flag} is for --on {' or '.join(backends)}. Add that, or leave it out."
                )
        for option in self.slurm:
            if not (re.fullmatch(r"[a-z][a-z_-]*=.+", option) and option.isprintable()):
                raise UserError(
                    f"--slurm {option[:60]!r} is not NAME=VALUE. Give one of sbatch's long "
                    "options, like --slurm partition=gpu."
                )

    @property
    def local_workers(self) -> int:
        """The workers asked for, or else as many as this machine has cores for."""
        if self.workers is not None:
            return max(1, self.workers)
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        return max(1, cores // self.threads)


def _check_range(flag: str, value: int, least: int) -> None:
    if not least <= value <= _MAX_COUNT:
        raise UserError(f"--{flag} {value} is out of range. Choose {least} to {_MAX_COUNT:,}.")
