import pytest
import torch
from torch.testing import assert_close

from iclscope.models.quick import products

pytestmark = pytest.mark.skipif(
    not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="This PyTorch has no oneDNN."
)


@pytest.mark.parametrize(("inputs", "outputs"), [(24, 72), (72, 24), (1, 1)])
@pytest.mark.parametrize("strided", [False, True])
def test_onednns_product_and_gradients_agree_with_float64(monkeypatch, inputs, outputs, strided):
    monkeypatch.setattr(products, "onednn_is_quicker", lambda: True)
    monkeypatch.setattr(products, "_WORTHWHILE", 0)
    x, weight = torch.randn(5, 14, inputs), torch.randn(2 * outputs, inputs)
    x, pull = (
        x[:, 1::2] if strided else x[:, :7].contiguous(),
        torch.randn(outputs, 7, 5).permute(2, 1, 0),
    )

    def results(multiply, dtype):
        leaves = [t.to(dtype).detach().requires_grad_() for t in (x, weight)]
        out = multiply(leaves[0], leaves[1][outputs:])
        return out, [t.double() for t in (out, *torch.autograd.grad(out, leaves, pull.to(dtype)))]

    out, found = results(products.multiply, torch.float32)
    assert "Product" in out.grad_fn.name()
    assert_close(found, results(torch.nn.functional.linear, torch.float64)[1], atol=1e-4, rtol=0)
