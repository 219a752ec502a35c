"""Classic grokking in a plain loop: one addition table, no context, and no held-out label.

python examples/grokking.py [SEED]
iclscope show runs/grokking
"""

import sys

import torch
from torch import nn

from iclscope import Monitor

P = 31


def main(seed: int = 0) -> list[tuple[str, float, float]]:
    torch.manual_seed(seed)
    pairs = torch.cartesian_prod(torch.arange(P), torch.arange(P))[torch.randperm(P * P)]
    seen, held_out = pairs.split(int(0.6 * P * P))
    answers = seen.sum(1) % P
    model = nn.Sequential(
        nn.Embedding(P, 64), nn.Flatten(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, P)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, betas=(0.9, 0.98), weight_decay=1.0)

    def accuracy(x: torch.Tensor) -> float:
        """To check the monitor by. It never sees the held-out labels."""
        return (model(x).argmax(-1) == x.sum(1) % P).float().mean().item()

    monitor = Monitor(model, seen=(seen, answers), held_out=held_out, out="runs/grokking", every=50)
    record = []
    for step in range(1401):
        if reading := monitor.tick(step):
            record.append((reading.phase, accuracy(seen), accuracy(held_out)))
            print(f"{step:5}", "{:13} accuracy {:.2f} seen, {:.2f} held out".format(*record[-1]))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(seen), answers).backward()
        optimizer.step()
    return record


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
