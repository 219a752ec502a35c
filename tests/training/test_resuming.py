"""A stored run goes on from its own config, whatever its recipe has become."""

import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from iclscope.runs.folder import RunFolder
from iclscope.settings import flatten
from iclscope.training.recipes import RECIPES, load_config
from iclscope.training.stored import stored_config

STORED = Path(__file__).parents[1] / "runs/format-1/first-edition"
# The release wrote each folder there from this command, which leaves keys to the recipe.
SMALL = [
    *("device=cpu", "task.p=3", "task.tasks=4", "train.steps=2", "train.precision=float32"),
    *("model.layers=1", "model.width=4", "model.heads=1", "model.mlp_ratio=1"),
    *("readings.prompts=8", "laplace.samples=2"),
]

pytestmark = pytest.mark.usefixtures("short_probes", "unshaped")


@pytest.fixture(autouse=True)
def _unreported(monkeypatch):
    """A report would take most of each run here, and none is read."""
    monkeypatch.setattr("iclscope.training.loop.measure_for_report", lambda *_: None)
    monkeypatch.setattr("iclscope.report.page.write_report", lambda *_: None)


@pytest.mark.parametrize("posterior", ["laplace", "ivon"])
def test_the_command_that_began_a_run_resumes_it(cli, tmp_path, posterior):
    folder = RunFolder(shutil.copytree(STORED / posterior, tmp_path / "run"))
    keys, before = [*SMALL, f"posterior={posterior}"], folder.config_file.read_bytes()
    assert stored_config(folder) != load_config("grok", keys)
    result = cli("run", "grok", *keys, "--out", folder.path)
    assert (result.status, "keeps the settings" in result.err) == (0, True)
    assert folder.read().steps == [0, 2]
    assert folder.config_file.read_bytes() == before


def test_so_does_a_file_that_names_the_recipe(cli):
    shutil.copytree(STORED / "laplace", "run")
    Path("mine.yaml").write_text("recipe: grok\n")
    assert cli("run", "mine.yaml", *SMALL, "--out", "run").status == 0


def test_another_command_is_still_refused(cli):
    shutil.copytree(STORED / "laplace", "run")
    result = cli("run", "grok", *SMALL, "seed=1", "--out", "run")
    assert (result.status, "holds a different run" in result.err) == (2, True)


def test_a_command_that_says_less_than_a_format_1_run_was_given_is_refused(refusal):
    shutil.copytree(STORED / "laplace", "run")
    fewer = [key for key in SMALL if key != "model.mlp_ratio=1"]
    assert "model.mlp_ratio=1, not 4" in refusal("run", "grok", *fewer, "--out", "run")


@pytest.mark.slow
def test_a_new_folder_gets_the_current_recipe(cli):
    for _ in range(2):
        result = cli("run", "grok", *SMALL, "--out", "run")
        assert (result.status, "keeps the settings" in result.err) == (0, False)
    assert stored_config(RunFolder(Path("run"))) == load_config("grok", SMALL)


@pytest.mark.slow
def test_a_widened_sweep_keeps_the_settings_of_its_runs(ask):
    sweep = ("sweep", "grok", *SMALL, "--no-reports", "--workers", 0, "--out", "out")
    (planned,) = ask(*sweep, "seed=0", "--dry-run")["runs"]
    Path("out").mkdir()
    Path("out/sweep.json").write_text('{"format_version": 1, "runs": []}')
    shutil.copytree(STORED / "laplace", planned["dir"])
    runs = ask(*sweep, "seed=0..1")["runs"]
    assert [run["status"] for run in runs] == ["finished"] * 2
    old, new = (flatten(asdict(stored_config(RunFolder(Path(run["dir"]))))) for run in runs)
    assert new == old | {"seed": 1}


def test_the_longest_run_that_was_allowed_still_is():
    assert load_config("grok", ["train.steps=1000000"]).train.steps == 10**6
    assert load_config("grok", ["train.steps=2000000", "posterior=ivon"]).train.steps == 2 * 10**6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "status"), [([], 0), (["muon.lr=0.5"], 2), (["posterior=ivon"], 2), (["seed=1"], 2)]
)
def test_a_run_outlasts_any_retuning_of_its_recipe(cli, monkeypatch, keys, status):
    assert cli("run", "grok", *SMALL, "--out", "run").status == 0
    retuned = Path("grok.yaml").absolute()
    retuned.write_text(RECIPES["grok"].read_text().replace("lr: 0.015", "lr: 0.5\n  momentum: 0.5"))
    monkeypatch.setitem(RECIPES, "grok", retuned)
    result = cli("run", "grok", *SMALL, *keys, "--out", "run")
    assert (result.status, "keeps the settings" in result.err) == (status, status == 0)


@pytest.mark.parametrize(
    ("first", "then"), [(["grok", "seed=1"], "grok"), (["grok"], "grok-short")]
)
def test_a_command_that_says_less_or_names_another_recipe_is_another_run(cli, refusal, first, then):
    assert cli("run", *first, *SMALL, "--out", "run").status == 0
    assert "holds a different run" in refusal("run", then, *SMALL, "--out", "run")


def test_a_sweep_that_gains_a_key_keeps_its_finished_runs(ask):
    sweep = ("sweep", "grok", *SMALL, "--no-reports", "--workers", 0, "--out", "out")
    (before,) = ask(*sweep)["runs"]
    plan = ask(*sweep, "muon.lr=1.5e-2,0.03", "--dry-run")["runs"]
    assert [run["status"] for run in plan] == ["finished", "planned"]
    assert plan[0]["dir"] == before["dir"]
