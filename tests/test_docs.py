import re
import warnings
from pathlib import Path

import pytest

from iclscope.monitor import rule
from iclscope.training.recipes import load_config

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


def test_the_python_on_the_posteriors_page_runs_and_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    with warnings.catch_warnings(action="error", category=UserWarning):
        exec(blocks("docs/posteriors.md", "python"), names)
    assert (names["u"].log_probs.argmax(-1) == names["y"]).float().mean() > 0.9


def test_the_monitor_page_runs_and_gives_the_thresholds_in_use(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        exec(blocks("docs/monitor.md", "python"), {})
    page = (ROOT / "docs/monitor.md").read_text(encoding="utf-8")
    for classes, numbers in zip(rule.CLASSES, rule.NUMBERS, strict=True):
        assert f"| {classes} | {numbers} |".replace("inf", "not used") in page


def test_the_mixture_and_the_python_on_the_concepts_page_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.json").write_text(blocks("docs/concepts.md", "json"), encoding="utf-8")
    names = {}
    exec(blocks("docs/concepts.md", "python"), names)
    assert names["belief"].posterior[0, 0] > 0.9


def test_the_python_on_the_linear_page_runs():
    names = {}
    exec(blocks("docs/linear.md", "python"), names)
    assert names["accuracy"][0] < 0.5 < names["accuracy"][-1]


def test_the_class_on_the_extending_page_trains_and_loads_as_the_runs_page_says(
    cli, undrawn, tiny_untasked
):
    Path("shift.py").write_text(blocks("docs/extending.md", "python"), encoding="utf-8")
    assert cli("run", "grok", "task=shift:Shift", *tiny_untasked, "--out", "runs/grok").status == 0
    names = {}
    exec(blocks("docs/runs.md", "python"), names)
    assert (names["table"].step.max(), names["model"].head.out_features) == (12, 7)


@pytest.mark.parametrize(("overrides", "steps"), [([], 2000), (["posterior=ivon"], 9000)])
def test_the_example_file_means_what_it_says(tmp_path, overrides, steps):
    path = tmp_path / "example.yaml"
    path.write_text(blocks("docs/configuration.md", "yaml"), encoding="utf-8")
    config = load_config(str(path), overrides)
    assert (config.seed, config.task.tasks, config.train.steps) == (3, 64, steps)
