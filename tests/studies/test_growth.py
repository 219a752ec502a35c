"""How the threshold grows, on planted thresholds whose law is known."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from iclscope.studies import diagrams
from iclscope.studies.regression import growth
from iclscope.studies.regression.power_law import PowerLaw

WEIGHTS = (2**14, 2**16, 2**18)
PROMPTS = (2**13, 2**14, 2**15, 2**16)


def true_law(weights, prompts, powers=(0.5, 0.25)):
    return -6 + powers[0] * np.log2(weights) + powers[1] * np.log2(prompts)


def planted(powers=(0.5, 0.25), top=0.0, noise=0.05, seed=0):
    table = true_law(np.array(WEIGHTS)[:, None], np.array(PROMPTS), powers)
    table[-1] += top
    errors = np.random.default_rng(seed).normal(0, noise, (4, *table.shape))
    return PowerLaw(WEIGHTS, PROMPTS, table + errors)


def verdicts(law):
    return [claim["verdict"] for claim in growth.growth_claims(law)]


@pytest.mark.parametrize(
    ("world", "expected"),
    [
        ({}, ["holds", "holds", "holds"]),
        ({"powers": (-0.5, 0.25)}, ["does not hold", "holds", "holds"]),
        ({"powers": (0.5, -0.25)}, ["holds", "does not hold", "holds"]),
        ({"top": 1}, ["holds", "holds", "does not hold"]),
        ({"top": -0.9}, ["holds", "holds", "does not hold"]),
        ({"top": math.log2(1.5)}, ["holds", "holds", "inconclusive"]),
        ({"top": math.inf}, ["inconclusive"] * 3),
        ({"powers": (0.15, 0.05), "top": -0.35, "noise": 0.01}, [*["holds"] * 2, "does not hold"]),
    ],
)
def test_only_a_law_that_predicts_a_new_rung_is_extrapolated(world, expected):
    law = planted(**world)
    assert verdicts(law) == expected
    models = [row[0] for row in growth.table_of(law).rows]
    assert ("The law's 8 × 128" in models) == (expected[-1] == "holds")
    assert "The paper's 8 × 128" in models


def test_an_exact_law_is_recovered():
    law = planted(noise=0)
    assert [own.estimate().value for own in law.exponents()] == pytest.approx([0.5, 0.25])
    assert law.forecast(2**20, 2**26) == pytest.approx([true_law(2**20, 2**26)] * 3)


def test_a_forecast_covers_the_truth_and_widens_with_its_reach():
    laws = [planted(seed=seed) for seed in range(100)]
    near, far = (np.array([law.forecast(2**20, n) for law in laws]) for n in (2**17, 2**26))
    truth = true_law(2**20, 2**26)
    assert np.mean((far[:, 1] < truth) & (truth < far[:, 2])) >= 0.95
    assert (far[:, 2] - far[:, 1] > near[:, 2] - near[:, 1]).all()


def test_a_threshold_that_does_not_grow_is_seldom_extrapolated():
    laws = [planted(powers=(0, 0), seed=seed) for seed in range(200)]
    assert np.mean([law.miss().verdict(law.miss().estimate()) == "holds" for law in laws]) > 0.9
    assert np.mean([law.predicts() for law in laws]) < 0.05


def test_too_few_evaluations_are_refused_before_any_training(refusal):
    assert "3 evaluations" in refusal("reproduce", "regression-growth", "train.steps=500")
    assert not Path("studies").exists()


@pytest.mark.usefixtures("unshaped", "unsaved", "as_if_trained")
def test_the_study_reads_planted_thresholds_from_the_diagram(ask, monkeypatch):
    def train_rows(spec, variants):
        """One run is trained. The others are copies, whose M* is 16 at D = 4 and more at D = 8."""
        name = next(iter(variants))
        (real,) = diagrams.train_rows(spec, {name: variants[name]})[name]

        def copy(dim, label, tasks, seed):
            rung = list(growth.SIZES).index(label)
            log2_threshold = 4 + (dim == 8) * (rung - 1 + seed / 100)
            weight = 0.5 + 0.1 * (log2_threshold - math.log2(tasks))
            cells = [cell | {"mixture": {"memorising": weight}} for cell in real.placed["cells"]]
            results = replace(real.results, setup=real.results.setup | {"weights": 4**rung})
            return diagrams.DiagramRow(results, real.placed | {"cells": cells})

        return {name: [copy(*name, seed) for seed in (-1, 0, 1)] for name in variants}

    monkeypatch.setattr(growth, "train_rows", train_rows)
    command = (
        "reproduce regression-growth readings.every=1 train.compile=none --seeds 0 --workers 0"
    )
    record = ask(*command.split(), "train.steps=4")
    assert [row["effect"]["value"] for row in record["rows"][:3]] == pytest.approx([0.5, 1, 2])
    assert record["rows"][-1]["log2_thresholds"] == pytest.approx([4.99, 5, 5.01])
    assert [claim["verdict"] for claim in record["claims"][2:]] == ["holds"] * 3
