"""The bound, the label sets and the advice, from `audit` to `predict`, where the truth is known."""

import numpy as np
import pytest

import iclscope
from benchmarks import bounds
from benchmarks.bounds import KINDS, POPULATIONS, first, name, ordinary, simulating

HARDEST = [
    *("missed label of 11%", "stock text of 20%", "every text recurs", "easy rows copied"),
    *("ties", "refusals", "20 rows", "just past the bound", "sampled replies"),
    *("a blend", "per class, one weak label"),
]


def new_rows(population, mislabelled=0.0):
    """A row of each kind, with the label of the first few changed."""
    labels = population.labels ^ first(mislabelled)
    return [
        {"text": population.text(kind, 2000 + kind), "label": name(labels[kind])}
        for kind in range(KINDS)
    ]


def verdicts(result):
    return [part["verdict"] for part in result.summary["headline"]]


@pytest.mark.slow
@pytest.mark.parametrize("title", HARDEST)
def test_no_promise_is_broken_more_often_than_it_may_be(title):
    found = bounds.measure(POPULATIONS[title](), 5, seed=0)
    assert not bounds.broken(found)


def test_that_check_fails_where_new_rows_are_harder_than_the_file(monkeypatch):
    population = POPULATIONS["stock text of 20%"]()
    easy = ordinary(skill=4)
    monkeypatch.setattr(population, "file", easy.file)
    found = bounds.measure(population, 4, seed=0, shots=0)
    assert bounds.broken(found) == ["bound", "interval", "cover"]


def test_a_good_model_is_recommended_and_answers_most_rows(simulate):
    result = simulate(population := ordinary(skill=3))
    assert verdicts(result)[1].startswith("Use the prompt")
    assert "can be automated with an error under 5%." in verdicts(result)[2]
    found = iclscope.predict(result, new_rows(population), max_error=0.05, coverage=0.9).summary
    assert found["answered"] > 0.8 * KINDS
    assert 1 - found["accuracy"] < found["guarantee"]["bound"] <= 0.05
    assert found["sets"]["coverage"] == 0.9


def test_a_refusal_is_unanswered_and_rules_out_no_label(simulate):
    result = simulate(population := ordinary(skill=4, refused=first(0.6)))
    for max_error in (None, 0.1):
        rows = iclscope.predict(
            result, new_rows(population), max_error=max_error, coverage=0.8
        ).rows
        assert [row["unanswered"] == "refused" for row in rows] == list(population.refused)
        assert (rows[0]["guess"], len(rows[0]["label_set"])) == (None, 2)
    assert verdicts(result)[1].endswith("but only with --max-error.")
    assert "can be automated" in verdicts(result)[2]  # Though the commonest label scores more.
    assert result.summary["examples"][0]["accuracy"]["value"] > 0.95  # On the answered rows.


def test_a_model_that_seldom_writes_any_label_is_still_heard(simulate):
    result = simulate(population := ordinary(refused=first(1)))
    assert iclscope.predict(result, new_rows(population)).summary["answered"] == KINDS


def test_a_rejected_row_is_unanswered_with_the_reason(simulate):
    result = simulate(population := POPULATIONS["filtered rows"]())
    assert {row["unanswered"] for row in result.rows} == {None, "rejected: filtered"}
    found = iclscope.predict(result, new_rows(population))
    assert found.summary["unanswered"] == {"rejected: filtered": 40}


def test_labels_that_disprove_the_promises_withdraw_them(simulate):
    result = simulate(population := ordinary(skill=4))
    found = iclscope.predict(result, new_rows(population, 0.5), max_error=0.1, coverage=0.9)
    assert found.summary["guarantee"] is None
    assert found.summary["sets"]["covered"] >= 0.9  # Their own labels have widened the sets.
    assert found.summary["unanswered"] == {"no bound": KINDS}
    assert all(row["guess"] for row in found.rows)
    assert "are guessed wrong" in found.summary["drift"]["evidence"]


def test_more_errors_that_are_still_within_the_bound_leave_it_standing(simulate):
    result = simulate(population := ordinary(skill=4))
    found = iclscope.predict(result, new_rows(population, 0.1), max_error=0.2).summary
    assert (found["answered"], found["guarantee"]["bound"]) == (KINDS, 0.2)


@pytest.mark.parametrize("spread", [0, 1])
def test_a_model_that_always_gives_the_common_label_is_advised_against(simulate, spread):
    population = bounds.rare_label(0.03, rows=600)
    population.logits[:, 0], population.noise = 5 + spread * (population.logits[:, 0] - 3), 0
    result = simulate(population)
    assert result.summary["chosen"]["accuracy"] > 0.9
    assert verdicts(result)[1:3] == [
        "Do not use this model: its answer to every test row was “label a”.",
        "No share should be automated.",
    ]
    notes = iclscope.predict(result, new_rows(population), max_error=0.1).summary["notes"]
    assert verdicts(result)[1] in notes


def test_a_tie_in_balanced_accuracy_goes_to_the_more_accurate_prompt(simulate, monkeypatch):
    population = bounds.rare_label(0.05, rows=600)
    population.logits[:], population.noise = [3, 0], 0
    # So that dividing out the bias leaves the rare label just ahead on every row.
    monkeypatch.setattr("iclscope.auditing.design.EMPTY_INPUTS", ["kind 0"])
    population.logits[0], population.shares = [3.1, 0], np.r_[0, np.full(KINDS - 1, 1 / 399)]
    assert simulate(population).summary["chosen"]["accuracy"] > 0.9


def test_a_model_that_finds_the_rare_label_is_recommended(simulate):
    population = bounds.rare_label(0.05, rows=600)
    population.logits[population.labels == 1] *= -1
    assert verdicts(simulate(population))[1].startswith("Use the prompt")


def test_advice_to_automate_names_a_label_that_the_model_misses(simulate):
    population = ordinary(skill=5, classes=2)
    population.labels[first(0.05)] = 2
    population.logits = np.c_[population.logits, np.full(KINDS, -5)]
    result = simulate(population)
    assert verdicts(result)[2].endswith("misses most rows of “label c”.")
    assert verdicts(result)[-1] == "It misses all test rows of “label c”."
    assert "“label c”" in iclscope.predict(result, new_rows(population)).summary["notes"][0]


def test_a_bound_for_each_class_refuses_the_label_that_an_overall_one_hides(simulate):
    population = ordinary(skill=5, classes=3, rows=900)
    population.logits[np.flatnonzero(population.labels == 0)[:25]] = [0, 0, 5]
    result = simulate(population, max_error=0.1)
    overall, each = (
        iclscope.predict(result, new_rows(population), max_error=0.1, per_class=per_class)
        for per_class in (False, True)
    )
    assert {row["prediction"] for row in overall.rows} == {"label a", "label b", "label c"}
    assert {row["prediction"] for row in each.rows} == {"label a", "label b", None}
    assert each.summary["guarantee"]["per_class"] == {"label a": 1, "label b": 1, "label c": None}
    assert "and none as “label c”" in result.summary["headline"][2]["evidence"]
    assert each.summary["notes"][0].startswith("No row is answered as “label c”")


def test_the_advice_is_for_a_bound_that_the_test_rows_did_not_pick(simulate):
    population = ordinary(skill=5)
    drawn = population.file(np.random.default_rng(0))
    tested = [row["row"] - 1 for row in simulate(population).rows if row["used_to"] == "test"]
    for place in tested[::14]:
        drawn[place] = drawn[place] | {"label": name(drawn[place]["label"] == "label a")}
    result = iclscope.audit(drawn, "simulated", shots=0, ship="prompt")
    assert verdicts(result)[2] == "No share is shown to have an error under 5%."
    assert result.summary["chosen"]["selective"]["at"][-1]["share"]["value"] == 1
    named = iclscope.audit(drawn, "simulated", shots=0, ship="prompt", max_error=0.125)
    assert verdicts(named)[2].endswith("can be automated with an error under 12.5%.")


@pytest.mark.slow
def test_a_fixed_sequence_answers_more_than_ten_tests():
    (by_sequence, by_ten), _ = bounds.power(bounds.ranked(), 12, seed=0)
    assert by_sequence > by_ten


def test_sampled_replies_that_are_too_close_keep_a_guess_and_get_no_answer(simulate):
    population = ordinary(skill=2, replies=8)
    result = simulate(population, shots=2, sets=1, orders=1)
    assert result.summary["server"]["replies"]["misses"]["no label"] == pytest.approx(0.1, abs=0.02)
    assert not result.summary["chosen"]["calibrated"]
    rows = iclscope.predict(result, new_rows(population), model="simulated").rows
    close = [row for row in rows if row["unanswered"] == "too close"]
    assert 0 < len(close) < KINDS / 2
    assert all(row["guess"] and not row["prediction"] for row in close)


def test_a_model_at_chance_is_not_recommended(simulate):
    assert verdicts(simulate(ordinary(skill=0)))[1].startswith("Do not")


def test_risk_is_the_same_number_in_the_audit_and_in_predict(simulate):
    result = simulate(ordinary(rows=200), shots=4, sets=2)
    again = iclscope.predict(result, [{"text": row["text"]} for row in result.rows]).rows
    assert [(r["guess"], r["risk"]) for r in again] == [
        (r["chosen"], r["risk"]) for r in result.rows
    ]


def test_a_model_that_agrees_only_on_the_doubtful_rows_is_not_the_audited_one(simulate):
    population = ordinary(skill=4, noise=0)
    population.logits[first(0.3)] = 0
    result = simulate(population)
    population.logits *= -1
    with simulating(population), pytest.raises(ValueError, match="not the model that was audited"):
        iclscope.predict(result, new_rows(population))


def test_a_prompt_that_changes_nothing_is_said_to_change_nothing(simulate):
    found = simulate(ordinary(rows=200, noise=0), shots=4, sets=2).summary["advice"]
    assert found[0]["verdict"].startswith("No gain")
    assert found[3]["verdict"].endswith("calibration brings no clear gain.")


def test_a_lack_of_examples_is_put_down_to_its_cause(simulate):
    with pytest.raises(ValueError, match="texts have copies"):
        simulate(ordinary(rows=8, copies=np.full(KINDS, 30)), shots=6)
    with pytest.raises(ValueError, match="No row of the examples has a label"):
        simulate(ordinary(rows=20), shots=2, examples=[{"text": "kind 1", "label": None}])
