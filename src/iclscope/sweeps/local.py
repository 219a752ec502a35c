"""Runs on this machine, in processes that each take one job after another."""

import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from iclscope.hardware import threaded
from iclscope.sweeps.jobs import Job, Report, Result, Say, work
from iclscope.sweeps.placement import Placement


def run(
    jobs: Sequence[Job], placement: Placement, folder: Path, say: Say
) -> Generator[Report, None, None]:
    if placement.workers == 0:
        with threaded(placement.threads):
            yield from ((j, Result.parse(work(j.ticket(placement.threads), say))) for j in jobs)
        return
    waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
    reports: queue.SimpleQueue[Report | BaseException] = queue.SimpleQueue()
    for job in jobs:
        waiting.put(job)
    workers = [_Worker(env, placement.threads, say) for env in _environments(jobs, placement)]

    def attend(worker: _Worker) -> None:
        try:
            with suppress(queue.Empty):
                while not worker.dismissed:
                    job = waiting.get_nowait()
                    reports.put((job, worker.do(job)))
        except BaseException as error:
            reports.put(error)

    threads = [threading.Thread(target=attend, args=(w,), daemon=True) for w in workers]
    try:
        for thread in threads:
            thread.start()
        for _ in jobs:
            if isinstance(report := _next(reports), BaseException):
                raise report
            yield report
    finally:
        for worker in workers:
            worker.dismiss()
        for thread, worker in zip(threads, workers, strict=True):
            thread.join()
            worker.reap()


def at_once(jobs: Sequence[Job], placement: Placement) -> int:
    """By default, a worker for each GPU if the runs use them, and else for each group of cores."""
    by_gpu = len(_gpus(jobs)) if placement.workers is None else 0
    return min(len(jobs), by_gpu or placement.fitting)


def _next(reports: "queue.SimpleQueue[Report | BaseException]") -> Report | BaseException:
    """In short waits, since on Windows Ctrl-C does not end one."""
    while True:
        with suppress(queue.Empty):
            return reports.get(timeout=0.5)


def _gpus(jobs: Sequence[Job]) -> list[str]:
    """Those that the workers take in turn. Runs that name a device of their own get none."""
    if not all(job.config.device in ("auto", "cuda") for job in jobs):
        return []
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


def _environments(jobs: Sequence[Job], placement: Placement) -> list[dict[str, str]]:
    pools = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    shared, gpus = os.environ | dict.fromkeys(pools, str(placement.threads)), _gpus(jobs)
    return [
        shared | ({"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {})
        for slot in range(at_once(jobs, placement))
    ]


class _Worker:
    """A process, started on use and again after it dies."""

    def __init__(self, environment: dict[str, str], threads: int, say: Say) -> None:
        self._environment, self._threads, self._say = environment, threads, say
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self.dismissed = threading.Lock(), False

    def do(self, job: Job) -> Result | None:
        """None if the process died."""
        with self._lock:
            if self.dismissed:
                return None
            self._process = self._process or self._start()
            assert self._process.stdin
            ticket = f"{job.ticket(self._threads)}\n".encode()
            with suppress(OSError):  # A closed pipe, which on Windows is no `BrokenPipeError`.
                self._process.stdin.write(ticket)
                self._process.stdin.flush()
        assert self._process
        while (line := self._process.stdout.readline()).endswith(b"\n"):  # type: ignore[union-attr]
            kind, text = json.loads(line)
            if kind == "answer":
                return Result.parse(text)
            self._say(text)
        self.reap()
        return None

    def dismiss(self) -> None:
        """The worker saves the step that it is on, and ends."""
        with self._lock, suppress(OSError):
            self.dismissed = True
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def reap(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                pass  # Leaving closes its pipes, and waits for it.

    def _start(self) -> subprocess.Popen[bytes]:
        # In a process group of its own, so that Ctrl-C reaches it once, through `dismiss`.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "iclscope.sweeps.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
