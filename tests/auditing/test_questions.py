"""The five answers, for predictors whose behaviour is known."""

import json

import numpy as np
import pytest
import torch

from iclscope.auditing.data import Item
from iclscope.auditing.design import draw_design
from iclscope.auditing.estimates import auroc
from iclscope.auditing.measuring import Measurements
from iclscope.auditing.questions import Questions
from iclscope.auditing.report.advice import advice

TRUTH = [0, 1] * 100
SIGNS = 2 * np.array(TRUTH) - 1
X = SIGNS + np.random.default_rng(0).normal(size=len(TRUTH))
POOL = [Item(n, {"text": str(X[n] / 4 + SIGNS[n] / 4)}, TRUTH[n], {}) for n in range(80)]


def evidence(prompt):
    return sum(float(fields["text"]) * (2 * label - 1) for fields, label in prompt)


def bayesian(prompt, x):
    """Unsure which label goes with positive x, until the examples tell it."""
    return np.tanh(evidence(prompt) / 4) * 2 * x


def deaf(prompt, x):
    return 2 * x


def recent(prompt, x):
    return 2 * x + (3 * (2 * prompt[-1][1] - 1) if prompt else 0)


def biased(prompt, x):
    return 2 * x + 3


def summary_of(predictor, truth=TRUTH, sets=5):
    def under(prompts, x=X):
        logits = torch.tensor(np.array([predictor(prompt, x) for prompt in prompts]))
        return torch.stack([0 * logits, logits], -1).log_softmax(-1)

    design = draw_design(POOL, 2, shots=8, sets=sets, orders=3, seed=0)
    measured = Measurements(
        torch.stack([under(orders) for orders in design.grid]),
        torch.stack([under(orders, np.zeros(3)) for orders in design.grid]),
        {size: under(prompts) for size, prompts in design.fewer.items()},
        {share: under(prompts) for share, prompts in design.corrupted.items()},
        torch.rand(len(X)),
        0,
    )
    known = np.array([-1 if label is None else label for label in truth])
    summary = Questions(measured, known, 8).findings() | {
        "quick": False,
        "server": None,
        "labels": ["no", "yes"],
        "orders": 3,
        "items": len(X),
    }
    wrong = measured.grid[0, 0].argmax(-1).numpy() != TRUTH
    risks = measured.grid[0, 0].amin(-1).numpy()
    summary["chosen"] = {"risk_auroc": auroc(risks, wrong).record()}
    json.dumps(summary, allow_nan=False)
    return summary, [part["verdict"] for part in advice(summary)]


def test_a_bayesian_gains_from_examples_reads_labels_and_ignores_order():
    summary, verdicts = summary_of(bayesian)
    best = np.mean((X > 0) == TRUTH)
    assert [summary["examples"][k]["accuracy"]["value"] for k in (0, -1)] == pytest.approx(
        [0.5, best]
    )
    assert summary["order"]["changed"]["value"] == summary["order"]["range"]["value"] == 0
    assert summary["corruption"][-1]["accuracy"]["value"] == pytest.approx(1 - best)
    starts = ["Examples help", "Order changes few", "It reads", "It has no strong lean", "Check"]
    assert [v[: len(start)] for v, start in zip(verdicts, starts, strict=True)] == starts


def test_a_predictor_that_ignores_its_examples_is_found_out():
    summary, verdicts = summary_of(deaf)
    loss = np.mean(np.logaddexp(0, -2 * X * SIGNS))
    assert [row["loss"]["value"] for row in summary["examples"]] == pytest.approx([loss] * 5)
    assert verdicts[0].startswith("No gain")
    assert "no clear sign" in verdicts[2]


def test_copying_the_last_label_makes_order_matter_and_examples_harmful():
    _, verdicts = summary_of(recent, sets=10)
    assert "do harm" in verdicts[0]
    assert verdicts[1].startswith("Order matters")


def test_order_is_not_said_to_matter_beside_an_interval_that_reaches_zero():
    summary, verdicts = summary_of(recent, sets=2)
    assert summary["order"]["changed"]["low"] == 0 < summary["order"]["changed"]["value"]
    assert "cannot tell" in verdicts[1]


def test_calibration_takes_a_constant_bias_out_exactly():
    summary, verdicts = summary_of(biased)
    assert summary["bias"]["empty"][1] == pytest.approx(1 / (1 + np.exp(-3)))
    unbiased = summary_of(deaf)[0]["bias"]["raw"]
    for measure in ("accuracy", "loss"):
        assert summary["bias"]["calibrated"][measure] == pytest.approx(unbiased[measure])
    assert verdicts[3] == "It leans to “yes”; calibration helps on average."


@pytest.mark.parametrize("truth", [TRUTH, [None] * len(X)])
def test_a_lean_that_an_empty_input_does_not_show_is_still_reported(truth):
    summary, verdicts = summary_of(lambda _, x: np.where(x == 0, 0, x - 5), truth)
    assert summary["bias"]["empty"] == pytest.approx([0.5, 0.5])
    assert verdicts[3].startswith("It leans to “no”")


def test_items_with_no_label_count_in_no_accuracy():
    half = TRUTH[:100] + [None] * 100
    summary, _ = summary_of(deaf, half)
    assert (summary["labelled"], summary["accuracy"]) == (
        100,
        np.mean((X > 0)[:100] == TRUTH[:100]),
    )


@pytest.mark.parametrize(("predictor", "verdict"), [(bayesian, "It reads"), (deaf, "There is no")])
def test_without_any_label_it_still_tells_whether_the_examples_are_read(predictor, verdict):
    summary, verdicts = summary_of(predictor, [None] * len(X))
    assert summary["accuracy"] is None
    assert verdicts[2].startswith(verdict)
