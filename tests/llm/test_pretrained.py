"""Real models, where they have already been downloaded. No test here uses the network."""

import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch.testing import assert_close

from iclscope.llm.local import LocalModel
from iclscope.llm.models import load
from iclscope.llm.templates import DEFAULT, Prompter, Template

LABELS = ["good", "very good", "very unconvincing"]
SHOTS = [({"text": "A joy."}, 0)]
ITEMS = [{"text": "Dull."}, {"text": "It is far too long."}]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_pretrained_model_agrees_with_plain_passes(name, plain):
    weights = try_to_load_from_cache(name, "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip(f"{name} has not been downloaded")
    folder = weights.removesuffix("model.safetensors")
    model = LocalModel(str(folder), *load(str(folder), "cpu"))
    prompter = Prompter(Template(DEFAULT), LABELS, instruction="", chat=model.chat)
    requests = [prompter.request(SHOTS, item) for item in ITEMS]
    found = model.score(requests).log_probs
    assert (model.scorer.shares, model.scorer.packs) == (True, True)

    untouched = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    prompt, start = model.text(requests[1]), len(model.encoder.query(requests[1]).context)
    wholes = [model.encoder.tokenizer.encode(prompt + label) for label in LABELS]
    expected = [plain(untouched, whole[:start], whole[start:]) for whole in wholes]
    assert_close(found[1], torch.tensor(expected), atol=1e-3, rtol=0)
