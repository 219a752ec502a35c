"""`iclscope run grok` on a busy machine. Keep the machine otherwise idle.

    python benchmarks/busy.py [--steps N]

It times the default beside OMP_NUM_THREADS=1, with a spinning process for each core. Those are
scheduled as a group, like work in another terminal, which is the harder case for threads. It exits
with 1 if the default is much the slower, or if the two runs end with different weights.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from safetensors.numpy import load_file

BUSY_LIMIT = 1.3
LONGEST = 600  # Seconds, for a run and for the load.
THREAD_VARIABLES = ("OMP_", "GOMP_", "KMP_", "MKL_")

# Each process stops in time, or once the one that started it has gone.
SPIN = f"""
import os, time
for _ in range(len(os.sched_getaffinity(0)) - 1):
    if os.fork() == 0:
        break
end, parent = time.monotonic() + {LONGEST}, os.getppid()
while time.monotonic() < end and os.getppid() == parent:
    sum(range(100_000))
"""


def run_grok(steps, **variables):
    """Seconds on the clock, and a digest of the last weights."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(THREAD_VARIABLES)}
    environment = kept | variables
    keys = [f"train.steps={steps}"] if steps else []
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "iclscope", "run", "grok", *keys, "--out", out]
        start = time.perf_counter()
        subprocess.run(command, env=environment, check=True, capture_output=True, timeout=LONGEST)
        seconds = time.perf_counter() - start
        tensors = load_file(max(Path(out, "checkpoints").glob("*.safetensors")))
    digest = hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors)))
    return seconds, digest.hexdigest()[:12]


@contextmanager
def every_core_busy():
    with subprocess.Popen([sys.executable, "-c", SPIN], start_new_session=True) as load:
        try:
            yield
        finally:
            load.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, help="shorten the runs")
    steps = parser.parse_args().steps
    with every_core_busy():
        default, weights = run_grok(steps)
        single, single_weights = run_grok(steps, OMP_NUM_THREADS="1")
    print(f"The default: {default:.1f} s. One thread: {single:.1f} s. {default / single:.2f}")
    print(f"Their weights: {weights} and {single_weights}")
    sys.exit(int(weights != single_weights or default > BUSY_LIMIT * single))


if __name__ == "__main__":
    main()
