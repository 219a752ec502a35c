"""Runs as Ray tasks, on a cluster whose nodes share the sweep's folder."""

import os
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

from iclscope.errors import UserError
from iclscope.files.extras import require
from iclscope.sweeps.jobs import Job, Report, Result, Say, serve
from iclscope.sweeps.placement import Placement

_SUBMITTED = 256  # At once, by default. Waiting costs time in proportion to their number.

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
) -> Generator[Report, None, None]:
    with redirect_stdout(sys.stderr):  # Ray prints of dead workers, whatever `log_to_driver` is.
        ray = _connect(placement)
        try:
            yield from _run(ray, jobs, placement, say)
        finally:
            ray.shutdown()


def _run(ray: Any, jobs: Sequence[Job], placement: Placement, say: Say) -> Iterator[Report]:
    wanted = {"CPU": placement.threads, "GPU": placement.gpus}
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not any(all(node.get(k, 0) >= n for k, n in wanted.items()) for node in nodes):
        say("No node has the --threads and --gpus of one run. Waiting for one to join.")
    # Retries are the driver's, which counts them in the same way for every backend.
    task = ray.remote(num_cpus=placement.threads, num_gpus=placement.gpus, max_retries=0)(_serve)
    waiting, running = iter(jobs), dict[Any, Job]()
    while True:
        for job in islice(waiting, (placement.workers or _SUBMITTED) - len(running)):
            running[task.remote(job.ticket(placement.threads), placement.gpus)] = job
        if not running:
            return
        (done,), _ = ray.wait(list(running))
        yield running.pop(done), _result(ray, done)


def _serve(ticket: str, gpus: int) -> str:
    if not gpus:  # Ray shows such a task every GPU of its node, even those that others reserved.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        return serve(ticket)
    except KeyboardInterrupt:  # Told to end, the run has saved its step. Ray would say cancelled.
        sys.exit(1)


def _connect(placement: Placement) -> Any:
    address = placement.address or os.environ.get("RAY_ADDRESS")
    own = {"num_cpus": placement.fitting * placement.threads, "include_dashboard": False}
    with patch.dict(os.environ, {} if address else PRIVATE):
        ray = require("ray", "ray")
        try:
            quiet = {"log_to_driver": False, "logging_level": "error"}
            ray.init(address or "local", **quiet, **{} if address else own)
        except (OSError, ValueError, RuntimeError, ImportError) as error:
            raise UserError(
                f"Ray could not be reached at {address or 'this machine'} ({error}). Check "
                "--address against `ray status`, or leave it out for an instance on this machine."
            ) from error
    return ray


def _result(ray: Any, task: Any) -> Result | None:
    try:
        return Result.parse(ray.get(task))
    except ray.exceptions.RayTaskError as error:  # `serve` itself could not be run.
        return Result("failed", f"{error.cause!r}. Install this iclscope on every node.")
    except ray.exceptions.RayError:
        return None
