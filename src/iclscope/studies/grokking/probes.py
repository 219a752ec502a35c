"""The length of the context and the noise in it, at fixed weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from iclscope.intervals import Z
from iclscope.report.findings import copying_ceiling
from iclscope.report.style import DASHED, GREEN, ORANGE, WIDTH, logarithmic
from iclscope.runs.folder import Results
from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.curves import QUANTILES, median_curve
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.grokking.design import COLOURS, METRICS, main_runs, notes

_CAPTION = (
    "On unseen tasks and inputs, at the final weights. The exact predictor is Bayesian over all "
    f"tasks and is told the noise. Its entropy is drawn beside AU. {QUANTILES}"
)


class _Probed:
    """One probe of some runs. Each metric is seeds × the probe's values."""

    def __init__(self, runs: Sequence[Results], kind: str, start: float) -> None:
        self.label = runs[0].probes[kind]["label"]
        self._rows = [[r for r in run.probes[kind]["rows"] if r["value"] >= start] for run in runs]
        self._runs = runs
        self.values = [row["value"] for row in self._rows[0]]

    def __getitem__(self, metric: str) -> np.ndarray:
        return np.array([[row[metric] for row in own] for own in self._rows], float)

    def exact(self, metric: str) -> np.ndarray:
        found = [[row["references"]["generalising"][metric] for row in own] for own in self._rows]
        return np.array(found, float)

    def ceiling(self) -> np.ndarray:
        return np.array(list(map(copying_ceiling, self._runs, self._rows)))

    def change(self, metric: str) -> np.ndarray:
        return self[metric][:, -1] - self[metric][:, 0]


def context(spec: StudySpec) -> Outcome:
    posteriors = main_runs(spec)
    probed = {name: _Probed(runs, "context", start=1) for name, runs in posteriors.items()}
    claims = []
    for name, own in probed.items():
        span = f"from {own.values[0]} to {own.values[-1]} examples"
        eu, error = own["epistemic"], Z * own["epistemic_se"]
        hump = (eu - error).max(1) - (eu + error)[:, [0, -1]].max(1)
        claims += [
            effects_claim(
                f"accuracy and AU ({name})",
                f"{name}: with more examples, accuracy rises and AU falls.",
                [
                    Effect(f"The change in accuracy {span}", own.change("accuracy"), above=0),
                    Effect("In AU", own.change("aleatoric"), below=0),
                ],
            ),
            effects_claim(
                f"EU rises, then falls ({name})",
                f"{name}: EU rises, then falls.",
                [Effect("The highest EU less the higher end, in nats", hump, above=0)],
                method="Each is taken at the less favourable end of its 95% interval over prompts.",
            ),
        ]
    figure, rows = _draw(probed, copying=True)
    for panel in figure.axes:
        logarithmic(panel, "x")
    return Outcome(claims, figure, _CAPTION, rows, notes(posteriors["Laplace"]))


def noise(spec: StudySpec) -> Outcome:
    posteriors = main_runs(spec)
    probed = {name: _Probed(runs, "noise", start=0) for name, runs in posteriors.items()}
    claims = [
        effects_claim(
            f"noise ({name})",
            f"{name}: with noisier examples, accuracy falls, and EU and AU both rise.",
            [
                Effect("The change in accuracy from noise 0 to 1", own.change("accuracy"), below=0),
                Effect("In EU", own.change("epistemic"), above=0),
                Effect("In AU", own.change("aleatoric"), above=0),
            ],
        )
        for name, own in probed.items()
    ]
    lead = probed["Laplace"].change("epistemic") - probed["IVON"].change("epistemic")
    more = Effect("Laplace's rise less IVON's, in nats", lead, above=0)
    claims.append(effects_claim("Laplace rises more", "Laplace's EU rises more.", [more]))
    figure, rows = _draw(probed)
    return Outcome(claims, figure, _CAPTION, rows, notes(posteriors["Laplace"]))


def _draw(
    probed: Mapping[str, _Probed], copying: bool = False
) -> tuple[Figure, list[dict[str, Any]]]:
    figure, first = Figure(figsize=(WIDTH, 3.1)), next(iter(probed.values()))
    panels = dict(zip(METRICS, figure.subplots(1, len(METRICS)), strict=True))
    drawn = {
        name: {
            metric: median_curve(
                panel,
                own.values,
                own[metric],
                COLOURS[name],
                marker="o",
                markersize=2.5,
                label=name,
            )
            for metric, panel in panels.items()
        }
        for name, own in probed.items()
    }
    style = {"label": "exact predictor", **DASHED}
    drawn["exact"] = {
        metric: median_curve(panels[beside], first.values, first.exact(metric), GREEN, **style)
        for metric, beside in (("accuracy", "accuracy"), ("total", "aleatoric"))
    }
    if copying:
        style = {"label": "ceiling for copying", **DASHED}
        line = median_curve(panels["accuracy"], first.values, first.ceiling(), ORANGE, **style)
        drawn["copying"] = {"accuracy": line}
    for metric, panel in panels.items():
        panel.set(xlabel=first.label, ylabel=METRICS[metric], ylim=(0, None))
    keys = panels["accuracy"].get_legend_handles_labels()
    figure.legend(*keys, loc="outside upper center", ncols=len(drawn))
    return figure, [
        {"predictor": name, "value": value} | {metric: line[i] for metric, line in lines.items()}
        for name, lines in drawn.items()
        for i, value in enumerate(first.values)
    ]
