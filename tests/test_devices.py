"""The code for CUDA and for Apple's GPUs, on a pretend one."""

import math
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import iclscope
from iclscope.llm.models import random_model
from iclscope.runs.checkpoints import load_checkpoint
from iclscope.runs.folder import RunFolder
from iclscope.training.loop import measure_for_report, train
from iclscope.training.recipes import load_config
from iclscope.training.trainer import Trainer
from tests.pretend_gpu import WrongDeviceError, pretend_gpu

pytestmark = pytest.mark.usefixtures("unshaped")

SHORT = [
    *("model.layers=1", "train.steps=2", "train.warmup=1", "train.precision=auto"),
    *("readings.every=2", "readings.prompts=4", "readings.rollouts=2", "readings.probes=false"),
    *("laplace.prompts=4", "laplace.samples=2", "ivon.samples=2", "ensemble.members=2"),
]


@pytest.fixture(params=["cuda", "mps"])
def kind(request):
    return request.param


@pytest.fixture
def gpu(kind):
    """The name of a pretend GPU, which is there throughout the test."""
    with pretend_gpu(kind) as device:
        yield kind
    assert device.touched


MISTAKES = {
    "a sum": lambda x: x + torch.ones(3),
    "a layer left behind": lambda x: nn.Linear(3, 2)(x),
    "a new tensor with no device": lambda x: torch.cat([x, torch.zeros(1)]),
    "a mask for the CPU's tensor": lambda x: torch.ones(3)[x > 0],
    "a running total on the CPU": lambda x: torch.zeros(()).add_(x.sum()),
    "numpy": lambda x: (2 * x)[1:].numpy(),
    "a generator": lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    "float64": lambda x: x.double().cpu(),
    "float64 that is moved there": lambda x: torch.ones(3).double().to(x.device),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_pretend_gpu_catches_a_mistake_even_if_the_error_is_swallowed(mistake):
    with pytest.raises(WrongDeviceError), pretend_gpu("mps"), suppress(Exception):
        MISTAKES[mistake](torch.ones(3, device="mps"))


def test_the_pretend_gpu_allows_what_a_real_one_does():
    with pretend_gpu("cuda"):
        layer, x = nn.Linear(3, 2).cuda(), torch.ones(4, 3).to("cuda")
        picked = layer(x)[torch.tensor([0, 1])].double() * torch.tensor(2.0)
        picked.cpu().sum().backward()
        assert (picked.device.type, layer.weight.grad.is_cuda, x.is_cpu) == ("cuda", True, False)
        assert layer.bias.grad.cpu().numpy().tolist() == [4, 4]


def trained(path, recipe, keys, device, is_reported=False, **options):
    folder = RunFolder(path / device)
    trainer = train(load_config(recipe, [*keys, f"device={device}"]), folder, **options)
    if is_reported:
        with trainer.in_use():
            measure_for_report(trainer, folder)
    assert folder.read_setup()["hardware"]["device"] == device
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("posterior", ["laplace", "ivon", "ensemble"])
def test_a_run_trains_with_each_posterior_as_on_the_cpu(kind, tiny_untasked, tmp_path, posterior):
    keys = [*tiny_untasked, *SHORT, "task.length=8", f"posterior={posterior}"]
    keys += ["train.precision=float32", "train.compile=none"]
    expected = trained(tmp_path, "markov", keys, "cpu").read().last
    with pretend_gpu(kind):
        found = trained(tmp_path, "markov", keys, kind).read().last
    for metric in ("loss", "aleatoric", "epistemic"):
        assert found[metric] == pytest.approx(expected[metric], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "recipe"),
    [("cuda", "regression"), ("mps", "regression"), ("cuda", "markov")],
)
def test_a_run_resumes_and_rolls_out(gpu, recipe, tmp_path, tiny_untasked, interrupt_at):
    task = ["task.length=8"] if recipe == "markov" else ["task.dim=2", "task.examples=2"]
    keys = [*tiny_untasked, *task, *SHORT]
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path, recipe, keys, gpu, callback=interrupt_at(1))
    folder = trained(tmp_path, recipe, keys, gpu, is_reported=True)
    precision = load_checkpoint(folder.checkpoints).hardware["precision"]
    assert precision == {"cuda": "bfloat16", "mps": "float32"}[gpu]
    assert all(math.isfinite(row["estimate"]) for row in folder.read().task_uncertainty["rows"])


@pytest.mark.parametrize(
    "words",
    [
        "grok task.p=5 task.tasks=12 task.examples=3 task.noise=0.1",
        "grok-two task.p=5 task.tasks=12 task.curriculum=20 model.layers=2",
        "grok-solve task.p=5 task.tasks=12 task.curriculum=20 model.layers=2",
        "grok-paper task.p=5 task.tasks=12 task.examples=3",
        "ginc task.vocabulary=12 task.entities=3 task.properties=4 task.concepts=2 "
        "task.documents=2 task.document_length=60 task.window=54 task.examples=2",
    ],
    ids=lambda words: words.split()[0],
)
def test_each_other_recipe_takes_a_step_and_an_exam(kind, tiny_untasked, words, monkeypatch):
    monkeypatch.setattr("iclscope.training.curriculum._TERM", 1)
    recipe, *keys = words.split()
    config = load_config(recipe, [*tiny_untasked, *SHORT, *keys, f"device={kind}"])
    with pretend_gpu(kind):
        trainer = Trainer.restore(config)
        with trainer.in_use():
            loss = trainer.step(1)
        assert loss.device.type == kind
        assert loss.isfinite()


@pytest.mark.parametrize("answers", ["classes", "numbers"])
def test_a_monitor_reads_as_on_the_cpu(gpu, answers):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    x = torch.randn(64, 4)
    y = torch.randint(3, (64,)) if answers == "classes" else torch.randn(64, 3)

    def reading(place):
        seen, held_out = ((part.to(place), y.to(place)) for part in (x, x + 1))
        return iclscope.Monitor(model.to(place), seen=seen, held_out=held_out).observe(0)

    found, expected = reading(gpu), reading("cpu")
    assert not found.error
    assert found.epistemic == pytest.approx(expected.epistemic, rel=1e-3)


def test_the_posteriors_of_a_users_model_predict_and_are_stored(gpu, tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).to(gpu)
    x, y = torch.randn(16, 4, device=gpu), torch.randint(3, (16,), device=gpu)
    optimizer = iclscope.IVON(model.parameters(), lr=0.1, ess=1e4, beta2=0.4)
    with optimizer.sampled_params(train=True):
        nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    assert (optimizer.predict(model, x, 4).epistemic > 0).all()
    laplace = iclscope.LastLayerLaplace(model, model[2]).fit((x, y))
    laplace.save(tmp_path / "posterior")
    loaded = iclscope.LastLayerLaplace(model, model[2]).load(tmp_path / "posterior")
    assert torch.equal(loaded.logit_covariance(x), laplace.logit_covariance(x))


@pytest.mark.slow
def test_bayes_judges_a_language_model_on_the_gpu(gpu):
    """A run's own model is always judged on the CPU."""
    model, tokenizer = random_model()
    options = {"length": 8, "prompts": 8, "rollouts": 0, "tokenizer": tokenizer}
    assert iclscope.bayes(model.to(gpu), "urn", **options).summary["claims"]


@pytest.mark.slow
def test_a_local_language_model_scores_as_on_the_cpu(kind):
    words = ("dull", "cold", "warm", "fine")
    rows = [
        {"text": f"{first} and {second}", "label": "yes" if first in words[2:] else "no"}
        for first in words
        for second in words
    ]

    def probabilities(place):
        model, tokenizer = random_model()
        result = iclscope.audit(
            rows, model.to(place), tokenizer=tokenizer, shots=2, sets=1, orders=1
        )
        return [row["p(yes)"] for row in sorted(result.rows, key=lambda row: row["row"])]

    with pretend_gpu(kind) as gpu:
        found = probabilities(kind)
    assert gpu.touched
    assert_close(found, probabilities("cpu"), atol=1e-4, rtol=0)
