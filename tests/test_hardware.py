from operator import attrgetter

import pytest
import torch

from iclscope.errors import UserError
from iclscope.hardware import Hardware, choose_hardware, full_precision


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
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.allow_tf32

    before = settings()
    with Hardware("cuda", "float32", 1, "").in_use():
        assert settings() == (True, False)
    assert settings() == before == (False, True)


@pytest.mark.parametrize(
    ("place", "name", "value"),
    [
        ("cudnn", "allow_tf32", True),
        ("cudnn", "allow_tf32", False),
        ("cuda.matmul", "allow_tf32", True),
        ("cuda.matmul", "fp32_precision", "tf32"),
        ("mkldnn.matmul", "fp32_precision", "bf16"),
    ],
)
def test_in_full_precision_a_model_may_use_cudnns_own_flags(place, name, value):
    kernels = attrgetter("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul")(torch.backends)

    def precisions():
        return [kernel.fp32_precision for kernel in kernels]

    owner, first = attrgetter(place)(torch.backends), precisions()
    default = getattr(owner, name)
    setattr(owner, name, value)
    try:
        before = precisions()
        with full_precision():
            with torch.backends.cudnn.flags(enabled=False):
                assert not torch.backends.cudnn.enabled
            assert set(precisions()) <= {"ieee", "none"}
            assert not torch.backends.cudnn.allow_tf32
            assert not torch.backends.cuda.matmul.allow_tf32
        assert (precisions(), getattr(owner, name)) == (before, value)
    finally:
        setattr(owner, name, default)
        for kernel, precision in zip(kernels, first, strict=True):
            kernel.fp32_precision = precision
