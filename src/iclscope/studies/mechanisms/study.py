"""The study's claims and its figure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.cache import Cache
from iclscope.mechanisms.claims import CONTROL_MARGIN, LEAST_R2, MOST_OF_IT
from iclscope.mechanisms.records import DecodingRow
from iclscope.report.style import BLUE, DASHED, GREEN, GREY, ORANGE, PINK, RED, WIDTH, key
from iclscope.studies.base import Outcome, StudyClaim, StudyRow, StudySpec
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.effects import Effect, effects_claim, majority_claim
from iclscope.studies.mechanisms.design import DEPARTURES, FEW_TASKS, MANY_TASKS, trained_runs
from iclscope.studies.mechanisms.measuring import (
    Timing,
    best_probes,
    kept,
    lead_over_controls,
    time_circuit,
)
from iclscope.training.run import Run

CACHE = "progress.sqlite"

# The best probes that the claims rest on, by variant and target, with each one's label.
_PROBES = {
    ("grok", "task"): "grok: the task (a, b)",
    ("grok-solve", "task"): "grok-solve: the task (a, b)",
    ("ginc", "posterior"): "GINC: the posterior over concepts",
    ("few", "seen_posterior"): f"{FEW_TASKS} tasks: the posterior mean over them",
    ("few", "posterior"): f"{FEW_TASKS} tasks: ridge's weights",
    ("many", "posterior"): f"{MANY_TASKS:,} tasks: ridge's weights",
}
_PROBING = (
    "On each seed the best site and kind of position are chosen on one set of prompts, and R² is "
    "taken on another. The controls are the untrained model's best site, and the model's output. "
    "That something is not decodable is judged with the headroom of each probe's learning curve."
)
_CAPTION = (
    "Top left: grok's runs, each moved so that its best head has risen halfway at step 0. EU and "
    f"the training loss are over their highest. {BANDS} Top right: each seed's two outward signs, "
    "against that step. Bottom: each seed's best linear probe at the last step, and its controls. "
    "A line shows how far it might rise with unlimited prompts."
)

Probes = Mapping[tuple[str, str], Sequence[DecodingRow]]


class TimingRow(StudyRow):
    """One seed of `grok`: the steps that `Timing` describes."""

    seed: int
    formed: float | None
    rise_begins: float | None
    rise_ends: float | None
    eu_peak: float | None
    loss_halfway: float | None


class LinearProbeRow(StudyRow):
    """One seed's best linear probe for one target."""

    model: str
    seed: int
    target: str
    site: str
    position: str
    r2: float
    headroom: float
    untrained: float
    from_output: float


def run(spec: StudySpec) -> Outcome:
    """Train the runs, look into each, and judge the four questions."""
    runs = trained_runs(spec)
    best = {}
    with Cache(spec.folder / CACHE) as cache:
        spec.say("Following the heads of grok through training.")
        timings = [kept(cache, one, time_circuit, Timing) for one in runs["grok"]]
        spec.say("Fitting linear probes.")
        for name, own in runs.items():
            best[name] = [kept(cache, one, best_probes, dict[str, DecodingRow]) for one in own]
    probes = {(name, target): [found[target] for found in best[name]] for name, target in _PROBES}
    claims = [*_timing_claims(timings), *_decoding_claims(probes, runs)]
    rows = [*_timing_rows(timings, runs["grok"]), *_probe_rows(probes, runs)]
    return Outcome(claims, _figure(timings, runs["grok"], probes), _CAPTION, rows, DEPARTURES)


def _timing_claims(timings: Sequence[Timing]) -> list[StudyClaim]:
    formed = np.array([timing.formed for timing in timings])
    eu_lag = np.array([timing.eu_peak for timing in timings]) - formed
    loss_lag = np.array([timing.loss_halfway for timing in timings]) - formed
    durations = [timing.rise[1] - timing.rise[0] for timing in timings]
    last_attention = [timing.attention[-1] for timing in timings]
    return [
        majority_claim(
            "a circuit forms",
            "The model of grok comes to rely on heads that attend to the query's multiples.",
            "`explain` finds that the claim `evidence heads` holds at the last step",
            [timing.is_relied_on for timing in timings],
            f"The best head's share of attention on them ends at {_range(last_attention, '.2f')}.",
        ),
        majority_claim(
            "the EU peak marks it",
            "EU peaks while that circuit is forming.",
            "EU peaks while the best head's score goes from a tenth to nine tenths of its rise",
            [timing.peaks_during_rise for timing in timings],
            f"The head is halfway at step {_range(formed)}, and EU peaks {_range(eu_lag, '+.0f')} "
            f"steps from then. The rise takes {_range(durations)} steps.",
        ),
        effects_claim(
            "better than the loss",
            "The EU peak dates the circuit better than the training loss does.",
            [Effect("The loss's error less EU's, in steps", abs(loss_lag) - abs(eu_lag), above=0)],
            method=(
                "The circuit's date is when the best head has risen halfway, and the loss's when "
                "it has fallen halfway."
            ),
            lead=f"The loss is halfway {_range(loss_lag, '+.0f')} steps from the circuit's date.",
        ),
    ]


def _decoding_claims(probes: Probes, runs: Mapping[str, Sequence[Run]]) -> list[StudyClaim]:
    r2 = {name: np.array([row["r2"] for row in rows]) for name, rows in probes.items()}

    headroom = {name: np.array([row["headroom"] for row in rows]) for name, rows in probes.items()}

    def decodable(
        name: str,
        words: str,
        probe: tuple[str, str],
        more: Sequence[Effect] = (),
        lead: str = "",
        least: float = LEAST_R2,
    ) -> StudyClaim:
        """It does not hold only if it would not with the probe's headroom either."""
        leads = [lead_over_controls(row) for row in probes[probe]]
        effects = [
            Effect("R²", r2[probe], above=least),
            Effect("Its lead over the better control", leads, above=CONTROL_MARGIN),
            *more,
        ]
        claim = effects_claim(name, words, effects, _PROBING, lead)
        hopeful = [replace(one, values=one.sample + headroom[probe]) for one in effects]
        at_best = effects_claim(name, words, hopeful)["verdict"]
        if claim["verdict"] == "does not hold" and at_best != "does not hold":
            claim["verdict"] = "inconclusive"
            claim["evidence"] += " Probes that are fitted on more prompts might reach the bar."
        return claim

    over_ridge = r2["few", "seen_posterior"] - r2["few", "posterior"]
    over_few = r2["many", "posterior"] - r2["few", "posterior"]
    grok_reach = r2["grok", "task"] + headroom["grok", "task"]
    return [
        effects_claim(
            "grok does not hold the task",
            "In the model of grok, most of the task (a, b) is not linearly decodable.",
            [Effect("R² with its headroom", grok_reach, below=MOST_OF_IT)],
            _PROBING,
            lead=f"R² is {_range(r2['grok', 'task'], '.2f')}.",
        ),
        decodable(
            "grok-solve holds the task",
            "In grok-solve, which combines examples, most of the task is linearly decodable.",
            ("grok-solve", "task"),
            least=MOST_OF_IT,
        ),
        decodable(
            "GINC's posterior",
            "In a model of GINC, the posterior over concepts is linearly decodable.",
            ("ginc", "posterior"),
        ),
        decodable(
            "below the threshold",
            "With few tasks, the posterior mean over them is linearly decodable, and better than "
            "ridge's weights are.",
            ("few", "seen_posterior"),
            [Effect("Its lead over ridge's weights", over_ridge, above=0)],
            _loss_beside_ridge(runs["few"]),
        ),
        decodable(
            "above the threshold",
            "With many tasks, ridge's weights are linearly decodable, and better than with few.",
            ("many", "posterior"),
            [Effect("Its lead over the model of few tasks", over_few, above=0)],
            _loss_beside_ridge(runs["many"]),
        ),
    ]


def _loss_beside_ridge(runs: Sequence[Run]) -> str:
    """Say which side of the threshold these runs are on."""
    ratios = []
    for results in (one.folder.read() for one in runs):
        ridge = results.setup["references"][results.held_out]["generalising"]["loss"]
        ratios.append(results.series(results.held_out, "loss")[-1] / (ridge or math.nan))
    return f"On new tasks the loss is {_range(ratios, '.2f')} times ridge's."


def _range(values: Sequence[float] | np.ndarray, form: str = ".0f") -> str:
    known = [value for value in values if math.isfinite(value)]
    return f"{min(known):{form}} to {max(known):{form}}" if known else "no value"


def _timing_rows(timings: Sequence[Timing], runs: Sequence[Run]) -> list[TimingRow]:
    def stored(step: float) -> float | None:
        return step if math.isfinite(step) else None

    return [
        {
            "seed": one.task.seed,
            "formed": stored(timing.formed),
            "rise_begins": stored(timing.rise[0]),
            "rise_ends": stored(timing.rise[1]),
            "eu_peak": stored(timing.eu_peak),
            "loss_halfway": stored(timing.loss_halfway),
        }
        for timing, one in zip(timings, runs, strict=True)
    ]


def _probe_rows(probes: Probes, runs: Mapping[str, Sequence[Run]]) -> list[LinearProbeRow]:
    return [
        {
            "model": name,
            "seed": one.task.seed,
            "target": target,
            "site": row["site"],
            "position": row["position"],
            "r2": row["r2"],
            "headroom": row["headroom"],
            "untrained": row["untrained_best"],
            "from_output": row["from_output"],
        }
        for (name, target), rows in probes.items()
        for row, one in zip(rows, runs[name], strict=True)
    ]


def _figure(timings: Sequence[Timing], runs: Sequence[Run], probes: Probes) -> Figure:
    figure = Figure(figsize=(WIDTH, 5.4))
    grid = figure.add_gridspec(2, 1, height_ratios=(4, 3))
    aligned, dates = figure.add_subfigure(grid[0]).subplots(1, 2, width_ratios=(8, 5))
    _draw_aligned(aligned, timings, runs)
    _draw_dates(dates, timings)
    _draw_probes(figure.add_subfigure(grid[1]).subplots(), probes)
    return figure


def _draw_aligned(panel: Axes, timings: Sequence[Timing], runs: Sequence[Run]) -> None:
    dated = [pair for pair in zip(timings, runs, strict=True) if math.isfinite(pair[0].formed)]
    panel.set(title="The circuit and its signs", xlabel="Steps from the circuit's date")
    if not dated:
        return
    first = max(timing.steps[0] - timing.formed for timing, _ in dated)
    last = min(timing.steps[-1] - timing.formed for timing, _ in dated)
    offsets = np.linspace(first, last, 60)
    lines: dict[tuple[str, str], list[np.ndarray]] = {}
    for timing, one in dated:
        results = one.folder.read()
        eu = np.array(results.series(results.held_out, "epistemic"))
        loss = np.array(results.series(results.seen, "loss"))
        accuracy = np.array(results.series(results.held_out, "accuracy"))
        for style, steps, values in (
            (("Best head", GREEN), timing.steps, np.array(timing.attention)),
            (("EU", RED), results.steps, eu / eu.max()),
            (("Training loss", ORANGE), results.steps, loss / loss.max()),
            (("Accuracy", BLUE), results.steps, accuracy),
        ):
            lines.setdefault(style, []).append(np.interp(offsets + timing.formed, steps, values))
    for (label, colour), by_seed in lines.items():
        curve(panel, offsets.tolist(), by_seed, colour, label=label, marker="")
    panel.set_ylim(0, 1.2)
    panel.legend(loc="upper center", ncols=4, columnspacing=1, handlelength=1.2, borderaxespad=0)


def _draw_dates(panel: Axes, timings: Sequence[Timing]) -> None:
    formed = [timing.formed for timing in timings]
    peaks = [timing.eu_peak for timing in timings]
    halfway = [timing.loss_halfway for timing in timings]
    panel.plot(formed, peaks, "o", color=RED, markersize=4, label="EU peak")
    panel.plot(formed, halfway, "s", color=ORANGE, markersize=4, label="Loss halfway")
    panel.plot(sorted(formed), sorted(formed), color=GREY, label="The same step", **DASHED)
    panel.set(title="The dates, seed by seed", xlabel="The circuit's date", ylabel="Step")
    panel.set_ylim(bottom=0)
    panel.legend(loc="lower right")


def _draw_probes(panel: Axes, probes: Probes) -> None:
    for height, rows in enumerate(probes.values()):
        heights = height + np.linspace(-0.15, 0.15, len(rows))
        reach = [row["r2"] + row["headroom"] for row in rows]
        panel.hlines(heights, [row["r2"] for row in rows], reach, color=PINK, linewidth=0.8)
        panel.plot([row["r2"] for row in rows], heights, "o", color=PINK, markersize=4)
        panel.plot([row["untrained_best"] for row in rows], heights, "x", color=GREY, markersize=4)
        panel.plot([row["from_output"] for row in rows], heights, "+", color=BLUE, markersize=5)
    panel.set_yticks(range(len(probes)), list(_PROBES.values()))
    panel.set(title="What a linear probe finds", xlabel="R²", xlim=(-0.05, 1))
    panel.invert_yaxis()
    keys = [
        key("The model", color=PINK, marker="o", markersize=4, linestyle=""),
        key("Untrained", color=GREY, marker="x", markersize=4, linestyle=""),
        key("From the output", color=BLUE, marker="+", markersize=5, linestyle=""),
    ]
    panel.legend(handles=keys, loc="lower right")
