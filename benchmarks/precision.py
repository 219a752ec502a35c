"""What `train.precision=auto` picks for each recipe and study, beside a step in each precision.

OMP_NUM_THREADS=1 python benchmarks/precision.py
"""

from functools import partial

from race import SHAPES, race, spoken

from iclscope.hardware import keep_freed_memory
from iclscope.training.recipes import load_config
from iclscope.training.trainer import Trainer

PRECISIONS = ("float32", "bfloat16")

if __name__ == "__main__":
    keep_freed_memory()
    print("| Shape | float32 | bfloat16 | `auto` | Over the better |")
    for name, shape in SHAPES.items():
        recipe, *keys = shape.split()
        *sides, auto = (
            Trainer.restore(load_config(recipe, [*keys, f"train.precision={precision}"]))
            for precision in (*PRECISIONS, "auto")
        )
        steps = (partial(side.step, side.config.train.steps) for side in sides)
        times = race(
            dict(zip(PRECISIONS, steps, strict=True)), *(3, 1) if "paper" in name else (15, 5)
        )
        medians, chosen = [*map(times.median, PRECISIONS)], auto.hardware.precision
        cells = (
            name,
            *map(spoken, medians),
            chosen,
            f"{times.median(chosen) / min(medians) - 1:.0%}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)
