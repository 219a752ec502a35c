import pytest

from iclscope.studies import training


@pytest.fixture
def paper_plan(ask, monkeypatch):
    """The configs that a study plans at the paper's scale, for one seed. They are not timed."""

    def plan(name):
        cells = []
        monkeypatch.setattr(training, "plan_sweep", lambda found, _: cells.extend(found) or {})
        assert ask("reproduce", name, "--scale", "paper", "--seeds", 0, "--dry-run")["claims"] == []
        return [cell.job.config for cell in cells]

    return plan
