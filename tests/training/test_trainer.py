import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from iclscope import hardware
from iclscope.training.costs import Costs
from iclscope.training.member import Member
from iclscope.training.recipes import load_config
from iclscope.training.trainer import Trainer


def gradient(config):
    trainer = Trainer.restore(config, None)
    loss = trainer.members[0].backward(trainer.task.batch(8, torch.Generator().manual_seed(0)))
    return loss, torch.cat([weight.grad.flatten() for weight in trainer.model.parameters()])


@pytest.mark.parametrize("posterior", ["laplace", "ivon"])
def test_uneven_micro_batches_give_the_whole_batch_gradient(tiny_config, posterior):
    keys = f"posterior={posterior}"
    assert_close(gradient(tiny_config(keys, "train.micro_batch=3")), gradient(tiny_config(keys)))


def test_bfloat16_gives_nearly_the_float32_gradient(tiny_config):
    (_, half), (_, full) = (
        gradient(tiny_config("train.precision=bfloat16")),
        gradient(tiny_config()),
    )
    assert 0 < (half - full).norm() < 0.1 * full.norm()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", "adamw", "ivon"])
def test_each_optimizer_moves_every_weight_and_learns_a_single_task(tiny_config, optimizer, device):
    config = tiny_config(
        *f"train.optimizer={optimizer} device={device} train.precision=auto task.p=3 task.tasks=1 "
        "model.tied=true train.steps=150 adamw.lr=0.01".split()
    )
    trainer = Trainer.restore(config, None)
    before = [weight.clone() for weight in trainer.model.parameters()]
    losses = [trainer.step(step).item() for step in range(1, 151)]
    assert losses[-1] < 0.5 * losses[0]
    assert not any(map(torch.equal, before, trainer.model.parameters()))


@pytest.mark.parametrize(
    ("keys", "has_units", "precision"),
    [
        ("model.width=32", True, "float32"),
        ("model.width=64", True, "float32"),
        ("model.width=254", True, "float32"),
        ("model.width=256", True, "bfloat16"),
        ("model.width=256", False, "float32"),
        ("model.width=64 train.precision=bfloat16", False, "bfloat16"),
    ],
)
def test_precision_follows_from_the_config_and_the_cpu_alone(
    tiny_config, monkeypatch, keys, has_units, precision
):
    monkeypatch.setattr(hardware, "cpu_features", lambda: {"avx512_bf16": has_units})
    monkeypatch.setattr(Member, "backward", lambda *_: pytest.fail("A step was tried."))
    config = tiny_config("train.precision=auto", "train.compile=none", *keys.split())
    assert Trainer.restore(config).hardware.precision == precision


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="No C compiler.")
def test_a_model_in_our_kernels_learns_the_same_weights_on_any_threads(tiny_config, monkeypatch):
    def weights(count, missing_cores=lambda step: 0):
        with hardware.threaded(count):
            trainer = Trainer.restore(tiny_config("train.batch_size=400"))
            for step in range(1, 4):
                monkeypatch.setattr("iclscope.threads._missing_cores", missing_cores(step))
                trainer.step(step)
            assert torch.get_num_threads() == count
        return torch.cat([weight.flatten() for weight in trainer.model.parameters()])

    alone = weights(1)
    assert torch.equal(weights(2), alone)
    assert torch.equal(weights(3, missing_cores=lambda step: step - 1), alone)


def test_the_estimate_counts_every_step_reading_and_probe(tiny_config):
    config, costs = tiny_config("train.steps=10"), Costs(step=1, reading=100, probes=10_000)
    assert [costs.remaining(config, done) for done in (0, 4, 9, 10)] == [10410, 10206, 10101, 10000]


def test_a_curriculum_gives_way_to_the_tasks_own_prompts(tiny_config):
    trainer = Trainer.restore(tiny_config("task.examples=16", "task.curriculum=20"), None)
    shapes = []
    trainer.model.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2]))
    for step in (1, 21):
        trainer.step(step)
    size = trainer.config.train.batch_size
    assert shapes == [(16 * size // 6, 6), (size, 16)]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "horizons"), [("ginc", (16, 4)), ("urn", (16, 16))])
def test_rollouts_are_shorter_only_where_a_backbone_would_draw_many_tokens(recipe, horizons):
    gru = Path(__file__).parents[2] / "examples" / "gru.py"
    configs = [load_config(recipe, ["device=cpu", *model]) for model in ([], [f"model={gru}:GRU"])]
    assert tuple(Trainer.restore(config, None)._contexts(2)[1] for config in configs) == horizons


def test_weight_decay_rises_through_its_warm_up_and_spares_vectors(tiny_config):
    keys = "train.decay_warmup=8 train.warmup=0 train.final_rate=1 train.optimizer=muon"
    config = tiny_config(*keys.split(), "muon.weight_decay=2", "adamw.weight_decay=3")
    (member,) = Trainer.restore(config).members
    model, member.curriculum.waited = member.model, 4
    weights = model.blocks[0].up.weight, model.head.weight, model.norm.weight
    for step, share in [(6, 0.25), (12, 1), (20, 1)]:
        before = [weight.detach().clone() for weight in weights]
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        member.update(step)
        rates = 2 * config.muon.lr, 3 * config.adamw.lr, 0
        assert_close(
            list(weights), [w * (1 - share * r) for w, r in zip(before, rates, strict=True)]
        )


def test_ivons_prior_has_no_warm_up(tiny_config):
    config = tiny_config("posterior=ivon", "train.decay_warmup=5")
    (member,) = Trainer.restore(config).members
    member.step(1)
    assert member.optimizers["ivon"].param_groups[0]["weight_decay"] == config.ivon.weight_decay
