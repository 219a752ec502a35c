import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from iclscope.runs.folder import RunFolder
from iclscope.sweeps.grid import expand
from iclscope.sweeps.placement import Placement
from iclscope.sweeps.sweep import run_sweep


@pytest.fixture(scope="session")
def grid(tiny_markov):
    """Four runs, each long enough to be caught half-way. Every worker must find the task's file."""
    fixed = [key for key in tiny_markov if not key.startswith(("train.steps", "readings.every"))]
    return [*fixed, "train.steps=120", "readings.every=40", "posterior=laplace,ivon", "seed=0..1"]


@pytest.fixture(scope="session")
def results(outcome):
    """All that a finished sweep measured, which must not depend on where or how it ran."""

    def read(out):
        runs = {path.name: outcome(RunFolder(path)) for path in (out / "runs").iterdir()}
        return runs, (out / "results.parquet").read_bytes()

    return read


@pytest.fixture(scope="session")
def unbroken(grid, results, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run_sweep(expand("grok", grid, out / "runs", False), Placement(workers=0), out, print)
    return results(out)


@pytest.fixture
def driver(grid, tmp_path):
    """Start the sweep of `grid` into `tmp_path/out`, as a process."""
    started = []

    def start(*flags, **options):
        command = ["sweep", "grok", *grid, "--no-reports", "--out", tmp_path / "out", *flags]
        process = psutil.Popen(
            [sys.executable, "-m", "iclscope", *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `&` ignores it.
            **options,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
        process.wait()
        process.stdout.close()
        process.stderr.close()


@pytest.fixture
def worker_in(tmp_path):
    """The process below `parent` that is training one of this sweep's runs, once there is one."""

    def find(parent):
        deadline = time.monotonic() + 180
        while time.monotonic() < deadline:
            runs = (tmp_path / "out/runs").glob("*")
            begun = {r / ".lock" for r in runs if len(list(r.glob("checkpoints/*.json"))) == 1}
            for process in parent.children(recursive=True) if begun else ():
                with suppress(psutil.Error):
                    if begun & {Path(file.path) for file in process.open_files()}:
                        return process
            time.sleep(0.05)
        pytest.fail("No worker began a run.")

    return find
