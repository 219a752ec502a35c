"""Whether small pretrained language models are Bayesian on urns and Markov chains."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from iclscope.diagnostics.diagnosis import Effort, Subject, diagnose
from iclscope.diagnostics.language import TEMPLATES, Wording
from iclscope.errors import UserError
from iclscope.intervals import Verdict
from iclscope.llm.access import Access
from iclscope.llm.store import Store
from iclscope.report.figures import column
from iclscope.report.style import DASHED, PALETTE, WIDTH
from iclscope.studies.base import Claim, Outcome, Request
from iclscope.tasks import make_task

MODELS = "distilgpt2,EleutherAI/pythia-70m,HuggingFaceTB/SmolLM2-135M-Instruct"
_LENGTH, _PROMPTS = 34, 64
_SEED = 4  # The wording was chosen on seed 0.
_CAPTION = (
    "Each model on the same prompts, as text: urns of two colours and chains of three states, "
    "under a uniform prior. The dashed line is the exact predictor."
)


def run(request: Request) -> Outcome:
    if request.scale != "laptop":
        raise UserError("No paper is behind this study, so it has one size. Leave --scale out.")
    effort, found = Effort(request.options.get("limit", _PROMPTS), rollouts=0), {}
    request.folder.mkdir(parents=True, exist_ok=True)
    with closing(Store(request.folder / "progress.sqlite")) as store:
        for name in map(str.strip, request.options.get("model", MODELS).split(",")):
            model = Access(name, device=request.options.get("device", "auto")).local(
                False, None, None
            )
            for family, template in TEMPLATES.items():
                request.say(f"Testing {name} on {family}.")
                task = make_task(family, length=_LENGTH, tasks=None)
                wording = Wording.of(template, None, " ", task.layout.classes)
                subject = Subject.of_language_model(model, wording, task)
                found[Path(name).name, family] = diagnose(subject, effort, _SEED, store)
    parts = ("claims", "rows", "place", "prior", "names")
    rows = [
        {"model": m, "family": f, **{k: own[k] for k in parts}} for (m, f), own in found.items()
    ]
    return Outcome(
        [_claim(*cell, own) for cell, own in found.items()], _figure(found), _CAPTION, rows, []
    )


def _claim(model: str, family: str, summary: dict[str, Any]) -> Claim:
    verdicts = {claim["verdict"] for claim in summary["claims"]}
    order: tuple[Verdict, ...] = ("does not hold", "inconclusive", "holds")
    each = " ".join(f"{c['name']}: {c['verdict']}, at {c['size']:.0%}." for c in summary["claims"])
    return Claim(
        f"{model}, {family}",
        f"{model} is Bayesian on the {family} family.",
        "It holds if every claim of `iclscope bayes` that applies does, and not if one does not.",
        next(verdict for verdict in order if verdict in verdicts),
        f"{each} Its KL from the exact predictor ends at {summary['rows'][-1]['divergence']:.2f}.",
    )


def _figure(found: dict[tuple[str, str], dict[str, Any]]) -> Figure:
    figure, models = Figure(figsize=(WIDTH, 4.8)), list(dict.fromkeys(model for model, _ in found))
    columns = dict(zip(TEMPLATES, figure.subplots(2, 2, sharex="col").T, strict=True))
    labels = {"loss": "Loss (nats)", "weight": "Weight of one more draw"}
    for (model, family), summary in found.items():
        rows, colour = summary["rows"], PALETTE[models.index(model) % len(PALETTE)]
        places = np.log2(1 + column(rows, "examples"))
        for panel, (name, label) in zip(columns[family], labels.items(), strict=True):
            panel.plot(
                places, column(rows, name), color=colour, marker="o", markersize=3, label=model
            )
            panel.plot(places, column(rows, f"exact_{name}"), color="black", **DASHED)
            panel.set_xticks(places, [row["examples"] for row in rows])
            panel.set_ylabel(label)
        columns[family][0].set_title(family)
        columns[family][1].set_xlabel("Draws before the query")
    figure.legend(
        *columns["urn"][0].get_legend_handles_labels(), loc="outside upper center", ncols=3
    )
    return figure
