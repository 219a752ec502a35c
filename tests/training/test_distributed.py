"""What is decided before the processes meet. `tests/integrations` starts real ones."""

from datetime import timedelta

import pytest
import torch

from iclscope.errors import UserError
from iclscope.training import distributed


@pytest.fixture(autouse=True)
def _under_torchrun(monkeypatch):
    started = {"TORCHELASTIC_RUN_ID": "run", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    for name, value in started.items():
        monkeypatch.setenv(name, value)


def test_more_processes_than_gpus_are_refused(tiny_config, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
    monkeypatch.setattr("iclscope.hardware._fault_of", lambda _: None)
    config = tiny_config("device=cuda")
    with (
        pytest.raises(UserError, match="Lower --nproc-per-node"),
        distributed.process_group(config),
    ):
        pass


def test_the_others_will_wait_out_a_long_reading(tiny_config, monkeypatch):
    asked = {}
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda _, **k: asked.update(k))
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    with distributed.process_group(tiny_config()):
        assert asked["timeout"] > timedelta(hours=12)
