"""Tiny models with random weights, and tokenizers of the two common kinds, trained here."""

import csv
import itertools
from contextlib import ExitStack

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from iclscope.llm.spec import ModelSpec, open_model
from tests.llm.servers import serving

KEY = "sk-made-up-0123456789"
VOCABULARY = 400
WORDS = {
    "positive": ["lovely", "warm", "funny", "great"],
    "negative": ["dull", "cold", "awful", "flat"],
}
ROWS = [
    {"text": f"a {first} and {second} {thing}", "label": label}
    for thing in ("film", "café")
    for label, words in WORDS.items()
    for first, second in itertools.permutations(words, 2)
]
CORPUS = [f"Text: {row['text']}\nLabel: {row['label']}\n\n" for row in ROWS] + [
    "Answer: C very good very bad user assistant"
] * 30
CHAT = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def bytewise():
    """Like GPT-2's: it adds no token of its own."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator(CORPUS, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|endoftext|>")


@pytest.fixture(scope="session")
def chatty():
    """Like Llama's: a text begins with <s> and a space, and the chat template writes <s> too."""
    inner = Tokenizer(models.BPE(unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<unk>", "<s>", "</s>", "<|turn|>"],
        initial_alphabet=[chr(code) for code in range(33, 127)],
        show_progress=False,
    )
    inner.train_from_iterator(
        [line for text in CORPUS for line in (*text.split("\n"), "\n")], trainer
    )
    inner.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=CHAT
    )


@pytest.fixture(scope="session")
def build():
    """The weights are large, so that a wrong position or mask changes the answers a great deal."""

    def model(family="gpt2", window=512, **settings):
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(
            family,
            vocab_size=VOCABULARY,
            max_position_embeddings=window,
            bos_token_id=0,
            eos_token_id=0,
            **sizes | settings,
        )
        with torch.random.fork_rng():
            torch.manual_seed(0)
            built = transformers.AutoModelForCausalLM.from_config(config)
            for parameter in built.parameters():
                if parameter.ndim > 1:
                    torch.nn.init.normal_(parameter, std=0.3)
        return built.eval()

    return model


@pytest.fixture(scope="session")
def gpt(build):
    return build()


@pytest.fixture(scope="session")
def saved(gpt, bytewise, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    gpt.save_pretrained(folder)
    bytewise.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def plain():
    """The reference: one forward pass over one whole sequence, with no cache, mask or padding."""

    @torch.no_grad()
    def log_prob(model, context, answer):
        tokens = torch.tensor([[*context, *answer]], device=model.device)
        log_probs = model(tokens).logits[0, len(context) - 1 : -1].float().log_softmax(-1)
        return log_probs[range(len(answer)), list(answer)].sum().item()

    return log_prob


@pytest.fixture
def rows():
    return [dict(row) for row in ROWS]


@pytest.fixture
def write_csv(tmp_path):
    def write(rows, name="data.csv"):
        with (tmp_path / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        return tmp_path / name

    return write


@pytest.fixture
def serve(monkeypatch):
    """Starts a stand-in for a kind of server. Retries do not wait."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    with ExitStack() as stack:
        yield lambda kind="vllm", *given, **changes: stack.enter_context(
            serving(kind, *given, **changes)
        )


@pytest.fixture
def connect():
    """Opens the model of a server. Keywords that `open_model` does not take go to its spec."""
    with ExitStack() as stack:

        def model(server, chat=None, cache=None, like=None, **options):
            spec = ModelSpec("m", server=server.url, **options)
            return stack.enter_context(open_model(spec, cache, chat=chat, like=like))

        yield model
