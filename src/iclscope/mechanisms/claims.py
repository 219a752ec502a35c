"""The verdicts on a model's last step, each by a stated rule, and the finding that sums them up."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from iclscope.intervals import Claim, Estimate, Verdict, all_of
from iclscope.mechanisms.heads import excess
from iclscope.mechanisms.records import (
    CircuitRow,
    DecodingRow,
    HeadRow,
    Interval,
    StepRecord,
    TaskVectorRow,
)

Row = TypeVar("Row", DecodingRow, TaskVectorRow)

HEAD_MARGIN = 0.15  # A head stands out if its score is this far above uniform attention's.
CIRCUIT_SHARE = 0.1  # Heads matter if ablating them loses this share of the model's gain.
LEAST_R2 = 0.25  # A target is decodable if a probe explains this share of its variance,
CONTROL_MARGIN = 0.1  # and says something of the model if its R² is this far above both controls.
LEAST_MOVE = 0.25  # A task vector moves the prediction this share of the way.

_PATTERNS = {
    "evidence": "the task's evidence",
    "induction": "what followed earlier copies of the present token",
    "duplicate": "earlier copies of the present token",
    "previous": "the previous token",
}
POSITIONS = {
    "query": "the query",
    "question": "earlier questions",
    "answer": "the examples' answers",
    "input": "the examples' inputs",
    "delimiter": "the delimiters",
}
RECIPIENTS = {"no examples": "with no examples", "another task": "of another task"}
_TARGETS = {"posterior": "the exact posterior", "task": "the true task"}

_HEADS_RULE = (
    f"Some heads score more than {HEAD_MARGIN:g} above uniform attention, and fit no other "
    "pattern better. Ablating them together, on other prompts, loses more than "
    f"{CIRCUIT_SHARE:.0%} of the model's gain over a constant prediction."
)
_DECODING_RULE = (
    f"At some site and kind of position, R² is above {LEAST_R2:g}, and more than "
    f"{CONTROL_MARGIN:g} above both that of the untrained model's best site and that of the "
    "model's own output."
)
_TASK_VECTOR_RULE = (
    f"Some site's value at the query moves another prompt's prediction more than {LEAST_MOVE:.0%} "
    "of the way to the exact one for the first prompt's task, beyond any move to its answer."
)
_MORE_PROMPTS = "More prompts would narrow that."


@dataclass(frozen=True)
class Phrases:
    """What a page calls the patterns and the targets of one task."""

    own: Mapping[str, str]

    def pattern(self, name: str) -> str:
        return self.own.get(name, _PATTERNS[name]) if name == "evidence" else _PATTERNS[name]

    def target(self, name: str) -> str:
        return self.own.get(name) or _TARGETS.get(name) or f"the task's {name}"


# Heads.


def head_verdict(row: HeadRow) -> Verdict:
    """Judge whether a head stands out on its pattern."""
    return _above(row["interval"], row["uniform"] + HEAD_MARGIN)


def candidate_heads(scores: Sequence[HeadRow], pattern: str) -> list[HeadRow]:
    """Return one step's scores on a pattern, less those of heads that fit another one better.

    Patterns overlap: on a chain that tends to stay put, an induction head also attends to
    duplicates. The task's evidence takes no head from another pattern, since it may be that one.
    """
    best: dict[str, float] = {}
    for row in scores:
        if row["pattern"] not in (pattern, "evidence"):
            best[head_name(row)] = max(best.get(head_name(row), 0), excess(row))
    own = (row for row in scores if row["pattern"] == pattern)
    return [
        row for row in own if best.get(head_name(row), 0) <= max(excess(row), HEAD_MARGIN) + 1e-6
    ]


def standing_heads(scores: Sequence[HeadRow], pattern: str) -> list[HeadRow]:
    """Return the heads that stand out on a pattern at one step, in running order."""
    return [row for row in candidate_heads(scores, pattern) if head_verdict(row) == "holds"]


def heads_claim(last: StepRecord, pattern: str, phrases: Phrases) -> Claim:
    """Judge whether the model relies on heads that attend to a pattern."""
    scores = candidate_heads(last["heads"], pattern)
    where = phrases.pattern(pattern)
    circuit = next((row for row in last["circuits"] if row["pattern"] == pattern), None)
    verdict: Verdict
    if not scores:
        verdict = "does not hold"
        evidence = f"Every head fits another pattern better than {where}."
    elif circuit is None:
        best = max(scores, key=excess)
        verdict = any_of(map(head_verdict, scores))
        evidence = (
            f"No head clearly stands out on {where}. The best, {head_name(best)}, puts "
            f"{_percent(best['score'], best['interval'])} of its attention there, and uniform "
            f"attention {best['uniform']:.0%}."
        )
        if verdict == "inconclusive":
            evidence += f" {_MORE_PROMPTS}"
    else:
        verdict = _circuit_verdict(last, circuit)
        evidence = f"{_attending(last, circuit, phrases)}. {_ablated(last, circuit)}"
    name = f"{pattern} heads"
    return {"name": name, "verdict": verdict, "rule": _HEADS_RULE, "evidence": evidence}


def head_name(row: HeadRow) -> str:
    """Return a head's layer and number, as in 0.3."""
    return f"{row['layer']}.{row['head']}"


def best_scores(heads: Iterable[HeadRow], pattern: str) -> dict[int | None, HeadRow]:
    """Return the head that scores highest on a pattern at each step."""
    ranked = sorted((row for row in heads if row["pattern"] == pattern), key=excess)
    best = {row["step"]: row for row in ranked}
    return {step: best[step] for step in sorted(best, key=lambda step: step or 0)}


def step_of_rise(steps: Sequence[float], values: Sequence[float], share: float = 0.5) -> float:
    """Return the step at which a curve first gets this share of the way from its first value to
    its highest. Between two steps it is taken to be straight."""
    curve = np.asarray(values, float)
    level = curve[0] + share * (curve.max() - curve[0])
    after = int(np.argmax(curve >= level))
    if after == 0:
        return float(steps[0])
    return float(np.interp(level, curve[after - 1 : after + 1], steps[after - 1 : after + 1]))


def _circuit_verdict(last: StepRecord, circuit: CircuitRow) -> Verdict:
    if circuit["share_interval"] is not None:
        return _above(circuit["share_interval"], CIRCUIT_SHARE)
    # With no gain, there is nothing that the heads could be the means of.
    return "does not hold" if _above(last["gain"], 0) == "does not hold" else "inconclusive"


def _attending(last: StepRecord, circuit: CircuitRow, phrases: Phrases) -> str:
    best = max(standing_heads(last["heads"], circuit["pattern"]), key=excess)
    where = phrases.pattern(circuit["pattern"])
    names = [f"{layer}.{head}" for layer, head in circuit["heads"]]
    share = f"{best['score']:.0%} of its attention, against {best['uniform']:.0%} if uniform"
    if len(names) == 1:
        return f"Head {names[0]} attends to {where} ({share})"
    subject = f"Heads {', '.join(names[:-1])} and {names[-1]}"
    if len(names) > 4:
        subject = f"{len(names)} heads"
    return f"{subject} attend to {where} ({head_name(best)} with {share})"


def _ablated(last: StepRecord, circuit: CircuitRow) -> str:
    text = (
        f"Ablation changes the loss of {last['loss']:z.2f} by "
        f"{_number(circuit['loss_increase'], circuit['interval'], '+z.2f')}"
    )
    if circuit["share"] is not None and circuit["share_interval"] is not None:
        share = _percent(circuit["share"], circuit["share_interval"])
        text += f", which is {share} of the model's gain over a constant prediction."
    else:
        text += ", but the model is not clearly better than a constant prediction."
    if circuit["others_increase"] is not None:
        text += (
            f" Ablating all other heads instead changes it by {circuit['others_increase']:+z.2f}."
        )
    return text


# Decoding.


def probe_verdict(row: DecodingRow) -> Verdict:
    """Judge whether one probe finds its target, and does so better than both controls."""
    return all_of(
        [
            _above(row["interval"], LEAST_R2),
            _above(row["over_untrained"], CONTROL_MARGIN),
            _above(row["over_output"], CONTROL_MARGIN),
        ]
    )


def leading_probe(rows: Sequence[DecodingRow]) -> DecodingRow:
    """Return the probe that a verdict on these rests on: the best of those that share it."""
    return _leading(rows, probe_verdict, lambda row: row["r2"])


def decoding_claim(last: StepRecord, target: str, phrases: Phrases) -> Claim:
    """Judge whether a target can be decoded, beyond what the two controls give."""
    rows = [row for row in last["decoding"] if row["target"] == target]
    best = leading_probe(rows)
    evidence = (
        f"{_capitalised(_decodability(rows, phrases.target(target)))}. From {best['site']} at "
        f"{POSITIONS[best['position']]}, R² is {_number(best['r2'], best['interval'])}. The "
        f"untrained model has {best['untrained_best']:z.2f}, and the output "
        f"{best['from_output']:z.2f}."
    )
    verdict = probe_verdict(best)
    if verdict == "inconclusive":
        evidence += f" {_MORE_PROMPTS}"
    name = f"{target} decodable"
    return {"name": name, "verdict": verdict, "rule": _DECODING_RULE, "evidence": evidence}


def _decodability(rows: Sequence[DecodingRow], what: str) -> str:
    verdict = any_of(map(probe_verdict, rows))
    fit = any_of(_above(row["interval"], LEAST_R2) for row in rows)
    if verdict == "holds":
        return f"{what} is linearly decodable, beyond both controls"
    if fit == "does not hold":
        return f"{what} is not linearly decodable here"
    if fit == "inconclusive" and verdict == "does not hold":
        return f"{what} is decoded hardly better than by a control"
    if fit == "inconclusive":
        return f"we cannot tell whether {what} is linearly decodable"
    if verdict == "does not hold":
        return f"{what} is linearly decodable, but a control does about as well"
    return f"{what} is linearly decodable, but we cannot tell whether beyond the controls"


# Task vectors.


def task_vector_claim(last: StepRecord) -> Claim:
    """Judge whether any site carries the task from one prompt into another."""
    best = leading_task_vector(last["task_vectors"])
    verdict = _task_vector_verdict(best)
    evidence = (
        f"Put into a prompt {RECIPIENTS[best['into']]}, {best['site']} moves the prediction "
        f"{_percent(best['toward_task'], best['interval'])} of the way toward its own task, and "
        f"{best['toward_answer']:z.0%} toward its own answer."
    )
    if verdict == "does not hold":
        evidence += " No site moves it further toward the task."
    elif verdict == "inconclusive":
        evidence += f" {_MORE_PROMPTS}"
    name = "task vector"
    return {"name": name, "verdict": verdict, "rule": _TASK_VECTOR_RULE, "evidence": evidence}


def leading_task_vector(rows: Sequence[TaskVectorRow]) -> TaskVectorRow:
    """Return the site that a verdict on these rests on: the best of those that share it."""
    return _leading(rows, _task_vector_verdict, lambda row: row["toward_task"])


def _task_vector_verdict(row: TaskVectorRow) -> Verdict:
    return _above(row["interval"], LEAST_MOVE)


# All of them together.


def judge_all(last: StepRecord, phrases: Phrases) -> list[Claim]:
    """Judge every claim that the measurements of the last step bear on."""
    patterns = dict.fromkeys(row["pattern"] for row in last["heads"])
    targets = dict.fromkeys(row["target"] for row in last["decoding"])
    claims = [heads_claim(last, pattern, phrases) for pattern in patterns]
    claims += [decoding_claim(last, target, phrases) for target in targets]
    if last["task_vectors"]:
        claims.append(task_vector_claim(last))
    return claims


def leading_circuit(last: StepRecord) -> CircuitRow | None:
    """Return the first circuit that the model relies on. The task's own evidence comes first."""
    return next((row for row in last["circuits"] if _circuit_verdict(last, row) == "holds"), None)


def finding(last: StepRecord, phrases: Phrases, formed: float | None, eu_peak: int | None) -> str:
    """Sum up in two sentences: what the heads do, and what can be decoded."""
    first = _about_heads(last, phrases)
    if formed is not None:
        first += f"; that attention rose at about step {formed:,.0f}"
        if eu_peak is not None:
            first += f", and EU peaked at {eu_peak:,}"
    return f"{first}. {_capitalised(_about_decoding(last, phrases))}."


def _about_heads(last: StepRecord, phrases: Phrases) -> str:
    circuit = leading_circuit(last)
    if circuit is not None:
        attending = _attending(last, circuit, phrases)
        them = "it" if len(circuit["heads"]) == 1 else "them"
        ablated = last["loss"] + circuit["loss_increase"]
        change = f"from {last['loss']:z.2f} to {ablated:.2f}"
        return f"{attending}, and ablating {them} raises the loss {change}"
    if _above(last["gain"], 0) != "holds":
        return (
            "No circuit was found, since on these prompts the model is not clearly better than a "
            "constant prediction"
        )
    if not last["heads"]:
        return "The model has no attention heads that can be read"
    patterns = dict.fromkeys(row["pattern"] for row in last["heads"])
    verdicts = [heads_claim(last, pattern, phrases)["verdict"] for pattern in patterns]
    listed = ", ".join(patterns)
    if any_of(verdicts) == "inconclusive":
        return f"We cannot tell whether the model relies on heads of a known pattern ({listed})"
    return f"The model relies on no head of a known pattern ({listed})"


def _about_decoding(last: StepRecord, phrases: Phrases) -> str:
    """Speak of the task's first target, and of one more if only that one is found."""
    by_target: dict[str, list[DecodingRow]] = {}
    for row in last["decoding"]:
        by_target.setdefault(row["target"], []).append(row)
    if not by_target:
        return "the task names no posterior, so nothing was decoded"
    first = next(iter(by_target))
    found = [name for name in by_target if probe_verdict(leading_probe(by_target[name])) == "holds"]
    told = [first] if first in found else [first, *found[:1]]
    clauses = []
    for name in told:
        best = leading_probe(by_target[name])
        numbers = f"the best R² is {best['r2']:z.2f}"
        if best["r2"] > LEAST_R2:
            numbers = (
                f"R² is {best['r2']:z.2f} from {best['site']}, {best['untrained_best']:z.2f} "
                f"untrained and {best['from_output']:z.2f} from the output"
            )
        clauses.append(f"{_decodability(by_target[name], phrases.target(name))} ({numbers})")
    return "; ".join(clauses)


def any_of(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the verdict that at least one of some claims holds."""
    distinct = set(verdicts)
    if "holds" in distinct:
        return "holds"
    return "does not hold" if distinct == {"does not hold"} else "inconclusive"


def _leading(
    rows: Sequence[Row], verdict_of: Callable[[Row], Verdict], size_of: Callable[[Row], float]
) -> Row:
    overall = any_of(map(verdict_of, rows))
    return max((row for row in rows if verdict_of(row) == overall), key=size_of)


def _above(interval: Interval, bound: float) -> Verdict:
    low, high = interval
    return Estimate((low + high) / 2, low, high).verdict(above=bound)


def _number(value: float, interval: Interval, form: str = "z.2f") -> str:
    low, high = interval
    return f"{value:{form}} ({low:{form}} to {high:{form}})"


def _percent(value: float, interval: Interval) -> str:
    return _number(value, interval, "z.0%")


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
