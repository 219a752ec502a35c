"""The CPU time and peak memory of whole commands, at ten times each of four sizes.

    OMP_NUM_THREADS=1 python benchmarks/scaling.py

Each is `iclscope run`, with its readings, probes and report. The steps go to ten times a recipe's
own on a narrower model, and the other sizes go to ten times the recipe's on a short run. It fails
if time or memory grows faster than the job: tenfold, or a hundredfold for attention's time.
"""

import sys
import tempfile

from race import measured

SHORT = ["train.steps=100", "readings.every=100", "readings.prompts=256"]
NARROW = ["model.width=16", "model.heads=2", "train.batch_size=4", "readings.prompts=32"]
# What grows, the command, its key, the usual value, and how much longer the job may take.
CASES = [
    ("Steps", ["grok", *NARROW, "train.optimizer=adamw"], "train.steps", 1600, 10),
    ("Laplace samples", ["grok", *SHORT], "laplace.samples", 64, 10),
    ("IVON samples", ["grok", "posterior=ivon", *SHORT, *NARROW], "ivon.samples", 8, 10),
    ("Prompt length", ["grok", *SHORT, "task.p=29"], "task.examples", 64, 100),
    ("Modular tasks", ["grok", *SHORT, "task.p=37"], "task.tasks", 96, 10),
    ("Regression tasks", ["regression", *SHORT], "task.tasks", 4096, 10),
]


def cost(words):
    with tempfile.TemporaryDirectory() as out:
        return measured([sys.executable, "-m", "iclscope", "run", *words, "--json", "--out", out])


def main():
    failed = []
    print("| Grows | From | CPU seconds | Peak MB |\n|---|---|---|---|")
    for name, words, key, usual, allowed in CASES:
        (t0, m0), (t1, m1) = (cost([*words, f"{key}={usual * factor}"]) for factor in (1, 10))
        print(f"| {name} | {usual:,} | {t0:.0f} → {t1:.0f} | {m0:.0f} → {m1:.0f} |", flush=True)
        if t1 > allowed * t0 or m1 > 10 * m0:
            failed.append(name)
    if failed:
        sys.exit(f"These grow faster than the job: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
