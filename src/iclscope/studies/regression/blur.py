"""Whether the model is only a blurred memory of its tasks."""

import numpy as np
from matplotlib.figure import Figure

from iclscope.report.style import DASHED, PINK, WIDTH
from iclscope.runs.folder import Results
from iclscope.settings import flatten
from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.regression.crossing import longer_runs
from iclscope.studies.regression.panels import DMMSE, MARKS, MODEL, RIDGE, mark, table, tasks_axis
from iclscope.tasks.regression.oracle import score_estimators
from iclscope.tasks.regression.task import RegressionTask
from iclscope.training.config import parse

_CAPTION = (
    "Losses on new tasks, against noisy targets, and the width that is best for smoothed dMMSE on "
    f"separate prompts. {BANDS} {MARKS}"
)
_MOST = {"laptop": 2**14, "paper": 2**20}  # Tuning the width takes a dozen passes over the tasks.


def run(spec: StudySpec) -> Outcome:
    long, threshold = longer_runs(spec, _MOST[spec.scale])
    tasks = long.tasks
    spec.say("Tuning and scoring smoothed dMMSE.")
    scores = np.array([[_smoothed(run) for run in own] for own in long.runs])
    smoothed, widths = scores[..., 0], scores[..., 1]
    lines = {
        "model": (long.final("loss"), MODEL),
        "smoothed dMMSE": (smoothed, PINK),
        "dMMSE": (long.exact("memorising", "loss"), DMMSE),
        "ridge": (long.exact("generalising", "loss"), RIDGE),
    }
    _, above = threshold.sides(tasks, np.log(long.final("loss") / smoothed))
    claim = effects_claim(
        "beats a blurred memory",
        "Past the threshold the model beats the best smoothed dMMSE.",
        [Effect.ratio("Its loss over smoothed dMMSE's, above M*", above, below=1)],
        method="Both are scored on the same prompts from new tasks.",
        lead=f"By steps, {threshold}.",
    )

    figure = Figure(figsize=(WIDTH, 3.2))
    loss, width = panels = figure.subplots(1, 2)
    for name, (values, colour) in lines.items():
        style = {} if name == "model" else {"band": False, **DASHED}
        curve(loss, tasks, values, colour, label=name, **style)
    curve(width, tasks, widths, PINK)
    loss.set_ylabel("Loss")
    width.set(ylabel="Best width s", ylim=(0, None))
    for panel in panels:
        mark(panel, threshold)
        tasks_axis(panel, tasks)
    figure.legend(loc="outside upper center", ncols=4)
    rows = table(tasks, {name: values for name, (values, _) in lines.items()} | {"width": widths})
    return Outcome([claim], figure, _CAPTION, rows, [*long.departures(), long.budget])


def _smoothed(run: Results) -> tuple[float, float]:
    """Its loss on the prompts of the run's readings, and its width."""
    config = parse({k: v for k, v in flatten(run.config).items() if not k.startswith("model.")})
    task = RegressionTask(config.task, config.seed)
    scores = score_estimators(task, config.readings.prompts, config.seed, lambda _: None)
    return scores["smoothed"], scores["width"]
