from dataclasses import replace

import numpy as np
import pytest
import torch

from iclscope.runs.folder import RunFolder
from iclscope.studies.catalogue import STUDIES
from iclscope.studies.regression import design, estimators, sizes, stopping
from iclscope.studies.regression.crossing import Threshold, crossing
from iclscope.training.loop import train
from iclscope.training.recipes import load_config
from iclscope.training.trainer import Trainer

NAMES = [
    name for name in STUDIES if name.startswith("regression-") and STUDIES[name].has_paper_scale
]
TASKS = (2, 4, 8, 16, 32)


def planted(place, noise=0.0, seeds=4, seed=0):
    """Pulls that fall through zero at log₂ M = `place`."""
    errors = np.random.default_rng(seed).normal(0, noise, (seeds, len(TASKS)))
    return Threshold(TASKS, place - np.log2(TASKS) + errors)


def test_a_planted_threshold_is_found_between_the_task_counts():
    assert planted(3.3).log2 == pytest.approx(3.3)
    assert str(planted(3)) == "M* = 8.0 (8.0 to 8.0)"


def test_a_stray_sign_does_not_move_the_crossing():
    assert crossing(TASKS, np.array([-0.01, 1, 1, -1, 0.01])) == 3.5


@pytest.mark.parametrize("place", [0.5, 7])
def test_curves_that_do_not_cross_have_no_threshold(place):
    threshold = planted(place)
    assert str(threshold) == "no threshold was found from M = 2 to 32"
    assert set(threshold.columns().values()) == {None}
    assert np.isnan(threshold.means_by_side(TASKS, threshold.curves)).any()
    assert np.isnan(threshold.ratio_to(threshold, "").values).all()


def test_the_interval_over_four_seeds_covers_a_planted_threshold():
    ends = np.array([planted(3.3, 0.3, seed=seed).estimate()[1:] for seed in range(300)])
    assert 0.92 < np.mean((ends[:, 0] < 3.3) & (ends[:, 1] > 3.3)) < 0.99
    assert np.median(np.ptp(ends, axis=1)) < 0.8


def test_a_ratio_of_thresholds_is_paired_by_seed():
    ratio = planted(3.5, 0.1).ratio_to(planted(2.5, 0.1), "")
    assert np.exp(ratio.values) == pytest.approx([2] * 4, rel=0.15)


def test_no_seed_chooses_its_own_sides():
    pull = np.array([[1, -1, -1, -1, -1], [1, -1, -1, -1, -1], [9, 9, 9, 9, -1]], float)
    below, above = Threshold(TASKS, pull).means_by_side(TASKS, pull)
    assert (below.tolist(), above.tolist()) == ([-0.5, -0.5, 9], [-1, -1, 6.5])


def test_the_exponent_of_a_power_law():
    assert stopping.exponent(np.array(TASKS), 30 * np.array(TASKS) ** 0.47) == pytest.approx(0.47)


@pytest.mark.usefixtures("unshaped")
def test_a_narrow_blur_is_scored_on_the_runs_own_prompts(tiny_regression, tmp_path, monkeypatch):
    monkeypatch.setattr("iclscope.tasks.regression.oracle.best_width", lambda *_: 0.0)
    train(
        load_config("regression", [*tiny_regression, "readings.probes=false"]),
        folder := RunFolder(tmp_path),
    )
    dmmse = folder.read().setup["references"]["ood_val"]["memorising"]["loss"]
    assert estimators._smoothed_dmmse(folder.read()).loss == pytest.approx(dmmse)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["regression-blur", "regression-uncertainty", "regression-prior"])
@pytest.mark.usefixtures("short_probes", "unshaped", "unsaved")
def test_a_study_trains_its_runs_and_writes_its_page(ask, out, monkeypatch, name):
    sizes = {"base": (4, 2), "batch": (8, 2), "steps": (4, 4)}
    budgets = {k: (f"train.batch_size={b}", f"train.steps={s}") for k, (b, s) in sizes.items()}
    small = replace(
        design.PAPER_TASK["laptop"], budgets=budgets, tasks=(2, 8), near_threshold=(2, 8)
    )
    monkeypatch.setitem(design.PAPER_TASK, "laptop", small)
    monkeypatch.setitem(design.SMALLER_TASK, "laptop", small)
    monkeypatch.setitem(estimators._LAPLACE_TASKS, "laptop", (2, 8))
    keys = [
        "readings.prompts=8",
        "readings.every=4",
        "laplace.prompts=4",
        "train.precision=float32",
    ]
    record = ask("reproduce", name, *keys, "--seeds", "0,1", "--workers", 0, "--out", out)
    assert {row["tasks"] for row in record["rows"]} == {2, 8}
    assert "task.layout=packed" in record["departures"]
    assert 'href="runs.html"' in (out / name / "report.html").read_text()


@pytest.mark.parametrize("place", [0, 0.3, 1])
def test_a_relative_distance_is_moved_by_neither_the_models_error_nor_the_samplers(place):
    generator = torch.Generator().manual_seed(0)
    start, line, own_error, sampling = torch.randn(4, 2000, 16, generator=generator)
    model = start + place * line + 2 * own_error
    found = sizes.relative_distance(model, start, start + line + sampling, torch.ones_like(line))
    assert found == pytest.approx(place, abs=0.04)


@pytest.mark.slow
@pytest.mark.usefixtures("unshaped", "unsaved", "as_if_trained")
def test_the_ladders_find_a_model_that_nears_the_bayes_estimator(ask, monkeypatch):
    def planted(trainer, task, x, y):
        """At the top rung the task's own estimator, and below it ridge with a growing error."""
        assert real(trainer, task, x, y).shape == y.shape
        noise = task.config.noise_variance
        exact = ridge = sizes.ridge(x, y, noise).mean
        if task.config.prior == "laplace":
            exact = sizes.laplace_prior(x, y, noise, sizes.derive(task.seed, "sampler"))[0].mean
        share = (trainer.config.train.steps - 1) / 2
        return (
            ridge + share * (exact - ridge) + 10 * (1 - share) * (task.config.prior == "gaussian")
        )

    real = sizes._predictions
    monkeypatch.setattr(sizes, "_predictions", planted)
    monkeypatch.setattr(sizes, "_RUNGS", {f"{n}": [f"train.steps={n}"] for n in (1, 2, 3)})
    for name, value in {"_TASKS": 2, "_PROMPTS": 32, "_WIDTH_PROMPTS": 4}.items():
        monkeypatch.setattr(sizes, name, value)
    keys = "task.dim=2 task.examples=4 model.layers=1 train.compile=none laplace.prompts=2"
    record = ask("reproduce", "regression-size", *keys.split(), "--seeds", "0,1,2", "--workers", 0)
    assert [row["trend"] for row in record["rows"]] == ["toward"] * 6
    assert record["claims"][-1]["verdict"] == "holds"


@pytest.mark.slow
@pytest.mark.usefixtures("unshaped")
def test_the_papers_scale_is_planned_and_its_models_take_steps(paper_plan):
    shapes = {}
    for name in NAMES:
        configs = paper_plan(name)
        optimizers = {"adamw", "ivon"} if name == "regression-uncertainty" else {"adamw"}
        assert {config.train.optimizer for config in configs} == optimizers
        assert {config.task.layout for config in configs} == {"tokens"}
        assert max(config.task.tasks for config in configs) >= 2**18
        shapes |= {(c.model, c.task.dim, c.task.prior, c.train.optimizer): c for c in configs}
    for config in shapes.values():
        task = replace(config.task, tasks=8)
        few = replace(config.train, batch_size=2, warmup=0, precision="float32")
        trainer = Trainer.restore(replace(config, task=task, train=few), None)
        before = trainer.model.head.weight.clone()
        assert trainer.step(1).isfinite()
        assert not trainer.model.head.weight.equal(before)
