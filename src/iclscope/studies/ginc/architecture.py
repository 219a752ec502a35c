"""An LSTM against a transformer, on the same documents and prompts."""

import numpy as np

from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.ginc.design import TRANSFORMER, Variants, grid_of, results
from iclscope.studies.ginc.panels import CAPTION, cell_in_words, grid_panels
from iclscope.studies.training import departures

VARIANTS: dict[str, Variants] = {
    "laptop": {"transformer": (TRANSFORMER,), "LSTM": ("model.kind=lstm",)},
    "paper": {"transformer": (TRANSFORMER, "model.layers=12"), "LSTM": ("model.kind=lstm",)},
}


def run(spec: StudySpec) -> Outcome:
    variants = results(spec, VARIANTS[spec.scale])
    cell = cell_in_words(grid_of(variants["transformer"][0])[-1])
    transformer, lstm = ([grid_of(r)[-1]["accuracy"] for r in own] for own in variants.values())
    claim = effects_claim(
        "lstm",
        "An LSTM does better than a transformer with more weights.",
        [
            Effect.gain(
                f"At {cell}, {np.mean(lstm):.1%} against {np.mean(transformer):.1%}",
                np.subtract(lstm, transformer),
                above=0,
            )
        ],
    )
    sized = {
        f"{name}, {runs[0].setup['weights']:,} weights": runs for name, runs in variants.items()
    }
    figure, rows = grid_panels(sized)
    return Outcome([claim], figure, CAPTION, rows, departures(variants["transformer"]))
