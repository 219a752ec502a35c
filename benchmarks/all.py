"""Run every benchmark, or the named ones, one after another. Keep the machine otherwise idle.

    python benchmarks/all.py [NAME…]

Each needs only `bootstrap.py dev`, but for those of `NEEDS`, which are skipped without their peer.
Those of `NEED_DATA` take a folder of public data, so run them as their own first lines say.
"""

import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
HELPERS = {"all", "race", "bayes_blind", "public_texts"}
NEED_DATA = {"shipped", "drift", "million_rows"}
NAMES = sorted({path.stem for path in HERE.glob("*.py")} - HELPERS - NEED_DATA)
NEEDS = {"scoring": "lm-eval", "jax_step": "optax"}
ALL_THREADS = (
    "released",
    "explaining",
    "training_step",
    "ivon_step",
    "laplace_fit",
    "scoring",
    "start_up",
)
ARGUMENTS = {"scoring": [str(HERE.parent / "examples" / "reviews.csv"), "--items", "32"]}


def passes(name):
    print(f"\n## {name}", flush=True)
    if name in NEEDS and not importlib.util.find_spec(NEEDS[name].replace("-", "_")):
        print(f"Skipped: pip install {NEEDS[name]}")
        return True
    threads = {} if name in ALL_THREADS else {"OMP_NUM_THREADS": "1"}
    command, start = [sys.executable, HERE / f"{name}.py", *ARGUMENTS.get(name, [])], time.time()
    status = subprocess.run(command, env=os.environ | threads, check=False).returncode
    print(f"({time.time() - start:.0f} s)", flush=True)
    return status == 0


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"{unknown.pop()} is not a benchmark. Choose from {', '.join(NAMES)}.")
    if failed := [name for name in sys.argv[1:] or NAMES if not passes(name)]:
        sys.exit(f"Failed: {', '.join(failed)}.")
