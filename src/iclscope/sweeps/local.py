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
from iclscope.progress import Say
from iclscope.sweeps.jobs import EndedJob, Job, JobResult, work
from iclscope.sweeps.placement import Placement

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def run(
    jobs: Sequence[Job], placement: Placement, folder: Path, say: Say
) -> Generator[EndedJob, None, None]:
    """The local backend. With no workers, the jobs run in turn in this process."""
    if placement.workers != 0:
        yield from _run_in_workers(jobs, placement, say)
        return
    with threaded(placement.threads):
        for job in jobs:
            answer = work(job.ticket(placement.threads), say)
            yield EndedJob(job, JobResult.from_answer(answer))


def worker_count(jobs: Sequence[Job], placement: Placement) -> int:
    """How many jobs run at once. By default it is one a GPU, or else one a group of cores."""
    by_gpu = len(_gpus(jobs)) if placement.workers is None else 0
    return min(len(jobs), by_gpu or placement.local_workers)


def _run_in_workers(
    jobs: Sequence[Job], placement: Placement, say: Say
) -> Generator[EndedJob, None, None]:
    """Each worker has a thread here, which hands it jobs and waits for its answers."""
    waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
    ended: queue.SimpleQueue[EndedJob | BaseException] = queue.SimpleQueue()
    for job in jobs:
        waiting.put(job)

    def attend(worker: _Worker) -> None:
        try:
            with suppress(queue.Empty):
                while not worker.is_dismissed:
                    job = waiting.get_nowait()
                    ended.put(EndedJob(job, worker.do(job)))
        except BaseException as error:
            ended.put(error)

    workers = [_Worker(env, placement.threads, say) for env in _environments(jobs, placement)]
    threads = [threading.Thread(target=attend, args=(worker,), daemon=True) for worker in workers]
    try:
        for thread in threads:
            thread.start()
        for _ in jobs:
            yield _next_ended(ended)
    finally:
        for worker in workers:
            worker.dismiss()
        for thread, worker in zip(threads, workers, strict=True):
            thread.join()
            worker.reap()


def _next_ended(ended: queue.SimpleQueue[EndedJob | BaseException]) -> EndedJob:
    """Wait for a job to end, or raise a thread's error."""
    while True:
        try:
            item = ended.get(timeout=0.5)  # On Windows, Ctrl-C does not end a wait.
        except queue.Empty:
            continue
        if isinstance(item, BaseException):
            raise item
        return item


def _gpus(jobs: Sequence[Job]) -> list[str]:
    """The GPUs that the workers take in turn. Runs that name a device of their own get none."""
    if not all(job.config.device in ("auto", "cuda") for job in jobs):
        return []
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def _environments(jobs: Sequence[Job], placement: Placement) -> list[dict[str, str]]:
    """The environment variables of each worker."""
    gpus = _gpus(jobs)
    environments = []
    for slot in range(worker_count(jobs, placement)):
        environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(placement.threads))
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = gpus[slot % len(gpus)]
        environments.append(environment)
    return environments


class _Worker:
    """A worker process, which is started on first use and again after it dies."""

    def __init__(self, environment: dict[str, str], threads: int, say: Say) -> None:
        self.is_dismissed = False
        self._environment = environment
        self._threads = threads
        self._say = say
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def do(self, job: Job) -> JobResult | None:
        """Have the process do a job. Returns its result, or None if the process died."""
        with self._lock:
            if self.is_dismissed:
                return None
            process = self._process = self._process or self._start()
            assert process.stdin is not None
            assert process.stdout is not None
            ticket = f"{job.ticket(self._threads)}\n".encode()
            with suppress(OSError):  # A closed pipe, which on Windows is no `BrokenPipeError`.
                process.stdin.write(ticket)
                process.stdin.flush()
        for line in process.stdout:
            if not line.endswith(b"\n"):  # It died while it was writing.
                break
            kind, text = json.loads(line)
            if kind == "answer":
                return JobResult.from_answer(text)
            self._say(text)
        self.reap()
        return None

    def dismiss(self) -> None:
        """Tell the process to save the step that it is on, and end."""
        with self._lock, suppress(OSError):
            self.is_dismissed = True
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def reap(self) -> None:
        """Wait for the process to end."""
        with self._lock:
            process = self._process
            self._process = None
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
