"""What is made from a head's features is the model's own prediction, or the model is refused."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from iclscope.calls.heads import Head, find_head
from iclscope.calls.isolation import isolated_eval

BIAS = torch.tensor([1.0, -2.0, 0.5])
ENDS = torch.tensor([4, 0, 2, 2, 1, 3])


class Finished(nn.Module):
    """A body and a head, with `finish` of the head's result as its output."""

    def __init__(self, finish, head=None):
        super().__init__()
        self.body, self.head, self.finish = nn.Linear(4, 8), head or nn.Linear(8, 3), finish

    def forward(self, x):
        return self.finish(self.head(self.body(x).tanh()))


class Cosine(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.normalize(x, dim=-1))


def same(z):
    return z


def followed(model, x):
    with isolated_eval(model):
        head = find_head(model, x)
        return head.readout()(head.run(x).features)


@pytest.mark.parametrize(
    ("finish", "logits"),
    [
        (lambda z: z / 0.05, None),
        (lambda z: z.mul_(-3), None),
        (lambda z: z * BIAS + 1000 * BIAS, None),
        (lambda z: 30 * (z / 30).tanh(), None),
        (lambda z: (4 * z).tanh() / 2 + BIAS, None),
        (lambda z: z.clamp(-50, 50), None),
        (lambda z: z.masked_fill(BIAS < 0, -torch.inf), None),
        (lambda z: z[..., :2], None),
        (lambda z: z[:, -1], None),
        (lambda z: z[:, 1::2] / 3, None),
        (lambda z: z[torch.arange(6), ENDS].tanh(), None),
        (lambda z: z[torch.arange(5) < ENDS[:, None]], None),
        (lambda z: z.transpose(0, 1), None),
        (lambda z: z.transpose(1, 2), same),
        (lambda z: z.flatten(0, 1), same),
        (lambda z: (z.sum(), z), same),
        (lambda z: (2 * z - 1).sigmoid(), lambda z: 2 * z - 1),
    ],
)
def test_it_follows_what_comes_after_the_head(finish, logits, device):
    model, x = Finished(lambda z: finish(z.cpu())).to(device), torch.randn(6, 5, 4, device=device)
    expected = (logits or finish)(model.head(model.body(x).tanh()).cpu())
    assert_close(followed(model, x).cpu(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("ending", ["softmax", "log_softmax"])
@pytest.mark.parametrize("rows", [slice(None), -1])
def test_it_sees_through_a_softmax(ending, rows):
    model = Finished(lambda z: getattr(z[:, rows] / 0.3 + BIAS, ending)(-1))
    x = torch.randn(6, 5, 4)
    assert_close(getattr(followed(model, x), ending)(-1), model(x), rtol=1e-4, atol=1e-5)


def test_a_head_of_zeros_does_not_hide_the_scale_or_the_position():
    model, x = Finished(lambda z: 7 * z[torch.arange(6), ENDS]), torch.randn(6, 5, 4)
    nn.init.zeros_(model.head.weight), nn.init.zeros_(model.head.bias)
    with isolated_eval(model):
        features = (head := find_head(model, x)).run(x).features
        nn.init.normal_(model.head.weight)
        assert_close(head.readout()(features), model(x))


def test_a_temperature_that_is_learned_is_followed():
    model, x = Finished(lambda z: z / model.temperature), torch.randn(6, 4)
    head = Head(model, model.head)
    for model.temperature in (1.0, 0.9):
        with isolated_eval(model):
            features = head.run(x).features
            assert_close(head.readout()(features), model(x))


def test_a_hook_that_changes_the_heads_result_is_part_of_it():
    model, x = Finished(same), torch.randn(6, 4)
    model.head.register_forward_hook(lambda _, __, z: z.flip(-1) + BIAS)
    assert_close(followed(model, x), model(x))


def test_a_head_that_accelerate_has_offloaded_is_read():
    import accelerate

    model, x = Finished(same), torch.randn(6, 4)
    expected = model(x)
    assert accelerate.cpu_offload(model, torch.device("cpu")).head.weight.is_meta
    assert_close(followed(model, x), expected)


def test_some_classes_keep_their_scale_and_bias():
    model, x = Finished(lambda z: (z * BIAS).tanh() + BIAS), torch.randn(6, 4)
    with isolated_eval(model):
        head = find_head(model, x)
        assert_close(head.readout().restricted([2, 0])(head.run(x).features), model(x)[:, [2, 0]])


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Finished(lambda z: z.mean(1)), "output is not that of head"),
        (Finished(lambda z: z.cumsum(1)), "output is not that of head"),
        (Finished(lambda z: z.flip(-1)), "output is not that of head"),
        (Finished(lambda z: z + torch.arange(5)[:, None]), "output is not that of head"),
        (Finished(nn.functional.softplus), "output is not that of head"),
        (Finished(nn.LayerNorm(3)), "output is not that of head"),
        (Finished(same, Cosine(8, 3)), "a Cosine, is not a linear map"),
    ],
)
def test_what_it_cannot_follow_is_refused(model, words):
    with pytest.raises(ValueError, match=words):
        followed(model, torch.randn(6, 5, 4))
