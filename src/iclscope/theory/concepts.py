"""Whether the theorems of Xie et al. apply to a mixture. See `docs/reference/files.md`."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from iclscope.errors import UserError
from iclscope.intervals import Z
from iclscope.seeds import stream
from iclscope.tasks.hmm.mixture import Mixture
from iclscope.theory import assumptions, fisher
from iclscope.theory.constants import Constants, constants
from iclscope.theory.divergence import Divergence, divergences
from iclscope.theory.prefixes import Prefixes, grow
from iclscope.theory.records import (
    ConceptFigures,
    MixtureAnalysis,
    PairFigures,
    StartStateFigures,
    finite_or_none,
)
from iclscope.theory.start_state import shift

LONGEST = 128  # The search for the least distinguishing length ends here.
_MAX_CELLS = 2**25  # Samples × concepts × states: a quarter of a gigabyte a tensor.
_MAX_WORK = 2e12  # Multiplications: a few minutes.


def analyse(
    mixture: Mixture, length: int, samples: int = 2000, true: int | None = None, seed: int = 0
) -> MixtureAnalysis:
    """Check the theorems with each concept, or only `true`, as the prompt's.

    Each figure is for the worst of the mixture's prompt starts.
    """
    chosen = range(mixture.concepts) if true is None else [true]
    _check(mixture, length, samples, chosen)
    concepts = []
    pairs = []
    for concept in chosen:
        own = mixture.only(concept)
        bounds = constants(mixture, concept, length)
        basis = fisher.directions(mixture, concept)
        curves = []
        by_start = []
        for index, start in enumerate(mixture.prompt_starts):
            growing = grow(own, start, samples, stream(seed, "theory", concept, index))
            levels = list(itertools.islice(growing, length))
            terms = divergences(mixture, itertools.chain(levels, growing))
            curves.append(_until_distinguished(terms, concept, length, bounds.error))
            by_start.append(_start_state_figures(own, start, basis, levels))
        concepts.append(_concept_figures(concept, bounds, _worst(by_start)))
        others = (other for other in range(mixture.concepts) if other != concept)
        pairs += [_pair_figures(concept, other, curves, length, bounds.error) for other in others]
    checked = assumptions.check(mixture, concepts, pairs)
    return {
        "length": length,
        "concepts": concepts,
        "pairs": pairs,
        "assumptions": checked,
        "finding": assumptions.finding(checked),
    }


def _concept_figures(
    concept: int, bounds: Constants, start_state: StartStateFigures
) -> ConceptFigures:
    return {
        "concept": concept,
        "c1": bounds.c1,
        "c2": bounds.c2,
        "c3": bounds.c3,
        "c4": bounds.c4,
        "c5": bounds.c5,
        "c6": bounds.c6,
        "c7": bounds.c7,
        "c8": bounds.c8,
        "epsilon_start": finite_or_none(bounds.start_error),
        "epsilon_delim": finite_or_none(bounds.delimiter_error),
        **start_state,
    }


def _start_state_figures(
    own: Mixture, start: torch.Tensor, basis: torch.Tensor, levels: Sequence[Prefixes]
) -> StartStateFigures:
    inputs = levels[-1]
    shifts = shift(own, start, inputs.tokens)
    margins, order = shifts.margin.sort()
    middle = torch.searchsorted(inputs.weights[order].cumsum(0), 0.5)
    figures: StartStateFigures = {
        "margin": margins[0].item(),
        "median_margin": margins[middle].item(),
        "prior_tv": shifts.prior_tv,
        "posterior_tv": shifts.posterior_tv.max().item(),
        "published_fails": inputs.mean((~shifts.published).double()).item(),
        "corrected_fails": inputs.mean((~shifts.corrected).double()).item(),
        "flips": inputs.mean(shifts.flipped.double()).item(),
        "enumerated": inputs.enumerated,
    }
    if len(basis):
        matrices = fisher.information(own, start, basis, levels)
        figures["fisher_condition"] = finite_or_none(fisher.condition_number(matrices))
    return figures


def _worst(by_start: Sequence[StartStateFigures]) -> StartStateFigures:
    worst: StartStateFigures = {
        "margin": min(own["margin"] for own in by_start),
        "median_margin": min(own["median_margin"] for own in by_start),
        "prior_tv": max(own["prior_tv"] for own in by_start),
        "posterior_tv": max(own["posterior_tv"] for own in by_start),
        "published_fails": max(own["published_fails"] for own in by_start),
        "corrected_fails": max(own["corrected_fails"] for own in by_start),
        "flips": max(own["flips"] for own in by_start),
        "enumerated": all(own["enumerated"] for own in by_start),
    }
    if "fisher_condition" in by_start[0]:
        conditions = (own["fisher_condition"] or math.inf for own in by_start)
        worst["fisher_condition"] = finite_or_none(max(conditions))
    return worst


def _until_distinguished(
    terms: Iterator[Divergence], true: int, length: int, error: float
) -> list[Divergence]:
    """The first `length` terms, and as many more as it takes for every sum to pass `error`."""
    curve = list(itertools.islice(terms, length))
    while len(curve) < LONGEST and math.isfinite(error):
        last = curve[-1]
        if all(_passes(last, other, error) for other in range(len(last.kl)) if other != true):
            break
        curve.append(next(terms))
    return curve


def _passes(term: Divergence, other: int, error: float) -> bool:
    """Whether the sum exceeds `error`. If it is sampled, its whole 95% interval must."""
    return bool(term.total[other] - Z * term.total_error[other] > error)


def _pair_figures(
    true: int, other: int, curves: Sequence[Sequence[Divergence]], length: int, error: float
) -> PairFigures:
    totals = [curve[length - 1].total[other].item() for curve in curves]
    worst_start = totals.index(min(totals))
    terms = curves[worst_start][:length]
    least_length = max(_least_length(curve, other, error) for curve in curves)
    return {
        "true": true,
        "other": other,
        "prompt_start": worst_start,
        "kl": [finite_or_none(term.kl[other].item()) for term in terms],
        "kl_error": [finite_or_none(term.kl_error[other].item()) for term in terms],
        "enumerated": len([term for term in terms if term.enumerated]),
        "kl_sum": finite_or_none(totals[worst_start]),
        "kl_sum_error": finite_or_none(terms[-1].total_error[other].item()),
        "epsilon": finite_or_none(error),
        "vacuous": math.isinf(error),
        "distinguishable": all(_passes(curve[length - 1], other, error) for curve in curves),
        "least_length": None if math.isinf(least_length) else max(int(least_length), 2),
    }


def _least_length(curve: Sequence[Divergence], other: int, error: float) -> float:
    """The number of tokens after which the sum first passes `error`, or infinity."""
    return next((k for k, term in enumerate(curve, 1) if _passes(term, other, error)), math.inf)


def _check(mixture: Mixture, length: int, samples: int, chosen: Sequence[int]) -> None:
    if mixture.delimiter is None:
        raise UserError(
            "The mixture has no delimiter, and the theorems are about prompts that use one. "
            "Name it in the file, as `delimiter`."
        )
    if not 2 <= length <= LONGEST:
        raise UserError(f"--length {length} is out of range. Choose one from 2 to {LONGEST}.")
    if samples < 100:
        raise UserError(f"--samples {samples} is too few for a standard error. Use 100 or more.")
    if chosen[0] not in range(mixture.concepts):
        raise UserError(
            f"--concept {chosen[0]} is not in the file. Choose from 0 to {mixture.concepts - 1}."
        )
    cells = samples * mixture.concepts * max(mixture.states, len(mixture.vocabulary))
    delimiters = int(mixture.delimiter_states.sum())
    per_token = (3 * cells + samples * delimiters * mixture.states) * max(mixture.states, 50)
    work = per_token * length * len(chosen) * len(mixture.prompt_starts)
    if cells > _MAX_CELLS or work > _MAX_WORK:
        raise UserError(
            f"{mixture.concepts:,} concepts of {mixture.states:,} states at --length {length} are "
            "past the limit on work. Lower --samples, or pick one prompt concept with --concept."
        )
