import shutil
from pathlib import Path

import pytest

from iclscope.comparing import page as comparison
from iclscope.runs.folder import RunFolder
from iclscope.training.loop import train
from iclscope.training.recipes import load_config

STORED = Path(__file__).parents[1] / "runs/format-1"


@pytest.fixture
def figures(monkeypatch):
    drawn = {}
    monkeypatch.setattr(comparison, "save_figure", lambda f, _, name: drawn.update({name: f}))
    return drawn


@pytest.mark.slow
def test_runs_of_every_kind_share_a_page_and_are_only_read(ask, figures, finished, tiny_regression):
    train(load_config("regression", tiny_regression), real := RunFolder(Path("real")))
    hostile = shutil.copytree(STORED / "ivon", Path("_<b>$x$"))
    before = sorted(hostile.rglob("*"))
    record = ask("show", finished.path, hostile, STORED / "monitor", real.path)
    assert [run["steps"] for run in record["runs"][:2]] == [12, 4]
    first, second, _ = figures["classes"].axes[2].lines
    assert list(first.get_ydata()) == finished.read().series("ood_val", "epistemic")
    assert second.get_label() == "2: _<b>$x$"
    (line,) = figures["numbers"].axes[0].lines
    assert line.get_ydata()[-1] == record["runs"][3]["final"][record["runs"][3]["held_out"]]["loss"]
    page = Path(record["report"]).read_text(encoding="utf-8")
    assert ("<b>" in page, "<code>posterior</code>" in page) == (False, True)
    assert 'href="../finished/report.html"' in page
    assert sorted(hostile.rglob("*")) == before


def test_a_comparison_replaces_only_a_comparison(cli, refusal, figures, finished):
    pair, report = ("show", STORED / "ivon", STORED / "laplace"), finished.report.read_bytes()
    assert "is not a comparison" in refusal(*pair, "--out", finished.path)
    assert finished.report.read_bytes() == report
    assert "not a run folder" in refusal(*pair, "absent")
    assert not Path("comparison").exists()
    assert (cli(*pair).status, cli(*pair, finished.path).status) == (0, 0)
    assert "3 runs compared" in Path("comparison/report.html").read_text(encoding="utf-8")


def test_too_many_runs_are_refused(refusal):
    copies = [shutil.copytree(STORED / "monitor", Path(str(n))) for n in range(25)]
    assert "more than the 24" in refusal("show", *copies)
