import runpy
from pathlib import Path

import pytest


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Path(__file__).parents[1] / "examples"
    return lambda name: runpy.run_path(str(folder / f"{name}.py"))["main"]()


def test_grokking_is_memorising_on_the_plateau_and_generalising_after(example):
    record = example("grokking")
    plateau = [phase for phase, seen, held_out in record if seen > 0.99 and held_out < 0.2]
    assert len(plateau) >= 3
    assert set(plateau) == {"memorising"}
    assert (record[0][0], record[-1][0]) == ("untrained", "generalising")
    assert all(held_out > 0.9 for phase, _, held_out in record if phase == "generalising")


def test_lightning_stops_early_once_it_generalises(example):
    last = example("with_lightning").history[-1]
    assert (last.phase, last.step < 1000) == ("generalising", True)


def test_gpt2_reads_the_same_live_and_from_its_checkpoints(example):
    live, replayed = example("with_trainer")
    assert live[1:] == replayed
    assert (live[0].phase, live[-1].phase) == ("untrained", "generalising")
