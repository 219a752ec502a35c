"""Theorems 2 and 3: where concepts cannot be told apart, the limiting risk falls with k."""

import itertools

import numpy as np
import torch
from jaxtyping import Float
from matplotlib.figure import Figure
from torch import Tensor

from iclscope.intervals import judge
from iclscope.report.style import BLUE, DASHED, GREY, WIDTH, logarithmic
from iclscope.seeds import stream
from iclscope.studies.base import Outcome, StudyClaim, StudySpec
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.theorems.chains import close_concepts
from iclscope.tasks.hmm.filter import Filter
from iclscope.tasks.hmm.mixture import Mixture
from iclscope.theory.constants import constants
from iclscope.theory.divergence import divergences
from iclscope.theory.prefixes import grow

_LENGTHS = (3, 5, 9, 17, 33)
_EXAMPLES = {"laptop": 512, "paper": 4096}  # Enough to stand for the limit in n.
_TESTS = 512
_CLAIMS = {
    "fixed": ("theorem 2", "With a test input of k − 1 tokens"),
    "random": ("theorem 3", "With a test input of random length"),
}


def run(spec: StudySpec) -> Outcome:
    seeds, examples = chosen_seeds(spec, range(4, 12)), _EXAMPLES[spec.scale]
    risks: dict[str, list[list[float]]] = {"fixed": [], "random": []}
    alike = []
    for seed in seeds:
        spec.say(f"Mixture {seed}.")
        generator = stream(seed, "theorems 2 and 3")
        mixture, true = close_concepts(generator)
        alike.append(_indistinguishable(mixture, true, generator))
        by_length = [excess_risk(mixture, true, examples, k, generator) for k in _LENGTHS]
        risks["fixed"].append([risk[-1].item() for risk in by_length])
        risks["random"].append([risk.mean().item() for risk in by_length])

    figure, claims, x = Figure(figsize=(WIDTH, 3.0)), [], [k - 1 for k in _LENGTHS]
    means = {}
    for panel, (kind, (name, setting)) in zip(
        figure.subplots(1, 2, sharey=True), _CLAIMS.items(), strict=True
    ):
        means[kind] = mean = curve(panel, x, risks[kind], BLUE, label="exact predictor")
        panel.plot(x, mean[0] * x[0] / np.array(x), color=GREY, label="a slope of −1", **DASHED)
        panel.set(xscale="log", title=setting, xlabel="k − 1")
        logarithmic(panel, "y")
        panel.set_xticks(x, map(str, x))
        panel.minorticks_off()
        slope, low, high = _slope(np.array(risks[kind]))
        interval = f" ({low:.2f} to {high:.2f}, {len(seeds)} mixtures)" * (len(seeds) > 1)
        claims.append(
            StudyClaim(
                name=name,
                paper=f"{setting}, the limiting excess risk falls at least as fast as 1/(k − 1).",
                rule="The slope is that of log mean risk on log(k − 1). The claim holds if its 95% "
                "bootstrap interval over mixtures lies below −1, and does not hold if it lies "
                "above. The theorem gives no constant, so none is tested.",
                verdict=judge((-1 - high, -1 - low)),
                evidence=f"The slope is {slope:.2f}{interval}: the risk goes from "
                f"{mean[0]:.2g} at k = "
                f"{_LENGTHS[0]} to {mean[-1]:.2g} at {_LENGTHS[-1]}. Even there, at least "
                f"{min(alike)} of {mixture.concepts - 1} other concepts are indistinguishable.",
            )
        )
    figure.axes[0].set_ylabel("Excess 0-1 risk")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    rows = [
        {"length": k, **{kind: means[kind][i] for kind in means}} for i, k in enumerate(_LENGTHS)
    ]
    caption = (
        f"The exact predictor of a line of Markov chains, after {examples:,} examples. {BANDS}"
    )
    notes = [f"{examples:,} examples stand for the limit", "a grid stands for a continuous family"]
    return Outcome(claims, figure, caption, rows, notes)


def excess_risk(
    mixture: Mixture, true: int, examples: int, length: int, generator: torch.Generator
) -> Float[Tensor, " inputs"]:
    """After one prompt's examples, the mean excess 0-1 risk on test inputs of 1 to k − 1 tokens."""
    exact, own, start = Filter(mixture), Filter(mixture.only(true)), mixture.prompt_starts[0]

    def draw(count: int, tokens: int) -> Tensor:
        concepts, starts = torch.full((count,), true), start.expand(count, -1)
        return mixture.sample(concepts, tokens, generator, starts)[0]

    shown = torch.nn.functional.pad(draw(examples, length), (0, 1), value=mixture.delimiter)
    belief = exact(shown.reshape(1, -1))[torch.zeros(_TESTS, dtype=torch.long)]
    ideal, risks = own.begin(_TESTS, start), []
    for token in draw(_TESTS, length - 1).split(1, 1):
        belief, ideal = exact(token, belief), own(token, ideal)
        optimal = ideal.conditionals[:, 0]
        answers = (
            (belief.posterior[..., None] * belief.conditionals).sum(1).argmax(-1, keepdim=True)
        )
        risks.append((optimal.amax(-1) - optimal.gather(1, answers)[:, 0]).mean())
    return torch.stack(risks)


def _indistinguishable(mixture: Mixture, true: int, generator: torch.Generator) -> int:
    """How many other concepts fail Theorem 1's condition at the longest examples."""
    levels = grow(mixture.only(true), mixture.prompt_starts[0], 100, generator)
    *_, last = itertools.islice(divergences(mixture, levels), _LENGTHS[-1])
    return int((last.total <= constants(mixture, true, _LENGTHS[-1]).error).sum()) - 1


def _slope(risks: np.ndarray) -> tuple[float, float, float]:
    """The slope for seeds × lengths, and its percentile bootstrap interval over seeds."""

    def fit(means: np.ndarray) -> np.ndarray:
        # A mean of zero has no logarithm, so the least positive one stands in for it.
        logs = np.log(np.where(means > 0, means, means[means > 0].min(initial=1)))
        return np.polyfit(np.log(np.subtract(_LENGTHS, 1)), logs.T, 1)[0]

    if len(risks) < 2:
        return float(fit(risks[0])), -np.inf, np.inf
    drawn = np.random.default_rng(0).integers(len(risks), size=(2000, len(risks)))
    low, high = np.quantile(fit(risks[drawn].mean(1)), [0.025, 0.975])
    return float(fit(risks.mean(0))), float(low), float(high)
