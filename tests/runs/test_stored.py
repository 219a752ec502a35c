"""Posteriors, runs and a sweep that an earlier release wrote. They must never be regenerated."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import iclscope
from iclscope import IVON, LastLayerLaplace, Monitor, load_model, load_readings
from iclscope.errors import UserError
from iclscope.runs.folder import RunFolder

STORED = Path(__file__).parent / "format-1"
THEN = load_file(STORED / "posteriors/expected.safetensors")  # What that release computed.


@pytest.fixture
def model():
    network = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3))
    network.load_state_dict(load_file(STORED / "posteriors/model.safetensors"))
    return network


@pytest.fixture
def ivon_state():
    state = json.loads((STORED / "posteriors/ivon.json").read_text())
    state["state"] = {int(index): entry for index, entry in state["state"].items()}
    for name, tensor in load_file(STORED / "posteriors/ivon.safetensors").items():
        index, key = name.split("/")
        state["state"][int(index)][key] = tensor
    return state


@pytest.fixture
def sweep(cli):
    """The command that made the stored sweep, on a copy of it."""
    shutil.copytree(STORED / "sweep", "out")
    return ("sweep", STORED / "tiny.yaml", "--no-reports", "--workers", 0, "--out", "out")


def test_a_laplace_file_gives_the_covariance_that_it_did(model):
    laplace = LastLayerLaplace(model, model[2]).load(STORED / "posteriors/laplace.safetensors")
    assert_close(laplace.logit_covariance(THEN["x"]), THEN["logit_covariance"])


def test_an_ivon_state_takes_the_step_that_it_did(model, ivon_state):
    optimizer = IVON(model.parameters(), lr=1, ess=1)
    optimizer.load_state_dict(ivon_state)
    with optimizer.sampled_params(train=True):
        nn.functional.cross_entropy(model(THEN["x"]), THEN["y"]).backward()
    optimizer.step()
    assert_close(model[2].weight, THEN["weight_after_a_step"])


def test_a_newer_ivon_state_is_refused(model, ivon_state):
    ivon_state["ivon"]["format_version"] += 1
    with pytest.raises(ValueError, match="upgrade iclscope"):
        IVON(model.parameters(), lr=1, ess=1).load_state_dict(ivon_state)


def test_a_monitors_state_goes_on(model):
    state = json.loads((STORED / "posteriors/monitor.json").read_text())
    monitor = Monitor(model, head=model[2], seen=THEN["x"][:8], held_out=THEN["x"][8:])
    monitor.load_state_dict(state)
    monitor.observe(30)
    assert [reading.step for reading in monitor.history] == [20, 30]
    assert monitor.history[0].epistemic == state["rows"][1]["epistemic"]


@pytest.mark.slow
def test_a_sweep_counts_as_finished_and_can_be_widened(ask, sweep):
    stored = pyarrow.parquet.read_table("out/results.parquet").to_pylist()
    plan = ask(*sweep, "seed=0..2", "--dry-run")
    assert [run["status"] for run in plan["runs"]] == ["finished", "finished", "planned"]
    rows = pyarrow.parquet.read_table(ask(*sweep, "seed=0..2")["table"]).to_pylist()
    assert len(rows) == 1.5 * len(stored)
    assert [{k: row[k] for k in old} for row, old in zip(rows, stored, strict=False)] == stored


@pytest.mark.parametrize(
    "name", ["config.yaml", "setup.json", "summary.json", "probes/noise.json", "checkpoints/*.json"]
)
def test_a_newer_run_in_a_sweep_is_refused_and_left_as_it_is(cli, sweep, name):
    run = Path("out/runs/tiny_seed=0")
    (path,) = run.glob(name)
    path.write_text(path.read_text().replace(": 1", ": 9", 1))
    with pytest.raises(UserError, match=r"format_version 9.*Upgrade"):
        (load_model if name.startswith("checkpoints") else load_readings)(run)
    before = {file: file.read_bytes() for file in run.rglob("*.*") if file.is_file()}
    again = cli("run", run / "config.yaml", "--out", run)
    assert (again.status, "Upgrade iclscope" in again.err) == (2, True)
    assert {file: file.read_bytes() for file in before} == before


@pytest.mark.slow
@pytest.mark.parametrize("posterior", ["laplace", "ivon", "ensemble"])
@pytest.mark.usefixtures("short_probes", "undrawn", "unshaped")
def test_a_run_in_format_2_opens_at_each_step_and_trains_on(posterior, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = iclscope.load_run(shutil.copytree(STORED.with_name("format-2") / posterior, "run"))
    stored = RunFolder(Path("run")).read().rows
    assert run.steps == [0, 2, 4]
    for row in stored:
        scores = iclscope.evaluate(run.model(row["step"]), run.task)[row["split"]]
        assert scores["loss"] == pytest.approx(row["loss"], rel=1e-4)
    assert run.posterior(2).predict(run.task.sample("train", 4).tokens).epistemic.min() > 0
    assert iclscope.run("run/config.yaml", ["train.steps=6"], out="run").steps == [0, 2, 4, 6]
    assert RunFolder(Path("run")).read().rows[: len(stored)] == stored
