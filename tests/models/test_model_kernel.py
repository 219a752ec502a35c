"""The whole model in C, against the plain transformer in float64."""

import shutil

import pytest
import torch
from torch import nn

from iclscope.hardware import threaded
from iclscope.likelihoods import likelihood_of
from iclscope.models.config import ModelConfig
from iclscope.models.quick import compiler, kernels
from iclscope.models.quick.transformer import QuickTransformer
from iclscope.models.transformer import Transformer
from iclscope.prompts import Layout

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="No C compiler.")

SMALL = {"width": 16, "heads": 2}
CLASSES = Layout(5, 5, 150)
LAYOUTS = [
    CLASSES,
    Layout(40, 37, 150, fields=3, first_answer=1, answer_stride=3),
    Layout.of_numbers(150, fields=3),
    Layout.of_numbers(150, fields=5, answer_stride=2),
]


def models(layout, built=None, **keys):
    """One with the kernels, and its plain twin in float64."""
    config = ModelConfig(**keys)
    ours, exact = (
        kind(config, layout, torch.Generator()) for kind in (QuickTransformer, Transformer)
    )
    for weight in ours.parameters():
        weight.data.normal_(std=1 if weight.ndim == 1 else 0.2)
    exact.load_state_dict(ours.state_dict())
    ours.takes_shortcuts = True
    ours.kernels = built or kernels.kernels_for(config)
    ours.variance_share = exact.variance_share = 0.3
    return ours, exact.double()


def batch_of(layout, batch, length):
    answers = (batch, len(range(length)[layout.answers]))
    if layout.real:
        return torch.randn(batch, length, layout.fields), torch.randn(answers)
    tokens = torch.randint(layout.vocabulary, (batch, length, layout.fields))
    return tokens, torch.randint(layout.classes, answers)


def check(ours, exact, batch, length):
    tokens, targets = batch_of(ours.layout, batch, length)
    wide = tokens.double() if ours.layout.real else tokens
    loss = 0.5 * likelihood_of(ours.layout).training_loss(exact(wide), targets)
    wanted = torch.autograd.grad(loss, list(exact.parameters()))
    gradient = ours.backward_in_c(tokens, targets, 0.5)
    assert gradient.loss == pytest.approx(loss.item(), rel=1e-4)
    for (name, weight), grad in zip(ours.named_parameters(), wanted, strict=True):
        assert (weight.grad - grad).norm() <= 1e-4 * (0.01 + grad.norm()), name
    assert abs(gradient.flat.norm() / nn.utils.get_total_norm(wanted) - 1) < 1e-4
    with torch.no_grad():
        for query_only in (False, True):
            keep = ours.answer_positions(query_only)
            found = ours.norm(ours.kernels.stream(ours._weights(), ours.layout, tokens, keep))
            assert torch.equal(found, ours.features(tokens, query_only))
            assert (found - exact.features(wide, query_only)).norm() <= 1e-5 * found.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        SMALL | {"layers": 1, "positions": "none"},
        {"width": 48, "heads": 4},
        {"width": 48, "heads": 2, "mlp": "gated", "mlp_ratio": 2, "first_attention": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_outputs_loss_and_gradients_agree_with_float64(layout, keys):
    ours, exact = models(layout, **keys)
    for batch, length, threads in [(1, 2, 1), (2, 7, 3), (41, 5, 1), (37, 35, 2), (2, 150, 2)]:
        with threaded(threads):
            check(ours, exact, batch, length)


@pytest.mark.slow
@pytest.mark.parametrize("lanes", ["-U__AVX512F__", "-D__AVX512F__"], ids=["8", "16"])
def test_either_size_of_vector_and_a_tied_read_out(monkeypatch, lanes):
    monkeypatch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, lanes))
    built = kernels.build.__wrapped__(2, kernels.BlockSize(32, 96, True))
    keys = {"width": 32, "heads": 16, "mlp": "gated", "mlp_ratio": 3, "tied": True, "layers": 3}
    check(*models(LAYOUTS[1], built, **keys), 9, 35)


def test_the_gradient_is_the_same_on_any_number_of_threads():
    ours, _ = models(CLASSES, **SMALL)
    batch, results = batch_of(CLASSES, 200, 20), []
    for threads in (1, 2, 5):
        with threaded(threads):
            results.append(ours.backward_in_c(*batch, 1.0))
    assert len({result.loss for result in results}) == 1
    assert all(torch.equal(result.flat, results[0].flat) for result in results)


@pytest.mark.parametrize("layout", LAYOUTS[::2])
def test_divergence_is_not_hidden(layout):
    ours, _ = models(layout, **SMALL)
    ours.blocks[0].up.weight.data[3, 3] = torch.nan
    assert torch.tensor(ours.backward_in_c(*batch_of(layout, 2, 4), 1.0).loss).isnan()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda model, tokens, targets: (tokens + 1, targets),
        lambda model, tokens, targets: (tokens - 1, targets),
        lambda model, tokens, targets: (tokens.int(), targets),
        lambda model, tokens, targets: (tokens.repeat(1, 1, 2), targets),
        lambda model, tokens, targets: (tokens.repeat(1, 9, 1), targets.repeat(1, 9)),
        lambda model, tokens, targets: (tokens[:0], targets[:0]),
        lambda model, tokens, targets: (tokens, targets + 1),
        lambda model, tokens, targets: (tokens, targets[:, 1:]),
        lambda model, *batch: model.double() and batch,
        lambda model, *batch: model.head.register_forward_hook(print) and batch,
        lambda model, *batch: setattr(model, "head", nn.Linear(16, 4, bias=False)) or batch,
        lambda model, *batch: (
            setattr(model.blocks[0].up.weight, "data", torch.ones(8, 16)) or batch
        ),
    ],
)
def test_what_it_was_not_built_for_is_declined(spoil):
    ours, _ = models(CLASSES, **SMALL)
    batch = batch_of(CLASSES, 8, 20)
    assert ours.backward_in_c(*batch, 1.0)
    assert ours.backward_in_c(*spoil(ours, *batch), 1.0) is None


def test_a_library_is_built_once_and_again_if_it_is_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("ICLSCOPE_KERNELS", str(tmp_path))
    monkeypatch.setattr(compiler, "_FLAGS", ("-shared", "-fPIC"))
    assert compiler.compiled("attention.c", {"D": 1})
    (kept,) = tmp_path.iterdir()
    kept.write_bytes(kept.read_bytes()[:5000])
    assert compiler.compiled("attention.c", {"D": 1})
    monkeypatch.setattr(compiler.subprocess, "run", None)
    assert compiler.compiled("attention.c", {"D": 1}).attend
