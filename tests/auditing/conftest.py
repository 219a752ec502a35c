"""An audit is tested on the tiny models and tokenizers that the scorers are."""

import pytest

from tests.llm.conftest import (  # noqa: F401
    build,
    bytewise,
    chatty,
    gpt,
    plain,
    rows,
    saved,
    serve,
    write_csv,
)


@pytest.fixture
def _no_figures(monkeypatch):
    monkeypatch.setattr("iclscope.auditing.report.figures.draw", lambda _: {})
