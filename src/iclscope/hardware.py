"""The device, precision and threads of a run."""

import ctypes
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from iclscope.errors import UserError
from iclscope.version import __version__

_MIN_SPEEDUP = 2.0  # Of bfloat16 products. Below it, the casts around them eat the gain.


@dataclass(frozen=True)
class Hardware:
    """Precision, threads and the attention kernel all change the rounding, so a resumed run keeps
    them."""

    device: str
    precision: str
    threads: int
    name: str
    own_attention: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bfloat16" else torch.float32

    def threaded(self) -> AbstractContextManager[None]:
        return threaded(self.threads)

    def autocast(self) -> torch.autocast:
        kind = torch.device(self.device).type
        return torch.autocast(kind, torch.bfloat16, enabled=self.precision == "bfloat16")


@contextmanager
def threaded(count: int) -> Iterator[None]:
    """Use so many threads, and afterwards as many as before."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def choose_hardware(device: str, precision: str) -> Hardware:
    """Resolve `auto` in the keys `device` and `train.precision` for this machine."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", device):
        raise UserError(f"device={device} is not an option. Choose from auto, cpu, cuda, cuda:N.")
    if device == "cpu":
        name = cpu_name()
    elif (torch.device(device).index or 0) < torch.cuda.device_count():
        name = torch.cuda.get_device_name(device)
    else:
        raise UserError(
            f"device={device} is not available: PyTorch sees {torch.cuda.device_count()} CUDA "
            "devices. Use device=cpu, or install a CUDA build of PyTorch on a machine with a GPU."
        )
    if precision == "auto":
        precision = "bfloat16" if _bfloat16_pays(device) else "float32"
    return Hardware(device, precision, torch.get_num_threads(), name)


def typical_seconds(work: Callable[[], object], device: str, budget: float = 0.3) -> float:
    """The median time that `work` takes, over about `budget` seconds after one untimed try."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 50 and sum(times[1:]) < budget):
        start = time.perf_counter()
        work()
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def keep_freed_memory() -> None:
    """Have glibc reuse freed blocks of up to 32 MB rather than return them to the kernel.

    Otherwise every step maps its activations afresh, and a small model spends a large share of its
    time in page faults. This changes the whole process, so it is for programs, not libraries.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 2**25)
        libc.mallopt(trim_threshold, 2**30)


def _bfloat16_pays(device: str) -> bool:
    if device != "cpu":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # On one thread, so that other work on the machine is unlikely to change the answer.
    with threaded(1):
        return _product_seconds(torch.float32) > _MIN_SPEEDUP * _product_seconds(torch.bfloat16)


def _product_seconds(dtype: torch.dtype) -> float:
    x, w = torch.ones(1024, 256, dtype=dtype), torch.ones(256, 256, dtype=dtype)
    return typical_seconds(lambda: torch.nn.functional.linear(x, w), "cpu", budget=0.1)


def cpu_name() -> str:
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return str(capabilities.get("cpu_name") or platform.processor() or platform.machine())


def versions() -> dict[str, str]:
    return {
        "iclscope": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
