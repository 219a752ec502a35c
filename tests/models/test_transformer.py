import math

import pytest
import torch
from torch.testing import assert_close

from iclscope.models import build_model
from iclscope.models.config import ModelConfig
from iclscope.models.quick.transformer import QuickTransformer
from iclscope.models.transformer import Transformer
from iclscope.prompts import Layout

LAYOUTS = [Layout(5, 5, 8, first_answer=1, answer_stride=3), Layout(6, 5, 8, fields=3)]


def make(layout, kind=build_model, **keys):
    config = ModelConfig(layers=2, width=8, heads=2, init_std=0.5, **keys)
    return kind(config, layout, torch.Generator().manual_seed(0))


def by_the_book(model, tokens):
    """The same network for one prompt, with look-ups, rotation matrices and a plain softmax."""
    layout, embedding, length = model.layout, model.embedding, len(tokens)
    rows = [t for t in (embedding.answers, embedding.others) if t is not None]
    tables = torch.cat(rows).view(layout.fields, layout.vocabulary, -1).flip(0)
    x = sum(tables[field][tokens[:, field]] for field in range(layout.fields))
    turns = torch.eye(4, dtype=x.dtype).repeat(length, 1, 1)
    if embedding.positions is not None:
        x = x + embedding.positions
    elif model.config.positions == "rotary":
        for t in range(length):
            for i, angle in enumerate((t, t / 100)):
                c, s = math.cos(angle), math.sin(angle)
                turns[t, 2 * i : 2 * i + 2, 2 * i : 2 * i + 2] = torch.tensor([[c, -s], [s, c]])
    future = torch.ones(length, length).triu(1).bool()
    for index, block in enumerate(model.blocks):
        if index or model.config.first_attention:
            h, heads = block.attention_norm(x), []
            for part in (slice(0, 4), slice(4, 8)):
                q, k, v = (h @ f.weight[part].T for f in (block.query, block.key, block.value))
                q, k = (torch.einsum("tij,tj->ti", turns, vectors) for vectors in (q, k))
                heads.append((q @ k.T / 2).masked_fill(future, -math.inf).softmax(-1) @ v)
            x = x + block.mix(torch.cat(heads, -1))
        u = block.up(block.mlp_norm(x))
        if model.config.mlp == "gated":
            x = x + block.down(u[:, :32] / (1 + (-u[:, :32]).exp()) * u[:, 32:])
        else:
            x = x + block.down(u.clamp(min=0))
    return model.head(model.norm(x))[layout.answers]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("positions", ["rotary", "learned", "none"])
@pytest.mark.parametrize(
    "keys", [{}, {"tied": True}, {"mlp": "gated", "first_attention": False}], ids=str
)
@pytest.mark.parametrize("kind", [Transformer, QuickTransformer])
def test_logits_and_gradients_agree_with_a_plain_implementation(kind, layout, positions, keys):
    model = make(layout, kind, positions=positions, **keys).double()
    model.takes_shortcuts = True
    matrices = (weight for weight in model.blocks.parameters() if weight.ndim == 2)
    assert sum(weight.numel() for weight in matrices) == model.config.block_weights
    for weight in model.parameters():  # Norms and positions start out constant.
        weight.data += 0.2 * torch.randn_like(weight)
    tokens = torch.randint(layout.vocabulary, (3, 8, layout.fields))
    actual, expected = model(tokens), torch.stack([by_the_book(model, row) for row in tokens])
    assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    assert_close(model(tokens, query_only=True), actual[:, -1:])
    grads = [
        torch.autograd.grad(y.sin().sum(), list(model.parameters())) for y in (actual, expected)
    ]
    assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_answer_does_not_depend_on_what_follows_it(layout, device):
    model = make(layout).to(device)
    tokens = torch.randint(layout.vocabulary, (3, 8, layout.fields), device=device)
    early = model(tokens[:, :5])
    assert_close(early, model(tokens)[:, : early.shape[1]], atol=1e-4, rtol=1e-4)


def test_a_tied_read_out_is_the_answers_table(device):
    model = make(LAYOUTS[1], tied=True).to(device)
    assert model.head.weight is model.embedding.answers


def test_building_a_model_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    make(LAYOUTS[0])
    assert torch.equal(before, torch.get_rng_state())
