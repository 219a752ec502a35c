import pytest
import torch

from iclscope.errors import UserError
from iclscope.hardware import Hardware, choose_hardware


@pytest.fixture
def old_card(monkeypatch):
    """PyTorch lists it, and has no kernel for it."""

    def ones(*size, device="cpu"):
        if device != "cpu":
            raise RuntimeError("CUDA error: no kernel image is available for execution\nMore.")
        return torch.zeros(*size)

    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GTX 1080")


@pytest.mark.usefixtures("old_card")
def test_a_gpu_that_runs_no_kernel_is_passed_over_or_refused():
    with pytest.warns(UserWarning, match="no kernel image"):
        assert choose_hardware("auto", "float32").device == "cpu"
    with pytest.raises(UserError, match=r"no kernel image.*device=cpu"):
        choose_hardware("cuda", "float32")


def test_apples_gpu_is_offered_where_it_exists(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match="Apple silicon"):
        choose_hardware("mps", "auto")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_hardware("mps", "auto").precision == "float32"


def test_a_gpu_run_is_repeatable_and_in_true_float32_and_then_as_before():
    def settings():
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.rnn.fp32_precision

    before = settings()
    with Hardware("cuda", "float32", 1, "").in_use():
        assert settings() == (True, "ieee")
    assert settings() == before == (False, "tf32")
