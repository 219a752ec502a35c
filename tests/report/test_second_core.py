import subprocess
import sys
import time

import pytest

from iclscope.report.figures import figures_of
from iclscope.report.second_core import figures_drawn_meanwhile


@pytest.mark.slow
def test_it_draws_the_figure_that_the_first_process_would(finished):
    first = next(iter(figures_of(finished.read())))
    with figures_drawn_meanwhile(finished.path) as drawn:
        give_up = time.monotonic() + 120
        while not drawn and time.monotonic() < give_up:
            time.sleep(0.05)
    assert set(drawn[first]) == {"svg", "pdf", "png"}
    assert drawn[first]["pdf"] == (finished.figures / f"{first}.pdf").read_bytes()


def test_its_failure_leaves_the_figures_to_the_first_process(tmp_path, capfd):
    with figures_drawn_meanwhile(tmp_path / "no run") as drawn:
        pass
    assert (drawn, *capfd.readouterr()) == ({}, "", "")


@pytest.mark.slow
def test_drawing_a_stored_run_needs_no_pytorch(finished):
    program = (
        "import sys; from pathlib import Path; from iclscope.report.figures import figures_of; "
        "from iclscope.runs.folder import RunFolder; "
        "[draw() for draw in figures_of(RunFolder(Path(sys.argv[1])).read()).values()]; "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, finished.path], check=True)
