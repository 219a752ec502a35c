"""The device, precision and threads of a run."""

import ctypes
import os
import platform
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from iclscope.errors import UserError
from iclscope.threads import sharing_cores
from iclscope.version import __version__

_BFLOAT16_UNITS = ("avx512_bf16", "amx_bf16", "bf16")  # The last is Arm's.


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

    @contextmanager
    def in_use(self, strict: bool = True) -> Iterator[None]:
        """With its threads, and on CUDA with repeatable kernels and true float32."""
        with threaded(self.threads), sharing_cores(), ExitStack() as stack:
            if self.device.startswith("cuda"):
                stack.enter_context(_deterministic(strict))
                stack.enter_context(full_precision())
            yield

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
    """Resolve `auto` in the key `device`. A `precision` of `auto` is bfloat16 if the device has
    units for it."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if fault := _fault_of(device):
            warnings.warn(f"The GPU is left unused, since {fault}", stacklevel=2)
            device = "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9][0-9]?))?", device):
        raise UserError(
            f"device={device} is not an option. Choose from auto, cpu, cuda, cuda:N, mps."
        )
    if device == "cpu":
        name = cpu_name()
    elif device == "mps":
        if not torch.backends.mps.is_available():
            raise UserError("device=mps needs a Mac with Apple silicon. Use device=cpu.")
        name = "Apple GPU"
    elif (torch.device(device).index or 0) < torch.cuda.device_count():
        name = torch.cuda.get_device_name(device)
    else:
        raise UserError(
            f"device={device} is not available: PyTorch sees {torch.cuda.device_count()} CUDA "
            "devices. Use device=cpu, or install a CUDA build of PyTorch on a machine with a GPU."
        )
    if device.startswith("cuda") and (fault := _fault_of(device)):
        raise UserError(f"device={device} cannot be used, since {fault} Or use device=cpu.")
    if precision == "auto":
        precision = "bfloat16" if _has_bfloat16(device) else "float32"
    return Hardware(device, precision, torch.get_num_threads(), name)


def typical_seconds(work: Callable[[], object], device: str, budget: float = 0.3) -> float:
    """The median time that `work` takes, over about `budget` seconds after one untimed try."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 50 and sum(times[1:]) < budget):
        start = time.perf_counter()
        work()
        if device != "cpu":
            torch.accelerator.synchronize(device)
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


@contextmanager
def full_precision() -> Iterator[None]:
    """Products of float32 numbers in float32, where PyTorch may be set to use TF32 or bfloat16.

    PyTorch has older switches beside its newer ones, and reading an older one raises where they
    disagree, as `cudnn.flags` does. So both kinds are set, and both are put back.
    """
    backends: Any = torch.backends
    kernels = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    kernels += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with ExitStack() as stack:
        for kernel in kernels:
            stack.callback(_set_precision, kernel, kernel.fp32_precision)
        with suppress(RuntimeError):
            if (matmul := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, matmul)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if backends.cudnn.allow_tf32:
                stack.callback(setattr, backends.cudnn, "allow_tf32", True)
                backends.cudnn.allow_tf32 = False
        for kernel in kernels:
            if kernel.fp32_precision != "none":
                _set_precision(kernel, "ieee")
        yield


def _set_precision(kernel: Any, precision: str) -> None:
    """A switch that is left alone goes on following `torch.backends.fp32_precision`."""
    if kernel.fp32_precision != precision:
        kernel.fp32_precision = precision


@contextmanager
def _deterministic(strict: bool) -> Iterator[None]:
    """Unless `strict`, an operation that has no deterministic kernel only warns."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    options: Any = torch.utils.deterministic
    before = torch.get_deterministic_debug_mode(), options.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("error" if strict else "warn")
    options.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before[0])
        options.fill_uninitialized_memory = before[1]


def _fault_of(device: str) -> str | None:
    """PyTorch also lists a GPU that is too old for its build, or for the driver."""
    try:
        torch.ones(2, device=device).sum().item()
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        return f"a kernel failed on it ({reason}). Install a PyTorch build that suits the card."
    return None


def _has_bfloat16(device: str) -> bool:
    if device == "cpu":
        return any(map(cpu_features().get, _BFLOAT16_UNITS))
    return device != "mps" and torch.cuda.get_device_capability(device) >= (8, 0)


def cpu_features() -> Mapping[str, object]:
    return getattr(torch.cpu, "get_capabilities", dict)()


def cpu_name() -> str:
    return str(cpu_features().get("cpu_name") or platform.processor() or platform.machine())


def versions() -> dict[str, str]:
    return {
        "iclscope": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
