"""A quick form of benchmarks/served.py, with a tiny model that has learnt to write the labels."""

import copy
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from iclscope.llm.interface import Request
from iclscope.llm.local import LocalModel
from iclscope.llm.spec import ModelSpec, open_model
from iclscope.llm.tokens import Encoder
from tests.llm.engines import Network

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "served.py"))
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '\\n' }}"
    "{% endfor %}"
)
LABEL_SETS = {
    "film": ("positive", "negative"),
    "café": ("very good", "very bad"),
    "and": ("正", "负"),  # Parts of characters, after a space that is a token of its own.
    "Text": ("fun", "flop", "funny"),
}


def requests_of(topic, chat):
    texts = [f"a {word} {topic}" for word in ("warm", "dull", "cold")]
    prompts = [(("user", text),) if chat else f"{text}\nLabel: " for text in texts]
    return [Request(prompt, LABEL_SETS[topic], "" if chat else "\n\nA") for prompt in prompts]


BATCHES = {chat: [requests_of(topic, chat) for topic in LABEL_SETS] for chat in (False, True)}


@pytest.fixture(scope="module")
def trained(build, bytewise):
    """Each prompt has one likeliest label, and the others are a third as likely."""
    torch.manual_seed(0)
    tokenizer = copy.deepcopy(bytewise)
    tokenizer.chat_template = TEMPLATE
    encoder, rows, targets = Encoder(tokenizer), [], []
    for chat, batches in BATCHES.items():
        end = tokenizer.encode(tokenizer.eos_token if chat else "\n")
        for batch in batches:
            for index, query in enumerate(map(encoder.query, batch)):
                likeliest = query.answers[index % len(query.answers)]
                for answer in (*query.answers, likeliest, likeliest):
                    rows.append(torch.tensor([*query.context, *answer, *end]))
                    targets.append(torch.tensor([-100] * len(query.context) + [*answer, *end]))
    inputs = pad_sequence(rows, batch_first=True)
    labels = pad_sequence(targets, batch_first=True, padding_value=-100)
    model = build(hidden_size=32, num_hidden_layers=1, window=256)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(80):
        optimiser.zero_grad()
        logits = model(inputs).logits[:, :-1]
        cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten()).backward()
        optimiser.step()
    return model, tokenizer


def assert_agree(counts):
    assert counts["differ"] == counts["false bounds"] == counts["wrong scores"] == 0
    assert counts["agree"] >= 6


@pytest.mark.slow
def test_answers_through_each_mock_equal_the_local_ones(trained, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    outcomes = list(BENCHMARK["measure"](Network(*trained), BATCHES))
    assert len(outcomes) == 10
    for *_, counts in outcomes:
        assert_agree(counts)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
def test_answers_through_a_real_llama_server_equal_the_local_ones(trained, tmp_path, monkeypatch):
    llama_cpp = pytest.importorskip("tests.llm.llama_cpp")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    llama_cpp.write_gguf(*trained, tmp_path / "tiny.gguf")
    with llama_cpp.llama_server(tmp_path / "tiny.gguf", 256) as url:
        for chat, batches in BATCHES.items():
            local = LocalModel("local", *trained, chat)
            with open_model(ModelSpec("tiny", server=url), chat=chat) as served:
                counts = [BENCHMARK["compare"](local.score(b), served.score(b)) for b in batches]
                assert_agree(sum(counts[1:], counts[0]))
                long = (("user", "a film " * 300),) if chat else "a film " * 300
                assert served.overflow(Request(long, ("yes", "no")))
            with open_model(ModelSpec("tiny", server=url, replies=32), chat=chat) as sampled:
                shares = sampled.score(batches[0]).counts[:, :2] / 32
                expected = local.score(batches[0]).log_probs.exp()
                likeliest = expected == expected.amax(-1, keepdim=True)
                for part in (likeliest, ~likeliest):  # Each mean has a deviation of at most 0.05.
                    assert abs(shares[part].mean() - expected[part].mean()) < 0.15
                assert sampled.overflow(Request(long, ("yes", "no")))
