"""Runs as Ray tasks, on a cluster whose nodes share the sweep's folder."""

import os
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

from iclscope.errors import UserError
from iclscope.files.extras import require
from iclscope.progress import Say
from iclscope.sweeps.jobs import EndedJob, Job, JobResult, serve
from iclscope.sweeps.placement import Placement

_DEFAULT_AT_ONCE = 256  # Waiting for tasks costs time in proportion to their number.

# The environment of an instance that we start. Ray has no passwords, so it stays on the loopback.
# Even with its usage reports off it asks cloud metadata services where it is, and a proxy with no
# host makes those requests fail before they are sent.
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "http_proxy": "http://",
    "no_proxy": "localhost,127.0.0.1",
}


def run(
    jobs: Sequence[Job], placement: Placement, folder: Path, say: Say
) -> Generator[EndedJob, None, None]:
    """The Ray backend."""
    with redirect_stdout(sys.stderr):  # Ray prints of dead workers, whatever `log_to_driver` is.
        ray = _connect(placement)
        try:
            yield from _run(ray, jobs, placement, say)
        finally:
            ray.shutdown()


def _run(ray: Any, jobs: Sequence[Job], placement: Placement, say: Say) -> Iterator[EndedJob]:
    if not any(_can_host(node, placement) for node in ray.nodes()):
        say("No node has the --threads and --gpus of one run. Waiting for one to join.")
    # Retries are the driver's, which counts them in the same way for every backend.
    remote = ray.remote(num_cpus=placement.threads, num_gpus=placement.gpus, max_retries=0)(_serve)
    at_once = placement.workers or _DEFAULT_AT_ONCE
    waiting = iter(jobs)
    running: dict[object, Job] = {}
    while True:
        for job in islice(waiting, at_once - len(running)):
            task = remote.remote(job.ticket(placement.threads), placement.gpus)
            running[task] = job
        if not running:
            return
        (task,), _ = ray.wait(list(running))
        yield EndedJob(running.pop(task), _result(ray, task))


def _can_host(node: Mapping[str, Any], placement: Placement) -> bool:
    """Whether one of `ray.nodes()` has all that a run needs."""
    has_cores = node["Resources"].get("CPU", 0) >= placement.threads
    has_gpus = node["Resources"].get("GPU", 0) >= placement.gpus
    return node["Alive"] and has_cores and has_gpus


def _serve(ticket: str, gpus: int) -> str:
    """What a Ray task runs."""
    if not gpus:  # Ray shows such a task every GPU of its node, even those that others reserved.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        return serve(ticket)
    except KeyboardInterrupt:  # Told to end, the run has saved its step. Ray would say cancelled.
        sys.exit(1)


def _connect(placement: Placement) -> Any:
    """The `ray` module, connected to the user's cluster or else to a private local one."""
    address = placement.address or os.environ.get("RAY_ADDRESS")
    cores = placement.local_workers * placement.threads
    options = {} if address else {"num_cpus": cores, "include_dashboard": False}
    with patch.dict(os.environ, {} if address else PRIVATE):
        ray = require("ray", "ray")
        try:
            ray.init(address or "local", log_to_driver=False, logging_level="error", **options)
        except (OSError, ValueError, RuntimeError, ImportError) as error:
            raise UserError(
                f"Ray could not be reached at {address or 'this machine'} ({error}). Check "
                "--address against `ray status`, or leave it out for an instance on this machine."
            ) from error
    return ray


def _result(ray: Any, task: Any) -> JobResult | None:
    """The result of a task that has ended, or None if its worker died."""
    try:
        return JobResult.from_answer(ray.get(task))
    except ray.exceptions.RayTaskError as error:  # `serve` itself could not be run.
        return JobResult("failed", f"{error.cause!r}. Install this iclscope on every node.")
    except ray.exceptions.RayError:
        return None
