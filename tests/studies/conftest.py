import pytest

from iclscope.studies import training
from tests.llm.conftest import build, bytewise, gpt, saved  # noqa: F401


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """A folder for studies, in which those of one module share their runs."""
    return tmp_path_factory.mktemp("studies")


@pytest.fixture
def unsaved(monkeypatch):
    """A study makes its figure, but does not render it, which takes longer than a tiny run."""

    def make_folder(figure, folder, name):
        folder.mkdir(parents=True, exist_ok=True)
        return ""

    monkeypatch.setattr("iclscope.studies.reproduce.save_figure", make_folder)


@pytest.fixture
def as_if_trained(monkeypatch):
    """A study gives the verdicts of its own rules, though its tiny runs have learned nothing."""
    monkeypatch.setattr("iclscope.studies.reproduce.nothing_was_learned", lambda _: False)


@pytest.fixture
def paper_plan(ask, monkeypatch):
    """The configs that a study plans at the paper's scale, for one seed. They are not timed."""

    def plan(name):
        points = []
        monkeypatch.setattr(training, "plan_sweep", lambda found, _: points.extend(found) or {})
        assert ask("reproduce", name, "--scale", "paper", "--seeds", 0, "--dry-run")["claims"] == []
        return [point.job.config for point in points]

    return plan
