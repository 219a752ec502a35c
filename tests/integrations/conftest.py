import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def loops():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("loops.py"))))


@pytest.fixture
def reference(loops):
    """IVON's mean and curvature from a plain loop, on whole batches."""
    model = loops.Net()
    return loops.plain(model, loops.ivon(model))
