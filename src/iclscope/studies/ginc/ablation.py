"""Pretraining on uniformly random tokens, in which every transition occurs but no concept does."""

from iclscope.report.grid import rise_with_examples
from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.ginc.design import FEWER_SEEDS, FLAT, Variants, grid_of, results
from iclscope.studies.ginc.panels import CAPTION, grid_panels
from iclscope.studies.training import departures

_BOTH = {"pretrained on concepts": (), "pretrained on random tokens": ("task.pretraining=random",)}
VARIANTS: dict[str, Variants] = {"laptop": _BOTH, "paper": _BOTH}


def run(spec: StudySpec) -> Outcome:
    variants = results(spec, VARIANTS[spec.scale], FEWER_SEEDS)
    usual, random = variants.values()
    claim = effects_claim(
        "random transitions",
        "Pretraining on random transitions gives flat curves.",
        [
            Effect.gain(
                "From no example to the most that fit, averaged over k",
                [rise_with_examples(grid_of(run)).gain for run in random],
                below=FLAT,
            )
        ],
    )
    figure, rows = grid_panels(variants)
    return Outcome([claim], figure, CAPTION, rows, departures(usual))
