"""Keeping PyTorch's threads from wasting the cores when other programs want them too.

Between two operations, OpenMP's threads wait for each other by spinning. That is quickest on a
quiet machine. On a busy one, a thread spins through its turn on a core while the one that it waits
for has none, and the work takes ten times as long. So here they sleep while the cores are busy.
That changes no result by a bit, whereas another number of threads would change PyTorch's rounding.

OpenMP's own variables cannot do this: they are read once, when PyTorch is imported.
"""

import ctypes
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_USERS_OWN = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")
_TASKS = Path("/proc/self/task")
_SAMPLE_SECONDS = 0.2  # Spent spinning, to see whether the cores are busy.
_SLEEPING_SECONDS = 5.0  # If they are, before the next look.
_BUSY = 0.2  # Threads waiting for a core, on average. Spinning loses about that share of the time.

_watching = threading.Lock()
_missing_cores = 0  # As the watcher last found.


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Inside, OpenMP's threads do not spin on cores that other programs are waiting for.

    It also works as a decorator. A way of waiting that the user has set is left as it is.
    """
    with ExitStack() as stack:
        if not any(name in os.environ for name in _USERS_OWN):
            stack.enter_context(_without_blocktime())
            if sys.platform == "linux" and _watching.acquire(blocking=False):
                stack.callback(_watching.release)
                stack.enter_context(_in_background(_watch, "iclscope-load"))
        yield


def threads_with_a_core(wanted: int) -> int:
    """So many of `wanted` threads would not wait for a core, as `sharing_cores` last found.

    It is only for work that gives the same bits on any number of threads.
    """
    return max(1, wanted - _missing_cores)


@contextmanager
def _without_blocktime() -> Iterator[None]:
    """LLVM's and Intel's runtimes, as on macOS and Windows, can simply be told not to spin."""
    runtime = _openmp()
    if runtime is None or not hasattr(runtime, "kmp_set_blocktime"):
        yield
        return
    before = runtime.kmp_get_blocktime()
    runtime.kmp_set_blocktime(0)
    try:
        yield
    finally:
        runtime.kmp_set_blocktime(before)


def _watch(done: threading.Event) -> None:
    """GNU's runtime, as on Linux, is put to sleep by a thread that watches the load."""
    global _missing_cores
    while not done.is_set():
        waiting = _threads_waiting(done)
        if waiting > _BUSY:
            _missing_cores = math.ceil(waiting)
            with _in_background(_hold_idle_team, "iclscope-idle"):
                done.wait(_SLEEPING_SECONDS)
            _missing_cores = 0


def _threads_waiting(done: threading.Event) -> float:
    """How many of this process's threads wait for a core, on average over the next moment."""
    began, before = time.monotonic(), _seconds_waited()
    if done.wait(_SAMPLE_SECONDS):
        return 0
    after = _seconds_waited()
    if not after:  # This kernel does not say, and sleeping is the safe way to wait.
        return 1
    waited = sum(seconds - before.get(thread, 0) for thread, seconds in after.items())
    return waited / (time.monotonic() - began)


def _seconds_waited() -> dict[str, float]:
    """For each thread of this process, how long it has been ready to run and had no core."""
    waited = {}
    for path in _TASKS.glob("*/schedstat"):
        with suppress(OSError):  # The thread has just ended.
            waited[path.parent.name] = int(path.read_bytes().split()[1]) / 1e9
    return waited


def _hold_idle_team(done: threading.Event) -> None:
    """Hold a team of threads that does nothing, and has more members than there are cores.

    GNU's runtime has no call that stops the spinning. But as its manual says of GOMP_SPINCOUNT, a
    wait is cut from 300,000 spins to 100 while it has more threads than the machine has cores. A
    team lasts for as long as the thread that started it.
    """
    runtime = _openmp()
    if runtime is not None and not hasattr(runtime, "kmp_set_blocktime"):
        runtime.GOMP_parallel(runtime.omp_get_thread_num, None, (os.cpu_count() or 1) + 1, 0)
        done.wait()


@contextmanager
def _in_background(work: Callable[[threading.Event], None], name: str) -> Iterator[None]:
    """Run `work` in a thread. On leaving, set the event that it is given, and wait for its end."""
    done = threading.Event()
    thread = threading.Thread(target=work, args=[done], name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _openmp() -> ctypes.CDLL | None:
    """The OpenMP runtime that PyTorch has loaded, if it has."""
    with suppress(OSError):
        runtime = ctypes.CDLL("libiomp5md.dll" if sys.platform == "win32" else None)
        if hasattr(runtime, "omp_get_thread_num"):
            return runtime
    return None
