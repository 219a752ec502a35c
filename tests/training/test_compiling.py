import shutil

import jaxtyping
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from iclscope.likelihoods import Categorical
from iclscope.runs.checkpoints import Checkpoint
from iclscope.training import compiling
from iclscope.training.recipes import load_config
from iclscope.training.trainer import Trainer

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="No compiler.")


@pytest.fixture
def unchecked_shapes(monkeypatch):
    """`torch.compile` cannot trace the shape checks that tests add."""
    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", True)


def losses(config, steps=3):
    trainer = Trainer.restore(config, None)
    return trainer, torch.stack([trainer.step(step).clone() for step in range(1, steps + 1)])


@needs_compiler
@pytest.mark.parametrize("layout", ["packed", "tokens"])
def test_our_kernel_trains_as_pytorchs_does(tiny_config, layout):
    keys = f"task.layout={layout}", "model.layers=2"
    ours, found = losses(tiny_config(*keys))
    plain, expected = losses(tiny_config(*keys, "train.compile=none"))
    assert (ours.hardware.own_attention, plain.hardware.own_attention) == (True, False)
    assert_close(found, expected)


@needs_compiler
def test_with_another_loss_the_kernels_are_not_used(tiny_config, monkeypatch):
    plain = Categorical.training_loss
    monkeypatch.setattr(Categorical, "training_loss", lambda *given: plain(*given) ** 2)
    with pytest.warns(UserWarning, match="do not compute what"):
        _, found = losses(tiny_config())
    assert_close(found, losses(tiny_config("train.compile=none"))[1])


def test_without_a_compiler_the_run_is_the_plain_one_and_says_so(tiny_config, monkeypatch):
    monkeypatch.setattr(compiling, "kernels_for", lambda config: None)
    trainer, found = losses(tiny_config())
    assert not trainer.hardware.own_attention
    assert_close(found, losses(tiny_config("train.compile=none"))[1])


def test_a_run_that_began_on_pytorchs_kernel_stays_on_it(tiny_config):
    hardware = {"device": "cpu", "precision": "float32", "threads": 1, "name": "Another"}
    checkpoint = Checkpoint(0, 0.0, hardware, [], Trainer.restore(tiny_config(), None).state_dict())
    assert not Trainer.restore(tiny_config(), checkpoint).hardware.own_attention


@pytest.mark.slow
@needs_compiler
@pytest.mark.usefixtures("unchecked_shapes")
def test_a_compiled_model_trains_as_the_plain_one_does(tiny_config, device):
    keys = f"device={device}", "model.layers=1"
    trainer, found = losses(tiny_config(*keys, "train.compile=model"), 5)
    assert trainer.members[0]._forward._compiled is not None
    assert_close(found, losses(tiny_config(*keys), 5)[1], atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("unchecked_shapes")
def test_the_model_compiles_as_one_graph(tiny_config):
    trainer = Trainer.restore(tiny_config("train.compile=model"))
    tokens = trainer.task.sample("train", 2).tokens
    compiled = torch.compile(trainer.model, backend="eager", fullgraph=True)
    assert_close(compiled(tokens), trainer.model(tokens))


@pytest.mark.usefixtures("unchecked_shapes")
@pytest.mark.parametrize("failing", ["forward", "backward"])
def test_a_failure_to_compile_is_one_warning(tiny_config, monkeypatch, failing):
    from torch._dynamo.backends.common import aot_autograd

    def broken(graph, inputs):
        raise OSError("no compiler")

    late = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=broken)
    real, backend = torch.compile, broken if failing == "forward" else late
    monkeypatch.setattr(torch, "compile", lambda model, **_: real(model, backend=backend))
    with pytest.warns(UserWarning, match="goes on uncompiled") as caught:
        _, found = losses(tiny_config("train.compile=model"))
    assert sum("uncompiled" in str(warning.message) for warning in caught) == 1
    assert torch.equal(found, losses(tiny_config("train.compile=none"))[1])


class Waits(TorchDispatchMode):
    """Lists the operators whose result, or its shape, a GPU would have to send to the host."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        waits = tags & set(operator.tags)
        if operator is torch.ops.aten.index.Tensor:  # Only a mask makes its shape unknown.
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        self.found += [operator] * bool(waits)
        return operator(*args, **(kwargs or {}))


def test_the_detector_sees_a_wait():
    with Waits() as waits:
        torch.ones(2)[torch.ones(2) > 0].sum().item()
    assert len(waits.found) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "grok",
        "grok posterior=ivon task.noise=0.1",
        "grok-29",
        "grok-paper model.layers=2 train.micro_batch=2",
        "ginc task.documents=4 task.document_length=800",
        "regression",
    ],
)
def test_a_step_never_waits_for_the_device(words, device):
    recipe, *keys = words.split()
    small = ["model.width=16", "train.batch_size=4", f"device={device}"]
    trainer = Trainer.restore(load_config(recipe, [*keys, *small]), None)
    trainer.step(1)  # It moves the task's tables to the device.
    with Waits() as waits:
        trainer.step(2)
    assert waits.found == []
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.step(3)
        finally:
            torch.cuda.set_sync_debug_mode("default")
