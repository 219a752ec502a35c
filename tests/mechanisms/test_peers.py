"""Head scores against TransformerLens, R² against scikit-learn, and the intervals' coverage."""

import importlib.util
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from iclscope import make_task
from iclscope.mechanisms import decoding, heads
from iclscope.mechanisms.claims import step_of_rise
from iclscope.mechanisms.estimates import Search
from iclscope.mechanisms.network import Network
from iclscope.models.config import ModelConfig
from iclscope.models.transformer import Transformer
from iclscope.seeds import stream


@pytest.fixture
def detector(monkeypatch):
    """TransformerLens's head detector alone. The package pins `transformers`, and loads slowly."""
    package = importlib.util.find_spec("transformer_lens")
    if package is None:
        pytest.skip("needs transformer-lens")
    for part in ("", ".ActivationCache", ".model_protocol", ".utilities"):
        monkeypatch.setitem(sys.modules, f"transformer_lens{part}", mock.MagicMock())
    return runpy.run_path(str(Path(package.origin).with_name("head_detector.py")))


@pytest.mark.parametrize(
    ("pattern", "theirs"),
    [("previous", "previous_token"), ("duplicate", "duplicate_token"), ("induction", "induction")],
)
def test_head_scores_are_those_of_transformer_lens(detector, pattern, theirs):
    task = make_task("markov", length=12)
    tokens = task.sample("ood_val", 5).tokens
    model = Transformer(ModelConfig(width=16, heads=2, init_std=0.4), task.layout, stream(0, "w"))
    patterns = heads.patterns_of(task, tokens)
    scores = heads.score_heads(Network(model, tokens), tokens, patterns, 0, Search(1))
    masks = [detector[f"get_{theirs}_head_detection_pattern"](one.T) for one in tokens]

    def their_score(attention):
        similarity = detector["compute_head_attention_similarity_score"]
        options = {"exclude_bos": False, "exclude_current_token": False, "error_measure": "mul"}
        return np.mean(
            [similarity(*pair, **options) for pair in zip(attention, masks, strict=True)]
        )

    uniform = torch.nn.functional.normalize(torch.ones(5, 12, 12).tril(), 1, -1)
    own = [row for row in scores if row["pattern"] == pattern]
    assert len(own) == 4
    for row in own:
        attention = model.attention(tokens)[row["layer"], :, row["head"]]
        assert row["score"] == pytest.approx(their_score(attention), abs=1e-6)
        assert row["uniform"] == pytest.approx(their_score(uniform), abs=1e-6)


@pytest.mark.parametrize("width", [6, 150])
def test_r_squared_is_that_of_scikit_learn(width):
    linear_model = pytest.importorskip("sklearn.linear_model")
    from sklearn import metrics, pipeline, preprocessing

    x = torch.randn(60, 2, width).double() * torch.logspace(-2, 1, width) + 3
    x[..., 0] = 7
    targets = {
        "clear": x[..., -3:] + 0.1 * torch.randn(60, 2, 3),
        "faint": x[..., -2:] + 9 * torch.randn(60, 2, 2),
    }
    errors = decoding.probe_errors(x, targets, fitted=40)

    def rows(values, start, end):
        return values[start:end].flatten(0, 1).numpy()

    def their_r2(y, penalty, fitted, end):
        ridge = linear_model.Ridge(alpha=penalty * 2 * fitted)
        probe = pipeline.make_pipeline(preprocessing.StandardScaler(), ridge)
        predicted = probe.fit(rows(x, 0, fitted), rows(y, 0, fitted)).predict(rows(x, fitted, end))
        return metrics.r2_score(rows(y, fitted, end), predicted, multioutput="variance_weighted")

    for name, y in targets.items():
        penalty = max(10.0 ** np.arange(-6, 3), key=lambda one, y=y: their_r2(y, one, 30, 40))
        ours = decoding.r_squared(errors[name], decoding.total_squares(y, fitted=40))
        assert ours == pytest.approx(their_r2(y, penalty, 40, 60), abs=1e-7)


@pytest.mark.parametrize(("searched", "least", "most"), [(1, 0.2, 0.8), (12, 0.9, 1)])
def test_intervals_hold_all_at_once_only_if_they_allow_for_the_search(searched, least, most):
    """Twelve ratios of one half, each over 100 prompts, 150 times."""
    denominators = 1 + torch.rand(150, 12, 100)
    numerators = denominators * torch.rand(150, 12, 100)

    def all_hold(own_numerators, own_denominators):
        estimates = map(Search(searched).ratio, own_numerators, own_denominators)
        return all(estimate.low < 0.5 < estimate.high for estimate in estimates)

    assert least <= np.mean(list(map(all_hold, numerators, denominators))) <= most


@pytest.mark.parametrize("fitted", [40, 160, 640])
def test_a_probes_headroom_reaches_the_r_squared_of_unlimited_prompts(fitted):
    """A target that is 40% a dense linear function of 64 features, or else is pure noise."""
    x = torch.randn(fitted + 1500, 1, 64).double()
    noise = torch.randn(fitted + 1500, 1, 16).double()
    signal = x @ torch.linalg.qr(torch.randn(64, 16).double())[0]
    targets = {"partly": 0.4**0.5 * signal + 0.6**0.5 * noise, "noise": noise}
    whole = decoding.probe_errors(x, targets, fitted)
    half = decoding._errors_on_half(x, targets, fitted)

    def reach(name):
        total = decoding.total_squares(targets[name], fitted)
        r2 = decoding.r_squared(whole[name], total)
        return r2, r2 + decoding._headroom(r2, decoding.r_squared(half[name], total), x[:fitted])

    assert reach("partly")[0] < 0.38 < reach("partly")[1]
    assert (reach("noise")[1] < 0.1) == (fitted >= 2 * 64)


def test_a_rise_is_dated_at_its_first_crossing_of_halfway():
    assert step_of_rise([0, 100, 200, 300, 400], [1, 1.5, 4, 2, 5]) == pytest.approx(160)
