import json
import subprocess
import sys

# In place of training, say what a library that inspects standard input would find there.
_WORKER = """
import os, runpy, stat, sys, types

def serve(ticket, say):
    return f"{ticket.strip()} {stat.S_ISFIFO(os.fstat(0).st_mode)} {sys.stdin.read()!r}"

sys.modules["iclscope.sweeps.jobs"] = types.SimpleNamespace(serve=serve)
runpy.run_module("iclscope.sweeps.worker", run_name="__main__")
"""


def test_a_job_finds_standard_input_empty_and_not_the_pipe_that_a_thread_is_reading():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _WORKER], **pipes) as worker:
        print("ticket", file=worker.stdin, flush=True)
        assert json.loads(worker.stdout.readline()) == ["answer", "ticket False ''"]
    assert worker.returncode == 0
