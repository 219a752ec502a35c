"""Whether small pretrained language models are Bayesian on urns and Markov chains."""

from contextlib import closing
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.bayes_test.diagnosis import diagnose
from iclscope.bayes_test.figures import estimates
from iclscope.bayes_test.headline import support
from iclscope.bayes_test.language import TEMPLATES, Wording
from iclscope.bayes_test.orders import ORDERS
from iclscope.bayes_test.records import Summary
from iclscope.bayes_test.subject import Subject
from iclscope.llm.spec import ModelSpec
from iclscope.llm.store import Store
from iclscope.report.style import DASHED, PALETTE, WIDTH, key
from iclscope.studies.base import Outcome, StudyClaim, StudySpec
from iclscope.tasks import make_task

MODELS = "distilgpt2,EleutherAI/pythia-70m,HuggingFaceTB/SmolLM2-135M-Instruct"
_LENGTH, _PROMPTS = 34, 64
_SEED = 4  # The wording was chosen on seed 0.
_CAPTION = (
    "Each model on the same prompts, as text: urns of two colours and chains of three states, "
    "under a uniform prior. For a Bayesian every gap is 0, and every position counts alike. Bars "
    "and bands are 95% intervals over prompts."
)


def run(spec: StudySpec) -> Outcome:
    sizes = {"prompts": _PROMPTS if spec.flags.limit is None else spec.flags.limit, "rollouts": 0}
    found: dict[tuple[str, str], Summary] = {}
    spec.folder.mkdir(parents=True, exist_ok=True)
    with closing(Store(spec.folder / "progress.sqlite")) as store:
        for name in map(str.strip, (spec.flags.model or MODELS).split(",")):
            model = ModelSpec(name, device=(spec.flags.device or "auto")).local(False, None, None)
            for family, template in TEMPLATES.items():
                spec.say(f"Testing {name} on {family}.")
                task = make_task(family, length=_LENGTH, tasks=None)
                wording = Wording.of(template, None, " ", task.layout.classes)
                subject = Subject.of_language_model(model, wording, task)
                found[Path(name).name, family] = diagnose(subject, sizes, _SEED, store)
    rows = [{"model": model, "family": family, **own} for (model, family), own in found.items()]
    claims = [_claim(*cell, own) for cell, own in found.items()]
    return Outcome(claims, _figure(found), _CAPTION, rows, [])


def _claim(model: str, family: str, summary: Summary) -> StudyClaim:
    each = " ".join(f"{c['name']}: {c['verdict']}, at {c['size']:.0%}." for c in summary["claims"])
    return StudyClaim(
        name=f"{model}, {family}",
        paper=f"{model} is Bayesian on the {family} family.",
        rule="It holds if the verdict `bayesian` of `iclscope bayes` does.",
        verdict=summary["bayesian"]["verdict"],
        evidence=f"{support(summary['bayesian'])} {each}",
    )


def _figure(found: dict[tuple[str, str], Summary]) -> Figure:
    figure = Figure(figsize=(WIDTH, 4.8))
    columns = dict(zip(TEMPLATES, figure.subplots(2, 2).T, strict=True))
    models = list(dict.fromkeys(model for model, _ in found))
    colours = {model: PALETTE[index % len(PALETTE)] for index, model in enumerate(models)}
    for (model, family), summary in found.items():
        above, below = columns[family]
        _gaps(above, summary, (models.index(model) + 0.5) / len(models), colours[model])
        above.set(title=family, ylabel="Gap in log-probability (nats)")
        points = summary["positions"]
        positions = [point["position"] + 1 for point in points]
        estimates(below, positions, [point["weight"] for point in points], colours[model])
        below.plot(positions, [point["exact_weight"] for point in points], color="black", **DASHED)
        below.set(xlabel="Position of a draw in the prompt", ylabel="Its weight")
    keys = [key(model, color=colour) for model, colour in colours.items()]
    keys.append(key("the exact predictor", color="black", **DASHED))
    figure.legend(handles=keys, loc="outside upper center", ncols=4)
    return figure


def _gaps(panel: Axes, summary: Summary, offset: float, colour: str) -> None:
    """`offset`, from 0 to 1, is the model's place among those at each order."""
    for order in summary["splits"][0]["joint"]["orders"]:
        place, gap = ORDERS.index(order["order"]) + (offset - 0.5) / 2, order["gap"]
        panel.plot([place, place], [gap["low"], gap["high"]], color=colour)
        panel.plot(place, gap["value"], "o", color=colour, markersize=4)
    panel.axhline(0, color="black", **DASHED)
    panel.set_xticks(range(len(ORDERS)), ORDERS)
    panel.set_xlim(-0.5, len(ORDERS) - 0.5)
