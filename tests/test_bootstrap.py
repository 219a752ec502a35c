"""What `bootstrap.py` would install on machines that the tests do not run on."""

import runpy
import tomllib
from pathlib import Path
from subprocess import CompletedProcess
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Set up on a pretended machine, where only what `offers` accepts can be installed."""

    def set_up(system, card=None, chip="x86_64", offers=lambda _: True, extra="", **environment):
        installed = []

        def call(*command):
            words = list(map(str, command))
            if words[0] == "nvidia-smi":
                return CompletedProcess(command, 0, f"{card}\n", "")
            line = " ".join(words[words.index(":all:") + 1 :]) if "install" in words else None
            works = offers(line) if line else "-c" not in words
            installed.extend([line] * bool(line and works))
            return CompletedProcess(command, int(not works), "", "No matching distribution")

        script = runpy.run_path(str(ROOT / "bootstrap.py"))["set_up"].__globals__
        script |= {
            "call": call,
            "HOME": tmp_path,
            "PYTHON": Path(__file__),  # Anything that exists.
            "os": SimpleNamespace(environ=environment),
            "shutil": SimpleNamespace(which=lambda _: card),
        }
        with monkeypatch.context() as patch:
            patch.setattr("sys.platform", system)
            patch.setattr("platform.machine", lambda: chip)
            script["set_up"](extra)
        return installed

    return set_up


@pytest.mark.parametrize(
    ("system", "options", "torch"),
    [
        ("linux", {}, "torch==2.13.0+cpu"),
        ("linux", {"offers": lambda line: "2.13" not in line}, "torch>=2.11 --torch-backend=cpu"),
        ("linux", {"card": "9.0"}, "torch==2.13.0 --torch-backend=auto"),
        ("linux", {"card": "9.0", "offers": lambda line: "backend" not in line}, "torch==2.13.0"),
        ("linux", {"card": "8.6\n6.1"}, "torch==2.13.0 --torch-backend=cu126"),
        ("linux", {"card": "9.0", "ICLSCOPE_TORCH": "cpu"}, "torch==2.13.0 --torch-backend=cpu"),
        ("win32", {"card": "12.0"}, "torch==2.13.0 --torch-backend=auto"),
        ("win32", {}, "torch==2.13.0"),
        ("darwin", {"chip": "arm64", "offers": lambda line: "2.13" not in line}, "torch>=2.11"),
    ],
)
def test_each_machine_gets_a_build_of_pytorch_that_runs_on_it(machine, system, options, torch):
    assert machine(system, **options) == [torch, f"--editable {ROOT}"]


def test_a_machine_with_no_gpu_never_gets_cuda_unasked(machine):
    with pytest.raises(SystemExit, match="set ICLSCOPE_TORCH=pypi"):
        machine("linux", offers=lambda line: "cpu" not in line)


def test_an_intel_mac_is_told_why_not(machine):
    with pytest.raises(SystemExit, match="no build for Intel Macs"):
        machine("darwin")


def test_a_peer_with_no_build_is_named_and_the_others_are_installed(machine, capsys):
    installed = machine("linux", extra="dev", offers=lambda s: not ("hmm" in s or "peers.txt" in s))
    assert any("ivon-opt" in line for line in installed)
    assert "did not install: hmmlearn" in capsys.readouterr().err


def test_the_oldest_pytorch_is_the_projects_own_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert runpy.run_path(str(ROOT / "bootstrap.py"))["OLDEST"] in project["dependencies"]
