from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from iclscope.errors import UserError
from iclscope.models import build_model, model_config
from iclscope.models.sites import activations, patched, site_names
from iclscope.models.transformer import Block
from iclscope.prompts import Layout

EXAMPLES = Path(__file__).parents[2] / "examples"
LAYOUT = Layout(5, 5, 8, first_answer=1, answer_stride=3)
TOKENS = torch.randint(5, (3, 8, 1), generator=torch.Generator().manual_seed(0))
KINDS = ["transformer", "lstm", f"{EXAMPLES}/gru.py:GRU", f"{EXAMPLES}/mamba.py:Mamba"]


def make(kind="transformer"):
    config = model_config(kind)(kind=kind, width=16, init_std=0.3)
    return build_model(config, LAYOUT, torch.Generator().manual_seed(0)).eval()


def test_the_transformers_sites_add_up_as_their_names_say():
    model = make()
    sites = activations(model, TOKENS)
    inner = ["blocks.0.heads", "blocks.0.attention", "blocks.0.mlp", "blocks.0"]
    assert list(sites) == ["embedding", *inner, *(name.replace("0", "1") for name in inner)]
    added = sites["blocks.0"] + sites["blocks.1.attention"] + sites["blocks.1.mlp"]
    assert_close(sites["blocks.1"], added)
    assert_close(model.blocks[1].mix(sites["blocks.1.heads"]), sites["blocks.1.attention"])
    assert_close(model.head(model.norm(added[:, LAYOUT.answers])), model(TOKENS))


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.rpartition(":")[2])
@torch.no_grad()
def test_a_sites_own_value_changes_no_output_and_another_does(kind):
    model = make(kind)
    before, sites = model(TOKENS), activations(model, TOKENS)
    assert len(sites) >= 2
    assert torch.equal(model(TOKENS), before)
    for name, value in sites.items():
        assert value.shape == (3, 8, 16)
        with patched(model, {name: lambda _, own=value: own}):
            assert torch.equal(model(TOKENS), before)
        with patched(model, {name: lambda own: own.flip(0)}):
            assert not torch.allclose(model(TOKENS), before), name
    assert torch.equal(model(TOKENS), before)


def test_a_language_models_table_of_positions_is_no_site():
    import transformers

    config = transformers.GPT2Config(vocab_size=5, n_embd=8, n_layer=1, n_head=2)
    names = site_names(transformers.GPT2LMHeadModel(config), TOKENS[:1, :, 0])
    assert {"transformer.wte", "transformer.h.0.attn", "transformer.h.0"} <= set(names)
    assert not {"transformer.wpe", "transformer.h.0.mlp.c_fc", "lm_head"} & set(names)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"blocks.0.atention": abs}, "not a site of this model. Did you mean blocks.0.attention?"),
        ({"embedding": lambda x: x[0]}, r"returned shape \(8, 16\), and the site has shape \(3,"),
        ({"embedding": lambda x: None}, "returned None"),
        ({"embedding": torch.zeros(3)}, "is a Tensor. Pass a function"),
        ({"blocks.0.pattern": abs}, "a layer, but not one of the sites"),
        (["embedding"], "a dict from a site to a function"),
    ],
)
def test_a_wrong_edit_is_named_and_leaves_no_hook(edits, message):
    model = make()
    with pytest.raises(UserError, match=message), patched(model, edits):
        model(TOKENS)
    assert model.is_unchanged()


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (TOKENS[0], r"have shape \(8, 1\)"),
        (TOKENS.repeat(1, 2, 1), "length of at most 8"),
        (TOKENS.numpy(), "are a ndarray"),
        (TOKENS.float(), "of type torch.float32"),
        (TOKENS + 1, "run from 1 to 5"),
    ],
)
@pytest.mark.usefixtures("unshaped")
def test_wrong_tokens_are_named(tokens, message):
    with pytest.raises(UserError, match=message):
        activations(make(), tokens)


def test_a_site_that_runs_twice_or_never_is_not_listed():
    class Looped(Block):
        def forward(self, x):
            return x + self.attention(self.attend(self.attend(x)))

    model = make()
    model.blocks[0].__class__ = Looped
    assert site_names(model)[:4] == [
        "embedding",
        "blocks.0.attention",
        "blocks.0",
        "blocks.1.heads",
    ]
