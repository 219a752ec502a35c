import html
import math
import random
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import iclscope
from iclscope.bayes_test.language import TokenLearner, language_learner
from iclscope.bayes_test.subject import Subject
from iclscope.errors import UserError
from iclscope.evaluation.rollouts import predict, predict_each
from iclscope.llm.local import LocalModel
from iclscope.llm.wording import Wording

SMALL = {"prompts": 8, "rollouts": 2, "horizon": 2, "length": 8}


@pytest.mark.parametrize(
    ("names", "separator", "cached"),
    [
        (["A", "B", "C"], "\n", True),
        (["good", "bad", "warm"], " ", True),
        (["ab", "xyz", "q"], ", ", False),
    ],
)
def test_a_prediction_is_the_mean_of_plain_passes_over_assignments(
    gpt, bytewise, plain, names, separator, cached
):
    wording = Wording.of(f"Draws:{separator}{{draws}}", names, separator, 3)
    learner = language_learner(LocalModel("tiny", gpt, bytewise), wording)
    assert isinstance(learner, TokenLearner) == cached
    prompts = [[0, 2, 2, 1], [0, 2, 2, 0]]

    def expected(draws):
        total = 0
        for own in (names[shift:] + names[:shift] for shift in range(3)):
            texts = [separator.join(["Draws:", *(own[c] for c in [*draws, y])]) for y in range(3)]
            scores = [plain(gpt, ids[:1], ids[1:]) for ids in map(bytewise.encode, texts)]
            total += torch.tensor(scores).softmax(0) / 3
        return total

    tokens = iclscope.make_task("urn", classes=3).encode(None, prompts)
    found = predict_each(learner, tokens[None])[0].exp().float()
    assert_close(found, torch.stack([*map(expected, prompts)]), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("unprinted")
def test_the_command_writes_a_page_in_which_names_stay_text(ask, saved):
    flags = ("--prompts", 8, "--rollouts", 2, "--horizon", 2, "--names", "<b>,B")
    summary = ask("bayes", "urn", "task.length=8", "--model", saved, *flags)
    assert summary["prior"]["mean"] == pytest.approx([0.5, 0.5])
    assert "rather write something else" in " ".join(summary["notes"])
    page = Path(summary["report"]).read_text(encoding="utf-8")
    assert f"<h1>{html.escape(summary['headline'])}</h1>" in page
    assert "<b>" not in page


@pytest.mark.slow
def test_a_served_counter_is_paid_for_once_and_never_answers_for_another_server(
    serve, tmp_path, undrawn_diagnosis
):
    def counting(prior):
        def model(text):
            words = text.partition(":")[2].split()
            total = (2 * prior + len(words)) / 0.9
            names = {f" {name}": math.log((prior + words.count(name)) / total) for name in "01"}
            return names | {" the": math.log(0.1)}

        (server := serve("sglang")).model = model
        return server

    def summary_of(server):
        sizes = SMALL | {"rollouts": 0, "concurrency": 1}
        return iclscope.bayes("m", "urn", server=server.url, out=tmp_path, **sizes).summary

    summary = summary_of(server := counting(1))
    assert summary["prior"]["strength"] == pytest.approx(2, rel=1e-3)
    assert (summary["names"]["mass"], summary["names"]["spread"]) == pytest.approx((0.9, 0))
    paid = len(server.paid)
    assert summary_of(server) == summary
    assert len(server.paid) <= paid + 10  # A few, to see that it is still the same model.
    # So alike that one reply would not tell them apart.
    assert summary_of(counting(1.1))["prior"]["strength"] == pytest.approx(2.2, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"length": 1000}, "Lower task.length"),
        ({"names": "A,B,C"}, "2 different names"),
        ({"template": "{draws} and so on"}, "must end in"),
    ],
)
def test_a_mistake_is_named(gpt, bytewise, options, words):
    with pytest.raises(UserError, match=words):
        iclscope.bayes(gpt, "urn", tokenizer=bytewise, **SMALL | options)


def test_a_cache_that_fails_is_reported_and_costs_no_prompts(gpt, bytewise, monkeypatch):
    task = iclscope.make_task("urn", length=8, tasks=None)
    wording = Wording.of("Draws: {draws}", ["good", "bad"], " ", 2)
    model = LocalModel("tiny", gpt, bytewise)
    cached = Subject.of_language_model(model, wording, task)
    tokens = task.sample("ood_val", 4).tokens
    expected = predict(cached.learner, tokens)

    def broken(*_):
        raise RuntimeError("no cache here")

    monkeypatch.setattr(TokenLearner, "decode_step", broken)
    with pytest.warns(UserWarning, match="RuntimeError: no cache here"):
        plain = Subject.of_language_model(model, wording, task)
    assert (type(cached.learner), plain.sizes) == (TokenLearner, cached.sizes)
    assert_close(predict(plain.learner, tokens), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("kept", "verdict"), [(1, "holds"), (0.6, "does not hold")])
def test_a_servers_noise_is_measured_and_is_not_incoherence(serve, kept, verdict):
    noise = random.Random(0)

    def counting(text):
        words = text.partition(":")[2].split()[::-1]
        mass = [1 + sum(kept**age * (w == name) for age, w in enumerate(words)) for name in "01"]
        logs = (math.log(0.5 * one / sum(mass)) + noise.gauss(0, 0.03) for one in mass)
        return dict(zip((" 0", " 1"), logs, strict=True)) | {" the": math.log(0.3)}

    (server := serve("sglang")).model = counting
    settings = {"server": server.url, "concurrency": 1, "prompts": 12, "rollouts": 0, "length": 8}
    summary = iclscope.bayes("m", "urn", **settings).summary
    assert summary["bayesian"]["verdict"] == verdict
    # Each of the 2 × 8 log-probabilities has a deviation of about 0.03 × √2 × 0.4.
    assert 0.03 < summary["splits"][0]["joint"]["orders"][0]["noise"] < 0.1


def test_a_server_with_no_log_probabilities_is_refused_and_never_sampled(serve):
    server = serve("anthropic")
    with pytest.raises(UserError, match=r"gives no log-probabilities.*sampled replies"):
        iclscope.bayes("m", "urn", server=server.url, **SMALL)
    assert all("logprobs" in body for body in server.paid)
