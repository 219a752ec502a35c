"""The bound, the label sets and the advice, from `audit` to `predict`, where the truth is known."""

from contextlib import ExitStack

import numpy as np
import pytest

import iclscope
from benchmarks import bounds
from benchmarks.bounds import KINDS, POPULATIONS, first, name, ordinary, simulating

HARDEST = [
    *("missed label of 11%", "stock text of 20%", "every text recurs", "easy rows copied"),
    *("ties", "refusals", "20 rows"),
]


@pytest.fixture
def audit():
    """Audits a file of the population, whose model stays in place for `predict`."""
    with ExitStack() as stack:

        def call(population, **options):
            stack.enter_context(simulating(population))
            rows = population.file(np.random.default_rng(0))
            return iclscope.audit(rows, "simulated", **{"shots": 0} | options)

        yield call


def new_rows(population, mislabelled=0.0):
    """A row of each kind, with the label of the first few changed."""
    labels = population.labels ^ first(mislabelled)
    return [{"text": f"kind {kind} #0", "label": name(labels[kind])} for kind in range(KINDS)]


def verdicts(result):
    return [part["verdict"] for part in result.summary["headline"]]


@pytest.mark.parametrize("title", HARDEST)
def test_no_promise_is_broken_more_often_than_it_may_be(title):
    found = bounds.measure(POPULATIONS[title](), 8, seed=0, shots=2, sets=1)
    assert not bounds.broken(found)


def test_that_check_fails_where_new_rows_are_harder_than_the_file(monkeypatch):
    population = POPULATIONS["stock text of 20%"]()
    easy = ordinary(skill=4)
    monkeypatch.setattr(population, "file", easy.file)
    found = bounds.measure(population, 4, seed=0, shots=0)
    assert bounds.broken(found) == ["bound", "interval", "cover"]


def test_a_good_model_is_recommended_and_answers_most_rows(audit):
    result = audit(population := ordinary(skill=3))
    assert verdicts(result)[1].startswith("Use the prompt")
    assert "can be automated with an error under 5%." in verdicts(result)[2]
    found = iclscope.predict(result, new_rows(population), max_error=0.05, coverage=0.9).summary
    assert found["answered"] > 0.8 * KINDS
    assert 1 - found["accuracy"] < found["guarantee"]["bound"] <= 0.05
    assert found["sets"]["coverage"] == 0.9


def test_a_refusal_is_unanswered_and_rules_out_no_label(audit):
    result = audit(population := ordinary(skill=4, refused=first(0.6)))
    for max_error in (None, 0.1):
        rows = iclscope.predict(
            result, new_rows(population), max_error=max_error, coverage=0.8
        ).rows
        assert [row["unanswered"] == "refused" for row in rows] == list(population.refused)
        assert (rows[0]["guess"], len(rows[0]["label_set"])) == (None, 2)
    assert verdicts(result)[1].endswith("but only with --max-error.")
    assert "can be automated" in verdicts(result)[2]  # Though the commonest label scores more.
    assert result.summary["examples"][0]["accuracy"]["value"] > 0.95  # On the answered rows.


def test_a_model_that_seldom_writes_any_label_is_still_heard(audit):
    result = audit(population := ordinary(refused=first(1)))
    assert iclscope.predict(result, new_rows(population)).summary["answered"] == KINDS


def test_a_rejected_row_is_unanswered_with_the_reason(audit):
    result = audit(population := POPULATIONS["filtered rows"]())
    assert {row["unanswered"] for row in result.rows} == {None, "rejected: filtered"}
    found = iclscope.predict(result, new_rows(population))
    assert found.summary["unanswered"] == {"rejected: filtered": 40}


def test_labels_that_disprove_the_promises_withdraw_them(audit):
    result = audit(population := ordinary(skill=4))
    found = iclscope.predict(result, new_rows(population, 0.5), max_error=0.1, coverage=0.9)
    assert found.summary["guarantee"] is found.summary["sets"]["coverage"] is None
    assert found.summary["unanswered"] == {"no bound": KINDS}
    assert all(row["guess"] and len(row["label_set"]) == 2 for row in found.rows)
    assert [note.partition(",")[0] for note in found.summary["notes"]] == [
        "The bound is withdrawn",
        "The label sets are withdrawn",
    ]


def test_labels_that_disprove_only_the_tighter_bound_leave_the_one_asked_for(audit):
    result = audit(population := ordinary(skill=4))
    found = iclscope.predict(result, new_rows(population, 0.1), max_error=0.2).summary
    assert (found["answered"], found["guarantee"]["bound"]) == (KINDS, 0.2)


@pytest.mark.parametrize("spread", [0, 1])
def test_a_model_that_always_gives_the_common_label_is_advised_against(audit, spread):
    population = bounds.rare_label(0.03, rows=600)
    population.logits[:, 0], population.noise = 5 + spread * (population.logits[:, 0] - 3), 0
    result = audit(population)
    assert result.summary["chosen"]["accuracy"] > 0.9
    assert verdicts(result)[1:] == [
        "Do not use this model: its answer to every test row was “label a”.",
        "No share should be automated.",
    ]
    notes = iclscope.predict(result, new_rows(population), max_error=0.1).summary["notes"]
    assert verdicts(result)[1] in notes


def test_a_tie_in_balanced_accuracy_goes_to_the_more_accurate_prompt(audit, monkeypatch):
    population = bounds.rare_label(0.05, rows=600)
    population.logits[:], population.noise = [3, 0], 0
    # So that dividing out the bias leaves the rare label just ahead on every row.
    monkeypatch.setattr("iclscope.auditing.measuring.EMPTY_INPUTS", ["kind 0"])
    population.logits[0], population.shares = [3.1, 0], np.r_[0, np.full(KINDS - 1, 1 / 399)]
    assert audit(population).summary["chosen"]["accuracy"] > 0.9


def test_a_model_that_finds_the_rare_label_is_recommended(audit):
    population = bounds.rare_label(0.05, rows=600)
    population.logits[population.labels == 1] *= -1
    assert verdicts(audit(population))[1].startswith("Use the prompt")


def test_advice_to_automate_names_a_label_that_the_model_misses(audit):
    population = ordinary(skill=5, classes=2)
    population.labels[first(0.05)] = 2
    population.logits = np.c_[population.logits, np.full(KINDS, -5)]
    assert verdicts(audit(population))[2].endswith("misses most rows of “label c”.")


def test_a_model_at_chance_is_not_recommended(audit):
    assert verdicts(audit(ordinary(skill=0)))[1].startswith("Do not")


def test_risk_is_the_same_number_in_the_audit_and_in_predict(audit):
    result = audit(ordinary(rows=200), shots=4, sets=2)
    again = iclscope.predict(result, [{"text": row["text"]} for row in result.rows]).rows
    assert [(r["guess"], r["risk"]) for r in again] == [
        (r["chosen"], r["risk"]) for r in result.rows
    ]


def test_a_model_that_agrees_only_on_the_doubtful_rows_is_not_the_audited_one(audit):
    population = ordinary(skill=4, noise=0)
    population.logits[first(0.3)] = 0
    result = audit(population)
    population.logits *= -1
    with simulating(population), pytest.raises(ValueError, match="not the model that was audited"):
        iclscope.predict(result, new_rows(population))


def test_a_prompt_that_changes_nothing_is_said_to_change_nothing(audit):
    found = audit(ordinary(rows=200, noise=0), shots=4, sets=2).summary["advice"]
    assert found[0]["verdict"].startswith("No gain")
    assert found[3]["verdict"].endswith("calibration brings no clear gain.")


def test_a_lack_of_examples_is_put_down_to_its_cause(audit):
    with pytest.raises(ValueError, match="texts have copies"):
        audit(ordinary(rows=8, copies=np.full(KINDS, 30)), shots=6)
    with pytest.raises(ValueError, match="No row of the examples has a label"):
        audit(ordinary(rows=20), shots=2, examples=[{"text": "kind 1", "label": None}])
