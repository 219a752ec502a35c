import pytest

from tests.llm.conftest import build, bytewise, gpt, plain, saved, serve  # noqa: F401


@pytest.fixture
def undrawn_diagnosis(monkeypatch):
    monkeypatch.setattr("iclscope.bayes_test.page.save_figure", lambda *_: "")
