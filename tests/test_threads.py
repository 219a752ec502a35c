import ctypes
import os
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from iclscope import threads
from iclscope.hardware import Hardware
from iclscope.threads import sharing_cores, threads_with_a_core

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="GNU's OpenMP runtime.")


@pytest.fixture(autouse=True)
def _nothing_set(monkeypatch):
    for name in threads._USERS_OWN:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(threads, "_SAMPLE_SECONDS", 0.01)


@pytest.fixture
def load(monkeypatch):
    """The kernel reports that `load.waiting` of our threads have no core."""
    state = SimpleNamespace(waiting=0.0, samples=0)

    def seconds_waited():
        state.samples += 1
        return {"1": state.waiting * time.monotonic()}

    monkeypatch.setattr(threads, "_seconds_waited", seconds_waited)
    monkeypatch.setattr(threads, "_SLEEPING_SECONDS", 0.05)
    return state


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def native_threads():
    return len(list(threads._TASKS.iterdir()))


def ours():
    return {thread.name for thread in threading.enumerate() if thread.name.startswith("iclscope-")}


@on_linux
def test_on_a_busy_machine_openmp_has_more_threads_than_cores_and_afterwards_as_before(load):
    load.waiting, before = 2.5, native_threads()
    with Hardware("cpu", "float32", 1, "").in_use():
        assert eventually(lambda: native_threads() >= before + 2 + os.cpu_count())
        assert eventually(lambda: (threads_with_a_core(8), threads_with_a_core(2)) == (5, 1))
        load.waiting = 0
        assert eventually(lambda: ours() == {"iclscope-load"} and threads_with_a_core(8) == 8)
    assert not ours()
    assert eventually(lambda: native_threads() <= before)


@on_linux
def test_on_a_quiet_machine_nothing_changes(load, monkeypatch):
    held = []
    monkeypatch.setattr(threads, "_hold_idle_team", held.append)
    with sharing_cores(), sharing_cores():
        assert eventually(lambda: load.samples > 6)
        assert sum(thread.name == "iclscope-load" for thread in threading.enumerate()) == 1
        assert threads_with_a_core(8) == 8
    assert not held


@on_linux
def test_the_kernels_own_count_of_waiting_is_read():
    if not (threads._TASKS / str(threading.get_native_id()) / "schedstat").exists():
        pytest.skip("This kernel keeps no such count.")
    assert threads._seconds_waited()[str(threading.get_native_id())] >= 0
    assert hasattr(threads._openmp(), "GOMP_parallel")


@on_linux
def test_a_kernel_that_does_not_say_is_taken_to_be_busy(monkeypatch, tmp_path):
    monkeypatch.setattr(threads, "_TASKS", tmp_path)
    with sharing_cores():
        assert eventually(lambda: "iclscope-idle" in ours())


@pytest.mark.parametrize("name", ["OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"])
def test_the_users_own_way_of_waiting_is_kept(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    with sharing_cores():
        assert not ours()


def test_llvms_runtime_does_not_spin_and_afterwards_is_as_before(monkeypatch):
    blocktimes = [200]
    runtime = SimpleNamespace(
        omp_get_thread_num=None,
        kmp_get_blocktime=lambda: blocktimes[-1],
        kmp_set_blocktime=blocktimes.append,
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: runtime)
    with sharing_cores():
        assert blocktimes == [200, 0]
    assert blocktimes == [200, 0, 200]


@on_linux
def test_every_command_shares_the_cores(cli, monkeypatch):
    seen = []
    monkeypatch.setattr("iclscope.cli.app.app", lambda **_: sys.exit(seen.append(ours())))
    cli("theory")
    assert "iclscope-load" in seen[0]
