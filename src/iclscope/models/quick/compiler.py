"""Building our C kernels for one shape of model, and keeping them for the next run."""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
import uuid
import warnings
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from iclscope.files.atomic import write_atomically
from iclscope.hardware import cpu_features
from iclscope.identity import fingerprint

_SOURCES = Path(__file__).parent
_QUOTED = 600  # Characters of a compiler's error.
_FLAGS = (
    "-O3",
    "-march=native",
    "-shared",
    "-fPIC",
    "-fno-semantic-interposition",
    "-fno-tree-vectorize",
    "-fno-math-errno",
    "--param=avoid-fma-max-bits=0",
)


def compiled(source: str, sizes: Mapping[str, int]) -> ctypes.CDLL | None:
    """The library of a C file of this package. If it cannot be built, None and a warning."""
    options = [*_FLAGS, *(f"-D{name}={size:d}" for name, size in sizes.items())]
    for threading in (["-fopenmp"], []):  # Apple's compiler has no OpenMP.
        try:
            compiler = shlex.split(os.environ.get("CC") or "cc")
            return _library([*compiler, *options, *threading, str(_SOURCES / source), "-lm"])
        except subprocess.CalledProcessError as error:
            said = error.stderr.decode(errors="replace").strip()[:_QUOTED]
            reason = said or f"it exited with {error.returncode}"
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            reason = str(error)
    warnings.warn(
        "The C compiler did not build the quicker kernels, so PyTorch's are used. Install a "
        f"compiler or name it in CC, or set train.compile=none. The error was: {reason}",
        stacklevel=2,
    )
    return None


def _library(command: list[str]) -> ctypes.CDLL:
    """A kept library's name ends in its checksum, since loading a damaged one kills the process."""
    stem = _kept_stem(command)
    with suppress(OSError):
        for kept in stem.parent.glob(f"{stem.name}-*.so"):
            if kept == _kept_file(stem, kept.read_bytes()):
                return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = Path(folder, "kernels.so")
        subprocess.run([*command, "-o", built], check=True, capture_output=True, timeout=120)
        library = ctypes.CDLL(str(built))
        with suppress(OSError):  # With nowhere to keep it, the next run builds it again.
            content = built.read_bytes()
            stem.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            own = stem.with_name(uuid.uuid4().hex)  # Others may be building it too.
            write_atomically(own, content)
            own.replace(_kept_file(stem, content))
        return library


def _kept_file(stem: Path, content: bytes) -> Path:
    return stem.with_name(f"{stem.name}-{zlib.crc32(content):08x}.so")


def _kept_stem(command: list[str]) -> Path:
    """Named by all that goes into it. That includes the CPU, since machines may share a home."""
    compiler = shutil.which(command[0])
    installed_at = Path(compiler).stat().st_mtime_ns if compiler else None
    sources = [source.read_text("utf-8") for source in sorted(_SOURCES.glob("*.c"))]
    name = fingerprint(command, installed_at, sources, repr(sorted(cpu_features().items())))
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = os.environ.get("ICLSCOPE_KERNELS") or Path(caches, "iclscope")
    return Path(folder, name).absolute()
