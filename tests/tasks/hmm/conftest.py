from pathlib import Path

import pytest

GINC = Path(__file__).parents[4] / "shared" / "data" / "ginc"


@pytest.fixture
def released():
    if not GINC.exists():
        pytest.skip("needs the released GINC data")
    return GINC
