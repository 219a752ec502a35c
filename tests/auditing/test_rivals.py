"""Trained rivals and the blend: which is shipped, what is said of them, and what is stored."""

import json
import re
from unittest import mock

import msgspec
import numpy as np
import pytest
import torch
import transformers
from scipy import special
from sklearn import metrics
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

import iclscope
from benchmarks import bounds
from benchmarks.bounds import KINDS, ordinary, with_cues
from iclscope.auditing import rivals
from iclscope.auditing.features import Ngrams
from iclscope.auditing.summary import AuditSummary
from iclscope.errors import UserError
from tests.llm.conftest import ROWS, VOCABULARY

pytestmark = pytest.mark.usefixtures("_no_figures")

MANY = [row | {"text": f"{row['text']} {n}"} for n in range(3) for row in ROWS]


def fresh(population, count=30):
    return [{"text": population.text(kind, 2000 + kind)} for kind in range(count)]


def worth(result):
    return result.summary["headline"][3]["verdict"]


@pytest.mark.slow
def test_a_rival_that_beats_the_prompt_is_shipped_and_opens_no_model(simulate, tmp_path):
    population = with_cues(ordinary(skill=0.3, rows=300), strength=0.85)
    result = simulate(population, out=tmp_path)
    summary = result.summary
    msgspec.convert(summary, AuditSummary)
    assert (summary["chosen"]["kind"], summary["worth"]["verdict"]) == ("rival", "does not hold")
    assert worth(result).endswith("is not worth its cost here.")
    rival = summary["rivals"][0]
    assert (rival["name"], rival["accuracy"]) == ("n-grams", summary["chosen"]["accuracy"])
    assert [point["labels"] for point in rival["curve"]] == [12, 25, 50, 100]
    assert rival["curve"][0]["accuracy"]["high"] < rival["accuracy"] + 0.05
    assert "(shipped)" in (tmp_path / "report.html").read_text("utf-8")

    with mock.patch("iclscope.auditing.predict.open_model", side_effect=AssertionError):
        again = iclscope.predict(tmp_path, [{"text": row["text"]} for row in result.rows])
    labelled = [{"text": row["text"], "label": row["label"]} for row in result.rows]
    assert "flatters it" in str(iclscope.predict(result, labelled))
    assert not again.summary["drift"]["detected"]  # Though it is surer of its training rows.
    assert [(row["prediction"], row["risk"]) for row in again.rows] == [
        (row["chosen"], row["risk"]) for row in result.rows
    ]


def test_a_prompt_that_beats_the_rival_is_shipped(simulate):
    result = simulate(with_cues(ordinary(skill=3, rows=300), strength=0.5))
    assert result.summary["chosen"]["kind"] == "prompt"
    assert worth(result).endswith("is worth its cost here.")
    assert "rival" not in result.predictor


@pytest.mark.slow
def test_two_that_err_on_different_rows_are_blended(simulate):
    result = simulate(with_cues(ordinary(skill=1.3, rows=900), strength=0.7))
    rival, blend = result.summary["rivals"]
    assert result.summary["chosen"]["kind"] == "blend"
    assert blend["accuracy"] > max(rival["accuracy"], result.summary["best_prompt"]["accuracy"])
    assert len(blend["curve"]) > 2


def test_a_model_that_says_nothing_is_not_blended_for_the_sake_of_a_refit():
    population = with_cues(ordinary(rows=240, noise=0), strength=0.64)
    population.logits[:] = 0
    # The examples are mostly of one label, so the rival leans to it and a refit helps.
    kinds = [*range(0, KINDS, 2), 1]
    examples = [{"text": population.text(k), "label": bounds.name(k % 2)} for k in kinds]
    with bounds.simulating(population), mock.patch("iclscope.auditing.rivals._DOMINANT", 1):
        result = bounds.audited(population, 0, 0, examples=examples, shots=0)
    rival, blend = result.summary["rivals"]
    assert blend["accuracy"] > rival["accuracy"] + 0.05
    assert result.summary["chosen"]["kind"] == "rival"
    assert result.summary["worth"]["name"] == "prompt"


def test_a_few_rows_of_a_rare_label_settle_nothing(simulate):
    population = bounds.rare_label(0.01, rows=400)
    population.logits[:] = [6, 0]
    result = simulate(population, ship=None)
    assert 0 < result.summary["classes"][1]["rows"] < 5
    assert result.summary["worth"]["verdict"] == "inconclusive"
    assert "In balanced accuracy on the test rows, the best prompt scores 50%" in str(result)
    population.logits[population.labels == 1] = [0, 6]
    result = simulate(population, ship=None)
    assert result.summary["chosen"]["kind"] == "prompt"
    assert result.summary["headline"][2]["verdict"].endswith("whether it finds “label b”.")


def test_few_rows_cannot_tell_two_equal_predictors_apart(simulate):
    result = simulate(with_cues(ordinary(skill=1, rows=80)))
    assert worth(result).startswith("This audit cannot tell")


@pytest.mark.slow
def test_the_best_of_many_useless_prompts_does_not_pass_for_a_good_one():
    population = with_cues(ordinary(skill=0, rows=140, noise=3), strength=0.75)
    with bounds.simulating(population):
        audits = [bounds.audited(population, 0, number, sets=20, shots=1) for number in range(4)]
    assert [audit.summary["chosen"]["kind"] for audit in audits].count("prompt") == 0
    accuracies = [audit.summary["best_prompt"]["accuracy"] for audit in audits]
    assert np.mean(accuracies) == pytest.approx(0.5, abs=0.07)


@pytest.mark.slow
def test_the_test_rows_have_no_part_in_the_rival():
    population = with_cues(ordinary(rows=120), ship="rival")
    drawn = population.file(np.random.default_rng(0))
    with bounds.simulating(population):
        before = iclscope.audit(drawn, "simulated", shots=2, sets=1, quick=True, ship="rival")
        for row in before.rows:
            if row["used_to"] == "test":
                drawn[row["row"] - 1] = {"text": f"other words {row['row']}", "label": "label a"}
        after = iclscope.audit(drawn, "simulated", shots=2, sets=1, quick=True, ship="rival")
    assert after.predictor["rival"] == before.predictor["rival"]


def test_classes_and_confusion_are_scikit_learns(simulate):
    result = simulate(ordinary(skill=2, classes=4))
    tested = [row for row in result.rows if row["used_to"] == "test"]
    pair = [row["label"] for row in tested], [row["chosen"] for row in tested]
    precision, recall, _, rows = metrics.precision_recall_fscore_support(*pair)
    found = [
        [one[key] for one in result.summary["classes"]] for key in ("precision", "recall", "rows")
    ]
    assert np.array(found) == pytest.approx(np.array([precision, recall, rows]))
    assert (
        np.array(result.summary["confusion"])[:, :-1].tolist()
        == metrics.confusion_matrix(*pair).tolist()
    )
    assert result.summary["headline"][-1]["verdict"] == "It finds most rows of every label."


@pytest.mark.parametrize("classes", [2, 3])
def test_the_regression_is_scikit_learns(classes):
    texts = [row["text"] for row in MANY[:60]]
    truth = np.random.default_rng(0).integers(classes, size=60)
    features = Ngrams.fit(texts, 1000).features(texts)
    weights, intercepts = rivals._regress(features, truth, 5)
    peer = LogisticRegression(C=5, tol=1e-8, max_iter=1000).fit(features, truth)
    found = special.softmax(features @ weights + intercepts, axis=-1)
    assert found == pytest.approx(peer.predict_proba(features), abs=0.01)


def as_the_file_says(stored, texts):
    """A rival's scores, by `how_to_use` and scikit-learn alone."""
    pattern = re.search(r"the matches of (\S+) in", stored["how_to_use"])[1]
    ngrams = stored["rival"]["ngrams"]

    def terms(text):
        words = re.findall(pattern, text.casefold())
        return words + [f"{a} {b}" for a, b in zip(["", *words], words, strict=False)]

    def pieces(text):
        words = [f" {word} " for word in re.findall(pattern, text.casefold())]
        return [w[i : i + n] for w in words for n in (3, 4, 5) for i in range(len(w) - n + 1)]

    blocks = []
    idfs = np.split(np.array(ngrams["idf"]), [len(ngrams["terms"])])
    for analyzer, idf in zip((terms, pieces), idfs, strict=True):
        vocabulary = ngrams[analyzer.__name__]
        reader = TfidfVectorizer(analyzer=analyzer, vocabulary=vocabulary, binary=True)
        reader.idf_ = idf
        blocks.append(reader.transform(texts).toarray())
    return (
        np.hstack(blocks) @ np.array(stored["rival"]["weights"]).T + stored["rival"]["intercepts"]
    )


@pytest.mark.parametrize("kind", ["rival", "blend"])
def test_the_stored_numbers_give_our_answers_without_us(simulate, tmp_path, kind):
    population = with_cues(ordinary(skill=1, rows=120, noise=0), ship=kind)
    simulate(population, out=tmp_path)
    stored = json.loads((tmp_path / "predictor.json").read_bytes())
    assert "prompt" not in stored
    new = fresh(population, 5)
    scores = as_the_file_says(stored, [row["text"] for row in new])
    if kind == "blend":
        blend = stored["blend"]
        prompt = special.log_softmax(population.logits[:5] - stored["blended_prompt"]["bias"], -1)
        scores = blend["rival"] * special.log_softmax(scores, -1) + blend["prompt"] * prompt
        scores += blend["offsets"]
    found = [row["p(label b)"] for row in iclscope.predict(tmp_path, new).rows]
    assert found == pytest.approx(special.softmax(scores, -1)[:, 1], abs=1e-5)


def test_a_text_with_no_known_ngram_is_unreadable_and_a_damaged_rival_is_refused(simulate):
    result = simulate(with_cues(ordinary(rows=80), ship="rival"))
    assert iclscope.predict(result, [{"text": "ωμέγα"}]).rows[0]["unanswered"] == "unreadable"
    result.predictor["rival"]["ngrams"]["idf"].pop()
    with pytest.raises(UserError, match="damaged"):
        iclscope.predict(result, [{"text": "a"}])


@pytest.mark.slow
def test_a_sentence_encoder_is_a_rival_and_is_known_again(saved, chatty, tmp_path):
    def save(seed, folder):
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=VOCABULARY, intermediate_size=16, **sizes)
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            transformers.BertModel(config).save_pretrained(folder)
        chatty.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(folder, pad_token="<unk>").save_pretrained(
            folder
        )
        return folder

    options = {"shots": 0, "quick": True, "encoder": save(0, tmp_path / "encoder"), "ship": "rival"}
    # N-grams solve these rows, so they are given none.
    with mock.patch("iclscope.auditing.rivals._MOST_TERMS", 1):
        result = iclscope.audit(MANY, saved, **options)
    names = [rival["name"] for rival in result.summary["rivals"]]
    assert names == ["n-grams", str(options["encoder"]), "blend"]
    assert result.summary["chosen"]["name"] == names[1]
    new = [{"text": row["text"]} for row in result.rows[::20]]
    risks = [row["risk"] for row in iclscope.predict(result, new).rows]
    assert risks == pytest.approx([row["risk"] for row in result.rows[::20]], abs=1e-4)
    with pytest.raises(UserError, match="not the encoder that was audited"):
        iclscope.predict(result, new, encoder=save(1, tmp_path / "other"))
    with pytest.raises(UserError, match="not a sentence encoder"):
        iclscope.audit(MANY, saved, encoder=saved)


@pytest.mark.slow
def test_a_quick_audit_ships_the_same_for_far_fewer_requests(simulate):
    population = ordinary(rows=300)
    quick = simulate(population, shots=None, quick=True)
    asked = simulate.model.asked
    full = simulate(population, shots=None)
    assert asked < simulate.model.asked / 8
    assert quick.accuracy == pytest.approx(full.summary["chosen"]["accuracy"], abs=0.05)
    assert (quick.summary["advice"], quick.summary["chosen"]["candidates"]) == ([], 12)
    assert iclscope.predict(quick, fresh(population, KINDS), max_error=0.2).summary["answered"]


def test_of_prompts_that_answer_alike_the_shortest_is_shipped(simulate):
    result = simulate(ordinary(skill=3, rows=200, noise=0), shots=4, sets=1, quick=True, ship=None)
    assert result.summary["chosen"]["shots"] == 0
    assert "the language model, with no examples, is worth" in worth(result)


def test_a_quick_audit_counts_the_requests_that_it_said_it_would_send(serve):
    said, totals = [], []
    options = {"shots": 2, "sets": 1, "limit": 40, "quick": True, "ship": "prompt"}
    options |= {"say": said.append, "progress": lambda _, total, __: totals.append(total)}
    iclscope.audit(MANY, "m", server=serve().url, **options)
    announced = int(re.search(r"about (\d+) requests", " ".join(said))[1])
    assert 0 <= totals[-1] - announced <= 3  # A few were sent to find the window.


def test_a_rival_that_the_rows_cannot_train_is_refused_before_any_scoring(simulate):
    with pytest.raises(UserError, match="--ship rival needs 40 labelled items"):
        simulate(ordinary(rows=30), ship="rival")
    assert simulate.model.asked == 0
