import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from iclscope.runs.folder import RunFolder
from iclscope.studies.grokking import diversity


@pytest.fixture
def study(ask, tiny, out, unsaved, unshaped):
    def run(name, *settings):
        keys = [*(key for key in tiny if not key.startswith("task.tasks")), *settings]
        if name != "grok-diversity":  # That study sets the number of tasks.
            keys.append("task.tasks=12")
        return ask("reproduce", name, *keys, "--seeds", "0,1", "--workers", 0, "--out", out)

    return run


def stored(out, name):
    entries = json.loads((out / name / "sweep.json").read_text())["runs"]
    return [RunFolder(out / name / entry["dir"]).read() for entry in entries]


@pytest.mark.slow
@pytest.mark.usefixtures("as_if_trained")
def test_the_trajectory_is_the_median_of_runs_trained_by_ivon_and_by_adamw(study, out):
    record = study("grok-trajectory")
    runs = stored(out, "grok-trajectory")
    assert [run.config["train"]["optimizer"] for run in runs] == ["ivon"] * 2 + ["adamw"] * 2
    median = np.median([run.series("ood_val", "epistemic") for run in runs[2:]], 0)
    drawn = [r for r in record["rows"] if (r["posterior"], r["split"]) == ("Laplace", "ood_val")]
    assert [row["epistemic"] for row in drawn] == pytest.approx(median)
    early = [c["evidence"][:15] for c in record["claims"] if c["name"].startswith("peak before")]
    assert early == ["On 0 of 2 seeds"] * 2  # Twelve steps reach no high accuracy.


def test_the_exact_predictor_is_sure_after_a_clean_context_and_at_chance_after_noise(study):
    exact = [row for row in study("grok-noise")["rows"] if row["predictor"] == "exact"]
    assert exact[0]["total"] < 0.1
    assert exact[-1]["total"] == pytest.approx(np.log(5), abs=0.15)


def test_the_context_study_starts_from_one_example(study):
    record = study("grok-context")
    assert [row["value"] for row in record["rows"][:5]] == [1, 2, 3, 4, 5]
    assert len(record["claims"]) == 4
    ceiling = [row["accuracy"] for row in record["rows"] if row["predictor"] == "copying"]
    # At p = 5, one example is on the query's line about a sixth of the time.
    assert ceiling[0] == pytest.approx(1 / 6 + 5 / 6 / 5, abs=0.15)
    assert ceiling[-1] > ceiling[0]


@pytest.mark.slow
def test_each_cell_of_the_grid_is_its_own_runs(study, out, monkeypatch):
    monkeypatch.setitem(diversity.TASKS, "laptop", (4, 12))
    monkeypatch.setitem(diversity.FRACTIONS, "laptop", (0.6, 0.8))
    rows = study("grok-diversity", "train.steps=4", "readings.probes=false")["rows"]
    for run in stored(out, "grok-diversity"):
        task = run.config["task"]
        cell = (run.config["posterior"], task["tasks"], task["input_fraction"])
        (row,) = (
            r for r in rows if (r["posterior"].lower(), r["tasks"], r["input_fraction"]) == cell
        )
        assert row["epistemic"][run.config["seed"]] == run.summary["final"]["ood_val"]["epistemic"]


def test_the_papers_scale_plans_the_papers_grid(paper_plan):
    configs = paper_plan("grok-diversity")
    assert [(c.train.optimizer, c.task.tasks, c.task.input_fraction) for c in configs] == list(
        product(("ivon", "adamw"), (32, 64, 128, 256, 512), (0.3, 0.4, 0.5, 0.6, 0.7, 0.8))
    )
    assert {(c.task.p, c.model.layers, c.model.width) for c in configs} == {(29, 6, 512)}
    assert set(paper_plan("grok-noise")) < set(configs)


@pytest.mark.slow
def test_a_dry_run_of_a_study_writes_nothing(cli, tiny):
    printed = cli("reproduce", "grok-noise", *tiny, "--dry-run").out
    assert "24 of 24 runs to train" in printed
    assert printed.split()[:4] == ["posterior", "seed", "status", "time"]
    assert not Path("studies").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("short_probes", "undrawn")
def test_a_study_names_its_failed_run_and_keeps_the_others(refusal, tiny):
    flags = ("--seeds", 0, "--workers", 0)
    message = refusal("reproduce", "grok-noise", *tiny, "adamw.lr=1e37", *flags)
    assert "1 failed" in message
    assert "diverged" in message
    assert "1 of 2 runs finished" in Path("studies/grok-noise/runs.html").read_text()
