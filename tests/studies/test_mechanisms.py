"""The study of mechanisms: its rules on planted measurements, and one tiny pass from end to end."""

import math
from dataclasses import replace

import pytest

from iclscope.studies.mechanisms import design, measuring, study
from iclscope.studies.mechanisms.measuring import Timing


def timings(eu_lag, loss_lag, is_relied_on=True):
    return [
        Timing(
            is_relied_on=is_relied_on,
            steps=[0, 800],
            attention=[0.1, 0.4],
            formed=formed,
            rise=(formed - 60, formed + 60),
            eu_peak=formed + eu_lag + formed % 7,
            loss_halfway=formed + loss_lag,
        )
        for formed in range(150, 330, 30)
    ]


@pytest.mark.parametrize(
    ("planted", "verdicts"),
    [
        (timings(10, 90), ["holds", "holds", "holds"]),
        (timings(-30, 10), ["holds", "holds", "does not hold"]),
        (timings(100, 40, is_relied_on=False), ["does not hold"] * 3),
        (timings(10, 13)[:3], ["inconclusive"] * 3),
        (timings(math.nan, 40), ["holds", "does not hold", "inconclusive"]),
    ],
)
def test_the_claims_about_timing(planted, verdicts):
    assert [claim["verdict"] for claim in study._timing_claims(planted)] == verdicts


@pytest.mark.parametrize(
    ("r2", "headroom", "control", "verdicts"),
    [
        (0.1, 0, 0.0, ["holds", "does not hold", "does not hold"]),
        (0.1, 0.4, 0.0, ["inconclusive"] * 3),
        (0.5, 0, 0.0, ["inconclusive", "inconclusive", "holds"]),
        (0.7, 0, 0.1, ["does not hold", "holds", "holds"]),
        (0.7, 0, 0.69, ["does not hold"] * 3),
    ],
)
def test_a_target_is_decodable_only_beyond_both_controls(r2, headroom, control, verdicts):
    rest = {"headroom": headroom, "untrained_best": 0, "from_output": control}
    rows = [{"r2": r2 + error, **rest} for error in (-0.02, 0, 0.02)]
    claims = study._decoding_claims(dict.fromkeys(study._PROBES, rows), {"few": [], "many": []})
    assert [claim["verdict"] for claim in claims[:3]] == verdicts


@pytest.mark.usefixtures("unshaped", "unprinted")
def test_the_study_runs_from_end_to_end(ask, monkeypatch, tiny, tiny_ginc, tiny_regression):
    keys = (tiny, tiny, tiny_ginc, tiny_regression)
    groups = [
        replace(group, settings=" ".join([*own, "train.steps=1", "train.compile=none"]))
        for group, own in zip(design.GROUPS, keys, strict=True)
    ]
    monkeypatch.setattr(design, "GROUPS", groups)
    monkeypatch.setattr(measuring, "DECODED_PROMPTS", 96)
    monkeypatch.setattr(measuring, "SEARCH_PROMPTS", 24)
    result = ask("reproduce", "mechanisms", "--seeds", 0, "--workers", 0)
    assert [claim["verdict"] for claim in result["claims"]] == ["inconclusive"] * 8
    assert len(result["rows"]) == 1 + 6
