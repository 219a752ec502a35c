import pytest

from iclscope.studies.bayes import language_models, through_training
from tests.llm.conftest import build, bytewise, gpt, saved  # noqa: F401

pytestmark = pytest.mark.usefixtures("unshaped", "unprinted", "short_probes")


def test_untrained_models_are_not_found_to_be_bayesian(ask, monkeypatch):
    monkeypatch.setattr(through_training, "_SIZES", {"prompts": 8, "rollouts": 0})
    monkeypatch.setattr(through_training, "POOLS", {"few tasks": ("task.tasks=4",)})
    monkeypatch.setattr(through_training, "FAMILIES", {"urn": ("task.length=8",)})
    keys = ("train.steps=1", "train.precision=float32", "readings.prompts=8", "laplace.prompts=4")
    record = ask("reproduce", "bayes-through-training", *keys, "--seeds", "0,1", "--workers", 0)
    assert [claim["verdict"] for claim in record["claims"][:2]] == ["does not hold"] * 2
    assert {(row["family"], row["step"]) for row in record["rows"]} == {
        (family, step) for family in ("urn", "modular") for step in (0, 1)
    }


def test_a_random_language_model_is_not_found_to_be_bayesian(ask, saved, monkeypatch):  # noqa: F811
    monkeypatch.setattr(language_models, "_LENGTH", 10)
    record = ask("reproduce", "bayes-language-models", "--model", saved, "--limit", 8)
    assert [claim["verdict"] for claim in record["claims"]] == ["does not hold"] * 2
