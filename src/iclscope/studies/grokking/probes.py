"""The studies `grok-context` and `grok-noise`, which vary the prompts at the final weights."""

from collections.abc import Mapping, Sequence
from typing import NotRequired

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.evaluation.records import Metric, number_of
from iclscope.intervals import Z
from iclscope.report.findings import copying_ceiling
from iclscope.report.style import DASHED, GREEN, ORANGE, WIDTH, logarithmic
from iclscope.runs.results import Results
from iclscope.studies.base import Outcome, StudyClaim, StudyRow, StudySpec
from iclscope.studies.curves import QUANTILES, median_curve
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.grokking.design import (
    AXIS_LABELS,
    POSTERIOR_COLOURS,
    known_departures,
    shared_runs,
)

_CAPTION = (
    "On unseen tasks and inputs, at the final weights. The exact predictor is Bayesian over all "
    f"tasks and is told the noise. Its entropy is drawn beside AU. {QUANTILES}"
)


class PredictorRow(StudyRow):
    """One predictor's medians over seeds, at one value of the probe.

    A model has EU and AU, the exact predictor its `total` entropy, and copying only an accuracy.
    """

    predictor: str
    value: float
    accuracy: float
    epistemic: NotRequired[float]
    aleatoric: NotRequired[float]
    total: NotRequired[float]


class _ProbeResults:
    """One probe of several seeds' runs, from its value `start` on. Tables are seeds × values."""

    def __init__(self, runs: Sequence[Results], probe: str, start: float) -> None:
        self._runs = runs
        self._rows = []
        for run in runs:
            self._rows.append([row for row in run.probes[probe]["rows"] if row["value"] >= start])
        self.label = runs[0].probes[probe]["label"]
        self.values = [row["value"] for row in self._rows[0]]

    def model(self, metric: Metric) -> np.ndarray:
        """The model's metric."""
        return np.array([[number_of(row, metric) for row in rows] for rows in self._rows], float)

    def exact(self, metric: Metric) -> np.ndarray:
        """The metric of the exact predictor over all tasks."""
        table = []
        for rows in self._rows:
            table.append([number_of(row["references"]["generalising"], metric) for row in rows])
        return np.array(table, float)

    def copying_accuracy(self) -> np.ndarray:
        """The highest accuracy that copying from one example can reach."""
        pairs = zip(self._runs, self._rows, strict=True)
        return np.array([copying_ceiling(run, rows) for run, rows in pairs])

    def change(self, metric: Metric) -> np.ndarray:
        """Each seed's change in the model's metric, from the first value to the last."""
        table = self.model(metric)
        return table[:, -1] - table[:, 0]


def context(spec: StudySpec) -> Outcome:
    """What do more examples do to uncertainty?"""
    posteriors = shared_runs(spec)
    probed = {name: _ProbeResults(runs, "context", start=1) for name, runs in posteriors.items()}
    claims = []
    for posterior, results in probed.items():
        claims += _context_claims(posterior, results)
    figure, rows = _draw(probed, with_copying=True)
    for panel in figure.axes:
        logarithmic(panel, "x")
    return Outcome(claims, figure, _CAPTION, rows, known_departures(posteriors["Laplace"]))


def noise(spec: StudySpec) -> Outcome:
    """What do wrong examples do to uncertainty?"""
    posteriors = shared_runs(spec)
    probed = {name: _ProbeResults(runs, "noise", start=0) for name, runs in posteriors.items()}
    claims = [_noise_claim(posterior, results) for posterior, results in probed.items()]
    difference = probed["Laplace"].change("epistemic") - probed["IVON"].change("epistemic")
    effect = Effect("Laplace's change in EU less IVON's, in nats", difference, above=0)
    claims.append(effects_claim("Laplace rises more", "Laplace's EU rises more.", [effect]))
    figure, rows = _draw(probed, with_copying=False)
    return Outcome(claims, figure, _CAPTION, rows, known_departures(posteriors["Laplace"]))


def _context_claims(posterior: str, results: _ProbeResults) -> list[StudyClaim]:
    span = f"from {results.values[0]} to {results.values[-1]} examples"
    epistemic = results.model("epistemic")
    margin = Z * results.model("epistemic_se")
    highest = (epistemic - margin).max(1)
    higher_end = (epistemic + margin)[:, [0, -1]].max(1)
    return [
        effects_claim(
            f"accuracy and AU ({posterior})",
            f"{posterior}: with more examples, accuracy rises and AU falls.",
            [
                Effect(f"The change in accuracy {span}", results.change("accuracy"), above=0),
                Effect("The change in AU", results.change("aleatoric"), below=0),
            ],
        ),
        effects_claim(
            f"EU rises, then falls ({posterior})",
            f"{posterior}: EU rises, then falls.",
            [Effect("The highest EU less the higher end, in nats", highest - higher_end, above=0)],
            method="Each is taken at the less favourable end of its 95% interval over prompts.",
        ),
    ]


def _noise_claim(posterior: str, results: _ProbeResults) -> StudyClaim:
    return effects_claim(
        f"noise ({posterior})",
        f"{posterior}: with noisier examples, accuracy falls, and EU and AU both rise.",
        [
            Effect("The change in accuracy from noise 0 to 1", results.change("accuracy"), below=0),
            Effect("The change in EU", results.change("epistemic"), above=0),
            Effect("The change in AU", results.change("aleatoric"), above=0),
        ],
    )


def _draw(
    probed: Mapping[str, _ProbeResults], with_copying: bool
) -> tuple[Figure, list[PredictorRow]]:
    """A panel for each metric, and the numbers drawn."""
    figure = Figure(figsize=(WIDTH, 3.1))
    panels = dict(zip(AXIS_LABELS, figure.subplots(1, len(AXIS_LABELS)), strict=True))
    rows = []
    for posterior, results in probed.items():
        rows += _draw_model(panels, posterior, results)
    first = next(iter(probed.values()))  # The posteriors share their prompts.
    rows += _draw_exact(panels, first)
    if with_copying:
        rows += _draw_copying(panels["accuracy"], first)
    for metric, panel in panels.items():
        panel.set(xlabel=first.label, ylabel=AXIS_LABELS[metric], ylim=(0, None))
    handles, labels = panels["accuracy"].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels))
    return figure, rows


def _draw_model(
    panels: Mapping[Metric, Axes], posterior: str, results: _ProbeResults
) -> list[PredictorRow]:
    colour = POSTERIOR_COLOURS[posterior]
    style = {"marker": "o", "markersize": 2.5, "label": posterior}
    medians = {
        metric: median_curve(panel, results.values, results.model(metric), colour, **style)
        for metric, panel in panels.items()
    }
    return [
        PredictorRow(
            predictor=posterior,
            value=value,
            accuracy=medians["accuracy"][index],
            epistemic=medians["epistemic"][index],
            aleatoric=medians["aleatoric"][index],
        )
        for index, value in enumerate(results.values)
    ]


def _draw_exact(panels: Mapping[Metric, Axes], results: _ProbeResults) -> list[PredictorRow]:
    style = {"label": "exact predictor", **DASHED}
    values = results.values
    accuracies = median_curve(panels["accuracy"], values, results.exact("accuracy"), GREEN, **style)
    entropies = median_curve(panels["aleatoric"], values, results.exact("total"), GREEN, **style)
    return [
        PredictorRow(predictor="exact", value=value, accuracy=accuracy, total=entropy)
        for value, accuracy, entropy in zip(values, accuracies, entropies, strict=True)
    ]


def _draw_copying(panel: Axes, results: _ProbeResults) -> list[PredictorRow]:
    style = {"label": "ceiling for copying", **DASHED}
    accuracies = median_curve(panel, results.values, results.copying_accuracy(), ORANGE, **style)
    return [
        PredictorRow(predictor="copying", value=value, accuracy=accuracy)
        for value, accuracy in zip(results.values, accuracies, strict=True)
    ]
