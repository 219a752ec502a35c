"""The study `bayes-language-models`: small pretrained models, on urns and Markov chains."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.bayes_test.diagnosis import diagnose
from iclscope.bayes_test.figures import estimates
from iclscope.bayes_test.headline import support
from iclscope.bayes_test.orders import ORDERS
from iclscope.bayes_test.records import LearnerSummary
from iclscope.bayes_test.subject import Subject
from iclscope.cache import Cache
from iclscope.intervals import Estimate
from iclscope.llm.interface import LanguageModel
from iclscope.llm.models import check_models
from iclscope.llm.spec import ModelSpec, open_model
from iclscope.llm.wording import TEMPLATES, Wording
from iclscope.report.style import DASHED, PALETTE, WIDTH, key
from iclscope.studies.base import Outcome, StudyClaim, StudyRow, StudySpec
from iclscope.studies.seeds import SEEDS
from iclscope.tasks import make_task

_MODELS = "distilgpt2,EleutherAI/pythia-70m,HuggingFaceTB/SmolLM2-135M-Instruct"
_DRAWS = 34
_PROMPTS = 64
(_SEED,) = SEEDS["bayes-language-models"].reporting
_CAPTION = (
    "Each model on the same prompts, as text: urns of two colours and chains of three states, "
    "under a uniform prior. For a Bayesian every gap is 0, and every position counts alike. Bars "
    "and bands are 95% intervals over prompts."
)


class ModelRow(StudyRow):
    """One model on one task family. The row also has every key of its `LearnerSummary`."""

    model: str
    family: str


class _Tested(NamedTuple):
    model: str
    family: str
    summary: LearnerSummary

    def row(self) -> ModelRow:
        return cast(ModelRow, {"model": self.model, "family": self.family, **self.summary})


def run(spec: StudySpec) -> Outcome:
    """Are pretrained language models Bayesian?"""
    prompts = _PROMPTS if spec.flags.limit is None else spec.flags.limit
    names = spec.flags.models(_MODELS)
    check_models(names)
    tested = []
    with Cache(spec.folder / "progress.sqlite") as cache:
        for name in names:
            with open_model(
                ModelSpec(name, device=spec.flags.device or "auto"), chat=False
            ) as model:
                for family in TEMPLATES:
                    spec.say(f"Testing {name} on {family}.")
                    summary = _test(model, family, prompts, cache)
                    tested.append(_Tested(Path(name).name, family, summary))
    claims = [_claim(own) for own in tested]
    return Outcome(claims, _draw(tested), _CAPTION, [own.row() for own in tested])


def _test(model: LanguageModel, family: str, prompts: int, cache: Cache) -> LearnerSummary:
    task = make_task(family, length=_DRAWS, tasks=None)
    wording = Wording.of(TEMPLATES[family], None, " ", task.layout.classes)
    subject = Subject.of_language_model(model, wording, task)
    return diagnose(subject, {"prompts": prompts, "rollouts": 0}, _SEED, cache)


def _claim(tested: _Tested) -> StudyClaim:
    model, family, summary = tested
    sentences = [support(summary["bayesian"])]
    for claim in summary["claims"]:
        sentences.append(f"{claim['name']}: {claim['verdict']}, at {claim['size']:.0%}.")
    return StudyClaim(
        name=f"{model}, {family}",
        paper=f"{model} is Bayesian on the {family} family.",
        rule="It holds if the verdict `bayesian` of `iclscope bayes` does.",
        verdict=summary["bayesian"]["verdict"],
        evidence=" ".join(sentences),
    )


def _draw(tested: Sequence[_Tested]) -> Figure:
    """A column for each family, with the gaps above and the weight of each position below."""
    figure = Figure(figsize=(WIDTH, 4.8))
    columns = dict(zip(TEMPLATES, figure.subplots(2, len(TEMPLATES)).T, strict=True))
    models = list(dict.fromkeys(own.model for own in tested))
    colours = {model: PALETTE[index % len(PALETTE)] for index, model in enumerate(models)}
    for model, family, summary in tested:
        upper, lower = columns[family]
        shift = ((models.index(model) + 0.5) / len(models) - 0.5) / 2
        _draw_gaps(upper, summary, shift, colours[model])
        upper.set(title=family, ylabel="Gap in log-probability (nats)")
        _draw_weights(lower, summary, colours[model])
    keys = [key(model, color=colour) for model, colour in colours.items()]
    keys.append(key("the exact predictor", color="black", **DASHED))
    figure.legend(handles=keys, loc="outside upper center", ncols=4)
    return figure


def _draw_gaps(panel: Axes, summary: LearnerSummary, shift: float, colour: str) -> None:
    """Draw a model's gap under each order. `shift` sets it beside the other models'."""
    for order in summary["splits"][0]["joint"]["orders"]:
        x = ORDERS.index(order["order"]) + shift
        gap = Estimate.of(order["gap"])
        panel.plot([x, x], [gap.low, gap.high], color=colour)
        panel.plot(x, gap.value, "o", color=colour, markersize=4)
    panel.axhline(0, color="black", **DASHED)
    panel.set_xticks(range(len(ORDERS)), ORDERS)
    panel.set_xlim(-0.5, len(ORDERS) - 0.5)


def _draw_weights(panel: Axes, summary: LearnerSummary, colour: str) -> None:
    points = summary["positions"]
    positions = [point["position"] + 1 for point in points]
    estimates(panel, positions, [point["weight"] for point in points], colour)
    exact = np.array([point["exact_weight"] for point in points], float)
    panel.plot(positions, exact, color="black", **DASHED)
    panel.set(xlabel="Position of a draw in the prompt", ylabel="Its weight")
