"""Where the monitor is wrong: small MLPs on 256 points, labelled by noise or by a true rule.

    OMP_NUM_THREADS=1 python benchmarks/monitor_limits.py

A line has the first letter of the phase at every 50th step of each seed.
"""

import torch
from torch import nn

from iclscope import Ensemble, Monitor

SEEDS, POINTS, STEPS = (4, 5, 6, 7), 256, 600


class Network(nn.Module):
    """With one output, it also learns its own variance."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.head, self.spread = nn.Linear(64, outputs), nn.Linear(64, 1)

    def forward(self, x):
        output = self.head(features := self.body(x))
        return output if output.shape[1] > 1 else (output, self.spread(features.detach()).exp())

    def loss(self, x, y):
        if not y.is_floating_point():
            return nn.functional.cross_entropy(self(x), y)
        mean, variance = self(x)
        errors = (mean - y).square()
        return (errors + 0.1 * (variance.log() + errors.detach() / variance)).mean()


def train(x, y, new, outputs):
    model = Network(x.shape[1], outputs)
    monitor = Monitor(model, seen=(x, y), held_out=new, every=50)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for step in range(STEPS + 1):
        monitor.tick(step)
        optimizer.zero_grad()
        model.loss(x, y).backward()
        optimizer.step()
    return model, "".join(reading.phase[0] for reading in monitor.history)


def case(name, inputs, outputs, label):
    print(f"{name}, {inputs} inputs")
    for seed in SEEDS:
        torch.manual_seed(seed)
        x, new = torch.randn(2, POINTS, inputs)
        y = label(x)
        (model, phases), (twin, _) = (train(x, y, new, outputs) for _ in range(2))
        pair = Ensemble([model, twin])
        predict = pair.predict if outputs > 1 else pair.predict_variance
        line = "  {}  ensemble EU {:.2g} seen, {:.2g} held out".format(
            phases, *(predict(points).epistemic.mean() for points in (x, new))
        )
        if outputs > 1:
            line += f"; held-out accuracy {(model(new).argmax(1) == label(new)).float().mean():.2f}"
        print(line)


if __name__ == "__main__":
    for width in (16, 4, 2):
        case("Random classes", width, 4, lambda x: torch.randint(4, (len(x),)))
    case("Random numbers", 16, 1, lambda x: torch.randn(len(x), 1))
    case("A true rule", 16, 2, lambda x: (x[:, 0] > 0).long())
