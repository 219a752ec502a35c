"""What only real processes can show: kills, the lock, and what the start-up imports."""

import signal
import subprocess
import sys

import pytest

from iclscope.runs.folder import RunFolder
from iclscope.training.loop import train

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.mark.slow
@pytest.mark.parametrize("posterior", ["laplace", "ivon"])
@pytest.mark.usefixtures("unshaped", "undrawn")
def test_a_killed_run_resumes_bit_for_bit_and_has_one_writer(
    cli, tiny, tiny_config, outcome, tmp_path, posterior
):
    keys = [f"posterior={posterior}", "train.steps=160", "readings.every=16"]
    arguments = ["run", "grok", *tiny, *keys, "--out", str(tmp_path / "broken")]
    for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        command = [sys.executable, "-m", "iclscope", *arguments]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            readings = (line for line in process.stderr if "accuracy" in line)
            next(readings), next(readings)
            process.send_signal(signal.SIGSTOP)
            try:
                second, shown = cli(*arguments), cli("show", tmp_path / "broken")
            finally:
                process.send_signal(number)
                process.send_signal(signal.SIGCONT)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == status
        assert (second.status, shown.status) == (2, 0)
        assert "Another process is writing" in second.err
        assert "not redrawn" in shown.err
    assert "Resuming at step" in cli(*arguments).err
    train(tiny_config(*keys), whole := RunFolder(tmp_path / "whole"))
    assert outcome(RunFolder(tmp_path / "broken")) == outcome(whole)


def test_the_command_line_starts_without_pytorch():
    code = "import sys, iclscope.cli.app; print({'torch', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
