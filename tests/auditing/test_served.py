import json
import logging
import math
import random
import shutil
import subprocess
import sys
import threading

import pytest
import torch

import iclscope
from iclscope.errors import UserError
from tests.llm import engines
from tests.llm.conftest import KEY, WORDS

pytestmark = pytest.mark.usefixtures("_no_figures")

SMALL = {"shots": 2, "sets": 1, "orders": 2, "limit": 4}
FLAGS = [str(part) for name, value in SMALL.items() for part in (f"--{name}", value)]
LONG = {"negative": "very bad", "positive": "very good"}
WITNESSES = 8  # Requests that are sent again, to see that the model is still the same.
BUSY = (429, {"error": {"message": "Rate limit reached"}})


@pytest.fixture
def audit(rows):
    return lambda server, **own: iclscope.audit(rows, "m", server=server.url, **SMALL | own)


def paid(server):
    """The requests answered, less the filler that each command sends to learn the window."""
    return sum(" word" * 20 not in body for body in server.paid)


def assert_right(result):
    """Every item has the probabilities that the served model gives it."""
    summary = result.summary
    for row in result.rows:
        text = summary["prompt"].replace("{text}", row["text"]).rstrip()
        if summary["chat"]:
            text = text.removeprefix("user:\n")
            text = text.replace("\n\nuser:", "").replace("\n\nassistant:", "")
        scores = torch.tensor([engines.log_prob(text, f" {name}") for name in summary["labels"]])
        found = [row[f"p({name})"] for name in summary["labels"]]
        assert found == pytest.approx(scores.softmax(0).tolist(), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "names", "chat"),
    [
        ("openai", LONG, False),
        ("vllm", LONG, False),
        ("openai-chat", None, True),
        ("ollama", LONG, True),
        ("tgi", None, True),
    ],
)
def test_each_kind_of_server_gives_the_models_probabilities(audit, serve, kind, names, chat):
    result = audit(serve(kind), label_names=names)
    assert (result.summary["chat"], result.summary["server"]["noise"]) == (chat, 0)
    assert "Laplace" in " ".join(result.summary["notes"])
    assert_right(result)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
def test_a_real_llama_server_gives_the_local_models_probabilities(
    build, bytewise, rows, tmp_path, monkeypatch
):
    llama_cpp = pytest.importorskip("tests.llm.llama_cpp")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    model = build(hidden_size=32, window=256)
    llama_cpp.write_gguf(model, bytewise, tmp_path / "tiny.gguf")
    with llama_cpp.llama_server(tmp_path / "tiny.gguf", 256) as url:
        names = {"negative": "very bad", "positive": "very good, café"}
        local = iclscope.audit(rows, model, tokenizer=bytewise, label_names=names, **SMALL)
        served = iclscope.audit(rows, "tiny", server=url, label_names=names, **SMALL)
        here, there = (r.predictor["check"]["log_probs"][:3] for r in (local, served))
        assert torch.tensor(there) == pytest.approx(torch.tensor(here), abs=0.02)
        column = f"p({local.summary['labels'][0]})"
        here, there = ({row["row"]: row[column] for row in r.rows} for r in (local, served))
        assert there == pytest.approx(here, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [BUSY, (503, {}), "drop", "hang"])
def test_passing_faults_change_no_number(audit, serve, fault):
    server = serve()
    server.fault = lambda number, _: fault if number in (6, 11, 12) else None
    assert_right(audit(server, timeout=0.5 if fault == "hang" else 60))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [(BUSY, "Lower --concurrency"), ("drop", "drops the connection"), ((200, []), "not JSON")],
)
def test_a_lasting_fault_stops_the_audit_and_loses_no_reply(audit, serve, tmp_path, fault, words):
    server, unbroken = serve(), serve()
    expected = audit(unbroken).rows
    server.fault = lambda number, _: fault if number > 40 else None
    with pytest.raises(UserError, match=words):
        audit(server, out=tmp_path)
    server.fault = lambda *_: None
    assert audit(server, out=tmp_path).rows == expected
    assert paid(server) - paid(unbroken) <= WITNESSES


@pytest.mark.slow
def test_a_kill_loses_no_reply_and_the_key_is_nowhere(
    audit, serve, rows, write_csv, tmp_path, caplog
):
    server, unbroken, reached = serve(), serve(), threading.Event()
    expected = audit(unbroken).rows
    server.fault = lambda number, _: (reached.set() or "hang") if number > 40 else None
    flags = [
        "--model",
        "m",
        "--server",
        server.url,
        "--out",
        tmp_path / "out",
        "--concurrency",
        "1",
    ]
    command = [sys.executable, "-m", "iclscope", "audit", write_csv(rows), *FLAGS, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert reached.wait(120)
        process.kill()
        printed = process.stdout.read()
    assert b"Sending about" in printed
    server.fault = lambda *_: None
    with caplog.at_level(logging.DEBUG):
        found = audit(server, out=tmp_path / "out").rows
    assert [row["risk"] for row in found] == [row["risk"] for row in expected]
    assert paid(server) - paid(unbroken) <= WITNESSES
    assert server.keys == {f"Bearer {KEY}"}
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not [text for text in (*written, printed, caplog.text.encode()) if KEY.encode() in text]


@pytest.mark.parametrize("status", [400, 401, 500])
def test_a_server_that_quotes_the_key_is_not_quoted(serve, refusal, rows, write_csv, status):
    server = serve()
    server.fault = lambda *_: (status, {"error": {"message": f"Incorrect API key: {KEY}"}})
    message = refusal("audit", write_csv(rows), "--model", "m", "--server", server.url)
    assert server.url in message
    assert KEY not in message


def test_a_redirect_is_not_followed(audit, serve):
    server, elsewhere = serve(), serve()
    server.fault = lambda *_: (307, {}, {"Location": f"{elsewhere.url}/completions"})
    with pytest.raises(UserError, match="redirects"):
        audit(server)
    assert elsewhere.count == 0


def test_a_label_that_is_not_listed_gets_a_bound_and_never_a_zero(audit, serve):
    result = audit(serve("openai"), label_names={"negative": "rare", "positive": "positive"})
    assert result.summary["server"]["bounded"] == 1
    for row in result.rows:
        text = result.summary["prompt"].replace("{text}", row["text"]).rstrip()
        true, fifth = engines.distribution(text), sorted(engines.distribution(text).values())[-5]
        odds = math.log(row["p(rare)"] / row["p(positive)"]) + true[" positive"]
        assert true[" rare"] < odds <= fifth + 1e-4
        assert row["unlisted"] == ["rare"]


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("openai", {"label_names": {"negative": "no", "positive": "yes"}}, "do not settle"),
        ("vllm", {"dtype": "float16"}, "not for a model on a server"),
    ],
)
def test_what_a_server_cannot_give_is_refused(audit, serve, kind, options, words):
    with pytest.raises(UserError, match=words):
        audit(serve(kind), **options)


@pytest.mark.slow
def test_a_servers_own_noise_is_no_effect_of_order(audit, serve):
    server, noise = serve(), random.Random(0)
    server.model = lambda _: engines.distribution(f"Text: warm {noise.random()}")
    summary = audit(server, limit=20, concurrency=1).summary
    assert summary["server"]["noise"] > 0.1 < summary["order"]["changed"]["value"]
    assert "server's own noise" in summary["advice"][1]["verdict"]


@pytest.mark.slow
def test_stored_replies_never_answer_for_another_model(audit, serve, tmp_path):
    audit(server := serve(), out=tmp_path)
    server.model = lambda text: engines.distribution(text + " great great")
    with pytest.raises(UserError, match="another model now"):
        audit(server, out=tmp_path)


@pytest.mark.slow
def test_predict_calls_only_the_server_on_its_command(audit, serve, rows, tmp_path):
    audit(server := serve(), out=tmp_path)
    assert json.loads((tmp_path / "predictor.json").read_bytes())["model"]["server"] == server.url
    before, other = server.count, serve()
    with pytest.raises(UserError, match="only a file names"):
        iclscope.predict(tmp_path, rows)
    new = [*rows[:3], {"text": "long " * 2000}]
    found = iclscope.predict(tmp_path, new, server=other.url).summary
    assert (found["answered"], found["unanswered"], server.count) == (3, {"too long": 1}, before)
    other.model = lambda text: engines.distribution(text + " great great")
    with pytest.raises(UserError, match="not the model that was audited"):
        iclscope.predict(tmp_path, rows, server=other.url)


@pytest.mark.slow
def test_a_server_that_cuts_prompts_gets_fewer_examples_and_no_long_row(audit, serve, rows):
    server = serve("ollama", window=120)
    result = audit(server, shots=None, orders=1)
    shots = result.summary["shots"]
    assert 4 <= shots <= 8  # An example is 12 tokens, and the instruction and the item 22.
    new = [rows[0], {"text": "long " * 100}, rows[1]]
    found = iclscope.predict(result, new, server=server.url).rows
    assert [row["unanswered"] for row in found] == [None, "too long", None]
    assert_right(result)


@pytest.mark.slow
def test_a_row_that_the_server_filters_is_unanswered_with_the_reason(audit, serve, rows):
    result = audit(server := serve("azure"))
    new = [rows[0], {"text": "FILTERED"}, rows[1]]
    found = iclscope.predict(result, new, server=server.url).rows
    reason = "rejected: content_filter: The response was filtered."
    assert [row["unanswered"] for row in found] == [None, reason, None]


@pytest.mark.slow
def test_another_server_with_the_same_name_is_asked_for_itself(audit, serve, tmp_path):
    audit(serve(), out=tmp_path)
    other = serve()
    other.model = lambda _: {" positive": math.log(0.1), " negative": math.log(0.9)}
    assert {row["prediction"] for row in audit(other, out=tmp_path).rows} == {"negative"}


def judging(text, generator):
    """Mostly right about a film, at times with no label."""
    item = text.rpartition("Text:")[2]
    if "Text:" not in text or generator.random() > 0.9:
        return f" Hard to say, {generator.random()}"
    is_warm = any(word in item for word in WORDS["positive"])
    return " **Positive**" if is_warm == (generator.random() < 0.9) else " negative."


@pytest.mark.slow
def test_a_sampled_audit_resumes_and_predict_samples_in_just_its_way(audit, serve, rows, tmp_path):
    server, unbroken, said = serve("no-logprobs"), serve("no-logprobs"), []
    server.mock.speak = unbroken.mock.speak = judging
    settings = {"replies": 6, "ship": "prompt", "concurrency": 1}
    expected = audit(unbroken, **settings)
    server.fault = lambda number, _: (401, {}) if number > 40 else None
    with pytest.raises(UserError, match="401"):
        audit(server, out=tmp_path, say=said.append, **settings)
    assert "sampled replies, 6 for each prompt" in " ".join(said)
    server.fault = lambda *_: None
    assert audit(server, out=tmp_path, **settings).rows == expected.rows
    assert paid(server) - paid(unbroken) <= 2 * WITNESSES  # Each may take a greedy reply too.
    assert 0.03 < expected.summary["server"]["replies"]["misses"]["no label"] < 0.2

    other = serve("vllm")  # It would give log-probabilities.
    other.mock.speak = server.mock.speak
    new = [*rows[:2], {"text": "a dull tearoom"}]
    found = iclscope.predict(tmp_path, new, server=other.url).rows
    assert [row["guess"] for row in found] == ["positive", "positive", "negative"]
    asked = [json.loads(body) for body in other.paid if "tearoom" in body]
    assert (asked[0]["n"], "logprobs" in asked[0]) == (6, False)
    other.mock.speak = lambda text, generator: " neither"
    with pytest.raises(UserError, match="not the model that was audited"):
        iclscope.predict(tmp_path, new, server=other.url)


def test_a_predictor_audited_by_log_probabilities_is_never_sampled(audit, serve, rows):
    result = audit(serve(), ship="prompt")
    with pytest.raises(UserError, match="The audit used log-probabilities"):
        iclscope.predict(result, rows, server=serve("no-logprobs").url)


def test_a_server_whose_replies_never_vary_or_give_no_label_is_said_to(audit, serve):
    server = serve("no-logprobs")
    server.mock.speak = lambda *_: " positive"
    assert "--replies 1" in " ".join(audit(server, quick=True).summary["notes"])
    server.mock.speak = lambda *_: " positive or negative"
    with pytest.raises(UserError, match="several labels"):
        audit(server, quick=True)
