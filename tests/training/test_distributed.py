"""What is decided before the processes meet. `tests/integrations` starts real ones."""

from datetime import timedelta

import pytest
import torch

import iclscope
from iclscope.errors import UserError
from iclscope.training import distributed
from tests.pretend_gpu import pretend_gpu


@pytest.fixture(autouse=True)
def _under_torchrun(monkeypatch):
    started = {"TORCHELASTIC_RUN_ID": "run", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    for name, value in (started | {"LOCAL_RANK": "1"}).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_process_touches_no_gpu_but_its_own(tiny, monkeypatch, tmp_path, device):
    def meet(backend, **_):
        raise InterruptedError(backend)

    monkeypatch.setattr(torch.distributed, "init_process_group", meet)
    with pretend_gpu("cuda", count=2) as gpu, pytest.raises(InterruptedError, match="nccl"):
        iclscope.run("grok", [*tiny, f"device={device}"], out=tmp_path)
    assert gpu.touched == {1}


def test_more_processes_than_gpus_are_refused(tiny, tmp_path):
    with pretend_gpu("cuda"), pytest.raises(UserError, match="Lower --nproc-per-node"):
        iclscope.run("grok", [*tiny, "device=cuda"], out=tmp_path)


def test_the_others_will_wait_out_a_long_reading(tiny_config, monkeypatch):
    asked = {}
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda _, **k: asked.update(k))
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    with distributed.process_group(tiny_config()):
        assert asked["timeout"] > timedelta(hours=12)
