"""An audit is tested on the scorers' tiny models, and on simulated ones whose truth is known."""

from contextlib import ExitStack

import numpy as np
import pytest

import iclscope
from benchmarks.bounds import simulating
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


@pytest.fixture
def simulate():
    """Audits a file of a population, whose model stays in place for `predict`."""
    with ExitStack() as stack:

        def audit(population, **options):
            audit.model = stack.enter_context(simulating(population))
            drawn = population.file(np.random.default_rng(0))
            return iclscope.audit(
                drawn, "simulated", **{"shots": 0, "ship": population.ship} | options
            )

        yield audit
