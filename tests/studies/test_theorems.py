import json
from dataclasses import replace

import numpy as np
import pytest

from iclscope.seeds import stream
from iclscope.studies.theorems import consistency, length
from iclscope.studies.theorems.chains import close_concepts, distinct_concepts


def claims(cli, *arguments):
    return json.loads(cli("reproduce", *arguments, "--json").out)["claims"]


@pytest.mark.slow
@pytest.mark.usefixtures("unprinted")
def test_theorem_1_holds_until_the_true_concept_loses_its_prior_mass(cli, monkeypatch):
    monkeypatch.setattr(consistency, "_EXAMPLES", (0, 1, 48))
    met = claims(cli, "theorem-1", "--seeds", "0,1")
    assert [claim["verdict"] for claim in met] == ["holds", "holds"]
    assert "broken: none" in met[0]["evidence"]
    mixture = distinct_concepts()
    excluded = replace(mixture, prior=mixture.prior.new_tensor([0, 1, 1, 1]) / 3)
    monkeypatch.setattr(consistency, "distinct_concepts", lambda: excluded)
    unmet = claims(cli, "theorem-1", "--seeds", "0,1")
    assert unmet[1]["verdict"] == "does not hold"
    assert "broken: prior mass" in unmet[0]["evidence"]


def test_the_excess_risk_comes_from_the_other_concepts_alone():
    mixture, true = close_concepts(stream(0))
    assert length.excess_risk(mixture, true, 64, 3, stream(0)).min() > 0.001
    assert not length.excess_risk(mixture.only(true), 0, 64, 3, stream(0)).any()


def test_the_slope_is_the_exponent_of_a_power_law():
    risks = np.array([[1.0], [2.0], [5.0]]) * np.subtract(length._LENGTHS, 1.0) ** -1.5
    assert length.slope(risks) == pytest.approx((-1.5,) * 3)


@pytest.mark.slow
@pytest.mark.usefixtures("unprinted")
def test_one_mixture_decides_nothing_about_theorems_2_and_3(cli, monkeypatch):
    monkeypatch.setattr(length, "_LENGTHS", (3, 5))
    monkeypatch.setattr(length, "_EXAMPLES", {"laptop": 32})
    assert [c["verdict"] for c in claims(cli, "theorems-2-3", "--seeds", "0")] == [
        "inconclusive"
    ] * 2
