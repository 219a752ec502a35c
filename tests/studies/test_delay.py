from types import SimpleNamespace

import pytest

from iclscope.runs.folder import RunFolder
from iclscope.studies.grokking.delay import claims_of, events_of

STEPS = range(0, 2001, 25)


def made_up(fit=100, jump=800, eu_peak=500, eu_collapse=1200, tiny=1200, steps=STEPS):
    """A run whose curves change at the given steps. Its loss falls to a twentieth at `fit`."""

    def change(at, before, after):
        return [after if at is not None and step >= at else before for step in steps]

    curves = {
        ("train", "accuracy"): change(fit, 0.89, 0.9),
        ("ood_train", "accuracy"): change(jump, 0.89, 0.9),
        ("train", "loss"): list(map(min, change(fit, 2, 0.1), change(tiny, 2, 0.005))),
    }
    return SimpleNamespace(
        steps=steps,
        series=lambda split, metric: curves[split, metric],
        setting=lambda *_: 0,
        summary={"events": {"eu_peak": eu_peak, "eu_collapse": eu_collapse}},
    )


def verdicts(*runs):
    """Of the delay, EU's peak, its collapse, the loss's main fall and its fall to 0.01."""
    return [claim["verdict"] for claim in claims_of([events_of(r) for r in runs])]


def test_a_planted_delay_holds_with_each_of_its_signals():
    row = events_of(made_up())
    assert (row["fit"], row["jump"], row["is_delayed"]) == (100, 800, True)
    assert (row["signals"]["loss_fallen"], row["signals"]["loss_tiny"]) == (100, 1200)
    assert verdicts(*[made_up()] * 6) == ["holds"] * 5


def test_no_delay_and_signals_that_come_early_late_or_never_do_not_hold():
    run = made_up(fit=200, jump=250, eu_peak=100, eu_collapse=None, tiny=800)
    assert verdicts(*[run] * 6) == ["does not hold"] * 5


def test_a_wide_gap_between_evaluations_cannot_tell():
    """The jump is seen at four times the fit's step, but may have come just after step 250."""
    assert verdicts(*[made_up(jump=400, steps=[0, 50, 100, 250, 400])] * 6)[0] == "inconclusive"
    sparse = made_up(eu_peak=None, eu_collapse=None, tiny=900, steps=[0, 900, 1800, 2700])
    assert verdicts(*[sparse] * 6) == ["inconclusive"] * 5


@pytest.mark.parametrize(("last", "verdict"), [(1500, "inconclusive"), (1600, "does not hold")])
def test_a_signal_that_has_not_come_is_late_only_at_twice_the_jump(last, verdict):
    run = made_up(eu_collapse=None, tiny=None, steps=range(0, last + 1, 25))
    *_, collapse, _, tiny = verdicts(*[run] * 6)
    assert collapse == tiny == verdict


@pytest.mark.parametrize("fit", [100, None])
def test_a_run_that_ends_before_its_jump_counts_against_both_verdicts(fit):
    stuck = [made_up(fit, jump=None)] * 6
    assert verdicts(*stuck) == ["inconclusive"] * 5
    assert "6 cannot tell" in claims_of([events_of(run) for run in stuck])[0]["evidence"]
    assert verdicts(*stuck, *[made_up(fit=200, jump=250)] * 6)[0] == "inconclusive"
    assert verdicts(*stuck, *[made_up()] * 6) == ["inconclusive"] + ["holds"] * 4


@pytest.mark.slow
def test_the_study_trains_at_a_constant_rate_and_follows_eu_on_unseen_tasks(
    ask, tiny, out, unsaved
):
    record = ask("reproduce", "grok-tasks", *tiny, "--seeds", 0, "--workers", 0, "--out", out)
    assert [(row["seed"], row["jump"]) for row in record["rows"]] == [(0, None)]
    assert "task.inputs=fibonacci" in record["departures"]
    (run,) = (RunFolder(path).read() for path in (out / "runs").iterdir())
    assert run.held_out == "ood_train"
    assert run.setting("train.final_rate", float) == 1


@pytest.mark.slow
def test_a_run_says_how_it_does_on_the_inputs_that_it_never_saw(ask, tiny):
    found = ask("run", "grok-tasks", *tiny, "readings.probes=false")
    accuracy = found["final"]["ood_val"]["accuracy"]
    assert f"{accuracy:.2f} on unseen tasks and unseen inputs" in found["finding"]
