"""What a Monitor at its default cadence adds to the CPU time of training, as a run gets longer.

    OMP_NUM_THREADS=1 python benchmarks/monitor.py

The monitor writes a run folder and keeps weights. Making it is counted too.
"""

import tempfile
import time

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from iclscope import Monitor

BATCH = 32


def measure(name, model, seen, held_out, loss_on, rows, lengths):
    optimizer = torch.optim.AdamW(model.parameters())
    with tempfile.TemporaryDirectory() as out:
        began = time.process_time()
        monitor = Monitor(model, seen=seen, held_out=held_out, out=out, keep_best=True)
        watching, training = time.process_time() - began, 0.0
        for step in range(1, max(lengths) + 1):
            began = time.process_time()
            monitor.tick(step - 1)
            ticked = time.process_time()
            loss_on(torch.randint(rows, (BATCH,))).backward()
            optimizer.step()
            optimizer.zero_grad()
            watching += ticked - began
            training += time.process_time() - ticked
            if step in lengths:
                print(
                    f"{name}: {step:,} steps take {training:.1f} s, and {len(monitor.history)} "
                    f"readings add {watching:.1f} s ({watching / training:.0%})."
                )


def mlp():
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10))
    x, held_out = torch.randn(2, 2048, 64)
    y = x[:, :10].argmax(1)

    def loss_on(rows):
        return nn.functional.cross_entropy(model(x[rows]), y[rows])

    measure("MLP", model, (x, y), held_out, loss_on, len(x), (300, 3000, 30_000))


def gpt2():
    size = {"vocab_size": 256, "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**size, bos_token_id=None, eos_token_id=None))
    tokens, held_out = torch.randint(256, (2, 512, 32))

    def loss_on(rows):
        return model(tokens[rows], labels=tokens[rows]).loss

    measure("GPT-2, 2 × 64", model, tokens, held_out, loss_on, len(tokens), (100, 1000))


if __name__ == "__main__":
    torch.manual_seed(0)
    mlp()
    gpt2()
