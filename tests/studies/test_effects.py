from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from iclscope.studies.base import Outcome, StudyFlags, StudySpec
from iclscope.studies.effects import (
    Effect,
    effects_claim,
    majority_claim,
    rank_correlations,
    unanimous_claim,
)
from iclscope.studies.looks import corrected_for
from iclscope.studies.reproduce import judge_until_settled
from iclscope.studies.seeds import chosen_seeds
from iclscope.sweeps.records import write_sweep


def verdict(*effects, **options):
    return effects_claim("", "", effects, **options)["verdict"]


@pytest.mark.parametrize(
    ("values", "bounds", "expected"),
    [
        ([1.0, 1.1, 1.2], {"above": 0}, "holds"),
        ([1.0, 1.1, 1.2], {"below": 0}, "does not hold"),
        ([1.0, 1.1, 1.2], {"above": 0, "below": 2}, "holds"),
        ([1.0, 1.1, 1.2], {"above": 0, "below": 1.15}, "inconclusive"),
        ([1.0, 1.1, 1.2], {"above": 0, "below": 0.5}, "does not hold"),
        ([1.0], {"above": 0}, "inconclusive"),
        ([1.0, 1.1, np.nan], {"above": 0}, "inconclusive"),
    ],
)
@pytest.mark.parametrize("medians", [False, True])
def test_a_verdict_follows_the_interval_and_the_bounds(values, bounds, expected, medians):
    assert verdict(Effect("", values, **bounds), medians=medians) == expected


def test_quantiles_are_the_spread_of_the_seeds_and_student_the_doubt_about_their_mean():
    agreed = Effect("", [0.1, 0.2, 0.3, 2.0], above=0)
    assert (verdict(agreed, medians=True), verdict(agreed)) == ("holds", "inconclusive")


def test_a_ratio_is_judged_and_shown_as_a_ratio():
    claim = effects_claim("", "", [Effect.ratio("It", np.log([1.9, 2, 2.1]), above=1, below=4)])
    assert claim["verdict"] == "holds"
    assert claim["evidence"].startswith("It: 2.00× (1.76× to 2.26×")
    assert "above 1× and below 4×" in claim["rule"]


@pytest.mark.parametrize(
    ("seen", "expected"),
    [([1, 1], "holds"), ([0, 0], "does not hold"), ([1, 0], "inconclusive"), ([1], "inconclusive")],
)
def test_an_event_must_come_on_every_seed(seen, expected):
    assert unanimous_claim("", "", "", seen, "")["verdict"] == expected


@pytest.mark.parametrize("looks", [1, 2])
@pytest.mark.parametrize("seeds", [1, 4, 8, 16])
def test_an_event_is_judged_by_the_exact_interval_of_its_share(seeds, looks):
    for count in range(seeds + 1):
        low, high = stats.binomtest(count, seeds).proportion_ci(1 - 0.05 / looks)
        expected = "holds" if low > 0.5 else "does not hold" if high < 0.5 else "inconclusive"
        with corrected_for(looks):
            assert majority_claim("", "", "", np.arange(seeds) < count, "")["verdict"] == expected


def test_an_inconclusive_claim_names_the_seeds_that_would_settle_it():
    # A mean of 0.5 and a deviation of 1: t/√n is 0.514 at n = 17, and 0.497 at 18.
    assert "18 seeds" in effects_claim("", "", [Effect("", [-0.5, 0.5, 1.5], above=0)])["evidence"]
    assert "even 1,000" in effects_claim("", "", [Effect("", [-1, 1], above=0)])["evidence"]
    assert "6 seeds" in majority_claim("", "", "", [True] * 4, "")["evidence"]


def settled(mean, trial, looks):
    """A study of one normal value a seed: its verdict, and the seeds of each look."""
    values, taken = np.random.default_rng(trial).normal(mean, 1, 40), []

    def study(spec):
        taken.append(chosen_seeds(spec))
        claim = effects_claim("", "", [Effect("", values[taken[-1]], above=0)])
        return Outcome([claim], None, "", [], [])

    outcome, _ = judge_until_settled(
        study, StudySpec("theorem-1", "laptop", Path(), Path(), StudyFlags(looks=looks))
    )
    return outcome.claims[0], taken


def test_seeds_double_until_there_is_a_verdict_or_the_looks_run_out():
    assert settled(50, 0, 3)[1] == [[4, 5, 6, 7]]
    claim, taken = settled(0, 0, 3)
    assert taken == [list(range(4, end)) for end in (8, 12, 20)]
    assert "98.3% interval" in claim["rule"]


@pytest.mark.slow
def test_repeated_looks_find_an_effect_that_is_not_there_in_at_most_5_percent(monkeypatch):
    monkeypatch.setattr("iclscope.studies.effects._what_would_settle", lambda *_: "")
    wrong = [settled(0, trial, 4)[0]["verdict"] != "inconclusive" for trial in range(600)]
    assert 0.02 < np.mean(wrong) < 0.065  # With a 95% interval at each look, it would be 0.16.


def test_too_many_looks_are_refused(refusal):
    assert "from 1 to 6" in refusal("reproduce", "grok-noise", "--looks", 7)


def test_a_constant_row_has_no_rank_correlation():
    found = rank_correlations(np.array([[1, 2, 9], [1, 1, 1]]), np.array([[3, 2, 1], [1, 2, 3]]))
    assert found == pytest.approx([-1, np.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("gains", "gain", "flat"),
    [
        ([0.10, 0.11, 0.12], "holds", "does not hold"),
        ([0.010, 0.011, 0.012], "holds", "holds"),
        ([-0.10, -0.11, -0.12], "does not hold", "holds"),
        ([-0.10, 0.0, 0.12], "inconclusive", "inconclusive"),
        ([0.5], "inconclusive", "inconclusive"),
    ],
)
def test_a_gain_and_the_lack_of_one_each_need_their_interval(gains, gain, flat):
    assert verdict(Effect.gain("", gains, above=0)) == gain
    assert verdict(Effect.gain("", gains, below=0.02)) == flat


def test_a_gain_is_shown_in_points():
    claim = effects_claim("", "", [Effect.gain("It", [0.10, 0.11, 0.12], below=0.02)])
    assert claim["evidence"] == "It: +11.0 points (+8.5 to +13.5, 3 seeds)."
    assert "lies below 2 points." in claim["rule"]


@pytest.mark.parametrize(("last", "verdict"), [(0.5, "inconclusive"), (0.52, "holds")])
def test_equal_accuracies_are_no_proof_that_there_is_no_noise(last, verdict):
    claim = effects_claim("gain", "It gains.", [Effect.gain("The gain", [0.5, 0.5, last], above=0)])
    assert claim["verdict"] == verdict
    assert ("so no interval" in claim["evidence"]) == (verdict == "inconclusive")


@pytest.mark.parametrize(
    ("phases", "verdict"),
    [
        (["untrained"] * 4, "inconclusive"),
        (["untrained", "learning", "untrained", "untrained"], "inconclusive"),
        (["untrained", "untrained", "memorising", "learning"], "does not hold"),
    ],
)
def test_a_study_whose_models_learned_nothing_gives_no_verdict(tmp_path, phases, verdict):
    def study(spec):
        unmeasured = dict.fromkeys(("accuracy", "loss", "aleatoric", "epistemic"))
        common = {"dir": "run", "status": "finished", "error": None, "steps": 1, "link": None}
        grid = [{"model.layers": layers, "seed": seed} for layers in (1, 2) for seed in (0, 1)]
        runs = [
            common | {"settings": settings, "phase": phase, "held_out": unmeasured}
            for settings, phase in zip(grid, phases, strict=True)
        ]
        write_sweep(spec.folder, {"runs": runs})
        effect = Effect("The gain", [-1.0, -1.01], above=0)
        return Outcome([effects_claim("gain", "It gains.", [effect])], None, "", [])

    spec = StudySpec("ginc-depth", "laptop", tmp_path, tmp_path, StudyFlags(looks=2))
    outcome, looks = judge_until_settled(study, spec)
    assert (outcome.claims[0]["verdict"], looks) == (verdict, 1)
