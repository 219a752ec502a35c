#!/usr/bin/env python3
"""Set iclscope up in ./.venv, then run it.

python3 bootstrap.py run grok     any iclscope command
python3 bootstrap.py test         the tests; further arguments go to pytest
python3 bootstrap.py dev          only the set-up for tests, linters and benchmarks
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = Path(os.environ.get("ICLSCOPE_VENV", ROOT / ".venv")).resolve()
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PEERS = ROOT / "tests" / "peers.txt"

TORCH = "torch==2.13.0"
CPU_BUILDS = "https://download.pytorch.org/whl/cpu"


def say(message):
    print(message, file=sys.stderr, flush=True)


def attempt(*command):
    """Whether the command succeeds. What it prints is dropped."""
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def install(*arguments):
    command = [PYTHON, "-m", "pip", "install", "--quiet", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        say("\n".join(done.stderr.splitlines()[-15:]))
        sys.exit("Error: pip failed, as above. Check the network and the disk, and try again.")


def install_torch():
    """On Linux the default build brings gigabytes of CUDA, which only an NVIDIA GPU can use."""
    has_gpu = shutil.which("nvidia-smi") and attempt("nvidia-smi", "-L")
    if has_gpu or sys.platform != "linux":
        install(TORCH)
    elif not attempt(PYTHON, "-m", "pip", "install", f"{TORCH}+cpu"):  # From pip's own sources.
        install(f"{TORCH}+cpu", "--extra-index-url", CPU_BUILDS)


def install_project(extra):
    """uv is minutes quicker on the `dev` extra, but ignores pip's settings, so it is opt-in."""
    target = ["--editable", f"{ROOT}[{extra}]" if extra else ROOT]
    if os.environ.get("ICLSCOPE_INSTALLER") == "uv":
        install("uv")
        if attempt(PYTHON, "-m", "uv", "pip", "install", "--python", PYTHON, *target):
            return
        say("uv failed. Trying pip.")
    install(*target)


def extra_for(arguments):
    """The extra that a command needs, or "" for none. `dev` includes the others."""
    if arguments[0] in ("test", "dev"):
        return "dev"
    for backend in ("ray", "slurm"):
        if f"--on {backend}" in " ".join(arguments).lower().replace("=", " "):
            return backend
    lambada = arguments[0] == "reproduce" and "lambada" in map(str.lower, arguments)
    return "llm" if arguments[0] == "audit" or lambada else ""


def set_up(extra):
    """Do nothing if the environment was already made from these requirements."""
    requirements = (ROOT / "pyproject.toml").read_bytes() + PEERS.read_bytes()
    digest = hashlib.sha256(requirements + f"{TORCH} {ROOT}".encode()).hexdigest()[:12]
    ready = {name: HOME / f"ready-{name or 'core'}-{digest}" for name in ("", extra, "dev")}
    if ready[extra].exists() or ready["dev"].exists():
        return
    say(f"Setting up {HOME}. This takes a minute or two, once.")
    if not (PYTHON.exists() and attempt(PYTHON, "-m", "pip", "--version")):
        try:
            venv.create(HOME, with_pip=True, symlinks=os.name != "nt")
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"Error: {HOME} could not be made ({error}). On Debian, install python3-venv.")
    install_torch()
    install_project(extra)
    if extra == "dev":
        install("--no-deps", "--requirement", PEERS)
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
        sys.exit(subprocess.call(command))
    os.execv(PYTHON, command)  # So that Ctrl-C and kill reach the run itself.


if __name__ == "__main__":
    main(sys.argv[1:])
