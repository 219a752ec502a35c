"""Training time to 0.90 on `ood_val` at p = 11: `grok` beside the paper's layout and optimiser.

    OMP_NUM_THREADS=1 python benchmarks/time_to_accuracy.py [SEED] [KEY=VALUE…]

The rival has one token a number, rotary positions, tied embeddings and AdamW, and runs on our own
training step. Both have the same tasks, inputs and 1,024 prompts of the paper's 32 examples.
They train in turns, each on its own CPU clock, which stops for scoring. The rival's cap is the end
of its schedule. Keys change the rival, for tuning.
"""

import sys
import time

import torch
from race import spoken

from iclscope.hardware import keep_freed_memory
from iclscope.seeds import stream
from iclscope.training.recipes import load_config
from iclscope.training.trainer import Trainer

TARGET, TURN = 0.9, 100
RIVAL = [
    *("task.layout=tokens", "model.positions=rotary", "model.tied=true", "train.optimizer=adamw"),
    *("model.layers=3", "train.batch_size=16", "train.steps=24000", "train.warmup=300"),
    *("adamw.lr=0.003", "adamw.weight_decay=0.1"),
]


class Side:
    def __init__(self, keys):
        config = load_config("grok-short", ["device=cpu", *keys])
        self.trainer = Trainer.restore(config, None)
        generator = stream(config.seed, "readings", "ood_val")
        self.prompts = self.trainer.task.condition("ood_val", 1024, generator).prompts
        self.steps, self.seconds, self.best = 0, 0.0, 0.0

    @property
    def done(self):
        return self.best >= TARGET or self.steps >= self.trainer.config.train.steps

    def take_turn(self):
        start = time.process_time()
        for _ in range(TURN):
            self.steps += 1
            self.trainer.step(self.steps)
        self.seconds += time.process_time() - start
        # Scoring a weak model in full would take a third as long as training it.
        count = 1024 if self.best > 0.7 else 128
        with torch.no_grad():
            logits = self.trainer.model(self.prompts.tokens[:count], query_only=True)
        accuracy = (logits[:, 0].argmax(-1) == self.prompts.targets[:count, -1]).float().mean()
        self.best = max(self.best, accuracy.item() if count == 1024 else min(accuracy.item(), 0.8))


def main(seed="4", *keys):
    keep_freed_memory()
    sides = {"`grok`": Side([f"seed={seed}"]), "The rival": Side([f"seed={seed}", *RIVAL, *keys])}
    while going := [side for side in sides.values() if not side.done]:
        min(going, key=lambda side: side.seconds).take_turn()
    for name, side in sides.items():
        print(f"{name}: {side.best:.2f} at best, {side.steps:,} steps, {spoken(side.seconds)}")
    ours, rival = sides.values()
    if ours.best < TARGET:
        sys.exit("`grok` did not reach the target.")
    bound = "" if rival.best >= TARGET else "over "
    print(f"Speed-up: {bound}{rival.seconds / ours.seconds:.1f}×")


if __name__ == "__main__":
    main(*sys.argv[1:])
