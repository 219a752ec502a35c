"""`iclscope run grok` on a quiet machine and on a busy one. Keep the machine otherwise idle.

    python benchmarks/busy.py [quiet] [busy] [--release SRC] [--steps N]

`quiet` times the default beside a release, twice each in the order A B B A. The release is the
folder SRC, which holds its package, or else is taken from this clone's history.
`busy` times the default beside OMP_NUM_THREADS=1, with a spinning process for each core. Those
are scheduled as a group, like work in another terminal, which is the harder case for threads.

Every run of this source must end with the same weights. With both parts, which is the default,
it takes about eight minutes on two cores. It exits with 1 if a limit is passed.
"""

import argparse
import hashlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from released import ROOT, unpacked
from safetensors.numpy import load_file

RELEASE = "885d5ef"
BUSY_LIMIT = 1.3
QUIET_LIMIT = 1.03  # Two timings of one source differ by about this much.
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


def run_grok(source, steps, **variables):
    """Seconds on the clock, and a digest of the last weights."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(THREAD_VARIABLES)}
    environment = kept | {"PYTHONPATH": str(source), **variables}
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


def within(limit, machine, ours, rival, theirs):
    """Prints a row, and says whether our mean time is within `limit` of the rival's."""
    mean, other = (statistics.mean(seconds for seconds, _ in runs) for runs in (ours, theirs))
    print(f"| {machine} | {mean:.1f} s | {rival}: {other:.1f} s | {mean / other:.2f} |", flush=True)
    return mean <= limit * other


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help="quiet, busy or both")
    parser.add_argument("--release", type=Path, help="a folder that holds the release's package")
    parser.add_argument("--steps", type=int, help="shorten the runs")
    asked = parser.parse_args()
    parts, source, steps = set(asked.parts or ("quiet", "busy")), ROOT / "src", asked.steps
    if not parts <= {"quiet", "busy"}:
        parser.error("The parts are quiet and busy.")
    ours, passed = [], []
    print("| Machine | The default | Beside | Ratio |")
    if "quiet" in parts:
        with tempfile.TemporaryDirectory() as scratch:
            release = asked.release or unpacked(RELEASE, Path(scratch))
            order = source, release, release, source
            first, *theirs, last = (run_grok(side, steps) for side in order)
        ours += [first, last]
        passed.append(within(QUIET_LIMIT, "Quiet", [first, last], "the release", theirs))
    if "busy" in parts:
        with every_core_busy():
            default, single = run_grok(source, steps), run_grok(source, steps, OMP_NUM_THREADS="1")
        ours += [default, single]
        passed.append(within(BUSY_LIMIT, "Every core busy", [default], "one thread", [single]))
    digests = {digest for _, digest in ours}
    print(f"The weights of the {len(ours)} runs: {', '.join(sorted(digests))}")
    sys.exit(int(len(digests) > 1 or not all(passed)))


if __name__ == "__main__":
    main()
