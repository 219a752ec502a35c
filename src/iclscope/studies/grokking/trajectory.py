"""Accuracy and uncertainty through training."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from iclscope.report.figures import step_axis
from iclscope.report.style import BLUE, GREY, WIDTH
from iclscope.runs.folder import Results
from iclscope.studies.base import Outcome, StudyClaim, StudySpec
from iclscope.studies.curves import QUANTILES, median_curve
from iclscope.studies.effects import majority_claim
from iclscope.studies.grokking.design import METRICS, main_runs, notes

_CAPTION = f"{QUANTILES} The ticks along the top of an EU panel are the seeds' own peaks."
_SPLITS = {"train": GREY, "ood_val": BLUE}


def run(spec: StudySpec) -> Outcome:
    posteriors = main_runs(spec)
    figure, rows = Figure(figsize=(WIDTH, 5.6)), []
    columns = figure.subplots(len(METRICS), len(posteriors), sharex=True).T
    for panels, (name, runs) in zip(columns, posteriors.items(), strict=True):
        steps = runs[0].series("train", "step")
        for split, colour in _SPLITS.items():
            drawn = {
                metric: median_curve(
                    panel, steps, [r.series(split, metric) for r in runs], colour, label=split
                )
                for panel, metric in zip(panels, METRICS, strict=True)
            }
            rows += [
                {"posterior": name, "split": split, "step": step}
                | {metric: medians[i] for metric, medians in drawn.items()}
                for i, step in enumerate(steps)
            ]
        peaks = [step for step in _events(runs, "eu_peak") if step is not None]
        top = {"transform": panels[1].get_xaxis_transform(), "color": BLUE}
        panels[1].plot(peaks, [0.97] * len(peaks), "|", markersize=6, **top)
        for panel, label in zip(panels, METRICS.values(), strict=True):
            panel.set(ylabel=label, ylim=(0, None))
        step_axis(panels[-1], runs[0])
        panels[0].set(title=name, ylim=(0, 1.03))
        panels[-1].set_xlabel("Training step")
    figure.legend(*columns[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.align_ylabels()
    claims = [claim for name, runs in posteriors.items() for claim in _claims(name, runs)]
    return Outcome(claims, figure, _CAPTION, rows, notes(posteriors["Laplace"]))


def _events(runs: Sequence[Results], event: str) -> list[int | None]:
    return [run.summary["events"][event] for run in runs]


def _claims(name: str, runs: Sequence[Results]) -> list[StudyClaim]:
    peaks, collapses, accurate = (
        _events(runs, event) for event in ("eu_peak", "eu_collapse", "accuracy_90")
    )

    def listed(steps: Sequence[int | None]) -> str:
        return "; ".join("never" if step is None else f"{step:,}" for step in steps)

    return [
        majority_claim(
            f"peak and collapse ({name})",
            f"{name}: EU on unseen tasks and inputs peaks, then collapses.",
            "the run has the events eu_peak and eu_collapse",
            [step is not None for step in collapses],
            f"Peaks: {listed(peaks)}. Collapses: {listed(collapses)}.",
        ),
        majority_claim(
            f"peak before accuracy ({name})",
            f"{name}: the peak comes before high accuracy.",
            "EU peaks, and accuracy there reaches 0.90 at a later reading,",
            [
                a is not None and b is not None and a < b
                for a, b in zip(peaks, accurate, strict=True)
            ],
            f"Peaks: {listed(peaks)}. Accuracy 0.90: {listed(accurate)}.",
        ),
    ]
