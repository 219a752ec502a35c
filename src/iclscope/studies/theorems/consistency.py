"""Theorem 1: on distinguishable concepts, r_n settles under its bound and the risk vanishes."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from iclscope.intervals import judge, t_interval, wilson_interval
from iclscope.report.grid import examples_axis
from iclscope.report.style import BLUE, DASHED, PALETTE, WIDTH, key
from iclscope.seeds import stream
from iclscope.studies.base import Outcome, StudyClaim, StudySpec
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.theorems.chains import distinct_concepts
from iclscope.tasks.hmm.filter import Filter
from iclscope.tasks.hmm.prompting import draw_prompts
from iclscope.theory.concepts import analyse

_EXAMPLES = (0, 1, 2, 4, 8, 16, 32, 64)
_PROMPTS = {"laptop": 2500, "paper": 10_000}  # For each seed.
_TRUE = 0
_RARE = 0.001


def run(spec: StudySpec) -> Outcome:
    seeds, mixture = chosen_seeds(spec, (4, 5, 6, 7)), distinct_concepts()
    length = max(pair["least_length"] for pair in analyse(mixture, 2, 2**16, _TRUE)["pairs"])
    theory = analyse(mixture, length, 2**16, _TRUE)
    bounds = {pair["other"]: pair["epsilon"] - pair["kl_sum"] for pair in theory["pairs"]}
    exact, size = Filter(mixture), _PROMPTS[spec.scale]
    rows: list[dict[str, Any]] = []
    for n in _EXAMPLES:
        ratios, excess = [], []
        for seed in seeds:
            true = torch.full((size,), _TRUE)
            prompts = draw_prompts(mixture, size, n, length, stream(seed, "theorem 1"), true)
            belief = exact(prompts.text(0))
            chosen = prompts.optimal.gather(1, belief.predict().log_probs.argmax(-1, keepdim=True))
            excess.append(prompts.optimal.amax(-1) - chosen[:, 0])
            ratios.append(belief.log_ratio(true, max(n, 1)))
        ratio, risk = torch.cat(ratios), torch.cat(excess)
        rows.append(
            {
                "examples": n,
                "excess_risk": risk.mean().item(),
                "disagreement": (risk > 0).double().mean().item(),
                "r_n": ratio.mean(0).tolist() if n else None,
            }
        )
    slack = [t_interval(bound - ratio[:, other]) for other, bound in bounds.items()]
    low, high = map(float, wilson_interval(rows[-1]["disagreement"], len(risk)))
    broken = [entry["name"] for entry in theory["assumptions"] if not entry["holds"]]
    setting = f"Assumptions broken: {', '.join(broken) or 'none'}. Examples have {length} tokens."
    claims = [
        StudyClaim(
            name="likelihood ratio",
            paper="In the limit, r_n is at most −ΣKL_j + ε_start + ε_delim, which is negative.",
            rule=f"It holds if at n = {n} the 95% interval of the mean r_n lies below the "
            "bound for "
            "every other concept, and does not hold if one lies above.",
            verdict=judge(*slack),
            evidence=f"{setting} "
            + "; ".join(
                f"r_n = {rows[-1]['r_n'][c]:.2f} against {b:.2f}" for c, b in bounds.items()
            )
            + ".",
        ),
        StudyClaim(
            name="optimal in the limit",
            paper="The in-context predictor tends to the optimal one as n grows.",
            rule=f"It holds if at n = {n} the 95% interval of the share of prompts where the two "
            f"differ lies below {_RARE:.1%}, and does not hold if it lies above.",
            verdict=judge((_RARE - high, _RARE - low)),
            evidence=f"They differ on {rows[0]['disagreement']:.1%} of {len(risk):,} "
            "prompts with no "
            f"example, and on {rows[-1]['disagreement']:.2%} (at most {high:.2%}) with {n}.",
        ),
    ]
    caption = (
        "The exact predictor of four Markov chains built to meet the assumptions, at the least "
        "length that distinguishes them. Left: the mean r_n of each wrong concept. Right: the 0-1 "
        "risk above the optimal predictor's."
    )
    return Outcome(claims, _figure(rows, bounds), caption, rows, [])


def _figure(rows: list[dict[str, Any]], bounds: dict[int, float]) -> Figure:
    figure = Figure(figsize=(WIDTH, 2.9))
    ratio, risk = figure.subplots(1, 2)
    n, marks = [row["examples"] for row in rows], {"marker": "o", "markersize": 2.5}
    means, keys = np.array([row["r_n"] for row in rows[1:]]), []
    for (other, bound), colour in zip(bounds.items(), PALETTE, strict=False):
        ratio.plot(n[1:], means[:, other], color=colour, **marks)
        ratio.axhline(bound, color=colour, **DASHED)
        keys.append(key(f"concept {other}", color=colour))
    risk.plot(n, [row["excess_risk"] for row in rows], color=BLUE, **marks)
    ratio.set(ylabel="r_n (nats an example)", ylim=(None, 0))
    risk.set_ylabel("Excess 0-1 risk")
    for panel in (ratio, risk):
        examples_axis(panel, n)
    figure.legend(handles=[*keys, key("bound", **DASHED)], loc="outside upper center", ncols=4)
    return figure
