"""Whether the theorems of Xie et al. apply to a mixture. See `docs/reference/files.md`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch

from iclscope.errors import UserError
from iclscope.intervals import Z
from iclscope.seeds import stream
from iclscope.tasks.hmm.mixture import Mixture
from iclscope.theory import assumptions, fisher
from iclscope.theory.constants import constants
from iclscope.theory.divergence import Divergence, divergences
from iclscope.theory.prefixes import Prefixes, grow
from iclscope.theory.start_state import shift

LONGEST = 128  # The search for the least distinguishing length ends here.
_MAX_CELLS = 2**25  # Samples × concepts × states: a quarter of a gigabyte a tensor.
_MAX_WORK = 2e12  # Multiplications: a few minutes.
_LEAST = ("margin", "median_margin", "enumerated")  # The worst of any other figure is the greatest.


def analyse(
    mixture: Mixture, length: int, samples: int = 2000, true: int | None = None, seed: int = 0
) -> dict[str, Any]:
    """Take each concept, or only `true`, as the prompt's. Each figure is for the worst of the
    mixture's prompt starts. In the result, None stands for infinity."""
    chosen = range(mixture.concepts) if true is None else [true]
    _check(mixture, length, samples, chosen)
    concepts, pairs = [], []
    for concept in chosen:
        own, bounds = mixture.only(concept), constants(mixture, concept, length)
        basis = fisher.directions(mixture, concept)
        curves, inputs = [], []
        for index, start in enumerate(mixture.prompt_starts):
            growing = grow(own, start, samples, stream(seed, "theory", concept, index))
            levels = list(itertools.islice(growing, length))
            terms = divergences(mixture, itertools.chain(levels, growing))
            curves.append(_until_distinguished(terms, concept, length, bounds.error))
            inputs.append(_test_inputs(own, start, basis, levels))
        concepts.append(
            {
                "concept": concept,
                **asdict(bounds),
                "epsilon_start": bounds.start_error,
                "epsilon_delim": bounds.delimiter_error,
                **{
                    key: (min if key in _LEAST else max)(i[key] for i in inputs)
                    for key in inputs[0]
                },
            }
        )
        others = (other for other in range(mixture.concepts) if other != concept)
        pairs += [_pair(concept, other, curves, length, bounds.error) for other in others]
    checked = assumptions.check(mixture, concepts, pairs)
    record = {"length": length, "concepts": concepts, "pairs": pairs, "assumptions": checked}
    return _strict(record | {"finding": assumptions.finding(checked)})


def _test_inputs(
    own: Mixture, start: torch.Tensor, basis: torch.Tensor, levels: Sequence[Prefixes]
) -> dict[str, Any]:
    inputs = levels[-1]
    found = shift(own, start, inputs.tokens)
    margins, order = found.margin.sort()
    record = {
        "margin": margins[0].item(),
        "median_margin": margins[torch.searchsorted(inputs.weights[order].cumsum(0), 0.5)].item(),
        "prior_tv": found.prior_tv,
        "posterior_tv": found.posterior_tv.max().item(),
        "published_fails": inputs.mean((~found.published).double()).item(),
        "corrected_fails": inputs.mean((~found.corrected).double()).item(),
        "flips": inputs.mean(found.flipped.double()).item(),
        "enumerated": inputs.enumerated,
    }
    if len(basis):
        matrices = fisher.information(own, start, basis, levels)
        record["fisher_condition"] = fisher.condition_number(matrices)
    return record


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
    """A sampled sum must pass with the lower end of its 95% interval."""
    return bool(term.total[other] - Z * term.total_error[other] > error)


def _pair(
    true: int, other: int, curves: Sequence[Sequence[Divergence]], length: int, error: float
) -> dict[str, Any]:
    index = min(range(len(curves)), key=lambda i: curves[i][length - 1].total[other].item())
    terms = curves[index][:length]
    total = terms[-1].total[other].item()
    least = max(
        next((k for k, term in enumerate(curve, 1) if _passes(term, other, error)), math.inf)
        for curve in curves
    )
    return {
        "true": true,
        "other": other,
        "prompt_start": index,
        "kl": [term.kl[other].item() for term in terms],
        "kl_error": [term.kl_error[other].item() for term in terms],
        "enumerated": sum(term.enumerated for term in terms),
        "kl_sum": total,
        "kl_sum_error": terms[-1].total_error[other].item(),
        "epsilon": error,
        "vacuous": math.isinf(error),
        "distinguishable": all(_passes(curve[length - 1], other, error) for curve in curves),
        "least_length": max(least, 2),
    }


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
    if (
        cells > _MAX_CELLS
        or per_token * length * len(chosen) * len(mixture.prompt_starts) > _MAX_WORK
    ):
        raise UserError(
            f"{mixture.concepts:,} concepts of {mixture.states:,} states at --length {length} are "
            "past the limit on work. Lower --samples, or pick one prompt concept with --concept."
        )


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if value == math.inf else value
