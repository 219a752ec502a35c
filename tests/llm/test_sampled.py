"""A server with no log-probabilities is scored by its replies, and no reply is guessed at."""

import json
import math
import random
from collections import Counter

import pytest
import torch

from iclscope.cache import Cache
from iclscope.errors import UserError
from iclscope.llm.interface import MISSES, Scores
from iclscope.llm.sameness import model_difference, stored_scores
from iclscope.llm.server.labels import read_label
from iclscope.llm.spec import ModelSpec, open_model
from tests.llm.test_served import SENTIMENT, ask, scripted

SPAM = ("spam", "not spam")
NONE, SEVERAL = "no label", "several labels"


@pytest.mark.parametrize(
    ("labels", "replies"),
    [
        (
            SENTIMENT,
            {
                "positive": "positive",
                " **Negative**.\n": "negative",
                "Label: `POSITIVE`": "positive",
                '{"label": "negative"}': "negative",
                "_positive_ 😊": "positive",
                "This is a positive review.": "positive",
                "Negative\n\nThe reviewer did not enjoy it.": "negative",
                "No doubt, it's negative because it drags": "negative",
                "negative\n\nThere is nothing positive here.": "negative",
                "It is clearly positive.": "positive",
                "Far from positive": NONE,
                "Neutral, though slightly positive": NONE,
                "positive or negative": SEVERAL,
                "positive\nor negative": SEVERAL,
                "Positive\nOn second thoughts, the tone is negative.": SEVERAL,
                "It is not positive.": NONE,
                "I can't call it negative": NONE,
                "Is it positive?": NONE,
                "Positive reviews are rare": NONE,
                "positively awful": NONE,
                "non-negative": NONE,
                "": NONE,
            },
        ),
        (
            SPAM,
            {
                "Not spam": "not spam",
                "This is **not** spam.": "not spam",
                "SPAM!": "spam",
                "spam / not spam": SEVERAL,
                "This isn't spam": NONE,
                '{"spam": false}': NONE,
            },
        ),
        (("good", "good enough"), {"Good enough.": "good enough", "good": "good"}),
        (
            ("yes", "no"),
            {"Yes, there is no doubt": "yes", "I have no idea": NONE, "yes and no": SEVERAL},
        ),
        (("A", "B"), {"(B)": "B", "a": "A", "A hard one": NONE, "B, a clear case": "B"}),
        (("1", "10", "-1"), {"10": "10", "-1": "-1", "1.": "1", "1.5": NONE, "1 or 10": SEVERAL}),
        (("bug_report", "Sci/Tech"), {"Bug report": "bug_report", "**sci/tech**": "Sci/Tech"}),
        (("us", "US"), {"**US**": "US", "us": "us", "Us": NONE}),
        (("*", "**"), {"**": "**", "*": "*"}),
        (("正面", "负面"), {"答案：正面。": "正面", "不是正面": NONE}),
    ],
)
def test_a_reply_gives_a_label_only_where_it_plainly_does(labels, replies):
    read = {reply: read_label(reply, labels) for reply in replies}
    assert {r: labels[k] if isinstance(k, int) else k for r, k in read.items()} == replies


def test_scores_from_counts_rank_and_say_when_a_lead_is_luck():
    counts = [[8, 0, 0], [7, 0, 1], [7, 1, 0], [6, 2, 0], [4, 4, 0], [1, 0, 7], [0, 0, 8]]
    scores = Scores.from_counts(torch.tensor([[*row, 0, 0, 0] for row in counts]))
    risks = 1 - scores.log_probs.softmax(-1).amax(-1)
    assert (risks[:5].diff() > 0).all()
    assert scores.log_probs[1].exp().tolist() == pytest.approx([7 / 8 * 7.5 / 8, 7 / 8 * 0.5 / 8])
    assert scores.too_close.tolist() == [False, False, False, True, True, True, False]
    assert scores.unscored == (None,) * 6 + (NONE,)
    assert scores.miss_shares == dict.fromkeys(MISSES, 0) | {NONE: 16 / 56}


def mostly(label, other, share=0.75):
    """Gives a label for a text, and anything at all to another question."""

    def speak(text, generator):
        if "Text:" not in text:
            return f" w{generator.random():.6f}"
        return f" {label}" if generator.random() < share else f" {other}"

    return speak


def speaking(server, speak):
    server.mock.speak = speak
    return server


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "chat", "requests"),
    [
        ("openai-reasoning", {}, True, 5),
        ("openai-reasoning", {"refuses": ("logprobs", "temperature"), "refusal": 403}, True, 5),
        ("anthropic", {}, True, 40),
        ("anthropic", {"refuses": ("logprobs", "seed"), "refusal": 500}, True, 40),
        ("deepseek", {}, True, 40),
        *(
            ("deepseek", {"reasoning": style, "ignores": (), "most_choices": 4}, True, 10)
            for style in ("tags", "closing tag", "parts", "channels")
        ),
        ("no-logprobs", {}, False, 5),
        ("no-logprobs", {"ignores": ("stop",), "copies_choices": True}, False, 40),
    ],
)
def test_each_kind_of_server_gives_the_shares_at_the_cost_that_was_said(
    serve, connect, kind, changes, chat, requests
):
    server = speaking(serve(kind, **changes), mostly("Negative", "positive"))
    model = connect(server, concurrency=1)
    asked = [ask(model, SENTIMENT, f"film {n}") for n in range(5)]
    said = model.cost(asked)
    assert "gives no log-probabilities" in said
    assert f"about {requests} requests" in said
    assert ("thinks first" in said) == bool(server.mock.shape.reasoning)
    counts = model.score(asked).counts
    sent = Counter(json.loads(body).get("temperature") for body in server.paid if "film" in body)
    divided = int((counts.amax(-1) < 8).sum())
    assert sent.pop(0, 0) == (divided if "up to 5 more" in said else 0)
    assert (model.chat, sent.total()) == (chat, requests)
    assert counts[:, :2].sum(-1).tolist() == [8] * 5
    assert 22 <= counts[:, 1].sum() <= 37  # 30 are expected, give or take 2.7.
    assert counts[:, :2].all(-1).any()  # The replies to one prompt are not copies.
    before = server.count
    assert torch.equal(model.score(asked).counts, counts)
    assert (server.count, model.cost(asked)) == (before, "Every reply is stored already.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ignores", "least_answered", "most_wrong"), [((), 30, 0), (("temperature",), 5, 1)]
)
def test_a_lead_that_may_be_luck_is_no_answer(serve, connect, ignores, least_answered, most_wrong):
    """The model prefers "negative" by 65 to 35, so a plain vote is wrong or tied 29% of times."""
    server = speaking(serve("no-logprobs", ignores=ignores), mostly("negative", "positive", 0.65))
    model = connect(server)
    scores = model.score([ask(model, SENTIMENT, f"film {n}") for n in range(50)])
    is_wrong = scores.log_probs.argmax(-1) == 0
    assert is_wrong.sum() >= 8
    assert (is_wrong & ~scores.too_close).sum() <= most_wrong  # A sign test lets 0.2 of 50 by.
    assert (~scores.too_close).sum() >= least_answered
    assert ("greedy" in model.describe()["sampling"]) == (not ignores)


def test_log_probabilities_are_used_unless_replies_are_asked_for_or_the_model_thinks(
    serve, connect
):
    assert "sampling" not in connect(serve("vllm")).describe()
    model = connect(server := serve("vllm"), replies=3)
    server.paid.clear()
    assert model.score([ask(model, SENTIMENT)]).counts.sum() == 3
    assert not any("logprobs" in body for body in server.paid)
    thinker = serve("vllm", scripted({"<think>": 0.99}), reasoning="tags")
    assert connect(thinker, chat=True).describe()["sampling"]["thinks"]
    with pytest.raises(UserError, match="--replies is for a model on a server"):
        ModelSpec("gpt2", replies=3)


def test_a_model_that_rambles_in_a_chat_is_given_texts(serve, connect):
    server = speaking(serve("vllm"), lambda *_: " and so on" * 1000)
    assert not connect(server, replies=2).chat


@pytest.mark.parametrize(
    ("changes", "spoken", "miss"),
    [
        ({}, "I would rather not say.", NONE),
        ({}, "positive, or perhaps negative", SEVERAL),
        ({}, "It is positive." + " But wait." * 200, "cut off"),
        ({}, {"message": {"content": None, "refusal": "No."}, "finish_reason": "stop"}, "refused"),
        ({}, {"message": {"content": "positive"}, "finish_reason": "content_filter"}, "refused"),
        *(
            ({"reasoning": style, "thought": 10_000}, "positive", "cut off")
            for style in ("unseen", "field", "tags", "closing tag", "parts", "channels")
        ),
    ],
)
def test_a_reply_with_no_one_label_is_its_own_outcome(serve, connect, changes, spoken, miss):
    model = connect(speaking(serve("anthropic", **changes), lambda *_: spoken), replies=2)
    scores = model.score([ask(model, SENTIMENT)])
    assert (scores.unscored, scores.miss_shares[miss]) == ((miss,), 1)


def test_a_model_that_thinks_only_about_real_questions_is_given_room(serve, connect):
    server = speaking(serve("anthropic"), mostly("positive", "positive"))
    model = connect(server, replies=2)
    server.mock.shape = serve("deepseek").mock.shape
    assert model.score([ask(model, SENTIMENT)]).counts[0, 0] == 2


def test_room_to_think_never_makes_a_prompt_too_long_and_a_cut_prompt_is(serve, connect):
    for changes in ({}, {"cuts": True}):
        server = speaking(serve("deepseek", window=600, **changes), mostly("positive", "positive"))
        model = connect(server, replies=1)
        texts = ("so " * 100, "so " * 1000)
        assert model.score([ask(model, SENTIMENT, t) for t in texts]).unscored == (None, "too long")


def test_a_reply_that_llama_cpp_cannot_parse_is_one_miss_and_is_not_retried(serve, connect):
    server = speaking(serve("anthropic"), mostly("positive", "positive"))
    model = connect(server)
    faults = iter([(500, {"error": {"message": "Failed to parse input at pos 0: \ufffd"}})])
    server.fault = lambda _, body: next(faults, None) if "film" in str(body) else None
    assert model.score([ask(model, SENTIMENT)]).counts.tolist() == [[7, 0, 1, 0, 0, 0]]


def test_a_filtered_prompt_stops_no_other_and_a_failing_server_stops_all(serve, connect):
    server = speaking(serve("anthropic", filters=True), mostly("positive", "positive"))
    model = connect(server, replies=1)
    scores = model.score([ask(model, SENTIMENT, text) for text in ("FILTERED", "fine")])
    assert scores.unscored == ("rejected: content_filter: The response was filtered.", None)
    server.fault = lambda *_: (200, {"choices": [{"finish_reason": "error"}]})
    with pytest.raises(UserError, match="no text"):
        model.score([ask(model, SENTIMENT, "new")])


def test_a_stopped_command_and_a_larger_number_pay_only_for_the_missing_replies(serve, connect):
    server = speaking(serve("anthropic"), mostly("positive", "negative"))
    with Cache() as cache:
        model = connect(server, cache=cache, replies=4, concurrency=1)
        asked = [ask(model, SENTIMENT, f"film {n}") for n in range(3)]
        server.fault = lambda *_: sum("film" in b for b in server.paid) == 6 and (401, {})
        with pytest.raises(UserError, match="401"):
            model.score(asked)
        server.fault = lambda *_: None
        assert "ask for 6 sampled replies" in connect(server, cache=cache, replies=4).cost(asked)
        assert "ask for 9 sampled replies" in connect(server, cache=cache, replies=5).cost(asked)


def test_a_model_is_scored_again_just_as_it_was_or_not_at_all(serve, connect):
    sampled = connect(serve("anthropic", refuses=("top_k",)), replies=3).describe()
    again = connect(server := serve("vllm"), chat=True, like=json.loads(json.dumps(sampled)))
    assert again.describe()["sampling"] == sampled["sampling"]
    server.paid.clear()
    again.score([ask(again, SENTIMENT)])
    assert not any("top_k" in body or "logprobs" in body for body in server.paid)
    with pytest.raises(UserError, match="does not accept temperature=1"):
        connect(serve("anthropic", refuses=("temperature",)), like=sampled)
    with pytest.raises(UserError, match="audited by a server's sampled replies"):
        open_model(ModelSpec("gpt2"), like=sampled).__enter__()
    for audited in (connect(server).describe(), {"name": "m", "server": None}):
        with pytest.raises(UserError, match="The audit used log-probabilities"):
            connect(serve("anthropic"), like=audited)


@pytest.mark.slow
def test_stored_replies_never_answer_for_another_model(serve, connect):
    server = speaking(serve("no-logprobs"), mostly("positive", "negative", 0.8))
    with Cache() as cache:
        model = connect(server, cache=cache)
        asked = [ask(model, SENTIMENT, f"film {n}") for n in range(8)]
        counts = model.score(asked).counts
        again = connect(server, cache=cache)
        assert "8 earlier prompts are sent again" in again.cost(asked)
        assert torch.equal(again.score(asked).counts, counts)
        server.mock.speak = mostly("positive", "negative", 0.1)
        with pytest.raises(UserError, match="another model now"):
            connect(server, cache=cache).score(asked)


class Voter:
    """A sampled model whose chance of the first label is known for each of eight requests."""

    def __init__(self, chances, seed):
        self.chances, self.random = chances, random.Random(seed)

    def describe(self):
        return {"name": "m", "server": "s", "sampling": {"replies": 8, "options": {}}}

    def score(self, requests, draw=None):
        votes = [sum(self.random.random() < p for _ in range(8)) for p in self.chances]
        return Scores.from_counts(torch.tensor([[n, 8 - n, 0, 0, 0, 0] for n in votes]))


@pytest.mark.parametrize(("shift", "flagged"), [(0, 0), (5, 4)])
def test_sampling_noise_is_not_another_model_and_a_real_change_is(shift, flagged):
    logits = [-3, -2, -1, 0, 0, 1, 2, 3]
    count = 0
    for seed in range(4):
        old = Voter([1 / (1 + math.exp(-x)) for x in logits], seed)
        new = Voter([1 / (1 + math.exp(-x - shift)) for x in logits], seed + 50)
        stored = stored_scores(old.score(logits))
        count += bool(model_difference(new, old.describe(), logits, stored))
    assert count == flagged
