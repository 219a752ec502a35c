"""Drift, from `audit` to `predict`: when it is flagged, what is withdrawn, and what restores it."""

import csv

import numpy as np
import pytest

import iclscope
from benchmarks import bounds
from benchmarks.bounds import KINDS, first, name, ordinary, with_cues

pytestmark = pytest.mark.usefixtures("_no_figures")


def drawn(population, count, shares=None, labelled=0, seed=1):
    """New rows, of which the first few have their label."""
    chances = population.shares if shares is None else shares / shares.sum()
    kinds = np.random.default_rng(seed).choice(KINDS, count, p=chances)
    return [
        {
            "text": population.text(kind, 2000 + serial),
            "label": name(population.labels[kind]) if serial < labelled else "",
        }
        for serial, kind in enumerate(kinds)
    ]


def moved(summary):
    return {test["name"] for test in summary["drift"]["tests"] if test["moved"]}


@pytest.fixture
def shifted(simulate):
    """An audit, its population, and shares under which one label is nine rows in ten."""
    population = ordinary(skill=3.5)
    return simulate(population), population, np.where(population.labels, 9.0, 1.0)


@pytest.mark.parametrize("title", ["a rival, every text recurs", "easy rows copied", "ties"])
def test_rows_like_the_audits_are_not_flagged(simulate, title):
    population = bounds.POPULATIONS[title]()
    result = simulate(population)
    for count in (50, 1500):
        drift = iclscope.predict(result, drawn(population, count, labelled=40)).summary["drift"]
        assert len(drift["tests"]) >= 4
        assert not drift["detected"]


def test_drift_withdraws_every_promise_before_a_row_is_written(shifted, tmp_path):
    result, population, shares = shifted
    rows = drawn(population, 300) + drawn(population, 900, shares)
    options = {"max_error": 0.1, "coverage": 0.9, "out": tmp_path / "new.csv"}
    summary = iclscope.predict(result, rows, **options).summary
    assert summary["drift"]["detected"]
    assert "guessed to be “label b”" in summary["drift"]["evidence"]
    assert summary["guarantee"] is summary["sets"]["coverage"] is None
    with options["out"].open(encoding="utf-8-sig", newline="") as file:
        written = list(csv.DictReader(file))
    assert {(row["prediction"], row["unanswered"]) for row in written} == {("", "drift")}
    assert all(row["guess"] for row in written)


def test_accepted_drift_is_answered_with_no_promise(shifted):
    result, population, shares = shifted
    rows = drawn(population, 300, shares)
    assert iclscope.predict(result, rows).summary["answered"] == 0
    assert iclscope.predict(result, rows, accept_drift=True).summary["answered"] == 300
    summary = iclscope.predict(result, rows, max_error=0.1, accept_drift=True).summary
    assert (summary["drift"]["detected"], summary["guarantee"]) == (True, None)
    assert summary["answered"] > 250


def test_enough_random_labels_restore_the_promises(shifted):
    result, population, shares = shifted
    options = {"max_error": 0.1, "coverage": 0.9}
    few, enough = (
        iclscope.predict(result, drawn(population, 400, shares, count), **options).summary
        for count in (5, 120)
    )
    assert (few["guarantee"], few["answered"], few["sets"]["coverage"]) == (None, 0, None)
    assert "at least 22" in few["notes"][1]
    assert enough["drift"]["detected"] is enough["drift"]["restored"] is True
    assert (enough["guarantee"]["calibrated_on"], enough["guarantee"]["bound"]) == ("new rows", 0.1)
    assert (enough["answered"], enough["sets"]["coverage"]) == (400, 0.9)


@pytest.mark.slow
def test_a_restored_bound_holds_where_the_audits_does_not(simulate):
    population = ordinary(skill=2, noise=0)
    result = simulate(population)
    wrong = population.logits.argmax(-1) != population.labels
    shares = np.where(wrong, 6.0, 1.0)
    errors = []
    for seed in range(12):
        rows = drawn(population, 300, shares, labelled=300, seed=seed)
        promise = iclscope.predict(result, rows, max_error=0.15).summary["guarantee"]
        if promise:
            assert promise["calibrated_on"] == "new rows"
            risks = 1 / (1 + np.exp(np.ptp(population.logits, axis=-1)))
            errors.append(
                np.average(wrong, weights=shares * (risks <= promise["threshold"] + 1e-6))
            )
    assert len(errors) >= 4
    assert np.sum(np.array(errors) > 0.15) <= 2


def test_labels_on_the_easy_rows_alone_restore_nothing(shifted):
    result, population, shares = shifted
    is_easy = np.ptp(population.logits, axis=-1) > 4
    rows = drawn(population, 120, shares * is_easy, labelled=120) + drawn(population, 300, shares)
    summary = iclscope.predict(result, rows, max_error=0.1).summary
    assert summary["guarantee"] is None
    assert "unlike the others" in summary["notes"][1]


def test_other_words_are_flagged_though_the_scores_are_the_same(shifted):
    result, population, _ = shifted
    rows = [{"text": f"Sorte der Zeile: {row['text']}"} for row in drawn(population, 60)]
    assert moved(iclscope.predict(result, rows).summary) == {"wording"}


def dated(rows, year):
    """The rows with a date and a serial number, in the place of their one rare character."""
    return [
        row | {"text": f"{year}-01-01 T{year}x{serial}: {row['text'][:-1]}"}
        for serial, row in enumerate(rows)
    ]


def drift_in_a_later_year(population, rows):
    audited = dated(population.file(np.random.default_rng(0)), 2025)
    with bounds.simulating(population):
        result = iclscope.audit(audited, "simulated", shots=0, ship="prompt")
        return iclscope.predict(result, dated(rows, 2026)).summary["drift"]


def test_new_dates_and_serial_numbers_are_no_drift():
    population = with_cues(ordinary())
    drift = drift_in_a_later_year(population, drawn(population, 300))
    assert "wording" not in drift["untested"]
    assert not drift["detected"]


def test_more_of_a_class_that_the_model_misses_is_flagged(simulate):
    population = with_cues(bounds.rare_label(0.1, rows=600), strength=0.9, ship="prompt")
    population.logits[:, 0] += 4
    rows = drawn(population, 300, np.where(population.labels, 6.0, 1.0))
    found = moved(iclscope.predict(simulate(population), rows).summary)
    assert "class mix" in found
    assert "guesses" not in found


def test_a_flood_of_one_text_is_flagged_even_if_the_audit_learnt_from_it(shifted):
    result, population, _ = shifted
    stock = next(row["text"] for row in result.rows if row["used_to"] == "choose")
    summary = iclscope.predict(result, drawn(population, 150) + [{"text": stock}] * 150).summary
    assert summary["drift"]["detected"]


def test_less_mass_on_the_labels_is_flagged(simulate):
    population = ordinary(skill=3)
    result = simulate(population)
    simulate.model.log_probs[:, :KINDS][:, ~first(0.5)] -= 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("iclscope.auditing.predictor.model_difference", lambda *_: None)
        assert moved(iclscope.predict(result, drawn(population, 200)).summary) == {"label mass"}


def test_a_difference_that_is_significant_but_small_is_no_drift():
    population = ordinary(skill=3, rows=1500)
    rows = drawn(population, 2000, np.where(population.labels, 1.4, 1.0))
    drift = drift_in_a_later_year(population, rows)
    assert drift["tests"][0]["p_value"] < 0.003
    assert not drift["detected"]


def test_too_few_rows_are_answered_and_said_to_be_untested(shifted):
    result, population, shares = shifted
    summary = iclscope.predict(result, drawn(population, 5, shares)).summary
    assert (summary["answered"], summary["drift"]["tests"]) == (5, [])
    assert summary["notes"][0].startswith("Drift cannot be tested")


def test_a_large_file_is_judged_by_a_sample_from_all_of_it(shifted, monkeypatch):
    monkeypatch.setattr("iclscope.auditing.new_rows._SAMPLE", 200)
    result, population, shares = shifted
    like = drawn(population, 1000)
    in_order = sorted(like, key=lambda row: int(row["text"].split()[1]) % 2)
    assert not iclscope.predict(result, in_order).summary["drift"]["detected"]
    assert iclscope.predict(result, like[:200] + drawn(population, 800, shares)).summary["drift"][
        "detected"
    ]
