"""The seeds that each study was tuned on, and those that it reports on.

A seed is tuned once any setting or rule was chosen with its results in view: a learning rate, a
bound, the number of prompts or the number of seeds. It stays so when that choice is replaced. To
change a study after seeing its reporting seeds, move them to `tuning` and take fresh ones.
"""

from collections.abc import Collection, Sequence
from itertools import count, islice
from typing import NamedTuple

from iclscope.errors import UserError
from iclscope.studies.base import StudySpec

_MAX_SEEDS = 100
_MAX_SEED_DIGITS = 15


class StudySeeds(NamedTuple):
    """A study's two sets of seeds, which share none.

    Attributes:
        tuning: Every seed on which one of its settings or rules was ever chosen.
        reporting: Its default seeds.
        at_paper_scale: How many of those `--scale paper` takes. With None, it takes them all.
    """

    tuning: Collection[int]
    reporting: Sequence[int]
    at_paper_scale: int | None = None


_FIRST_FOUR_TUNED = StudySeeds(tuning=range(4), reporting=range(4, 8))
_FOUR_FROM_61 = StudySeeds(tuning=range(4), reporting=range(61, 65))
# The sign test needs six seeds.
_GROKKING = StudySeeds(tuning=range(25), reporting=range(25, 37), at_paper_scale=8)
# Seeds 4 to 7 showed how many prompts and seeds an effect of a few points takes.
_GINC = StudySeeds(tuning=range(8), reporting=range(8, 16), at_paper_scale=5)
# Seeds 4 to 7 showed that a shorter budget is too short.
_REGRESSION = StudySeeds(tuning=range(8), reporting=range(8, 12))
# Below the threshold, Δ changes by about a tenth. Seeds 8 to 15 showed that eight are too few.
_BELOW_THRESHOLD = StudySeeds(tuning=range(16), reporting=range(16, 28), at_paper_scale=4)

SEEDS = {
    "grok-trajectory": _GROKKING,
    "grok-diversity": _FIRST_FOUR_TUNED,
    "grok-context": _GROKKING,
    "grok-noise": _GROKKING,
    # Seeds 61 to 69 showed that Muon is more reliable than AdamW and IVON. The rules for a run that
    # cannot tell were chosen with 70 to 85 in view.
    "grok-tasks": StudySeeds(tuning=[*range(4), *range(61, 86)], reporting=range(86, 95)),
    "ginc-accuracy": _GINC,
    "ginc-random": _FIRST_FOUR_TUNED,
    "ginc-unseen": _GINC,
    "ginc-depth": _FIRST_FOUR_TUNED,
    "ginc-lstm": _GINC,
    "ginc-order": _GINC,
    "ginc-vocabulary": _GINC,
    # Seed 61 showed that 7,500 steps are too few.
    "ginc-released": StudySeeds(tuning=[*range(4), 61], reporting=range(62, 67)),
    "ginc-size": _FOUR_FROM_61,
    "theorem-1": _FIRST_FOUR_TUNED,
    "theorems-2-3": StudySeeds(tuning=range(4), reporting=range(4, 12)),
    "regression-diversity": _REGRESSION,
    "regression-threshold": _BELOW_THRESHOLD,
    "regression-stopping": _BELOW_THRESHOLD,
    "regression-blur": _REGRESSION,
    "regression-dimension": _FIRST_FOUR_TUNED,
    "regression-decay": _REGRESSION,
    "regression-capacity": _FIRST_FOUR_TUNED,
    "regression-prior": _FIRST_FOUR_TUNED,
    "regression-size": StudySeeds(tuning=range(8), reporting=range(61, 65)),
    # Seeds 61 to 64 and 81 to 83 showed that a law must also beat a forecast of no growth.
    "regression-growth": StudySeeds([*range(4), *range(61, 65), *range(81, 84)], range(65, 69)),
    "regression-uncertainty": StudySeeds(tuning=range(8), reporting=range(16, 20)),
    # The rule that names the Bayesian over the seen tasks was chosen with 4 to 7 in view.
    "bayes-through-training": StudySeeds(tuning=range(8), reporting=range(8, 12)),
    "bayes-language-models": StudySeeds(tuning=[0], reporting=[4]),
    # The rule's form was chosen on 0 to 6, and the margin of an earlier rule on 4 to 7.
    "monitors": StudySeeds(tuning=range(8), reporting=range(8, 11)),
    "lambada-size": StudySeeds(tuning=[0], reporting=range(61, 69)),
    # The rule for a linear probe's site was chosen with 91 to 96 in view.
    "mechanisms": StudySeeds(tuning=[*range(4), *range(90, 97)], reporting=range(41, 47)),
    "recall": StudySeeds(tuning=range(4), reporting=range(61, 64)),
    "burstiness": StudySeeds(tuning=range(4), reporting=range(61, 67)),
    # Its early step was chosen with the phase diagram of seed 61 in view.
    "transience": StudySeeds(tuning=[*range(4), 61], reporting=range(62, 68)),
    # Its rule was chosen with 61 to 68 in view.
    "markov-plateau": StudySeeds(tuning=[*range(4), *range(61, 69)], reporting=range(69, 77)),
    "belief-states": _FOUR_FROM_61,
    "sparse-rivals": _FOUR_FROM_61,
}


def chosen_seeds(spec: StudySpec, first: int | None = None) -> list[int]:
    """The seeds of the present look: `--seeds` or else the study's own, doubled at each look.

    The added seeds count on from the highest, and pass over the tuned ones.

    Args:
        spec: The study, as the user asked for it.
        first: How many of its reporting seeds to take on a laptop, if not all.
    """
    own = SEEDS[spec.name]
    if spec.flags.seeds is not None:
        initial = _parse_seeds(spec.flags.seeds)
    else:
        initial = list(own.reporting[: own.at_paper_scale if spec.scale == "paper" else first])
    fresh = (seed for seed in count(max(initial) + 1) if seed not in own.tuning)
    total = len(initial) * 2 ** (spec.look - 1)
    return [*initial, *islice(fresh, total - len(initial))]


def tuned_seeds(spec: StudySpec) -> list[int]:
    """Those of the user's `--seeds` that the study was tuned on."""
    if spec.flags.seeds is None:
        return []
    return [seed for seed in _parse_seeds(spec.flags.seeds) if seed in SEEDS[spec.name].tuning]


def tuning_caveat(seeds: Sequence[int]) -> str:
    """What a report says when it rests on these tuned seeds."""
    listed = ", ".join(map(str, seeds))
    noun = "seed" if len(seeds) == 1 else "seeds"
    return (
        f"This study's settings or rules were chosen on {noun} {listed}, so its verdicts here are "
        "no independent test. Leave --seeds out to use seeds on which nothing was chosen."
    )


def _parse_seeds(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) <= _MAX_SEED_DIGITS for part in parts):
        raise UserError(f"--seeds {text} is not a list of whole numbers. Write it like 0,1,2.")
    seeds = [int(part) for part in parts]
    if len(set(seeds)) < len(seeds) or len(seeds) > _MAX_SEEDS:
        raise UserError(
            f"--seeds {text[:60]} repeats a seed or has over {_MAX_SEEDS}. Give each one once."
        )
    return seeds
