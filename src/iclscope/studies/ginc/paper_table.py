"""The study `ginc-released`: the paper's table, on the paper's own concepts.

Its one laptop model trains for over half an hour. So it has one seed, and its intervals are over
the prompts and documents. With more seeds they are over those.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.cache import Cache
from iclscope.errors import UserError
from iclscope.intervals import Estimate
from iclscope.report.grid import examples_axis, grid_legend
from iclscope.report.many_runs.tables import Marked, Table, Value
from iclscope.report.style import PALETTE, WIDTH
from iclscope.runs.folder import RunFolder
from iclscope.studies.base import Outcome, StudyClaim, StudyRow, StudySpec
from iclscope.studies.curves import curve, reference_curve
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.ginc.design import (
    NEGLIGIBLE_GAIN,
    RECIPES,
    TRANSFORMER,
    unless_nothing_is_learned,
)
from iclscope.studies.ginc.release import Cell, Release, Scores, read_release, score
from iclscope.studies.ginc.unseen import NOT_LEARNED, SPLIT_TITLES
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.training import departures, plan_runs, reopen_run, train_all
from iclscope.tasks.hmm.config import prompt_length
from iclscope.tasks.hmm.task import EXAMPLES, LENGTHS

_LSTM = "LSTM"
# The paper's accuracies at k = 10 with 50 tokens, after no example and after 64.
_PAPER_TABLE = {
    "4-layer transformer": (0.566, 0.602),
    "12-layer transformer": (0.695, 0.812),
    "16-layer transformer": (0.746, 0.847),
    _LSTM: (0.917, 0.958),
}
_MODELS = {
    "laptop": {_LSTM: ["model.kind=lstm"]},
    "paper": {
        **{f"{n}-layer transformer": [TRANSFORMER, f"model.layers={n}"] for n in (4, 12, 16)},
        _LSTM: ["model.kind=lstm"],
    },
}
_LAPTOP_SETTINGS = [
    "task.window=80",  # An LSTM reads on past its window, and learns sooner from many short ones.
    "task.examples=8",
    "model.width=160",
    "train.steps=17000",
    "train.batch_size=32",
    "train.schedule=linear",
    "train.final_rate=0",
    "muon.lr=0.08",  # An LSTM learns far sooner at this rate than at a transformer's.
    "muon.momentum=0.8",
    "muon.weight_decay=0.02",
    "adamw.lr=0.007",
    "adamw.weight_decay=0",
    "readings.every=500",
    "readings.prompts=64",
    "readings.probes=false",
]
_CONVERGED = 0.03  # Nats above the exact predictor.
_PROMPTS = 2500  # The paper's number, for each cell of the table.
_PLOTTED_SHARE = 1 / 8
_UNSEEN_MULTIPLE = 2
_UNSEEN_LENGTH = 5


class CellRow(StudyRow):
    """A model's accuracy on one kind of prompt, and on seen concepts the exact predictor's."""

    model: str
    split: str
    length: int
    examples: int
    prompts: int
    accuracy: float
    exact: float | None


def run(spec: StudySpec) -> Outcome:
    """Does a converged model meet the paper's table on the released concepts?"""
    counts = _prompt_counts(spec.flags.limit)
    release = read_release(spec.flags.data)
    folders = _train(spec, release)
    scores: dict[str, list[Scores]] = {name: [] for name in folders}
    with Cache(spec.folder / "scores" / "answers.sqlite") as cache:
        for name, own in folders.items():
            for folder in own:
                spec.say(f"Scoring {folder.path.name} on {sum(counts.values()):,} prompts.")
                scores[name].append(score(reopen_run(spec, folder), release, counts, cache))

    runs = [folder.read() for folder in folders[_LSTM]]
    differences = departures(runs, ("task.mixture", "model.kind", "readings.prompts"))
    differences.append("documents and prompts are drawn anew from the concepts")
    if not release.is_the_papers:
        differences.insert(0, "these files are not the paper's release with 50 tokens")
    rows = [row for name, own in scores.items() for row in _rows(name, own)]
    caption = (
        "Accuracy on prompts of n examples of k tokens. The exact predictor's transitions are "
        f"smoothed by {runs[0].setting('task.smoothing', float):g}, since most prompts are "
        f"impossible without. Each point has at least {min(counts.values()):,} prompts a seed."
    )
    weights = {name: own[0].read().setup["weights"] for name, own in folders.items()}
    table = _table(scores, weights, release)
    return Outcome(_claims(scores, release), _draw(scores), caption, rows, differences, [table])


def _ends(split: str, length: int) -> tuple[Cell, Cell]:
    """The cells with no example, and with the most."""
    return Cell(split, length, EXAMPLES[0]), Cell(split, length, EXAMPLES[-1])


def _prompt_counts(limit: int | None) -> dict[Cell, int]:
    """How many prompts each cell has. Those of the table and the claims have the most."""
    prompts = _PROMPTS if limit is None else limit
    if prompts < 2:
        raise UserError(f"--limit {limit} gives no interval. Use at least 2.")
    lines = [("id_val", length) for length in LENGTHS]
    lines += [(split, _UNSEEN_LENGTH) for split in NOT_LEARNED]
    plotted = max(2, round(prompts * _PLOTTED_SHARE))
    counts = {Cell(*line, examples): plotted for line in lines for examples in EXAMPLES}
    counts |= dict.fromkeys(_ends("id_val", LENGTHS[-1]), prompts)
    for split in NOT_LEARNED:
        counts |= dict.fromkeys(_ends(split, _UNSEEN_LENGTH), _UNSEEN_MULTIPLE * prompts)
    return counts


def _train(spec: StudySpec, release: Release) -> dict[str, list[RunFolder]]:
    seeds = chosen_seeds(spec, first=1)
    concepts = f"task.mixture={release.concepts}"
    variants = {name: [*own, concepts] for name, own in _MODELS[spec.scale].items()}
    base = _LAPTOP_SETTINGS if spec.scale == "laptop" else []
    planned = plan_runs(spec, RECIPES[spec.scale], variants, seeds, base)
    longest = max(prompt_length(EXAMPLES[-1], LENGTHS[-1]), release.documents.shape[1] - 1)
    for name, runs in planned.items():
        if name != _LSTM and runs[0].config.task.window < longest:
            raise UserError(
                f"This study's texts have {longest:,} tokens. Raise task.window to that."
            )
    return train_all(spec, planned)


def _pooled(effect: Effect, by_seed: Sequence[np.ndarray], items: str) -> Effect:
    """The effect with each seed's mean for its values, or with one seed's own items."""
    if len(by_seed) == 1:
        return replace(effect, values=by_seed[0], over=items)
    return replace(effect, values=[own.mean() for own in by_seed])


def _gain(name: str, seeds: Sequence[Scores], split: str, length: int, **bounds: float) -> Effect:
    """What the most examples add to a model's accuracy, on the same test inputs."""
    none, most = _ends(split, length)
    title = f"For the {name}, from no example to {most.examples}, at k = {length}"
    gains = [own.model[most] - own.model[none] for own in seeds]
    return _pooled(Effect.gain(title, [], **bounds), gains, "prompts")


def _claims(scores: Mapping[str, Sequence[Scores]], release: Release) -> list[StudyClaim]:
    lstm = scores[_LSTM]
    excess = Effect("The LSTM's loss above the exact predictor's, in nats", [], below=_CONVERGED)
    claims = [
        effects_claim(
            "converges",
            "A trained model nears the exact predictor on the validation documents.",
            [_pooled(excess, [own.excess_losses for own in lstm], "documents")],
        )
    ]
    if release.is_the_papers:
        claims.append(_best_accuracy_claim(lstm))
    on_seen = [_gain(name, own, "id_val", LENGTHS[-1], above=0) for name, own in scores.items()]
    claims.append(effects_claim("more examples", "Accuracy rises with more examples.", on_seen))
    for split, (claim, paper) in NOT_LEARNED.items():
        gains = [
            _gain(name, own, split, _UNSEEN_LENGTH, below=NEGLIGIBLE_GAIN)
            for name, own in scores.items()
        ]
        claims.append(unless_nothing_is_learned(effects_claim(claim, paper, gains), on_seen))
    return claims


def _best_accuracy_claim(lstm: Sequence[Scores]) -> StudyClaim:
    _, best = _PAPER_TABLE[_LSTM]
    _, cell = _ends("id_val", LENGTHS[-1])
    answers = [own.model[cell] for own in lstm]
    effect = Effect.gain(f"It has {np.mean(answers):.1%}. That less the paper's", [], above=0)
    return effects_claim(
        "best accuracy",
        f"An LSTM reaches {best:.1%} at k = {cell.length} and n = {cell.examples}.",
        [_pooled(effect, [own - best for own in answers], "prompts")],
    )


def _table(
    scores: Mapping[str, Sequence[Scores]], weights: Mapping[str, int], release: Release
) -> Table:
    def mean(by_seed: Sequence[np.ndarray]) -> Estimate:
        return _pooled(Effect("", []), by_seed, "").estimate()

    cells = _ends("id_val", LENGTHS[-1])
    rows: list[list[Value | Marked]] = []
    if release.is_the_papers:
        for name, accuracies in _PAPER_TABLE.items():
            rows.append([f"The paper's {name}", None, None, *(100 * own for own in accuracies)])
    for name, seeds in scores.items():
        excess = Marked(mean([own.excess_losses for own in seeds]), places=3)
        of_model = [mean([100 * own.model[cell] for own in seeds]) for cell in cells]
        rows.append([f"Our {name}", weights[name], excess, *of_model])
    of_exact = [mean([100 * own.exact[cell] for own in scores[_LSTM]]) for cell in cells]
    rows.append(["The exact predictor", None, 0, *of_exact])
    return Table(
        name="accuracy",
        caption=f"Accuracy in % with examples of {LENGTHS[-1]} tokens.",
        titles=["Model", "Weights", "Excess loss", *(f"n = {cell.examples}" for cell in cells)],
        rows=rows,
        notes=[
            "The excess is in nats over the exact predictor's loss on the validation documents, "
            f"which is {release.exact_losses.mean():.3f}."
        ],
        places=1,
    )


def _rows(name: str, seeds: Sequence[Scores]) -> list[CellRow]:
    rows = []
    for cell, answers in seeds[0].model.items():
        exact = None
        if cell in seeds[0].exact:
            exact = float(np.mean([own.exact[cell] for own in seeds]))
        rows.append(
            CellRow(
                model=name,
                split=cell.split,
                length=cell.length,
                examples=cell.examples,
                prompts=len(answers),
                accuracy=float(np.mean([own.model[cell] for own in seeds])),
                exact=exact,
            )
        )
    return rows


def _draw(scores: Mapping[str, Sequence[Scores]]) -> Figure:
    """A row of panels for each model, with a panel for each split."""
    figure = Figure(figsize=(WIDTH, 0.6 + 2.6 * len(scores)))
    grid = figure.subplots(len(scores), len(SPLIT_TITLES), sharey=True, squeeze=False)
    for panels, (name, seeds) in zip(grid, scores.items(), strict=True):
        for panel, (split, title) in zip(panels, SPLIT_TITLES.items(), strict=True):
            _draw_split(panel, split, seeds)
            panel.set(title=title, ylim=(-0.03, 1.04))
        panels[0].set_ylabel(f"Accuracy of the {name}")
    grid_legend(figure, LENGTHS)
    return figure


def _draw_split(panel: Axes, split: str, seeds: Sequence[Scores]) -> None:
    for length, colour in zip(LENGTHS, PALETTE, strict=False):
        cells = [Cell(split, length, examples) for examples in EXAMPLES]
        if cells[0] in seeds[0].model:
            of_model = [[own.model[cell].mean() for cell in cells] for own in seeds]
            curve(panel, EXAMPLES, of_model, colour)
        if cells[0] in seeds[0].exact:
            of_exact = [[own.exact[cell].mean() for cell in cells] for own in seeds]
            reference_curve(panel, EXAMPLES, of_exact, colour)
    examples_axis(panel, EXAMPLES)
