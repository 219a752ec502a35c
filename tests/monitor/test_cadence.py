"""The steps that a Monitor reads, which no clock has a say in."""

import itertools
import json
import time

import pytest
import torch
from torch import nn

from iclscope import Monitor


@pytest.fixture
def steps_read(prompts, monkeypatch):
    """With the readings themselves left out, since only their steps matter."""

    def call(ticks, **options):
        monitor, steps = Monitor(nn.Linear(4, 3), **prompts, **options), []
        monkeypatch.setattr(monitor, "_read", steps.append)
        for step in ticks:
            monitor.tick(step)
        return steps

    return call


def test_a_short_run_is_read_throughout_and_a_long_one_seldom(steps_read):
    assert steps_read(range(100)) == [*range(0, 32, 4), 32, 40, 48, 56, 64, 80, 96]
    steps = steps_read(range(100_000))
    assert len(steps) == 55
    assert max(b / a for a, b in itertools.pairwise(steps[4:])) == 1.25


def test_the_cadence_starts_with_the_run_and_survives_skipped_steps(steps_read):
    assert steps_read(range(5000, 5020)) == [5000, 5004, 5008, 5012, 5016]
    assert steps_read(range(1, 40, 2), every=10) == [1, 11, 21, 31]


def watched(stop_at=None):
    torch.manual_seed(0)
    x, new = torch.randn(2, 64, 4)
    y, model = x[:, :3].argmax(1), nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    monitor, resumed = (Monitor(model, seen=(x, y), held_out=new, samples=2) for _ in range(2))
    for step in range(50):
        if step == stop_at:
            resumed.load_state_dict(json.loads(json.dumps(monitor.state_dict())))
            monitor = resumed
        monitor.tick(step)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return monitor.state_dict() | {"seconds": None}, model.weight.tolist()


@pytest.mark.slow
def test_the_readings_are_the_same_however_the_clock_runs_and_wherever_it_resumes(monkeypatch):
    expected = watched()
    assert len(expected[0]["rows"]) == 2 * 11
    assert watched(stop_at=35) == expected
    clock = itertools.accumulate(itertools.cycle([0, 0, 3600, 0.001, 7]))
    with monkeypatch.context() as patch:
        for name in ("monotonic", "perf_counter", "process_time", "time"):
            patch.setattr(time, name, lambda: next(clock))
        assert watched() == expected
