"""No quick path hides a hook, a replaced layer, a subclass or an edit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import iclscope
from iclscope.errors import UserError
from iclscope.hardware import Hardware
from iclscope.models import build_model, edits
from iclscope.models.config import ModelConfig
from iclscope.models.embedding import Embedding
from iclscope.models.quick.transformer import QuickTransformer
from iclscope.models.transformer import Block, Transformer
from iclscope.prompts import Layout
from iclscope.training.compiling import install_kernels
from iclscope.training.config import TrainConfig

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="No C compiler.")

LAYOUT = Layout(5, 5, 8)
LAYERS = ["attention_norm", "query", "key", "value", "mix", "mlp_norm", "up", "down"]
TOKENS = torch.randint(5, (3, 8, 1), generator=torch.Generator().manual_seed(0))


def make(mlp="gated", quick=True):
    """With no positions, its first block can also project the table in place of the tokens."""
    config = ModelConfig(width=16, heads=2, mlp=mlp, positions="none", init_std=0.3)
    model = build_model(config, LAYOUT, torch.Generator().manual_seed(0))
    model.takes_shortcuts = True
    if quick:
        install_kernels(model, TrainConfig(), Hardware("cpu", "float32", 1, "", True))
    return model


def layer_by_layer(model):
    """The model's outputs from calling each of its layers once, on the whole prompt."""
    x = model.embedding(TOKENS)
    for block in model.blocks:
        h = block.attention_norm(x)
        parts = (layer(h).unflatten(-1, (2, 8)) for layer in (block.query, block.key, block.value))
        heads = [part.transpose(1, 2) for part in parts]
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + block.mix(mixed.transpose(1, 2).flatten(2))
        h = block.up(block.mlp_norm(x))
        x = x + block.down(
            nn.functional.silu(h[..., :64]) * h[..., 64:]
            if block.config.mlp == "gated"
            else h.relu()
        )
    return model.head(model.norm(x))


def by_position(_layer, _inputs, output):
    return output * torch.linspace(0.5, 2, 8)[:, None]


@pytest.mark.slow
@pytest.mark.parametrize("quick", [True, False])
@pytest.mark.parametrize("mlp", ["gated", "relu"])
def test_a_hook_on_any_layer_takes_effect_until_it_is_removed(mlp, quick):
    model = make(mlp, quick)
    before = model(TOKENS)
    for name in ["embedding", *(f"blocks.{i}.{layer}" for i in (0, 1) for layer in LAYERS)]:
        with model.get_submodule(name).register_forward_hook(by_position):
            hooked = model(TOKENS)
            assert_close(hooked, layer_by_layer(model), atol=1e-4, rtol=1e-4)
        assert not torch.allclose(hooked, before, atol=1e-3), name
    assert torch.equal(model(TOKENS), before)


@pytest.mark.parametrize("mlp", ["gated", "relu"])
def test_what_a_hook_keeps_of_up_is_not_overwritten(mlp):
    model, kept = make(mlp), []
    model.blocks[0].up.register_forward_hook(lambda _, inputs, out: kept.extend([*inputs, out]))
    model(TOKENS)
    assert_close(kept[1], kept[0] @ model.blocks[0].up.weight.T)


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
    ],
)
def test_other_kinds_of_hook_fire(register):
    model, fired = make(), []
    with register(model.blocks[0].up, lambda layer, *_: fired.append(layer)):
        model(TOKENS).sum().backward()
    assert fired.count(model.blocks[0].up) == 1


def test_a_hook_that_changes_a_blocks_input_reaches_its_attention():
    model, twin = make(quick=False), make(quick=False)
    model.blocks[0].register_forward_pre_hook(lambda _, args: (args[0].flip(1), *args[1:]))
    assert_close(model(TOKENS), twin(TOKENS.flip(1)))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("up", lambda old: Doubling(16, 128, bias=False)),
        ("value", lambda old: nn.Linear(16, 16)),
        ("down", lambda old: nn.Sequential(old, nn.Tanh())),
        ("mlp_norm", lambda old: nn.RMSNorm(16)),
        ("mlp_norm", lambda old: nn.LayerNorm(16, eps=1.0, bias=False)),
        ("mix", lambda old: vars(old).update(forward=torch.tanh) or old),
    ],
)
def test_a_replaced_layer_is_called(name, replacement):
    model = make()
    setattr(model.blocks[0], name, replacement(getattr(model.blocks[0], name)))
    assert_close(model(TOKENS), layer_by_layer(model), atol=1e-4, rtol=1e-4)


def test_a_subclass_of_the_block_is_followed():
    class WithoutMLP(Block):
        def feed_forward(self, h):
            return 0 * h

    model, twin = make(), make()
    model.blocks[0].__class__ = WithoutMLP
    twin.blocks[0].down.weight.data.zero_()
    assert_close(model(TOKENS), twin(TOKENS), atol=1e-4, rtol=1e-4)


def test_the_quick_path_was_written_for_these_files():
    assert edits.edited_files() == {}, "See models/edits.py."


def test_a_patched_function_takes_effect_in_a_model_that_is_already_built(monkeypatch):
    model = make()
    before = model(TOKENS)
    monkeypatch.setattr(Block, "feed_forward", lambda block, x: 0 * x)
    assert not torch.allclose(model(TOKENS), before, atol=1e-3)
    assert type(make()) is Transformer


def test_an_edit_that_only_large_values_show_is_trained_and_is_another_run(
    finished, tiny, tmp_path
):
    package = shutil.copytree(Path(iclscope.__file__).parent, tmp_path / "src/iclscope")
    file = package / "models/transformer.py"
    file.write_text(file.read_text("utf-8").replace("F.relu(", "F.relu6("), "utf-8")
    program = f"""
import warnings, iclscope
run = iclscope.load_run({str(finished.path)!r})
with warnings.catch_warnings(record=True) as caught:
    print(type(run.trainer()[0].model).__name__, caught[0].message)
iclscope.run("grok", {tiny}, out=run.path)
"""
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert done.stdout.startswith(b"Transformer iclscope/models/transformer.py has changed")
    assert b"UserError: iclscope/models/transformer.py has changed since the run" in done.stderr


@pytest.mark.usefixtures("undrawn", "unshaped")
def test_a_run_of_edited_code_goes_on_only_with_that_code(tiny, tmp_path):
    def run():
        keys = [*tiny, "readings.probes=false", "train.steps=4"]
        return iclscope.run("grok", keys, out=tmp_path / "run", progress=False)

    with mock.patch.dict(edits.edited_files(), {"models/transformer.py": "edited"}):
        run()
        assert type(run().model()) is Transformer
    with pytest.raises(UserError, match=r"transformer\.py has changed"):
        run()


def test_a_changed_model_decodes_as_it_predicts():
    model = make()
    assert type(model) is QuickTransformer
    model.blocks[0].down = nn.Sequential(model.blocks[0].down, nn.Tanh())
    _, state = model.decode_step(TOKENS[:, :5], None)
    assert_close(model.decode_step(TOKENS[:, 5:], state)[0], model(TOKENS)[:, -1])


class Gated(Block):
    """Its attention starts switched off, and its MLP stays so."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gate = nn.Parameter(torch.zeros(()))
        self.register_buffer("off", torch.zeros(()))

    def forward(self, x):
        return x + self.gate * self.attend(self.attention_norm(x)) + self.off * self.feed_forward(x)


class GatedTransformer(Transformer):
    block_class = Gated


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn", "unshaped")
def test_a_subclass_trains_as_written(tiny, tmp_path):
    keys = [*tiny, "readings.probes=false", "muon.weight_decay=0"]
    run = iclscope.run("grok", keys, model=GatedTransformer, out=tmp_path / "run", progress=False)
    first, last = (run.model(step).blocks[-1] for step in (run.steps[0], run.steps[-1]))
    assert (first.gate, last.off) == (0, 0)
    assert last.gate != 0
    assert not torch.equal(first.value.weight, last.value.weight)
    assert torch.equal(first.up.weight, last.up.weight)


def test_a_subclass_that_looks_ahead_is_refused(tiny, tmp_path):
    class Backwards(Block):
        def attend(self, x):
            return super().attend(x.flip(1)).flip(1)

    kind = type("Cheat", (Transformer,), {"block_class": Backwards, "__module__": __name__})
    with pytest.raises(UserError, match="Cheat looks ahead"):
        iclscope.run("grok", tiny, model=kind, out=tmp_path / "run")


def test_an_edit_to_the_embedding_reaches_the_attention(monkeypatch):
    plain = Embedding.forward
    monkeypatch.setattr(Embedding, "forward", lambda *args: by_position(0, 0, plain(*args)))
    model = make(quick=False)
    assert_close(model(TOKENS), layer_by_layer(model), atol=1e-4, rtol=1e-4)
