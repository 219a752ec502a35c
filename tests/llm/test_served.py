"""A label's score through a server is the model's own, or else a true upper bound."""

import math
import random

import pytest
import torch

from iclscope.cache import Cache
from iclscope.errors import UserError
from iclscope.llm.interface import Request, TooLongError
from iclscope.llm.templates import DEFAULT, Prompter, Template
from tests.llm.engines import MadeUp, distribution

CHATS = ["openai-chat", "vllm", "sglang", "ollama", "tgi"]
SENTIMENT = ("positive", "negative")


def ask(model, labels, text="a film", shots=(), template=DEFAULT):
    prompter = Prompter(Template(template), labels, chat=model.chat)
    return prompter.request([({"text": shot}, 0) for shot in shots], {"text": text})


def scripted(first, following=(), pieces=None, copies=True):
    """A model with the probabilities `first` at a reply's start, and `following` after a text.

    Fillers share what is left. Asked to copy a label, it writes the label's own tokens.
    """
    following, pieces = dict(following), pieces or {}

    def probabilities(text):
        if copies and "exactly this: " in text:
            label, _, written = text.rpartition("exactly this: ")[2].partition("\n")
            rest = engine.tokenize(label)
            while rest and written.startswith(shown := rest[0].decode(errors="backslashreplace")):
                rest, written = rest[1:], written.removeprefix(shown)
            return {rest[0] if rest else "</s>": 0.99}
        endings = [ending for ending in following if text.endswith(ending)]
        return following[max(endings, key=len)] if endings else first

    def model(text):
        given = probabilities(text)
        left = 1 - sum(given.values())
        given = given | {f" w{n}": left * 0.2 * 0.8**n for n in range(40)}
        return {token: math.log(p) for token, p in given.items()}

    engine = MadeUp(model, space="", pieces=pieces)
    return engine


def scored(model, labels, **options):
    scores = model.score([ask(model, labels, **options)])
    return scores.log_probs[0].exp().tolist(), scores.exact[0].tolist()


@pytest.mark.parametrize("copies", [True, False])
@pytest.mark.parametrize("kind", CHATS)
def test_a_label_is_scored_by_its_own_tokens_and_not_a_rarer_one(serve, connect, kind, copies):
    first = {"s": 0.95, "joy": 0.04, " sadness": 0.004, "sad": 0.002}
    following = {"\ns": {"ad": 0.9, "pam": 0.05}, "\nsad": {"ness": 0.99}}
    pieces = {"sadness": ["s", "ad", "ness"], "sad": ["s", "ad"]}
    model = connect(serve(kind, scripted(first, following, pieces, copies)), chat=True)
    found, exact = scored(model, ("joy", "sadness"))
    assert (found, exact) == (pytest.approx([0.04, 0.95 * 0.9 * 0.99]), [True, True])


@pytest.mark.parametrize("kind", CHATS)
def test_a_token_that_only_happens_to_begin_a_label_is_no_evidence(serve, connect, kind):
    engine = scripted({"to": 0.6, "fine": 0.3})
    (toxic, fine), exact = scored(connect(serve(kind, engine), chat=True), ("toxic", "fine"))
    assert (exact, fine) == ([False, True], pytest.approx(0.3))
    assert toxic <= 0.02


def test_a_first_token_is_only_a_bound_where_the_reply_goes_elsewhere(serve, connect):
    following = {"\ns": {"orry": 0.9, "ad": 0.01}}
    engine = scripted({"s": 0.6, "joy": 0.3}, following, {"sadness": ["s", "ad", "ness"]})
    found, exact = scored(connect(serve("openai-chat", engine)), ("joy", "sadness"))
    assert (found, exact) == (pytest.approx([0.3, 0.6 * 0.01]), [True, False])


@pytest.mark.parametrize("kind", CHATS)
def test_a_label_in_another_letter_case_is_the_label(serve, connect, kind):
    engine = scripted({"Positive": 0.9, "Negative": 0.05, "negative": 0.02})
    model = connect(serve(kind, engine), chat=True)
    found, exact = scored(model, SENTIMENT)
    assert (found, exact) == (pytest.approx([0.9, 0.07]), [True, True])
    assert scored(model, ("positive", "Positive"))[0][0] < 0.01  # Here the case tells them apart.


@pytest.mark.parametrize("kind", ["vllm", "openai"])
def test_labels_that_begin_alike_only_in_letters_need_no_ending(serve, connect, kind):
    ended = {"\n\n": 0.99, "\n": 1e-5}
    following = {" not": {" sure": 0.99}, " yes": ended, " no": ended, " sure": ended}
    model = connect(serve(kind, scripted({" yes": 0.1, " no": 0.8, " not": 0.09}, following)))
    found, exact = scored(model, ("yes", "no", "not sure"))
    assert (found, all(exact)) == (pytest.approx([0.1, 0.8, 0.09 * 0.99]), True)


@pytest.mark.parametrize(("kind", "chat"), [("vllm", False), ("openai", False), ("tgi", True)])
def test_a_label_that_begins_another_takes_the_token_that_ends_it(serve, connect, kind, chat):
    end, space = ("</s>", "") if chat else ("\n\n", " ")
    following = {"good": {end: 0.2, " enough": 0.7, "\n": 0.01}, "enough": {end: 0.9}}
    model = connect(serve(kind, scripted({f"{space}good": 0.8}, following)), chat)
    found, exact = scored(model, ("good", "good enough"))
    assert (found, all(exact)) == (pytest.approx([0.8 * 0.2, 0.8 * 0.7 * 0.9]), True)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_space_that_is_a_token_of_its_own_belongs_to_the_prompt(serve, connect, kind):
    engine = scripted({" ": 0.5}, {": ": {"0": 0.2, "1": 0.7}}, {f" {n}": [" ", n] for n in "01"})
    assert scored(connect(serve(kind, engine)), ("0", "1"))[0] == pytest.approx([0.2, 0.7])


def test_such_labels_are_refused_where_a_reply_cannot_be_continued(serve, connect):
    with pytest.raises(UserError, match="'good' begins the label 'good enough'"):
        scored(connect(serve("openai-chat")), ("good", "good enough"))


@pytest.mark.parametrize(("kind", "chat"), [("sglang", False), ("sglang", True), ("tgi", True)])
def test_two_tokens_with_one_spelling_are_told_apart(serve, connect, kind, chat):
    engine = scripted({"positive": 0.9, "negative": 0.09, " negative": 1e-3, " positive": 1e-4})
    model = connect(serve(kind, engine, drops_spaces=True), chat)
    found, exact = scored(model, SENTIMENT, template="Text: {text}\nLabel:\n{label}")
    assert (found, all(exact)) == (pytest.approx([0.9, 0.09]), True)


def test_a_token_that_its_twin_overwrote_is_only_bounded(serve, connect):
    engine = scripted({"The": 0.5, "positive": 0.3, "negative": 0.1, " positive": 1e-4})
    server = serve("sglang", engine, drops_spaces=True, echo=False)
    model = connect(server)
    server.mock.random.choices = lambda ranked, _: ranked
    (positive, _), exact = scored(model, SENTIMENT, template="Text: {text}\nLabel:\n{label}")
    assert (positive >= 0.3, exact) == (True, [False, True])


@pytest.mark.parametrize(
    ("kind", "chat", "known"),
    [("sglang", False, 1), ("vllm", False, 1), ("azure", True, 1), ("tgi", True, 0)],
)
def test_a_label_may_begin_with_part_of_a_character(serve, connect, kind, chat, known):
    space = "" if chat else " "
    start, rest = space.encode() + "负".encode()[:2], "负".encode()[2:]
    following = {"\\xe8\\xb4": {rest: 0.999}, "负": {"面": 0.999}, "正": {"面": 0.999}}
    pieces = {f"{space}负面": [start, rest, "面"], f"{space}正面": [f"{space}正", "面"]}
    engine = scripted({start: 0.95, f"{space}正": 0.04}, following, pieces, copies=False)
    found, exact = scored(connect(serve(kind, engine), chat), ("正面", "负面"))
    assert (found[1], exact[1]) == (pytest.approx(0.95, abs=0.005), known)


def test_a_token_drawn_from_outside_the_top_bounds_no_other(serve, connect):
    first = {"yes": 0.2, "maybe": 0.019} | {f"a{n}": 0.02 for n in range(20)}
    engine = scripted(first | {f"t{n}": 0.005 for n in range(75)})
    model = connect(serve("vllm", engine), chat=True)
    scores = model.score([ask(model, ("yes", "maybe"), str(n)) for n in range(20)])
    assert not scores.exact[:, 1].all()
    assert scores.log_probs[:, 1].exp().min() >= 0.019 - 1e-6


@pytest.mark.parametrize("kind", ["sglang", "tgi"])
def test_no_penalty_of_the_servers_changes_a_score(serve, connect, kind):
    engine = scripted({"good": 0.73, "bad": 0.269})
    model = connect(serve(kind, engine, penalty=1.1), chat=True)
    found, _ = scored(model, ("good", "bad"), text="it is\ngood")
    assert found == pytest.approx([0.73, 0.269])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "chat"), [("ollama", True), ("tgi", True), ("vllm", False), ("sglang", False)]
)
def test_a_prompt_past_the_window_is_too_long_whether_refused_or_cut(serve, connect, kind, chat):
    server = serve(kind, window=400, cuts=kind in ("ollama", "sglang"))
    model, engine = connect(server, chat), server.mock.engine
    requests = [ask(model, SENTIMENT, shots=["so so " * 12] * n) for n in (0, 8, 10, 13, 14, 40)]
    requests += [ask(model, SENTIMENT, "so " * n, ["a", "b"]) for n in (300, 390, 2000)]
    scores = model.score(requests)
    for request, reason in zip(requests, scores.unscored, strict=True):
        text = "\n".join(turn for _, turn in request.prompt) if chat else request.prompt.rstrip()
        size = len(engine.tokenize(text))
        assert not 380 < size <= 400  # Within a few words of the window, either answer will do.
        assert reason == ("too long" if size > 400 else None)
        assert bool(model.overflow(request)) == (size > 400)
    assert scores.scored.sum() == 4
    assert not scores.exact[~scores.scored].any()
    assert not scores.log_probs[~scores.scored].any()
    with pytest.raises(TooLongError):
        scores.complete()


def test_lost_examples_are_noticed_on_a_server_that_reads_any_last_turn(serve, connect):
    server = serve("ollama", window=200)
    read, tokenize = server.mock.read, server.mock.engine.tokenize
    server.mock.read = lambda body: (
        tokenize(body["messages"][0]["content"])
        if len(body.get("messages", ())) == 1
        else read(body)
    )
    model = connect(server)
    assert model.overflow(ask(model, SENTIMENT, shots=["so " * 40] * 6))
    assert not model.overflow(ask(model, SENTIMENT, shots=["so " * 40] * 2))


def test_prompts_well_within_the_window_take_one_request_each(serve, connect):
    model = connect(server := serve("ollama"))
    model.score([ask(model, SENTIMENT, "first")])
    before = server.count
    model.score([ask(model, SENTIMENT, str(n)) for n in range(20)])
    assert 20 <= server.count - before <= 21


def test_a_huge_text_is_too_long_and_is_never_sent(serve, connect):
    model = connect(server := serve())
    request, before = ask(model, SENTIMENT, "word " * 2_000_000), server.count
    assert (model.score([request]).unscored, server.count) == (("too long",), before)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (None, "rejected: content_filter: The response was filtered."),
        ((200, {"choices": [{"finish_reason": "content_filter"}]}), "rejected: content_filter"),
        ((500, {"error": {"message": "bad  byte"}}), "rejected: bad byte"),
        ((403, {}), "rejected: forbidden"),
        ((429, {"error": {"message": "Request too large for m on tokens per min"}}), "too long"),
    ],
)
def test_one_rejected_request_stops_no_other(serve, connect, fault, reason):
    model = connect(server := serve("azure"))
    server.fault = lambda _, body: fault if "FILTERED" in str(body) else None
    texts = ("great", "FILTERED", "half a pair \ud83d", "dull")
    scores = model.score([ask(model, SENTIMENT, text) for text in texts])
    assert scores.unscored == (None, reason, "unreadable", None)
    assert scores.exact.all(-1).tolist() == [True, False, False, True]


@pytest.mark.parametrize("status", [400, 403, 404, 500])
def test_a_server_that_rejects_every_request_stops_them_all(serve, connect, status):
    model = connect(server := serve("azure"))
    model.score([ask(model, SENTIMENT)])
    server.fault = lambda *_: (status, {"error": {"message": "No credit"}})
    with pytest.raises(UserError, match=str(status)):
        model.score([ask(model, SENTIMENT, "new")])


def test_the_timeout_is_a_deadline_for_a_reply_that_trickles(serve, connect):
    model = connect(server := serve(), timeout=0.5)
    server.fault = lambda _, body: "trickle" if "slow" in str(body) else None
    with pytest.raises(UserError, match="did not answer in time"):
        model.score([ask(model, SENTIMENT, "slow")])


def test_stored_replies_belong_to_their_address(serve, connect):
    with Cache() as cache:
        first = connect(serve("vllm", scripted({" good": 0.9, " bad": 0.05})), cache=cache)
        second = connect(serve("vllm", scripted({" good": 0.05, " bad": 0.9})), cache=cache)
        assert scored(first, ("good", "bad"))[0] == pytest.approx([0.9, 0.05])
        assert scored(second, ("good", "bad"))[0] == pytest.approx([0.05, 0.9])
        assert first.fingerprint != second.fingerprint


def test_a_new_model_at_the_address_is_noticed_though_it_agrees_on_a_prompt(serve, connect):
    with Cache() as cache:
        model = connect(server := serve(), cache=cache)
        requests = [ask(model, SENTIMENT, f"film {n}") for n in range(12)]
        expected = model.score(requests).log_probs
        assert torch.equal(connect(server, cache=cache).score(requests).log_probs, expected)
        server.model = lambda text: distribution(
            text if "film 0" in text else f"{text} great great"
        )
        with pytest.raises(UserError, match="another model now"):
            connect(server, cache=cache).score(requests[:1])


def test_a_noisy_server_is_still_the_same_model(serve, connect):
    server, noise = serve(), random.Random(0)
    server.model = lambda _: distribution(f"Text: warm {noise.random()}")
    with Cache() as cache:
        model = connect(server, cache=cache, concurrency=1)
        requests = [Request(f"Text: {n}\nLabel: ", SENTIMENT) for n in range(8)]
        expected = model.score(requests).log_probs
        again = connect(server, cache=cache, concurrency=1)
        assert torch.equal(again.score(requests).log_probs, expected)


def test_replies_that_name_no_address_are_kept_and_not_used(serve, connect, tmp_path):
    """Format 1 filed a reply under the model's name alone."""
    abilities = {"chat": True, "top": 20, "options": {"max_tokens": 1}}
    with Cache(tmp_path / "replies") as cache:
        cache.put([(["m", ["abilities", None], 0], abilities)])
    with Cache(tmp_path / "replies") as cache:
        model = connect(serve(), cache=cache)
        assert (model.chat, scored(model, SENTIMENT)[1]) == (False, [True, True])
        assert cache.get(["m", ["abilities", None], 0]) == abilities
