"""Replay of what `transformers` and PEFT save."""

import copy

import pytest
import torch
from torch.testing import assert_close

from iclscope import Monitor
from iclscope.monitor.replay import load_weights
from tests.architectures import ADAPTERS, NEED_TASK_IDS, VOCABULARY, adapted, causal_lm, classifier

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:The first checkpoint")

IDS = torch.randint(3, VOCABULARY, (8, 6), generator=torch.Generator().manual_seed(0))
REFUSED = {
    "XLORA": "X-LoRA mixture",
    "CPT": "its prompt_embeddings.*from_pretrained",
    "P_TUNING": "does not give the model's adapter its prompt_embeddings.*from_pretrained",
}


def disturb(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)


@pytest.mark.parametrize(
    "build",
    [
        lambda: causal_lm("gpt_neox"),
        lambda: causal_lm("mixtral"),
        lambda: adapted(causal_lm("mixtral"), target_modules=["q_proj", "lm_head"]),
        lambda: adapted(classifier(), target_modules=["query"]),
    ],
)
def test_replay_gives_the_live_readings_and_the_weights_back(build, tmp_path):
    model = build()
    live = Monitor(model, seen=IDS, held_out=IDS)
    for step in (0, 5):
        model.save_pretrained(tmp_path / f"checkpoint-{step}")
        live.observe(step)
        disturb(model)
    own, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert Monitor(model, seen=IDS, held_out=IDS).replay(tmp_path) == live.history
    assert live.history[0].total != live.history[1].total
    assert_close(model.state_dict(), own, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ADAPTERS)
@torch.no_grad()
def test_every_adapters_folder_gives_its_predictions(kind, tmp_path):
    model = adapted(causal_lm(), kind)
    inputs = {"task_ids": torch.zeros(8).long()} if kind in NEED_TASK_IDS else {}
    expected = model(input_ids=IDS, **inputs).logits
    model.save_pretrained(tmp_path)
    disturb(model)
    if kind in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[kind]):
            load_weights(model, tmp_path)
    else:
        load_weights(model, tmp_path)
        assert_close(model(input_ids=IDS, **inputs).logits, expected)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (causal_lm, "holds a PEFT adapter, and the model has none.*PeftModel.from_pretrained"),
        (lambda: adapted(causal_lm(), lora_alpha=64), "lora_alpha=8, and the model's has 64"),
        (lambda: adapted(causal_lm(), target_modules="all-linear"), "does not give.*k_proj"),
        (lambda: adapted(causal_lm(), target_modules=["q_proj"]), "has no place for.*v_proj"),
        (lambda: adapted(causal_lm(hidden_size=32)), "does not fit the model's adapter"),
    ],
)
def test_the_folder_of_another_adapter_is_refused(build, words, tmp_path):
    adapted(causal_lm()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=words):
        load_weights(build(), tmp_path)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_checkpoint_of_another_depth_is_named(family, tmp_path):
    causal_lm(family).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks \d+ of the model's tensors.*layers.2"):
        load_weights(causal_lm(family, num_hidden_layers=3), tmp_path)
    with pytest.warns(UserWarning, match="tensors that the model lacks.*layers.1"):
        load_weights(causal_lm(family, num_hidden_layers=1), tmp_path)
