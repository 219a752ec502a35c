import itertools
import json

import numpy as np
import pytest
from torch import nn

from iclscope.studies.monitors import design, fitting, measuring
from iclscope.studies.monitors.contenders import CONTENDERS, MONITOR, features_of
from iclscope.studies.monitors.fitting import GENERALISING, LEARNING, MEMORISING, UNTRAINED
from iclscope.studies.monitors.scoring import Case, score
from iclscope.studies.monitors.truth import Labelled, true_phase
from iclscope.training.config import build_task
from iclscope.training.recipes import load_config


def test_the_search_recovers_a_planted_rule_on_new_readings():
    def draw(seed):
        x = dict(zip("abcde", np.random.default_rng(seed).random((5, 600)), strict=True))
        tests = [x["a"] > 0.7, (x["b"] < 0.2) | (x["c"] > 0.8), x["d"] < 0.5]
        return x, np.select(tests, [UNTRAINED, MEMORISING, GENERALISING], LEARNING)

    (features, truth), (new, expected) = draw(0), draw(1)
    assert (fitting.fit(features, np.eye(4)[truth])(new) == expected).mean() > 0.98


def test_a_feature_sees_only_the_past():
    rows = [{"signal": pair} for pair in np.random.default_rng(0).random((8, 2)).tolist()]
    whole, early = features_of(rows, "signal"), features_of(rows[:3], "signal")
    assert all((whole[name][:3] == early[name]).all() for name in whole)


def test_the_scores_of_a_known_case():
    skills = [(0, 0), (0.9, 0.1), (0.9, 0.5), (0.9, 0.6), (0.9, 0.8)]
    phases = ["untrained", "memorising", "learning", "learning", "generalising"]
    assert list(itertools.starmap(true_phase, skills)) == phases
    case = Case("hmm", "", 4, [{"skill": s} for s in skills], {"reading": 1.0, "training": 4.0})
    named = np.array([UNTRAINED, GENERALISING, LEARNING, GENERALISING, GENERALISING])
    found = score(CONTENDERS[MONITOR], [named], [case])
    expected = {"final_right": 1, "readings_right": 0.6, "false_alarms": 1, "risky_readings": 2}
    assert found.items() >= (expected | {"lead": 0.25, "cost": 0.25}).items()


def test_the_exact_predictor_has_a_skill_of_one_and_a_constant_none(tiny_regression):
    task = build_task(load_config("regression", tiny_regression))
    labelled = Labelled(task, "regression", 0)
    ridge = task._estimators(task.config.noise_variance)["generalising"]
    model = nn.Linear(1, 1)
    for scale in (0, 1):
        model.forward = lambda x, scale=scale: scale * task._apply(ridge, x).mean[..., None]
        assert labelled.skill(model, labelled.held_out) == pytest.approx(scale, abs=0.01)


def test_the_study_runs_on_every_family_and_resumes(ask, monkeypatch, tmp_path):
    small = {
        family: (recipe, f"{common} model.width=12 model.heads=2 model.layers=1", {"one": (2, own)})
        for family, (recipe, common, variants) in design.FAMILIES.items()
        for _, own in list(variants.values())[1:2]
    }
    monkeypatch.setattr(design, "FAMILIES", small)
    monkeypatch.setattr(design, "INTERVALS", 1)
    monkeypatch.setattr(design, "TUNING_SEEDS", (0,))
    monkeypatch.setattr(fitting, "_RESTARTS", 1)
    monkeypatch.setitem(measuring.LANGEVIN, "steps", 2)
    monkeypatch.setattr("iclscope.studies.reproduce.save_figure", lambda *_: "")
    arguments = ("reproduce", "monitors", "--seeds", "4", "train.precision=float32")
    result = ask(*arguments)
    assert [row["signal"] for row in result["rows"]] == list(CONTENDERS)
    assert (result["rows"][0]["runs"], result["rows"][0]["final_right"]) == (3, 3)
    assert result["claims"][0]["verdict"] == "inconclusive"  # Too few runs.
    stored = json.loads(next(tmp_path.rglob("signals.json")).read_text())
    assert [row["step"] for row in stored["rows"]] == [0, 2]
    monkeypatch.delattr(measuring, "members")
    assert ask(*arguments) == result


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--seeds", "3,4"), "sets the thresholds"),
        (("--scale", "paper"), "one size"),
        (("--dry-run",), "Leave out --dry-run"),
    ],
)
def test_it_refuses_what_it_cannot_honour(refusal, flags, words):
    assert words in refusal("reproduce", "monitors", *flags)
