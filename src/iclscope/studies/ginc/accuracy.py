"""Accuracy against the number of examples and their length."""

from iclscope.report.grid import rise_with_examples, rise_with_length, shared_examples
from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.ginc.design import grid_of, results
from iclscope.studies.ginc.panels import CAPTION, grid_panels
from iclscope.studies.training import departures


def run(spec: StudySpec) -> Outcome:
    variants = results(spec)
    (runs,) = variants.values()
    grids = [grid_of(run) for run in runs]
    shortest, longest = grids[0][0]["length"], grids[0][-1]["length"]
    claims = [
        effects_claim(
            "more examples",
            "Accuracy rises with the number of examples.",
            [
                Effect.gain(
                    "From no example to the most that fit, averaged over k",
                    [rise_with_examples(grid).gain for grid in grids],
                    above=0,
                )
            ],
        ),
        effects_claim(
            "longer examples",
            "Accuracy rises with the length of the examples.",
            [
                Effect.gain(
                    f"From k = {shortest} to {longest}, at n = {shared_examples(grids[0])}",
                    [rise_with_length(grid).gain for grid in grids],
                    above=0,
                )
            ],
        ),
    ]
    figure, rows = grid_panels(variants)
    return Outcome(claims, figure, CAPTION, rows, departures(runs))
