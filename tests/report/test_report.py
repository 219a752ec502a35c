import re
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.stats import binomtest

import iclscope
from iclscope.evaluation.records import SHOWN, Metric, Metrics, Shown
from iclscope.intervals import wilson_interval
from iclscope.progress import duration
from iclscope.report.figures import figures_of, position, trajectory
from iclscope.report.findings import departures_of, finding
from iclscope.report.page import render_report, write_report
from iclscope.report.style import logarithmic, styled


def retold(run, phase, accuracy, **events):
    """The run with a chosen outcome, and EU of 0.1, 0.4, 0.3, 0.1 at its four readings."""
    epistemic = {0: 0.1, 4: 0.4, 8: 0.3, 12: 0.1}
    rows = [row | {"epistemic": epistemic[row["step"]], "accuracy": accuracy} for row in run.rows]
    summary = run.summary | {
        "phase": phase,
        "label_free_phase": phase,
        "events": {"eu_peak": None, "eu_collapse": None, "accuracy_90": None} | events,
        "final": {row["split"]: row for row in rows[-4:]},
    }
    return replace(run, rows=rows, summary=summary)


@pytest.mark.parametrize(
    ("phase", "events", "words"),
    [
        (
            "generalising",
            {"eu_peak": 4, "eu_collapse": 12, "accuracy_90": 12},
            "peaked at step 4 and collapsed at step 12, ending at 25% of its peak. "
            "Accuracy there reached 0.90 at step 12 (8 steps after the peak) and ended at 0.95.",
        ),
        ("learning", {"eu_peak": 8, "accuracy_90": 4}, "4 steps before the peak"),
        ("learning", {"eu_peak": 8}, "has not collapsed"),
        ("learning", {}, "has not passed a peak"),
        ("memorising", {}, "The model is memorising"),
        ("untrained", {}, "has not begun to learn"),
    ],
)
def test_the_finding_says_what_happened(finished, phase, events, words):
    assert words in str(finding(retold(finished.read(), phase, 0.95, **events)))


@pytest.mark.parametrize("other", ["memorising", "generalising"])
def test_a_label_free_phase_that_differs_is_shown_beside(finished, other):
    run = retold(finished.read(), "generalising", 0.95)
    run.summary["label_free_phase"] = other
    assert any(f"would be `{other}`" in note for note in finding(run).caveats) == (
        other == "memorising"
    )


@pytest.mark.parametrize(("reached", "words"), [(8, "no long delay"), (12, "was delayed")])
def test_a_delay_is_measured_from_training_accuracy(finished, reached, words):
    run = retold(finished.read(), "generalising", 0.95, accuracy_90=reached)
    assert words in finding(replace(run, rows=run.rows[4:])).caveats[0]


@pytest.mark.parametrize(
    ("count", "words"), [(3, "they are 3 of the 48"), (30, "(30 of 48), accuracy")]
)
def test_a_subset_is_quoted_only_if_it_is_large_enough(finished, count, words):
    run = retold(finished.read(), "generalising", 0.95)
    run.summary["final"]["ood_val"]["prompts_no_ratio"] = count
    assert any(words in note for note in finding(run).caveats)


def test_a_departure_is_spelled_as_it_would_be_typed(finished):
    found = departures_of(finished.read(), but=["task.p"])
    assert {"task.balanced=false", "model.init_std=null", "model.width=16"} < set(found)
    assert "task.p=5" not in found


def test_the_trajectory_draws_the_stored_readings_and_events(finished):
    run = retold(finished.read(), "generalising", 0.95, eu_peak=4, eu_collapse=12)
    strips, _, epistemic, aleatoric = trajectory(run).axes
    assert list(aleatoric.lines[1].get_ydata()) == run.series("ood_val", "aleatoric")
    assert [line.get_xdata()[0] for line in epistemic.lines[2:]] == [4, 12]
    assert [text.get_text() for text in strips.texts] == ["EU peak", "EU collapse"]


def test_no_position_is_drawn_before_the_model_has_begun_to_learn(finished):
    run = finished.read()
    phases = {0: "untrained", 4: "untrained", 8: "learning", 12: "generalising"}
    rows = [row | {"memorisation": 0.0, "phase": phases[row["step"]]} for row in run.rows]
    line = position(replace(run, rows=rows)).axes[0].lines[0]
    assert np.isfinite(line.get_ydata()).tolist() == [False, False, True, True]


@pytest.mark.slow
def test_the_page_shows_a_prompt_with_the_models_own_answer(tiny, ask, undrawn, short_probes):
    run = iclscope.load_run(ask("run", "grok", *tiny)["dir"])
    prompt = run.task.sample("ood_val", 2, seed=0)
    chance, answer = run.model()(prompt.tokens)[0, -1].softmax(-1).max(-1)
    x, y = prompt.tokens[0, -1, :2].tolist()
    page = (run.path / "report.html").read_text(encoding="utf-8")
    assert f"<code>({x}, {y})</code></td><td>?" in page
    assert f"<strong>{answer}, with a probability of {chance:.2f}</strong>" in page
    assert f"predictor</td><td>{prompt.targets[0, -1]}, with a probability of 1.00" in page
    assert re.search(r"<figcaption>[^<]*(<code>[^<]*</code>[^<]*)*Departs from the paper", page)


def test_the_page_is_whole_offline_and_keeps_text_as_text(finished, undrawn):
    write_report(replace(finished.read(), name="<script>alert(1)</script>"), finished)
    page = finished.report.read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert page.count("<img") == 6
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert "<td><code>task.p</code></td><td>5</td><td>29</td>" in page
    assert (finished.figures / "trajectory.pdf").read_bytes().startswith(b"%PDF")


def test_figures_that_were_drawn_elsewhere_are_not_drawn_again(finished, monkeypatch):
    run = finished.read()
    monkeypatch.setattr("iclscope.report.page.save_figure", pytest.fail)
    drawn = {name: dict.fromkeys(("svg", "pdf", "png"), name.encode()) for name in figures_of(run)}
    write_report(run, finished, drawn)
    assert (finished.figures / "splits.pdf").read_bytes() == b"splits"


def test_the_names_of_metrics_are_those_of_their_table():
    assert list(get_args(Metric)) == list(Metrics.__annotations__)


def test_a_metric_that_the_table_marks_gets_a_line_and_a_panel(finished, monkeypatch, undrawn):
    monkeypatch.setitem(SHOWN, "sharpness", Shown("Sharpness", has_unit=True, has_panel=True))
    run = finished.read()
    panel = trajectory(run).axes[-1]
    assert panel.get_ylabel() == "Sharpness (nats)"
    assert list(panel.lines[1].get_ydata()) == run.series("ood_val", "sharpness")
    first = run.final("train")["sharpness"]
    assert f"<td>Sharpness (nats)</td><td>{first:.3f}</td>" in render_report(run)


@pytest.mark.parametrize("right", [0, 13, 50])
def test_the_interval_agrees_with_scipy(right):
    expected = binomtest(right, 50).proportion_ci(method="wilson")
    assert wilson_interval(np.array(right / 50), np.array(50)) == pytest.approx(expected, abs=1e-4)


def test_durations():
    words = [duration(seconds) for seconds in (0.025, 42, 150, 7200, 2e7)]
    assert words == ["25 ms", "42 s", "2.5 min", "2.0 h", "231 days"]


@pytest.mark.parametrize("ends", [(0.61, 0.68), (1.05, 1.4), (5.5, 9.5), (5.5, 19), (3, 90)])
def test_a_log_axis_has_labels_however_narrow_its_range(ends):
    with styled():
        panel = Figure().subplots()
        logarithmic(panel, "y")
        panel.set_ylim(ends)
        labels = [label.get_text() for label in panel.get_yticklabels(which="both")]
    assert 2 <= sum(ends[0] <= float(text) <= ends[1] for text in labels if text) <= 9


def test_no_two_sentences_of_a_page_run_together(finished):
    text = re.sub(r"(?s)<style.*?</style>|<img.*?>", "", finished.report.read_text("utf-8"))
    assert re.findall(r"[a-z]\.[A-Z][a-z]+", text) == []


@pytest.mark.slow
@pytest.mark.parametrize(("prior_precision", "measures_prior"), [(1e-4, True), (1e3, False)])
def test_eu_at_its_ceiling_is_said_to_measure_the_prior(
    tiny, tmp_path, undrawn, prior_precision, measures_prior
):
    keys = [f"laplace.prior_precision={prior_precision}", "laplace.prompts=1"]
    keys += ["train.steps=4", "readings.probes=false", "readings.rollouts=2", "readings.prompts=8"]
    run = iclscope.run("grok", [*tiny, *keys], out=tmp_path / "run", progress=False)
    said = "ceiling of 1.61 nats even on training prompts, so it measures the prior"  # log 5.
    assert (said in " ".join(run.summary["caveats"])) == measures_prior
    assert (said in (run.path / "report.html").read_text()) == measures_prior
    legend = [text.get_text() for text in run.figure("trajectory").legends[0].get_texts()]
    assert ("EU measures the prior" in legend) == measures_prior
