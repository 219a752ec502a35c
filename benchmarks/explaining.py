"""The time and peak memory of `iclscope explain` on each laptop recipe, at its default settings.

    python benchmarks/explaining.py [RECIPE…]

Each run is evaluated after every step, and stopped once it has kept as many sets of weights as its
recipe would. That costs `explain` what the whole run does, but for ablating a circuit.
A name such as `urn:4` keeps four times as many, which shows whether memory grows with them.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from race import measured

RECIPES = (
    "grok grok-short grok-delayed grok-solve grok-29 ginc regression regression-mean markov urn "
    "urn:4"
)
# In a process of its own, since a child's peak memory counts from its parent's.
TRAIN = """
import math, sys
from pathlib import Path
from iclscope.runs.folder import RunFolder
from iclscope.training.loop import train
from iclscope.training.recipes import load_config

for name in sys.argv[2:]:
    recipe, _, times = name.partition(":")
    whole = load_config(recipe, [])
    steps = int(times or 1) * math.ceil(whole.train.steps / whole.readings.every)
    quick = "readings.every=1 readings.prompts=8 readings.probes=false laplace.prompts=2".split()
    train(load_config(recipe, [f"train.steps={steps}", *quick]), RunFolder(Path(sys.argv[1], name)))
"""


def main(*names):
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-c", TRAIN, scratch, *names], check=True)
        print("| Recipe | Kept steps | Time | Peak memory |")
        for name in names:
            run = Path(scratch, name)
            kept = len(list(run.glob("weights/*.safetensors")))
            command = [sys.executable, "-m", "iclscope", "explain", str(run), "--out", f"{run}-out"]
            start = time.perf_counter()
            _, megabytes = measured(command)
            seconds = time.perf_counter() - start
            print(f"| {name} | {kept} | {seconds:.0f} s | {megabytes:.0f} MB |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:] or RECIPES.split())
