"""The theorems' assumptions by name, and where a mixture breaks each."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from iclscope.tasks.hmm.mixture import Mixture

Record = Mapping[str, Any]

_POSITIVE = (
    ("delimiter transitions", "c1", "Every state can move to every delimiter state (c1 > 0)"),
    ("delimiter starts", "c3", "Every concept can start in every delimiter state (c3 > 0)"),
    ("positive transitions", "c5", "Every transition is possible (c5 > 0)"),
    ("every token", "c6", "Every token has a state that emits it (c6 > 0)"),
    ("positive starts", "c8", "Every state can start a document (c8 > 0)"),
)
_SHIFTS = (
    (
        "published",
        "The prompt's start distribution is within Δ/4 of that after each delimiter state",
    ),
    ("corrected", "Given the test input, those two distributions are within Δ/2"),
)


def check(mixture: Mixture, concepts: Sequence[Record], pairs: Sequence[Record]) -> list[Record]:
    """`concepts` and `pairs` are the records of `analyse`."""
    assert mixture.delimiter is not None
    delimiting = mixture.emission[..., mixture.delimiter]
    mixed = (mixture.delimiter_states & (delimiting < 1).any(0)).nonzero()[:, 0].tolist()
    unweighted = [c["concept"] for c in concepts if mixture.prior[c["concept"]] == 0]
    unshared = [i for i, own in enumerate(mixture.emission) if not own.equal(mixture.emission[0])]
    found = [
        _verdict(
            "shared emissions",
            "Concepts differ only in their transitions and starts",
            unshared and f"concept 0 emits otherwise than {_listed('concept', unshared)}",
        ),
        _verdict(
            "delimiter states",
            "A state that can emit the delimiter emits nothing else",
            mixed and f"other tokens come from {_listed('state', mixed)}",
        ),
        _verdict(
            "prior mass",
            "The prompt's concept has a positive weight",
            unweighted and f"the weight is 0 for {_listed('concept', unweighted)}",
        ),
    ]
    for name, key, statement in _POSITIVE:
        zero = [c["concept"] for c in concepts if c[key] == 0]
        found.append(
            _verdict(name, statement, zero and f"{key} = 0 for {_listed('concept', zero)}")
        )
    for kind, statement in _SHIFTS:
        worst = max(concepts, key=lambda concept: concept[f"{kind}_fails"])
        share = worst[f"{kind}_fails"]
        failure = f"it fails on {100 * share:.3g}% of concept {worst['concept']}'s test inputs"
        found.append(_verdict(f"{kind} start state", statement, share and failure))
    vacuous = sum(pair["vacuous"] for pair in pairs)
    short = sum(not pair["distinguishable"] for pair in pairs)
    failure = (
        f"the bound is infinite, and so vacuous, for {vacuous} of {len(pairs)} pairs"
        if vacuous
        else f"it is not shown for {short} of {len(pairs)} pairs"
    )
    statement = "ΣKL_j > ε_start + ε_delim, against every other concept"
    return [*found, _verdict("distinguishability", statement, short and failure)]


def finding(checked: Sequence[Record]) -> str:
    """Which theorem applies. The corrected start-state condition stands in for the published."""
    broken = {entry["name"] for entry in checked if not entry["holds"]} - {"published start state"}
    if not broken:
        return "Theorem 1 applies: the in-context predictor tends to the optimal one."
    if broken == {"distinguishability"}:
        return "Theorem 1 needs longer examples. Theorems 2 and 3 are for this case."
    if broken <= {"distinguishability", "corrected start state"}:
        return "The theorems cover at most the test inputs that meet the corrected condition."
    zeros = broken & {"delimiter transitions", "positive transitions"}
    remedy = " Pass --smoothing 0.01 to check a mixture with no zero transition." if zeros else ""
    return f"The theorems do not apply to this mixture.{remedy}"


def _verdict(name: str, statement: str, failure: object) -> Record:
    broken = str(failure) if failure else None
    return {"name": name, "statement": statement, "holds": not broken, "broken": broken}


def _listed(noun: str, numbers: Iterable[int]) -> str:
    texts = list(map(str, numbers))
    return f"{noun}{'s' * (len(texts) > 1)} {', '.join(texts[:8])}{', …' * (len(texts) > 8)}"
