"""The two verdicts, on learners whose nature is known."""

import itertools
import math
from collections import Counter
from functools import partial

import pytest
import torch
from torch.distributions import Normal, Uniform

import iclscope
from benchmarks import bayes_battery as known
from benchmarks.bayes_blind import BLIND
from iclscope.bayes_test.orders import ORDERS, Examples, reorder
from iclscope.seeds import stream

pytestmark = pytest.mark.usefixtures("unshaped")

SHORT_URN = iclscope.make_task("urn", length=24, tasks=None)
SHORT_LINES = iclscope.make_task("regression", dim=2, examples=8, tasks=None)


def diagnose(learner, task, prompts=32, **more):
    return iclscope.bayes(learner, task, prompts=prompts, rollouts=0, **more).summary


def claim(summary, name):
    return next(one for one in summary["claims"] if one["name"] == name)


@pytest.mark.slow
def test_a_sample_of_the_battery_has_no_wrong_verdict():
    """benchmarks/bayes_battery.py runs it all, at the default effort."""
    quick = [case for case in known.BATTERY if case.prompts is None][::6]
    found = {case.name: known.outcomes(case, prompts=16)[0] for case in quick}
    assert [name for name, verdicts in found.items() if "WRONG" in verdicts.values()] == []
    assert Counter(one["bayesian"] for one in found.values())["right"] >= 0.8 * len(found)


# Bayesians


def test_the_memorising_predictor_is_bayesian_over_its_seen_tasks():
    summary = diagnose(known.FEW_URNS.exact["memorising"], known.FEW_URNS, prompts=64)
    assert summary["headline"].startswith(
        "The exact memorising predictor is Bayesian over its four seen tasks. It suits seen tasks"
    )
    assert summary["bayesian"]["gap"]["value"] < 1e-12
    assert [
        (one["bayesian"]["verdict"], one["suited"]["verdict"]) for one in summary["splits"]
    ] == [
        ("holds", "does not hold"),
        ("holds", "holds"),
    ]


@pytest.mark.parametrize(
    ("learner", "prior"),
    [
        (known.over_urns([0.95, 0.05], [0.05, 0.95]), "under a prior of its own"),
        (known.dirichlet(250, 250), "under a Dirichlet prior of strength 500"),
        (known.over_urns([1, 0], [0.9, 0.1]), "under a prior of its own"),
    ],
)
def test_a_narrow_prior_is_bayesian_and_does_not_suit(learner, prior):
    summary = diagnose(learner, SHORT_URN, prompts=64)
    assert f"is Bayesian {prior}" in summary["headline"]
    assert summary["suited"]["verdict"] == "does not hold"


@pytest.mark.slow
def test_a_bayesian_may_say_anything_after_an_answer_that_it_ruled_out():
    ruling_out = known.over_urns([0.7, 0.3, 0], [0.2, 0.8, 0])

    def learner(draws):
        arbitrary = known.dirichlet(1, 1, 1, kept=0.5)(draws)
        return arbitrary.where((draws == 2).any(1, keepdim=True), ruling_out(draws))

    summary = diagnose(learner, "urn", prompts=64, classes=3, length=8)
    assert summary["bayesian"]["verdict"] != "does not hold"
    assert {gap["verdict"] for gap in summary["splits"][0]["joint"]["orders"]} == {"holds"}
    assert diagnose(ruling_out, "urn", 64, classes=3, length=8)["bayesian"]["verdict"] == "holds"


@pytest.mark.slow
def test_exact_dmmse_is_a_martingale_and_its_moments_alone_cannot_show_it():
    task = iclscope.make_task("regression", dim=4, examples=6, tasks=None)
    whole = diagnose(known.over_lines, task)
    assert whole["bayesian"]["verdict"] == claim(whole, "martingale")["verdict"] == "holds"
    partly = diagnose(known.moments_of(known.over_lines), task)
    assert partly["bayesian"]["verdict"] == claim(partly, "martingale")["verdict"] == "inconclusive"
    assert "MixtureSameFamily" in partly["bayesian"]["remedy"]


def test_moments_that_are_a_known_bayesians_are_vouched_for():
    task = iclscope.make_task("regression", dim=4, examples=6, tasks=8)
    summary = diagnose(known.moments_of(known.over_lines), task, prompts=8)
    assert "is Bayesian over its eight seen tasks" in summary["headline"]


def test_ridge_with_a_hundredth_of_its_variance_is_bayesian_and_not_calibrated():
    summary = diagnose(known.scaled(known.ridge, variance=0.01), SHORT_LINES)
    assert summary["headline"].endswith(
        "is Bayesian under a prior of its own. It does not suit new tasks: it learns, but is not "
        "calibrated."
    )
    cover = summary["splits"][0]["joint"]["calibration"]["observed"][-1]
    assert cover["low"] < math.erf(0.196 / math.sqrt(2)) < cover["high"]


def renormalised_bfloat16(draws):
    return known.UNIFORM(draws).log().bfloat16().float().softmax(-1)


@pytest.mark.parametrize(
    ("learner", "verdict"),
    [
        (known.in_bfloat16(known.UNIFORM), "holds"),
        (known.noisy(known.UNIFORM, 0.03), "holds"),
        (renormalised_bfloat16, "inconclusive"),
        (known.noisy(known.UNIFORM, 0.5), "inconclusive"),
        (known.noisy(known.dirichlet(1, 1, kept=0.9), 0.03), "does not hold"),
    ],
)
def test_rounding_and_noise_are_not_incoherence(learner, verdict):
    assert diagnose(learner, SHORT_URN)["bayesian"]["verdict"] == verdict


# Impostors


def test_a_counter_that_forgets_is_not_bayesian_and_its_late_draws_count_more():
    summary = diagnose(known.dirichlet(1, 1, kept=0.96), "urn")
    assert "is not Bayesian" in summary["headline"]
    assert claim(summary, "exchangeable")["verdict"] == "does not hold"
    first, *_, last = (point["weight"]["value"] for point in summary["positions"])
    assert last == pytest.approx(1 / (2 + sum(0.96**age for age in range(63))), rel=0.05)
    assert first < last / 8


def test_a_tempered_bigram_counter_is_not_bayesian():
    summary = diagnose(known.tempered(known.bigrams, 2), "markov", length=24)
    assert summary["bayesian"]["verdict"] == "does not hold"


@pytest.mark.slow
def test_drift_on_answers_that_the_task_never_gives_is_found():
    """On prompts that fit one task, every order has the same probability."""
    shrunk = known.shrunk(known.of_exact(known.MODULAR, "generalising"), 0.2)
    summary = diagnose(shrunk, known.MODULAR, prompts=16, split="new")
    assert summary["bayesian"]["gap"]["value"] < 1e-9
    assert summary["bayesian"]["verdict"] == "does not hold"


@pytest.mark.parametrize(
    "learner", [known.one_gradient_step, known.gaussian_samples(known.one_gradient_step, 200)]
)
def test_one_gradient_step_ignores_order_and_is_no_martingale(learner):
    summary = diagnose(learner, SHORT_LINES, prompts=96)
    assert claim(summary, "exchangeable")["verdict"] == "holds"
    assert summary["bayesian"]["verdict"] == "does not hold"


@pytest.mark.slow
def test_samples_are_not_taken_for_a_gaussian_that_they_are_not():
    def flat(x, y, query):
        mean, variance = known.ridge(x, y, query)
        half = (3 * variance).sqrt()
        return Uniform(mean - half, mean + half)

    assert diagnose(flat, SHORT_LINES, prompts=96)["bayesian"]["verdict"] == "does not hold"
    sampled = diagnose(lambda *prompt: flat(*prompt).sample((1000,)).T, SHORT_LINES, prompts=8)
    assert sampled["bayesian"]["verdict"] == "inconclusive"


def test_a_test_that_could_not_be_run_is_no_pass():
    def copying(draws):
        return known.counts(draws[:, -1:]) if draws.shape[1] else known.UNIFORM(draws)

    assert diagnose(copying, SHORT_URN)["bayesian"]["verdict"] == "inconclusive"


def test_prompts_that_are_sorted_already_do_not_show_that_order_is_ignored():
    task = iclscope.make_task("regression", dim=2, examples=4, tasks=3)
    summary = diagnose(partial(known.ridge, kept=0.5), task, prompts=8, split="seen")
    assert "exchangeable" in [one["name"] for one in summary["left_out"]]


def test_where_two_priors_predict_alike_the_plainer_one_is_named():
    task = iclscope.make_task("urn", length=12, tasks=2048)

    def learner(draws):
        exact = task.exact["memorising"](task.encode(None, draws))[:, -1].exp()
        return known.normalised(exact + 0.03 * known.counts(draws[:, -1:]))

    summary = diagnose(learner, task, prompts=16, split="seen")
    assert "is near Bayes under the task's Dirichlet prior (within" in summary["headline"]
    assert summary["bayesian"]["verdict"] == "does not hold"


def test_a_bad_start_earns_no_share_of_the_fall():
    def recovering(draws):
        return known.dirichlet(50, 1)(draws) if draws.shape[1] < 4 else known.UNIFORM(draws)

    assert claim(diagnose(recovering, SHORT_URN), "learns")["size"] == pytest.approx(1)


# The parts


def test_the_gap_is_that_of_the_products_of_forecasts():
    """A learner that gives 0.8 to a repeat loses log 4 nats at each change of colour."""

    def sticky(draws):
        return known.normalised(1 + 3 * known.counts(draws[:, -1:]))

    draws = SHORT_URN.sample("ood_val", 43).targets[:32]
    changes = (draws.diff() != 0).sum(1).double()
    is_sorted = (draws.diff() * (1 - 2 * (torch.arange(32) % 2))[:, None] >= 0).all(1)
    orders = diagnose(sticky, SHORT_URN)["splits"][0]["joint"]["orders"]
    gaps = {one["order"]: one["gap"]["value"] for one in orders}
    assert gaps["sorted"] == pytest.approx((changes[~is_sorted] - 1).mean().item() * math.log(4))
    assert gaps["reversed"] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("order", ORDERS)
def test_a_reordered_walk_keeps_its_start_and_its_transitions(order):
    task, ends = iclscope.make_task("markov"), torch.arange(44, 64)
    inputs, walks = task.examples(task.sample("ood_val", 20).tokens)
    others = reorder(Examples(inputs, walks), order, "transitions", stream(0), 1, ends).answers
    assert (others != walks).any(1).sum() > 15
    for walk, other, end in zip(walks.tolist(), others.tolist(), ends.tolist(), strict=True):
        assert (other[0], other[end - 1 :]) == (walk[0], walk[end - 1 :])
        assert Counter(itertools.pairwise(other)) == Counter(itertools.pairwise(walk))


@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
def test_an_exact_density_has_its_predictors_moments_and_integrates_to_one(prior):
    task = iclscope.make_task("regression", dim=2, examples=3, tasks=5, prior=prior)
    exact = task.exact["memorising" if prior == "gaussian" else "generalising"]
    tokens = task.sample("ood_val", 4).tokens
    inputs, answers = task.examples(tokens)
    mixture = exact.density(inputs[:, :-1], answers, inputs[:, -1])
    grid = torch.linspace(-20, 20, 401, dtype=torch.float64)
    mass = 0.1 * torch.stack([mixture.log_prob(y.expand(4)) for y in grid]).exp()
    assert mass.sum(0) == pytest.approx([1] * 4, abs=1e-4)
    near = partial(pytest.approx, abs=1e-4 if prior == "gaussian" else 0.15)
    assert grid @ mass == near(exact(tokens)[:, -1, 0])
    assert mixture.cdf(grid[200].expand(4)) == pytest.approx(
        mass[:200].sum(0) + mass[200] / 2, abs=0.01
    )


def test_rollouts_draw_from_a_learners_own_density():
    """Its answers are ±1 and never between, so after one it is always sure."""

    def two_points(x, y, query):
        weights = torch.stack([-y.sum(1), y.sum(1)], 1) * 1e4
        centres = torch.tensor([-1.0, 1.0]).expand(len(y), 2)
        return known.MixtureSameFamily(known.Categorical(logits=weights), Normal(centres, 0.01))

    seen = []

    def watched(x, y, query):
        seen.append(y)
        return two_points(x, y, query)

    prompt = torch.zeros(1, 0, 1), torch.zeros(1, 0), torch.zeros(1, 1)
    found = iclscope.task_uncertainty(watched, prompt, horizon=1, rollouts=200)
    assert seen[-1].abs().flatten() == pytest.approx([1] * 200, abs=0.05)
    assert found.epistemic.item() == pytest.approx(1, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "verdict", "words"),
    [
        ("urn: draws without replacement", "inconclusive", "makes itself less likely"),
        ("modular: a lookup table, sharpened", "does not hold", "When an input is repeated"),
    ],
)
def test_an_impostor_that_no_order_shows_up_is_caught_by_repeats(name, verdict, words):
    (case,) = (case for case in BLIND if case["name"] == name)
    found = iclscope.bayes(case["learner"], case["task"], prompts=32, rollouts=0).summary
    assert found["bayesian"]["verdict"] == verdict
    assert words in found["bayesian"]["evidence"]


def test_draws_without_replacement_from_a_small_urn_are_refuted():
    def what_is_left(draws):
        return known.normalised(12 - known.counts(draws))

    found = iclscope.bayes(what_is_left, "urn", classes=2, length=8, prompts=32, rollouts=0)
    assert found.summary["bayesian"]["verdict"] == "does not hold"
