"""What the study measures on one run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import msgspec
import numpy as np

from iclscope.cache import Cache
from iclscope.identity import fingerprint
from iclscope.mechanisms import decoding, heads
from iclscope.mechanisms.claims import CONTROL_MARGIN, best_scores, step_of_rise
from iclscope.mechanisms.estimates import Search
from iclscope.mechanisms.explain import explain, run_series
from iclscope.mechanisms.records import DecodingRow
from iclscope.mechanisms.sample import PromptCounts, Sample
from iclscope.training.run import Run
from iclscope.version import __version__

Result = TypeVar("Result")

DECODED_PROMPTS = 1536
SEARCH_PROMPTS = 384  # To choose a probe's site, and for the verdict of `explain` on the heads.

_RISE = (0.1, 0.9)  # The shares of its height between which a curve is rising.


@dataclass(frozen=True)
class Timing:
    """When a run's circuit formed, and when its two outward signs came. NaN marks what never did.

    Attributes:
        is_relied_on: Whether `explain` finds that the last model relies on evidence heads.
        steps: The kept steps.
        attention: The best head's score on the evidence, at each of those.
        formed: The step at which that score had risen halfway.
        rise: The steps at which it had risen a tenth, and nine tenths.
        eu_peak: The step of the peak of EU on held-out prompts.
        loss_halfway: The step at which the loss on training prompts had fallen halfway.
    """

    is_relied_on: bool
    steps: list[int]
    attention: list[float]
    formed: float
    rise: tuple[float, float]
    eu_peak: float
    loss_halfway: float

    @property
    def peaks_during_rise(self) -> bool:
        return self.rise[0] <= self.eu_peak <= self.rise[1]


def kept(cache: Cache, run: Run, measure: Callable[[Run], Result], kind: type[Result]) -> Result:
    """Return `measure(run)`, from the cache if that has it for the same weights and prompts."""
    causes = (__version__, SEARCH_PROMPTS, DECODED_PROMPTS, run.steps, run.model())
    key = [measure.__name__, fingerprint(*causes)]
    if cache.get(key) is None:
        cache.put([(key, msgspec.to_builtins(measure(run)))])
    return msgspec.convert(cache.get(key), kind)


def time_circuit(run: Run) -> Timing:
    """Follow the heads that attend to the task's evidence through training."""
    results = run.folder.read()
    steps = run.steps
    last = explain(run, step=steps[-1], prompts=SEARCH_PROMPTS, device="cpu")
    claims = last.summary["claims"]
    verdicts = {claim["name"]: claim["verdict"] for claim in claims}
    attention = _best_attention(run) if "evidence heads" in verdicts else [math.nan] * len(steps)

    def risen(share: float) -> float:
        return step_of_rise(steps, attention, share) if np.isfinite(attention).all() else math.nan

    eu_peak = results.summary["events"]["eu_peak"]
    falling = [-loss for loss in results.series(results.seen, "loss")]
    return Timing(
        is_relied_on=verdicts.get("evidence heads") == "holds",
        steps=steps,
        attention=attention,
        formed=risen(0.5),
        rise=(risen(_RISE[0]), risen(_RISE[1])),
        eu_peak=math.nan if eu_peak is None else eu_peak,
        loss_halfway=step_of_rise(results.steps, falling),
    )


def best_probes(run: Run) -> dict[str, DecodingRow]:
    """Return each target's best linear probe on the last model.

    Its site and kind of position are chosen on one set of prompts: those of the highest R², among
    the probes that beat both controls if any do. It is then fitted and scored again on another, so
    that the search does not flatter its R².
    """
    searched = _probes(run, SEARCH_PROMPTS, seed=0)
    confirmed = {_place(row): row for row in _probes(run, DECODED_PROMPTS, seed=1)}
    ranked = sorted(searched, key=_merit)
    return {row["target"]: confirmed[_place(row)] for row in ranked if _place(row) in confirmed}


def lead_over_controls(row: DecodingRow) -> float:
    """Return how far a probe's R² lies above that of the better control."""
    return row["r2"] - max(row["untrained_best"], row["from_output"])


def _merit(row: DecodingRow) -> tuple[bool, float]:
    return lead_over_controls(row) > CONTROL_MARGIN, row["r2"]


def _best_attention(run: Run) -> list[float]:
    sample = _sample(run, SEARCH_PROMPTS, seed=0)
    series = run_series(run, sample, None, "cpu")
    evidence = {"evidence": heads.patterns_of(run.task, sample.attended)["evidence"]}
    scores = []
    for step in series.steps:
        scores += heads.score_heads(series.at(step), sample.attended, evidence, step, Search(1))
    return [row["score"] for row in best_scores(scores, "evidence").values()]


def _probes(run: Run, prompts: int, seed: int) -> list[DecodingRow]:
    sample = _sample(run, prompts, seed)
    step = run.steps[-1]
    series = run_series(run, sample, step, "cpu")
    network = series.at(step)
    with series.untrained() as untrained:
        recording = decoding.record(untrained, sample, network.sites, prompts)
    control = decoding.site_errors(recording, sample)
    recording = decoding.record(network, sample, network.sites, prompts)
    return decoding.decode(recording, sample, control, step, Search(1))


def _sample(run: Run, prompts: int, seed: int) -> Sample:
    task = run.task
    counts = PromptCounts.for_run(task.layout.length).scaled_to(prompts)
    counts = replace(counts, decoded_last=counts.decoded, attended_last=counts.attended)
    return Sample(task, task.description.held_out, counts, seed)


def _place(row: DecodingRow) -> tuple[str, str, str]:
    return row["target"], row["site"], row["position"]
