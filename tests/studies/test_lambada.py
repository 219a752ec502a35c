import json
import random

import numpy as np
import pytest
import torch

from iclscope.cache import Cache
from iclscope.errors import UserError
from iclscope.llm.tokens import Encoder
from iclscope.studies.base import StudyFlags, StudySpec
from iclscope.studies.lambada import answers, conditions, design, sizes


@pytest.fixture(scope="module")
def passages(gpt, bytewise):
    """Each ends in what the tiny model would write, if that is a word, and says whether it is."""
    rng, made = random.Random(0), []
    for length in [230] * 40 + [540] * 6 + [400] * 4:
        text = " ".join(rng.choices(["lovely", "awful", "negative", "film"], k=120))
        text = text[:length].rpartition(" ")[0]
        with torch.no_grad():
            word = bytewise.decode(
                gpt(torch.tensor([bytewise.encode(text)])).logits[0, -1].argmax()
            )
        known = word[:1] == " " and word[1:].isalpha()
        made.append((text + (word if known else " zzz"), known))
    return made


def spec(tmp_path, texts, **options):
    path = tmp_path / "lambada.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return StudySpec(
        "lambada", "laptop", tmp_path / "out", tmp_path, StudyFlags(data=path, **options)
    )


def test_the_four_conditions_are_the_papers_and_share_nothing_with_the_tests(passages):
    texts = [text for text, _ in passages] * 2
    draws = design.draw_examples(texts, None)
    tested = [texts[index] for draw in draws for index in draw.tests]
    assert len(tested) == len(set(tested)) == 20
    assert all(200 <= len(text) <= 300 for text in tested)
    for draw in draws:
        five, long, twice, ten = ([texts[i] for i in shown] for shown in draw.examples.values())
        assert [len(set(shown)) for shown in (five, long, ten)] == [5, 5, 10]
        assert sorted(twice) == sorted(five * 2)
        assert set(five) < set(ten)
        assert all(500 <= len(text) <= 600 for text in long)
        assert not set(ten + long) & set(tested)


def test_past_the_window_the_first_examples_go_whole(bytewise):
    examples, encoder = ["a cold film " * 9, "a warm film", "a dull film"], Encoder(bytewise)
    query, dropped = answers.last_word_query(encoder, examples, "a funny zebra", window=30)
    assert dropped == 1
    assert bytewise.decode(query.context) == "a warm film\n\na dull film\n\na funny"
    assert bytewise.decode(query.answers[0]) == " zebra"


@pytest.mark.slow
def test_the_study_scores_the_whole_file_and_resumes(passages, saved, tmp_path, monkeypatch):
    asked = spec(tmp_path, [text for text, _ in passages], model=str(saved))
    outcome = conditions.run(asked)
    rows = {row["condition"]: row for row in json.loads(json.dumps(outcome.rows, allow_nan=False))}
    expected = sum(known for _, known in passages) / len(passages)
    assert 0 < rows["no examples, whole file"]["accuracy"] == expected < 1
    assert rows["5 short"]["prompts_shortened"] == 0
    assert [claim["verdict"] for claim in outcome.claims] == ["inconclusive"] * 4
    monkeypatch.setattr(Cache, "put", lambda *_: pytest.fail("It scored again."))
    assert conditions.run(asked).rows == outcome.rows


def test_shortened_prompts_are_counted_among_the_departures(passages, build, bytewise, tmp_path):
    for part in (build(window=300), bytewise):
        part.save_pretrained(tmp_path / "model")
    texts = [text for text, _ in passages]
    outcome = conditions.run(spec(tmp_path, texts, model=str(tmp_path / "model"), limit=4))
    assert "window of 300 tokens: 4 with 5 long" in outcome.departures[-1]


@pytest.mark.parametrize(("texts", "message"), [(["a b"], "needs 20 and 5"), (["word"], "row 1")])
def test_another_file_is_refused(tmp_path, texts, message):
    with pytest.raises(UserError, match=message):
        conditions.run(spec(tmp_path, texts))


def test_a_seed_draws_the_same_passages_whichever_others_are_asked(passages):
    texts = [text for text, _ in passages]
    first, second = design.draw_by_seed(texts, [1, 2], 5)
    assert design.draw_by_seed(texts, [2], 5) == [second]
    assert first.tests != second.tests
    assert first.examples != second.examples


@pytest.mark.parametrize(
    ("gains", "trend"),
    [((-0.2, -0.1, 0), "toward"), ((-0.1, -0.2, -0.3), "away"), ((-0.1,) * 3, "cannot tell")],
)
def test_the_ladders_follow_a_planted_gain(gains, trend):
    noise = np.random.default_rng(0)

    def seeds(gain):
        columns = noise.normal(0.5 + gain, 0.01, (6, 3, 25))
        return [answers.Answers(*own) for own in columns]

    models = [
        sizes.Scored(f"m{n}", n, {design.FIVE_TWICE: seeds(0), design.FIVE_LONG: seeds(gain)})
        for n, gain in enumerate(gains, 1)
    ]
    ladders = sizes.ladders_of(design.COMPARISONS[1], models)
    assert [ladder.rows()[0]["trend"] for ladder in ladders] == [trend] * 2


@pytest.mark.usefixtures("unsaved")
def test_the_ladder_sorts_its_models_by_size(ask, refusal, passages, build, bytewise, tmp_path):
    for layers in (2, 3, 1):
        for part in (build(num_hidden_layers=layers), bytewise):
            part.save_pretrained(tmp_path / f"m{layers}")
    data = spec(tmp_path, [text for text, _ in passages]).flags.data
    command = ("reproduce", "lambada-size", "--data", data, "--seeds", "0,1", "--limit", 2)
    record = ask(*command, "--model", ",".join(str(tmp_path / f"m{n}") for n in (2, 3, 1)))
    assert [row["rung"][-2:] for row in record["rows"]] == ["m1", "m2", "m3"] * 4
    assert "needs 3 different models" in refusal(*command, "--model", "a,b,a")
    mistyped = ",".join(str(tmp_path / f"m{n}") for n in (1, 2, 4))
    assert "m4 is not a folder" in refusal(*command, "--model", mistyped, "--out", tmp_path / "new")
    assert not (tmp_path / "new").exists()
