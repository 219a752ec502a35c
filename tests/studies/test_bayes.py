import pytest

from iclscope.studies.bayes import language_models, through_training

pytestmark = pytest.mark.usefixtures("unshaped", "unsaved", "short_probes")


@pytest.mark.slow
@pytest.mark.usefixtures("as_if_trained")
def test_untrained_models_are_not_found_to_be_bayesian(ask, monkeypatch):
    monkeypatch.setattr(through_training, "_SAMPLE_SIZES", {"prompts": 8, "rollouts": 0})
    monkeypatch.setattr(through_training, "POOLS", {"few tasks": ("task.tasks=4",)})
    monkeypatch.setattr(through_training, "FAMILIES", {"urn": ("task.length=8",)})
    monkeypatch.setattr(through_training, "_ROLLED_PROMPTS", 4)
    keys = ("train.steps=1", "train.precision=float32", "readings.prompts=8", "laplace.prompts=4")
    record = ask("reproduce", "bayes-through-training", *keys, "--seeds", "0,1", "--workers", 0)
    assert [claim["verdict"] for claim in record["claims"][:2]] == ["does not hold"] * 2
    assert {(row["family"], row["step"]) for row in record["rows"]} == {
        (family, step) for family in ("urn", "modular") for step in (0, 1)
    }


@pytest.mark.slow
def test_a_random_language_model_is_not_found_to_be_bayesian(ask, saved, monkeypatch):
    monkeypatch.setattr(language_models, "_DRAWS", 10)
    record = ask("reproduce", "bayes-language-models", "--model", saved, "--limit", 8)
    assert [claim["verdict"] for claim in record["claims"]] == ["does not hold"] * 2
