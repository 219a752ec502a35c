"""Only the user's own command can make iclscope run a file."""

import shutil
from pathlib import Path

import pytest

from iclscope import load_model, load_readings
from iclscope.runs.folder import RunFolder
from iclscope.training.loop import train
from iclscope.training.recipes import load_config

EXAMPLE = Path(__file__).parents[3] / "examples/markov.py"


@pytest.fixture(scope="module")
def _trained(tiny_markov, tmp_path_factory):
    folder = RunFolder(tmp_path_factory.mktemp("markov"))
    train(load_config("grok", tiny_markov), folder)
    return folder.path


@pytest.fixture
def theirs(_trained, cli, undrawn):
    """A run whose config names code in its own folder, which leaves a mark if it is imported."""
    folder = shutil.copytree(_trained, Path("theirs").absolute())
    code, config = folder / "theirs.py", folder / "config.yaml"
    code.write_text(f"open('mark', 'w').close()\n{EXAMPLE.read_text('utf-8')}", "utf-8")
    config.write_text(config.read_text().replace(str(EXAMPLE.resolve()), str(code)))
    return folder


@pytest.mark.slow
def test_reading_a_folder_runs_none_of_its_code(theirs, ask):
    assert "generalising" in ask("show", theirs)["finding"]
    assert load_model(theirs).layout.classes == 3
    assert len(load_readings(theirs)) == 8
    assert not Path("mark").exists()


def test_what_needs_its_code_asks_and_then_does_as_told(theirs, ask, refusal):
    name = f"{theirs}/theirs.py:Markov"
    assert f"add --task {name}" in refusal("probe", theirs, "context")
    assert f"add --task {name}" in refusal("probe", theirs, "context", "--task", "modular")
    assert f"add task={name}" in refusal("run", theirs / "config.yaml")
    assert f"add task={name}" in refusal("sweep", theirs / "config.yaml", "seed=1,2")
    assert f"add task={name}" in refusal("export", theirs / "config.yaml", "--out", "data")
    assert "a different run" in refusal("run", "grok", "--out", theirs)
    assert not Path("mark").exists()
    assert ask("probe", theirs, "context", "--task", name)["rows"]
    assert Path("mark").exists()


@pytest.mark.parametrize(
    "text", ["task: NAME", "Task.Family: NAME", "when:\n  seed=0:\n    task.family: NAME"]
)
def test_no_config_file_can_name_code(theirs, refusal, text):
    Path("run.yaml").write_text(text.replace("NAME", f"{theirs}/theirs.py:Markov"))
    refusal("run", "run.yaml")
    assert not Path("mark").exists()


@pytest.mark.slow
def test_ones_own_copy_stands_in_until_it_changes(theirs, ask, refusal):
    mine = Path(shutil.copy(EXAMPLE, "mine.py"))
    resume = ("run", theirs / "config.yaml", "task=mine:Markov", "--out", theirs)
    assert ask(*resume)["steps"] == 12
    mine.write_text(mine.read_text("utf-8") + "\n# Changed.\n", "utf-8")
    assert "mine.py has changed since" in refusal(*resume)
    assert ask("probe", theirs, "context", "--task", "mine:Markov")["rows"]
    mine.write_text(mine.read_text("utf-8").replace("length=length", "length=9"), "utf-8")
    assert "was not built for" in refusal("probe", theirs, "context", "--task", "mine:Markov")
    assert not Path("mark").exists()
