import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from iclscope.models import build_model
from iclscope.models.config import ModelConfig
from iclscope.prompts import Layout


def make(layout, **keys):
    config = ModelConfig(kind="lstm", layers=2, width=6, **keys)
    return build_model(config, layout, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("tied", [False, True])
def test_it_is_the_textbook_recurrence(tied, device):
    model = make(Layout(5, 5, 8, first_answer=1, answer_stride=3), tied=tied).double()
    tokens = torch.randint(5, (3, 8, 1))
    x = model.embedding.answers[tokens[..., 0]] * 6**0.5
    for inward, onward, *biases in model.blocks.all_weights:
        h = c = torch.zeros(3, 6).double()
        outputs = []
        for step in x.unbind(1):
            i, f, g, o = (step @ inward.T + h @ onward.T + sum(biases)).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            outputs.append(h := o.sigmoid() * c.tanh())
        x = torch.stack(outputs, 1)
    expected = F.layer_norm(x, [6]) @ (model.embedding.answers if tied else model.head.weight).T
    model, tokens = model.to(device), tokens.to(device)
    assert_close(model(tokens).cpu(), expected[:, 1::3])
    assert_close(model(tokens, query_only=True).cpu(), expected[:, -1:])


def test_its_weights_come_from_its_generator_alone():
    state = torch.get_rng_state()
    first, second = (make(Layout(5, 5, 8)) for _ in range(2))
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert torch.get_rng_state().equal(state)
