"""The theorems' assumptions by name, and where a mixture breaks each."""

from collections.abc import Sequence
from typing import Literal

from iclscope.tasks.hmm.mixture import Mixture
from iclscope.theory.records import Assumption, ConceptFigures, PairFigures

_MOST_LISTED = 8
_POSITIVE: tuple[tuple[str, Literal["c1", "c3", "c5", "c6", "c8"], str], ...] = (
    ("delimiter transitions", "c1", "Every state can move to every delimiter state (c1 > 0)"),
    ("delimiter starts", "c3", "Every concept can start in every delimiter state (c3 > 0)"),
    ("positive transitions", "c5", "Every transition is possible (c5 > 0)"),
    ("every token", "c6", "Every token has a state that emits it (c6 > 0)"),
    ("positive starts", "c8", "Every state can start a document (c8 > 0)"),
)
_START_STATE: tuple[tuple[str, Literal["published_fails", "corrected_fails"], str], ...] = (
    (
        "published start state",
        "published_fails",
        "The prompt's start distribution is within Δ/4 of that after each delimiter state",
    ),
    (
        "corrected start state",
        "corrected_fails",
        "Given the test input, those two distributions are within Δ/2",
    ),
)


def check(
    mixture: Mixture, concepts: Sequence[ConceptFigures], pairs: Sequence[PairFigures]
) -> list[Assumption]:
    """Every assumption, with whether the mixture meets it."""
    assumptions = _on_structure(mixture, [figures["concept"] for figures in concepts])
    for name, constant, statement in _POSITIVE:
        zeros = [figures["concept"] for figures in concepts if figures[constant] == 0]
        broken = _where(f"{constant} = 0 for", "concept", zeros)
        assumptions.append(_assumption(name, statement, broken))
    for name, failures, statement in _START_STATE:
        worst = max(concepts, key=lambda figures: figures[failures])
        share = worst[failures]
        where = f"it fails on {100 * share:.3g}% of concept {worst['concept']}'s test inputs"
        assumptions.append(_assumption(name, statement, where if share else None))
    return [*assumptions, _distinguishability(pairs)]


def finding(assumptions: Sequence[Assumption]) -> str:
    """Which theorem applies. The corrected start-state condition stands in for the published."""
    broken = {entry["name"] for entry in assumptions if not entry["holds"]}
    broken.discard("published start state")
    if not broken:
        return "Theorem 1 applies: the in-context predictor tends to the optimal one."
    if broken == {"distinguishability"}:
        return "Theorem 1 needs longer examples. Theorems 2 and 3 are for this case."
    if broken <= {"distinguishability", "corrected start state"}:
        return "The theorems cover at most the test inputs that meet the corrected condition."
    zeros = broken & {"delimiter transitions", "positive transitions"}
    remedy = " Pass --smoothing 0.01 to check a mixture with no zero transition." if zeros else ""
    return f"The theorems do not apply to this mixture.{remedy}"


def _on_structure(mixture: Mixture, prompt_concepts: Sequence[int]) -> list[Assumption]:
    assert mixture.delimiter is not None
    emission = mixture.emission
    unshared = [index for index, own in enumerate(emission) if not own.equal(emission[0])]
    emits_more = (emission[..., mixture.delimiter] < 1).any(0)
    mixed_states = (mixture.delimiter_states & emits_more).nonzero()[:, 0].tolist()
    unweighted = [concept for concept in prompt_concepts if mixture.prior[concept] == 0]
    return [
        _assumption(
            "shared emissions",
            "Concepts differ only in their transitions and starts",
            _where("concept 0 emits otherwise than", "concept", unshared),
        ),
        _assumption(
            "delimiter states",
            "A state that can emit the delimiter emits nothing else",
            _where("other tokens come from", "state", mixed_states),
        ),
        _assumption(
            "prior mass",
            "The prompt's concept has a positive weight",
            _where("the weight is 0 for", "concept", unweighted),
        ),
    ]


def _distinguishability(pairs: Sequence[PairFigures]) -> Assumption:
    vacuous = [pair for pair in pairs if pair["vacuous"]]
    unshown = [pair for pair in pairs if not pair["distinguishable"]]
    broken = None
    if vacuous:
        broken = f"the bound is infinite, and so vacuous, for {len(vacuous)} of {len(pairs)} pairs"
    elif unshown:
        broken = f"it is not shown for {len(unshown)} of {len(pairs)} pairs"
    statement = "ΣKL_j > ε_start + ε_delim, against every other concept"
    return _assumption("distinguishability", statement, broken)


def _assumption(name: str, statement: str, broken: str | None) -> Assumption:
    return {"name": name, "statement": statement, "holds": broken is None, "broken": broken}


def _where(fault: str, noun: str, numbers: Sequence[int]) -> str | None:
    """A fault with the concepts or states that have it, or None if there are none."""
    if not numbers:
        return None
    plural = "s" if len(numbers) > 1 else ""
    more = ", …" if len(numbers) > _MOST_LISTED else ""
    return f"{fault} {noun}{plural} {', '.join(map(str, numbers[:_MOST_LISTED]))}{more}"
