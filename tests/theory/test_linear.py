from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

from iclscope import Monitor
from iclscope.theory import linear
from iclscope.theory.linear import Flow, Precisions

PRECISIONS = Precisions(data=2.0, prior=0.3)


def flow(n, d, seed=0):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(d, d))
    design = rng.normal(size=(n, d)) @ rng.normal(size=(d, d)) / 2
    return Flow(design, rng.normal(size=n), rng.normal(size=d), root @ root.T, PRECISIONS)


@pytest.mark.parametrize(("n", "d"), [(9, 4), (3, 4)])
def test_the_closed_form_and_both_risks_agree_with_an_ode_solver(n, d):
    ours = flow(n, d)
    gram = ours.design.T @ ours.design / n
    a, b = 2 * gram + 0.3 * np.eye(d), 2 * ours.design.T @ ours.targets / n

    def slope(_, state):
        mean, covariance = state[:d], state[d:].reshape(d, d)
        return np.append(b - a @ mean, 2 * np.eye(d) - a @ covariance - covariance @ a)

    times, start = np.array([0.0, 0.1, 1.0, 80.0]), np.append(ours.mean, ours.covariance)
    states = solve_ivp(slope, (0, 80), start, t_eval=times, rtol=1e-10, atol=1e-12).y.T
    for time, state in zip(times, states, strict=True):
        assert np.append(*ours.at(time)) == pytest.approx(state, abs=1e-7)
    left = states - states[-1]
    second = np.einsum("ti,tj->tij", left[:, :d], left[:, :d]) + left[:, d:].reshape(-1, d, d)
    for risk, metric in ((ours.modes.training, gram), (ours.modes.population, np.eye(d))):
        assert risk(times) == pytest.approx((second * metric).sum((1, 2)) / 2, abs=1e-7)


def test_thresholded_accuracy_agrees_with_monte_carlo_over_weights_and_inputs():
    rng, (n, d), sharp = np.random.default_rng(0), (300, 150), Precisions(1e9, 1e-4)
    design, teacher = rng.normal(size=(n, d)), rng.normal(size=d)
    ours = Flow(design, design @ teacher, teacher, np.eye(d), sharp)
    ours = replace(ours, covariance=ours.posterior[1] + np.eye(d) / d)
    even, tolerance = linear.even_modes(design, sharp), 0.05
    for time in (2e-10, 1.5e-9):
        errors = rng.multivariate_normal(*ours.at(time), size=1000) - teacher
        for inputs, risk in ((design, even.training), (rng.normal(size=(n, d)), even.population)):
            found = ((errors @ inputs.T) ** 2 < tolerance).mean()
            assert 0.15 < found < 0.85
            assert risk.accuracy(np.array([time]), tolerance)[0] == pytest.approx(found, abs=0.015)


@pytest.mark.parametrize(
    ("ratio", "formula", "loose", "tight"),
    [(0.1, 0.8129, 0.3754, 0.6386), (0.5, 14.297, 6.531, 11.982), (0.9, 1086.5, 195.6, 880.5)],
)
def test_the_delays_are_the_known_ones(ask, ratio, formula, loose, tight):
    first, second = (
        ask("theory", "linear", "--ratio", ratio, "--tolerance", tolerance)["delay"]
        for tolerance in (1e-3, 1e-8)
    )
    found = first["formula"], first["quadrature"], second["quadrature"]
    assert found == pytest.approx((formula, loose, tight), rel=1e-3)
    assert first["sample"] == pytest.approx(loose, rel=0.15)


def test_eu_peaks_at_an_accuracy_of_one_half():
    risk = linear.marchenko_pastur(0.5, Precisions()).population
    peak = risk.time_to(linear.PEAK, 1e-3)
    times = peak * np.array([0.99, 1, 1.01])
    assert linear.epistemic(risk.accuracy(times, 1e-3)).argmax() == 1
    assert risk(times)[1] == pytest.approx(1.099e-3, rel=1e-3)


@pytest.mark.slow
def test_a_design_of_the_users_own_is_drawn_beside_a_run(ask, finished):
    """Two modes, so the slow one soon decides, and the delay is log(1/ν)/(2a) for its ν."""
    np.save("x.npy", np.kron(np.eye(2), np.ones((3, 1))) * [2, 0.5])
    keys = "--design", "x.npy", "--tolerance", "1e-9", "--out", "drawn", "--beside", finished.path
    record = ask("theory", "linear", *keys)
    assert record["delay"]["sample"] == pytest.approx(np.log(8) / (2 * (1 / 8 + 1e-4)))
    assert [Path(name).exists() for name in record["figures"]] == [True, True]


def test_a_monitors_folder_has_no_accuracy_to_draw_beside(refusal):
    model, x = torch.nn.Linear(2, 3), torch.randn(16, 2)
    Monitor(model, seen=x, held_out=-x, out="watched").observe(0)
    keys = "--dim", 4, "--out", "drawn", "--beside", "watched"
    assert "has no accuracy to draw" in refusal("theory", "linear", *keys)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ratio 1", "Only the prior settles those"),
        ("--ratio nan", "Choose one from"),
        ("--ratio 0", "Choose one from"),
        ("--tolerance 0.5", "no peak to delay"),
        ("--tolerance 0", "out of range"),
        ("--dim 100000", "--dim 100000"),
        ("--design x.csv --ratio 0.5", "Leave --ratio"),
        ("--design missing.npy", "missing.npy"),
        ("--beside run", "Pass --out"),
    ],
)
def test_what_has_no_delay_is_explained(refusal, arguments, message):
    assert message in refusal("theory", "linear", *arguments.split())
