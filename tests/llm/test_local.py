"""What a local model does with a request that is not an ordinary one."""

import copy
import tracemalloc
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

from iclscope.cache import Cache
from iclscope.errors import UserError
from iclscope.llm.interface import Request
from iclscope.llm.local import LocalModel
from iclscope.llm.templates import DEFAULT, Prompter, Template
from tests.llm.conftest import CHAT

LABELS = ["negative", "positive"]
TURNS = (
    "{% for m in messages %}{% if m.role == 'user' %}<U>{{ m.content }}{% else %}"
    "FINISHED{{ m.content }}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'OPENED' }}{% endif %}"
)


def ask(model, text, shots=(), **settings):
    prompter = Prompter(Template(DEFAULT), LABELS, chat=model.chat, **settings)
    return prompter.request([({"text": shot}, 0) for shot in shots], {"text": text})


@pytest.fixture(scope="module")
def latin(gpt, chatty):
    """Its tokenizer has no Chinese and no emoji."""
    return LocalModel("m", gpt, chatty, chat=False)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("这部电影太糟糕了", "unreadable"),
        ("很好", "unreadable"),
        ("The film 太糟糕了", "unreadable"),
        ("half a pair \ud83d", "unreadable"),
        ("ok 👍", None),
        ("a lovely and warm film, and funny too 😍😍 — go and see it", None),
        ("a\tfilm\u200b  with <unk> in it", None),
        ("", None),
    ],
)
def test_a_row_is_unreadable_if_the_tokenizer_loses_more_than_a_little(latin, text, reason):
    assert latin.score([ask(latin, text)]).unscored == (reason,)


def test_unknown_tokens_in_the_examples_make_no_row_unreadable(latin):
    request = ask(latin, "dull", ["浪费时间" * 9], instruction="请分类")
    assert latin.score([request]).unscored == (None,)


def test_an_unscored_request_changes_no_other(latin):
    good = [ask(latin, "warm"), ask(latin, "dull")]
    mixed = [ask(latin, "很好"), good[0], ask(latin, "long " * 600), good[1]]
    scores, alone = latin.score(mixed, features=True), latin.score(good, features=True)
    assert scores.unscored == ("unreadable", None, "too long", None)
    assert_close(scores.log_probs[scores.scored], alone.log_probs)
    assert_close(scores.features, alone.features)
    assert not scores.exact[~scores.scored].any()
    assert not scores.log_probs[~scores.scored].any()
    with pytest.raises(UserError, match="unreadable"):
        scores.complete()


@pytest.mark.parametrize("unit", ["word ", "     ", "很好很好很"])
def test_a_huge_text_is_too_long_and_is_never_tokenised_whole(latin, unit):
    request = ask(latin, unit * 2_000_000)
    tracemalloc.start()
    try:
        assert latin.score([request]).unscored == ("too long",)
        assert latin.overflow(request)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("finished", "opened", "context"),
    [
        ("<A>", "<A><think>\\n", "<A><think>\n\n</think>\n\n"),
        ("<A><think></think>", "<A><think>", "<A><think></think>"),
        ("<A><channel>final<message>", "<A>", "<A><channel>final<message>"),
        ("<A>", "<A><think></think>", "<A><think></think>"),
        ("<A><think></think>", "<A>", "<A>"),
    ],
)
def test_a_label_is_scored_where_the_answer_goes(gpt, bytewise, finished, opened, context):
    tokenizer = copy.deepcopy(bytewise)
    tokenizer.chat_template = TURNS.replace("FINISHED", finished).replace("OPENED", opened)
    model, request = LocalModel("m", gpt, tokenizer), Request((("user", "a"),), ("yes", "no"))
    query = model.encoder.query(request)
    assert tokenizer.decode(query.context + query.answers[0]) == f"<U>a{context}yes"
    assert model.text(request) == f"<U>a{context}"


def test_a_label_in_another_letter_case_is_the_label(gpt, bytewise, plain):
    network = copy.deepcopy(gpt)
    network.lm_head.bias = torch.nn.Parameter(torch.zeros(network.config.vocab_size))
    network.lm_head.bias.data[bytewise.convert_tokens_to_ids("P")] = 10
    context = bytewise.encode("Label:\n")
    each = [
        [plain(network, context, bytewise.encode(case(label))) for label in LABELS]
        for case in (str.lower, str.capitalize, str.upper)
    ]
    as_given = Request("Label:\n", tuple(LABELS))
    any_case = Request("Label:\n", tuple(LABELS), any_case=True)
    expected = torch.stack([torch.tensor(each[0]), torch.tensor(each).logsumexp(0)])
    with Cache() as cache:
        model = LocalModel("m", network, bytewise, cache=cache)
        for is_stored in (False, True):
            scores = model.score([as_given, any_case], advance := Mock())
            assert_close(scores.log_probs, expected, atol=1e-4, rtol=0)
            assert {call.args[1] for call in advance.call_args_list} == {is_stored}


def test_the_fingerprint_changes_with_whatever_changes_a_score(gpt, build, bytewise, chatty):
    other_weights, other_template = copy.deepcopy(gpt), copy.deepcopy(chatty)
    other_weights.lm_head.weight.data[0, 0] += 1
    other_template.chat_template = f"Be brief. {CHAT}"
    models = [
        (gpt, chatty),
        (gpt, chatty, False),
        (gpt, bytewise),
        (gpt, other_template),
        (other_weights, chatty),
        (build(layer_norm_epsilon=0.1), chatty),
    ]
    assert len({LocalModel("m", *given).fingerprint for given in models}) == len(models)
    renamed = LocalModel("other", copy.deepcopy(gpt), copy.deepcopy(chatty))
    assert renamed.fingerprint == LocalModel("m", gpt, chatty).fingerprint


def test_the_fingerprint_follows_the_active_adapter(gpt, bytewise):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    adapted = peft.get_peft_model(copy.deepcopy(gpt), config)
    adapted.add_adapter("second", config)
    before = LocalModel("m", adapted, bytewise).fingerprint
    adapted.set_adapter("second")
    assert LocalModel("m", adapted, bytewise).fingerprint != before
