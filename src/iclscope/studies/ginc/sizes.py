"""The study `ginc-size`: ladders for depth and for the order of the examples.

Each rung is a width, with a shallow and a deep transformer. With `--data`, all are trained on the
paper's released concepts. Without it, each seed draws its own.
"""

from collections.abc import Sequence

from matplotlib.figure import Figure

from iclscope.errors import UserError
from iclscope.report.style import WIDTH
from iclscope.runs.folder import RunFolder
from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.effects import Effect
from iclscope.studies.ginc.depth import at_matched_loss
from iclscope.studies.ginc.design import RECIPES, TRANSFORMER
from iclscope.studies.ginc.order import LEAST_SPREAD, median_spread
from iclscope.studies.ginc.release import read_release
from iclscope.studies.ladder import LADDER_MARKS, Ladder
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.training import departures, plan_runs, reopen_run, train_all

_WIDTHS = (32, 64, 96)
_HEAD_WIDTH = 16
_SHALLOW = 2
_DEEP = 4
_SETTINGS = [
    "task.window=104",  # It holds a prompt of 16 examples of 5 tokens.
    "model.positions=learned",
    "train.steps=1500",
    "train.batch_size=16",
    "muon.lr=0.02",
    "muon.weight_decay=0.05",
    "readings.every=150",
    "readings.prompts=256",
    "readings.probes=false",
    "laplace.prompts=2",
]
_SETS = 10  # As in the paper.
_TESTS = 100
_MOST_SPREAD = 0.40  # The high end of the paper's range.
_CAPTION = (
    f"Left: the accuracy of {_DEEP} layers less that of {_SHALLOW}, at the same validation loss. "
    f"Right: with {_DEEP} layers, the accuracy of the best order of four examples less that of the "
    f"worst, as a median over {_SETS} sets. The weights are the deep model's. {LADDER_MARKS}"
)


def run(spec: StudySpec) -> Outcome:
    """In a wider model, do depth and the order of the examples matter as in the paper?"""
    tests = _TESTS if spec.flags.limit is None else spec.flags.limit
    if tests < 1:
        raise UserError(f"--limit {tests} leaves a set of examples no test input. Use at least 1.")
    folders = _train(spec)
    sizes = {}
    gains = []
    spreads = []
    for width in _WIDTHS:
        spec.say(f"Reordering the examples, at a width of {width}.")
        deep = folders[width, _DEEP]
        sizes[f"width {width}"] = deep[0].read().setup["weights"]
        gains.append(_gain_from_depth(folders[width, _SHALLOW], deep))
        medians = [median_spread(reopen_run(spec, folder), _SETS, tests) for folder in deep]
        spreads.append(Effect.gain("The median spread", medians, LEAST_SPREAD, _MOST_SPREAD))
    depth = Ladder.of("depth", sizes, gains)
    order = Ladder.of("order", sizes, spreads)

    claims = [
        depth.claim(),
        depth.claim_at_the_top("a deeper transformer does better at the same validation loss"),
        order.claim(),
        order.claim_at_the_top("reordering the same examples moves accuracy by 10 to 40 points"),
    ]
    first = folders[_WIDTHS[0], _SHALLOW][0].read()
    differences = [
        f"{_SHALLOW} and {_DEEP} layers, not 4 to 16",
        f"widths of {_WIDTHS[0]} to {_WIDTHS[-1]}, not 768",
        *departures([first], ("model.layers", "model.width", "model.heads", "task.mixture")),
        "losses are matched in mid-training",
    ]
    if spec.flags.data is None:
        differences.append("each seed draws its own concepts")
    rows = [*depth.rows(), *order.rows()]
    return Outcome(claims, _draw(depth, order), _CAPTION, rows, differences)


def _train(spec: StudySpec) -> dict[tuple[int, int], list[RunFolder]]:
    """Each seed's folder, by width and number of layers."""
    shared = [TRANSFORMER]
    if spec.flags.data is not None:
        shared.append(f"task.mixture={read_release(spec.flags.data).concepts}")
    variants = {
        (width, layers): [
            *shared,
            f"model.layers={layers}",
            f"model.width={width}",
            f"model.heads={width // _HEAD_WIDTH}",
        ]
        for width in _WIDTHS
        for layers in (_SHALLOW, _DEEP)
    }
    planned = plan_runs(spec, RECIPES["laptop"], variants, chosen_seeds(spec), _SETTINGS)
    return train_all(spec, planned, reports=False)


def _gain_from_depth(shallow: Sequence[RunFolder], deep: Sequence[RunFolder]) -> Effect:
    gains = []
    for first, second in zip(shallow, deep, strict=True):
        less, more = at_matched_loss({"shallow": first.read(), "deep": second.read()})
        gains.append(more["accuracy"] - less["accuracy"])
    return Effect.gain(f"The gain from {_SHALLOW} layers to {_DEEP}", gains, above=0)


def _draw(depth: Ladder, order: Ladder) -> Figure:
    figure = Figure(figsize=(WIDTH, 3.2))
    left, right = figure.subplots(1, 2)
    depth.draw(left)
    left.set(title="Depth", ylabel="Gain at the same loss (points)")
    order.draw(right)
    right.set(title="The order of the examples", ylabel="Median spread (points)")
    return figure
