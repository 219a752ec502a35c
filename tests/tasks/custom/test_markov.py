"""The example, against independent maths and through every part of the toolkit."""

import json
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import gammaln
from torch.testing import assert_close

from iclscope.runs.folder import RunFolder
from iclscope.training.loop import train
from iclscope.training.recipes import load_config

EXAMPLE = Path(__file__).parents[3] / "examples/markov.py"
Markov = runpy.run_path(str(EXAMPLE))["Markov"]
WALK = [0, 1, 1, 2, 0, 1, 1]


def next_state(log_evidence):
    """Bayes' rule, from the probability of a whole walk."""
    rows = [[log_evidence([*WALK[: n + 1], j]) for j in range(3)] for n in range(len(WALK))]
    return torch.tensor(rows).float().softmax(-1)


def test_the_example_is_short():
    assert len(EXAMPLE.read_text(encoding="utf-8").splitlines()) < 60


def test_its_dirichlet_predictor_is_a_ratio_of_marginal_likelihoods():
    def log_evidence(walk):
        counts = np.full((3, 3), 0.7)
        np.add.at(counts, (walk[:-1], walk[1:]), 1)
        return gammaln(counts).sum() - gammaln(counts.sum(1)).sum()

    assert_close(Markov(alpha=0.7).generalising(torch.tensor([WALK]))[0], next_state(log_evidence))


def test_its_memorising_predictor_agrees_with_enumeration():
    task = Markov(tasks=4)

    def log_evidence(walk):
        return math.log(sum(chain[walk[:-1], walk[1:]].prod() for chain in task.seen))

    assert_close(task.memorising(torch.tensor([WALK]))[0], next_state(log_evidence))


@pytest.mark.slow
def test_a_model_learns_it_in_context_and_the_report_says_so(ask, tiny_markov):
    longer = "train.steps=160 readings.every=160 train.batch_size=32 readings.prompts=512"
    shape = "model.kind=lstm model.layers=1 task.states=2 task.tasks=256 task.length=16"
    result = ask("run", "grok", *tiny_markov, *longer.split(), *shape.split(), "--out", "run")
    run = RunFolder(Path("run")).read()
    empty, *_, full = run.probes["context"]["rows"]
    exact = full["references"]["generalising"]["loss"]
    assert exact - 0.03 < full["loss"] < exact + 0.1 < empty["loss"]
    assert f"{exact:.3f} for the generalising predictor" in result["finding"]
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert ("A task is a Markov chain" in page, "paper" in page) == (True, False)
    assert Path("run/figures/training.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
@pytest.mark.parametrize("posterior", ["laplace", "ivon"])
def test_it_resumes_bit_for_bit_and_is_probed(ask, tiny_markov, outcome, posterior):
    config, folder = load_config("grok", [*tiny_markov, f"posterior={posterior}"]), Path("run")
    train(config, RunFolder(folder))
    unbroken = outcome(RunFolder(folder))
    for path in [*folder.glob("checkpoints/*12.*"), *folder.glob("probes/*")]:
        path.unlink()
    torch.manual_seed(1)
    train(config, RunFolder(folder))
    assert outcome(RunFolder(folder)) == unbroken
    rows = ask("probe", folder, "context", "--task", f"{EXAMPLE}:Markov")["rows"]
    assert rows == json.loads(unbroken["context.json"])["rows"]
    assert all(row["epistemic"] > 0 for row in rows)
