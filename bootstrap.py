#!/usr/bin/env python3
"""Set iclscope up in ./.venv, then run it.

python3 bootstrap.py run grok     any iclscope command
python3 bootstrap.py test         the tests; further arguments go to pytest
python3 bootstrap.py dev          only the set-up for tests, linters and benchmarks
"""

import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = Path(os.environ.get("ICLSCOPE_VENV", ROOT / ".venv")).resolve()
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PEERS = ROOT / "tests" / "peers.txt"

TESTED = "torch==2.13.0"
OLDEST = "torch>=2.11"  # For a Python or a system that the tested release has no build for.
WHEELS = ("--only-binary", ":all:")  # So that nothing needs a compiler.


def say(message):
    print(message, file=sys.stderr, flush=True)


def call(*command):
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)


def pip(*arguments):
    return call(PYTHON, "-m", "pip", "install", "--quiet", *WHEELS, *arguments)


def uv(*arguments):
    if call(PYTHON, "-m", "uv", "--version").returncode:
        check(pip("uv"))
    options = ("--python", PYTHON, "--no-binary", "iclscope", *WHEELS)  # It would not build ours.
    return call(PYTHON, "-m", "uv", "pip", "install", *options, *arguments)


def install(*arguments):
    """uv is minutes quicker on the `dev` extra, but ignores pip's settings, so it is opt-in."""
    if os.environ.get("ICLSCOPE_INSTALLER") == "uv" and not (done := uv(*arguments)).returncode:
        return done
    return pip(*arguments)


def check(done, advice="Check the network and the disk, and try again."):
    if done.returncode:
        say("\n".join(done.stderr.splitlines()[-15:]))
        sys.exit(f"Error: the installation failed, as above. {advice}")


def cuda_backend():
    """The build for this machine's NVIDIA GPUs, in uv's words, or None if it has none.

    uv's `auto` goes by the driver alone. CUDA 12.6 is the last build for cards older than Turing.
    """
    if not shutil.which("nvidia-smi") or call("nvidia-smi", "-L").returncode:
        return None
    cards = call("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").stdout
    is_old = any(float(card) < 7.5 for card in re.findall(r"^\d+\.\d$", cards, re.MULTILINE))
    return "cu126" if is_old else "auto"


def torch_sources():
    """The ways to install PyTorch here, best first, each as an installer and its arguments.

    PyPI's build has no CUDA on Windows. On Linux it has gigabytes of it, for recent cards only.
    """

    def from_pytorch(backend):
        return [(uv, release, f"--torch-backend={backend}") for release in (TESTED, OLDEST)]

    from_pypi = [(install, release) for release in (TESTED, OLDEST)]
    if chosen := os.environ.get("ICLSCOPE_TORCH", "").lower():
        return from_pypi if chosen == "pypi" else from_pytorch(chosen)
    if backend := cuda_backend():
        return from_pytorch(backend) + from_pypi * (sys.platform == "linux" and backend == "auto")
    if sys.platform == "linux":
        return [(pip, f"{TESTED}+cpu"), *from_pytorch("cpu")]  # pip's own sources may have it.
    return from_pypi


def install_torch():
    """A PyTorch that is already there stays, since somebody may have chosen it."""
    if not call(PYTHON, "-c", "import importlib.metadata as m; m.version('torch')").returncode:
        return
    if sys.platform == "darwin" and platform.machine() == "x86_64":
        sys.exit(
            f"Error: iclscope needs {OLDEST}, and PyTorch has had no build for Intel Macs since "
            "2.2. If this Mac has Apple silicon, run this with an arm64 Python."
        )
    for installer, *arguments in torch_sources():
        if not (done := installer(*arguments)).returncode:
            return
    check(
        done,
        f"PyTorch may have no build for Python {platform.python_version()} on this system: see "
        "https://pytorch.org/get-started/locally. If download.pytorch.org is out of reach, set "
        "ICLSCOPE_TORCH=pypi to take PyPI's build, which on Linux is several gigabytes.",
    )


def install_optional():
    """Ray and the peers come late to a new Python. The tests that need a missing one skip."""
    missing = ["ray"] if install("--editable", f"{ROOT}[ray]").returncode else []
    if install("--no-deps", "--requirement", PEERS).returncode:
        peers = re.findall(r"^[^#\s]+", PEERS.read_text(encoding="utf-8"), re.MULTILINE)
        missing += [peer for peer in peers if install("--no-deps", peer).returncode]
    if missing:
        say(f"Tests will skip where they need these, which did not install: {', '.join(missing)}.")


def extra_for(arguments):
    """The extra that a command needs, or "" for none."""
    if arguments[0] in ("test", "dev"):
        return "dev"
    for backend in ("ray", "slurm"):
        if f"--on {backend}" in " ".join(arguments).lower().replace("=", " "):
            return backend
    pretrained = {"lambada", "bayes-language-models"} & set(map(str.lower, arguments))
    if any(word.partition("=")[0] == "--server" for word in arguments):
        return "server"
    if arguments[0] == "reproduce" and "monitors" in map(str.lower, arguments):
        return "studies"
    names_model = any(word.startswith("--model") for word in arguments)
    on_draws = arguments[0] in ("bayes", "explain") and names_model
    return "llm" if arguments[0] in ("audit", "predict") or on_draws or pretrained else ""


def set_up(extra):
    """Do nothing if the environment was already made from these requirements."""
    requirements = (ROOT / "pyproject.toml").read_bytes() + PEERS.read_bytes()
    digest = hashlib.sha256(requirements + f"{TESTED} {ROOT}".encode()).hexdigest()[:12]
    ready = {name: HOME / f"ready-{name or 'core'}-{digest}" for name in ("", extra, "dev")}
    if ready[extra].exists() or (ready["dev"].exists() and extra != "ray"):
        return
    say(f"Setting up {HOME}. This takes a minute or two, once.")
    if not PYTHON.exists() or call(PYTHON, "-m", "pip", "--version").returncode:
        try:
            venv.create(HOME, with_pip=True, symlinks=os.name != "nt")
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"Error: {HOME} could not be made ({error}). On Debian, install python3-venv.")
    install_torch()
    check(
        install("--editable", f"{ROOT}[{extra}]" if extra else ROOT),
        "Check the network and the disk. If a package has no build for this Python, remove "
        f"{HOME} and run this with an older one.",
    )
    if extra == "dev":
        install_optional()
    ready[""].touch()
    ready[extra].touch()


def main(arguments):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Error: iclscope needs Python 3.11 or newer. Run this with such a python3.")
    if not arguments:
        sys.exit(__doc__)
    set_up(extra_for(arguments))
    if arguments[0] == "dev":
        return
    if arguments[0] == "test":
        os.chdir(ROOT)
        os.environ["OMP_NUM_THREADS"] = "1"  # The cores go to separate test processes.
        parallel = ["--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
        command = [PYTHON, "-m", "pytest", *parallel, *arguments[1:]]
    else:
        command = [PYTHON, "-P", "-m", "iclscope", *arguments]  # -P: import nothing from here.
    if os.name == "nt":
        signal.signal(signal.SIGINT, lambda *_: None)  # Or Ctrl-C would kill it as it saves.
        sys.exit(subprocess.call(command))
    os.execv(PYTHON, command)  # So that Ctrl-C and kill reach the run itself.


if __name__ == "__main__":
    main(sys.argv[1:])
