"""What a Monitor at its default cadence adds to the time of training.

    OMP_NUM_THREADS=1 python benchmarks/monitor.py [SECONDS]

Two copies of a model train in alternating bursts, one of them watched and writing a run folder.
Each side has a clock of its own, which counts its CPU time, and the monitor paces itself by that.
Making the monitor is counted too.
"""

import copy
import sys
import tempfile
import time
from unittest.mock import patch

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from iclscope import Monitor


class Side:
    def __init__(self, model, data, loss):
        self.model, self.data, self.loss = copy.deepcopy(model), data, loss
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.monitor, self.step, self.seconds, self._since = None, 0, 0.0, 0.0

    def clock(self):
        return self.seconds + time.process_time() - self._since

    def timed(self, work):
        self._since = time.process_time()
        with patch("time.monotonic", self.clock):
            work()
        self.seconds = self.clock()

    def watch(self, held_out, out):
        # The GPT-2's labels are its own tokens.
        seen = (
            (self.data, self.data[:, :10].argmax(1)) if self.data.is_floating_point() else self.data
        )
        self.monitor = Monitor(self.model, seen=seen, held_out=held_out, out=out, keep_best=True)

    def burst(self):
        for _ in range(10):
            if self.monitor:
                self.monitor.tick(self.step)
            torch.manual_seed(self.step)
            self.loss(self.model, self.data[torch.randint(len(self.data), (32,))]).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step += 1


def compare(name, model, data, loss, seconds):
    seen, held_out = data.chunk(2)
    plain, watched = Side(model, seen, loss), Side(model, seen, loss)
    with tempfile.TemporaryDirectory() as out:
        watched.timed(lambda: watched.watch(held_out, out))
        while plain.seconds < seconds:
            plain.timed(plain.burst)
            watched.timed(watched.burst)
    same = all(map(torch.equal, plain.model.parameters(), watched.model.parameters()))
    print(
        f"{name}: {plain.step:,} steps in {plain.seconds:.1f} s, and in {watched.seconds:.1f} s "
        f"with {len(watched.monitor.history)} readings "
        f"({watched.seconds / plain.seconds - 1:+.1%}). Same weights: {same}."
    )


def main(seconds=30.0):
    torch.manual_seed(0)
    layers = nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10)
    compare(
        "MLP",
        nn.Sequential(*layers),
        torch.randn(4096, 64),
        lambda model, x: nn.functional.cross_entropy(model(x), x[:, :10].argmax(1)),
        seconds,
    )
    size = {"vocab_size": 256, "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 4}
    compare(
        "GPT-2, 2 × 64",
        GPT2LMHeadModel(GPT2Config(**size, bos_token_id=None, eos_token_id=None)),
        torch.randint(256, (1024, 32)),
        lambda model, x: model(x, labels=x).loss,
        seconds,
    )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
