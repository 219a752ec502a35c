"""The verdicts on a model's last step, each by a stated rule, and the finding that sums them up."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from iclscope.intervals import Claim, Estimate, Verdict, all_of
from iclscope.mechanisms.heads import excess
from iclscope.mechanisms.records import (
    AblationRow,
    CircuitRow,
    DecodingRow,
    HeadRow,
    Interval,
    StepMeasurements,
    TaskVectorRow,
)

Row = TypeVar("Row", DecodingRow, TaskVectorRow)

HEAD_MARGIN = 0.15  # A head stands out if its score is this far above uniform attention's,
LEANING_MARGIN = 0.05  # and is worth a mention from this far.
CIRCUIT_SHARE = 0.1  # Heads matter if ablating them loses this share of the model's gain.
LEAST_R2 = 0.25  # A target is decodable if a probe explains this share of its variance,
CONTROL_MARGIN = 0.1  # and says something of the model if its R² is this far above both controls.
MOST_OF_IT = 0.5  # Below this R², most of a target is not decoded.
LEAST_MOVE = 0.25  # A task vector moves the prediction this share of the way.

_SAME_R2 = 0.05  # Two probes within this of each other do about equally well.
_WHOLE_ANSWER = 0.9  # A site carries the answer if its `toward_answer` is above this.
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
    "model's own output. It does not hold only if every probe would fall short even with the "
    "headroom that its learning curve leaves it."
)
_TASK_VECTOR_RULE = (
    f"Some site's value at the query moves another prompt's prediction more than {LEAST_MOVE:.0%} "
    "of the way to the exact one for the first prompt's task, beyond any move to its answer."
)
_MORE_PROMPTS = "More prompts may settle it."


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


def heads_claim(last: StepMeasurements, pattern: str, phrases: Phrases) -> Claim:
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
            f"No head clearly stands out on {where}. The best, head {head_name(best)}, puts "
            f"{_number(best['score'], best['interval'], '.1%')} of its attention there, and "
            f"uniform attention {best['uniform']:.1%}."
        )
        if verdict == "inconclusive":
            evidence += f" {_MORE_PROMPTS}"
    else:
        verdict = _circuit_verdict(last, circuit)
        evidence = f"{_attending(last, circuit, phrases)}. {_ablated(last, circuit)}"
    name = f"{pattern} heads"
    return {"name": name, "verdict": verdict, "rule": _HEADS_RULE, "evidence": evidence}


def head_name(row: HeadRow) -> str:
    """Return a head's layer and number, as in L0H3."""
    return f"L{row['layer']}H{row['head']}"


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


def _circuit_verdict(last: StepMeasurements, circuit: CircuitRow) -> Verdict:
    if circuit["share_interval"] is not None:
        return _above(circuit["share_interval"], CIRCUIT_SHARE)
    # With no gain, there is nothing that the heads could be the means of.
    return "does not hold" if _above(last["gain"], 0) == "does not hold" else "inconclusive"


def _attending(last: StepMeasurements, circuit: CircuitRow, phrases: Phrases) -> str:
    """Name a circuit's heads, and count those that lean the same way without standing out."""
    pattern = circuit["pattern"]
    standing = standing_heads(last["heads"], pattern)
    leaning = [
        row
        for row in candidate_heads(last["heads"], pattern)
        if row not in standing and row["interval"][0] > row["uniform"] + LEANING_MARGIN
    ]
    best = max(standing, key=excess)
    detail = f"{best['score']:.0%} of its attention, against {best['uniform']:.0%} if uniform"
    if leaning:
        detail += f"; {len(leaning)} more {'leans' if len(leaning) == 1 else 'lean'} that way"
    names = [head_name(row) for row in standing]
    if len(names) == 1:
        return f"Head {names[0]} attends to {phrases.pattern(pattern)} ({detail})"
    subject = f"Heads {', '.join(names[:-1])} and {names[-1]}"
    if len(names) > 4:
        subject = f"{len(names)} heads"
    return f"{subject} attend to {phrases.pattern(pattern)} (the best with {detail})"


def _ablated(last: StepMeasurements, circuit: CircuitRow) -> str:
    increase = _number(circuit["loss_increase"], circuit["interval"], "+z.2f")
    text = f"Ablation changes the loss of {last['loss']:.2f} by {increase}"
    if circuit["share"] is None or circuit["share_interval"] is None:
        text += ", but the model is not clearly better than a constant prediction."
    else:
        share = _percent(circuit["share"], circuit["share_interval"])
        text += f", which is {share} of the model's gain over a constant prediction"
        text += ", and so leaves it worse than one." if circuit["share_interval"][0] > 1 else "."
    if circuit["others_increase"] is None or circuit["over_others"] is None:
        return f"{text} There are too few other heads for a control."
    lead = circuit["loss_increase"] - circuit["others_increase"]
    return (
        f"{text} Ablating as many other heads changes it by {circuit['others_increase']:+z.2f}: "
        f"a difference of {_number(lead, circuit['over_others'], '+z.2f')}."
    )


# Decoding.


def probe_verdict(row: DecodingRow) -> Verdict:
    """Judge whether one probe finds its target, and does so better than both controls."""
    verdicts = [_fit_verdict(row)]
    for lead, control in (
        (row["over_untrained"], row["untrained_best"]),
        (row["over_output"], row["from_output"]),
    ):
        low, high = lead
        most = min(high + row["headroom"], 1 - control)
        verdicts.append(_above([low, most], CONTROL_MARGIN))
    return all_of(verdicts)


def leading_probe(rows: Sequence[DecodingRow]) -> DecodingRow:
    """Return the probe that a verdict on these rests on: the best of those that share it.

    A residual stream holds whatever was written into it. So of the sites that pass about equally
    well, the earliest is named.
    """
    best = _leading(rows, probe_verdict, lambda row: row["r2"])
    passing = [row for row in rows if probe_verdict(row) == "holds"]
    alike = [row for row in passing if row["position"] == best["position"]]
    return next((row for row in alike if row["r2"] > best["r2"] - _SAME_R2), best)


def decoding_claim(last: StepMeasurements, target: str, phrases: Phrases) -> Claim:
    """Judge whether a target can be decoded, beyond what the two controls give."""
    rows = [row for row in last["decoding"] if row["target"] == target]
    best = leading_probe(rows)
    verdict = probe_verdict(best)
    evidence = (
        f"{_capitalised(_decodability(rows, phrases.target(target)))}. From {best['site']} at "
        f"{POSITIONS[best['position']]}, a probe fitted on {best['fitted']:,} prompts has an R² of "
        f"{_number(best['r2'], best['interval'])}. The untrained model has "
        f"{best['untrained_best']:z.2f}, and the output {best['from_output']:z.2f}."
    )
    if verdict == "holds":
        ablation = _ablation_of(last, best["site"])
        increase = _number(ablation["loss_increase"], ablation["interval"], "+z.2f")
        evidence += f" Ablating that site changes the loss by {increase}."
    else:
        evidence += f" With unlimited prompts, R² may reach {max(map(_ceiling, rows)):.2f}."
    if verdict == "inconclusive":
        evidence += f" {_MORE_PROMPTS}"
    name = f"{target} decodable beyond controls"
    return {"name": name, "verdict": verdict, "rule": _DECODING_RULE, "evidence": evidence}


def _ceiling(row: DecodingRow) -> float:
    """Return the most R² that a probe might have with unlimited prompts."""
    return min(1, row["interval"][1] + row["headroom"])


def _fit_verdict(row: DecodingRow) -> Verdict:
    return _above([row["interval"][0], _ceiling(row)], LEAST_R2)


def _ablation_of(last: StepMeasurements, site: str) -> AblationRow:
    return next(row for row in last["ablations"] if row["site"] == site and row["head"] is None)


def _decodability(rows: Sequence[DecodingRow], what: str) -> str:
    verdict = any_of(map(probe_verdict, rows))
    fit = any_of(map(_fit_verdict, rows))
    if verdict == "holds":
        return f"{what} is linearly decodable, beyond both controls"
    if fit == "does not hold":
        return f"{what} is not linearly decodable here"
    if verdict == "does not hold":
        return f"a control decodes {what} about as well as any site does"
    if max(map(_ceiling, rows)) < MOST_OF_IT:
        return f"most of {what} is not linearly decodable here"
    return f"we cannot tell whether {what} is linearly decodable beyond the controls"


# Task vectors.


def task_vector_claim(last: StepMeasurements) -> Claim:
    """Judge whether any site carries the task from one prompt into another."""
    rows = last["task_vectors"]
    best = leading_task_vector(rows)
    verdict = _task_vector_verdict(best)
    if verdict == "does not hold":
        most = max(row["interval"][1] for row in rows)
        evidence = (
            f"No site moves the second prompt's prediction more than {max(most, 0):.0%} of the way "
            "toward the first prompt's task."
        )
    else:
        evidence = (
            f"Put into a prompt {RECIPIENTS[best['into']]}, {best['site']} moves the prediction "
            f"{_percent(best['toward_task'], best['interval'])} of the way toward the first "
            "prompt's task."
        )
    carriers = {row["site"] for row in rows if row["toward_answer"] > _WHOLE_ANSWER}
    if carriers:
        earliest = next(row["site"] for row in rows if row["site"] in carriers)
        evidence += f" The earliest site that carries the first prompt's answer is {earliest}."
    if verdict == "inconclusive":
        evidence += f" {_MORE_PROMPTS}"
    name = "task vector"
    return {"name": name, "verdict": verdict, "rule": _TASK_VECTOR_RULE, "evidence": evidence}


def leading_task_vector(rows: Sequence[TaskVectorRow]) -> TaskVectorRow:
    """Return the site that a verdict on these rests on: the best of those that share it."""
    return _leading(rows, _task_vector_verdict, lambda row: row["toward_task"])


def _task_vector_verdict(row: TaskVectorRow) -> Verdict:
    return _above(row["interval"], LEAST_MOVE)


# All of them together.


def judge_all(last: StepMeasurements, phrases: Phrases) -> list[Claim]:
    """Judge every claim that the measurements of the last step bear on."""
    patterns = dict.fromkeys(row["pattern"] for row in last["heads"])
    targets = dict.fromkeys(row["target"] for row in last["decoding"])
    claims = [heads_claim(last, pattern, phrases) for pattern in patterns]
    claims += [decoding_claim(last, target, phrases) for target in targets]
    if last["task_vectors"]:
        claims.append(task_vector_claim(last))
    return claims


def leading_circuit(last: StepMeasurements) -> CircuitRow | None:
    """Return the first circuit that the model relies on. The task's own evidence comes first."""
    return next((row for row in last["circuits"] if _circuit_verdict(last, row) == "holds"), None)


def finding(
    last: StepMeasurements, phrases: Phrases, formed: float | None, eu_peak: int | None
) -> str:
    """Sum up in two sentences: what the heads do, and what can be decoded."""
    first = _about_heads(last, phrases)
    if formed is not None:
        first += f"; that attention rose at about step {formed:,.0f}"
        if eu_peak is not None:
            first += f", and EU peaked at {eu_peak:,}"
    return f"{first}. {_capitalised(_about_decoding(last, phrases))}."


def _about_heads(last: StepMeasurements, phrases: Phrases) -> str:
    circuit = leading_circuit(last)
    if circuit is not None:
        attending = _attending(last, circuit, phrases)
        them = "it" if len(circuit["heads"]) == 1 else "them"
        ablated = last["loss"] + circuit["loss_increase"]
        change = f"from {last['loss']:z.2f} to {ablated:.2f}"
        return f"{attending}, and ablating {them} raises the loss {change}{_control(last, circuit)}"
    if _above(last["gain"], 0) != "holds":
        return (
            "No circuit was found, since on these prompts the model is not clearly better than a "
            "constant prediction"
        )
    if not last["heads"]:
        return _about_task_vectors(last)
    patterns = dict.fromkeys(row["pattern"] for row in last["heads"])
    verdicts = [heads_claim(last, pattern, phrases)["verdict"] for pattern in patterns]
    listed = ", ".join(patterns)
    if any_of(verdicts) == "inconclusive":
        return f"We cannot tell whether the model relies on heads of a known pattern ({listed})"
    return f"The model relies on no head of a known pattern ({listed})"


def _control(last: StepMeasurements, circuit: CircuitRow) -> str:
    if circuit["others_increase"] is None or circuit["over_others"] is None:
        return ""
    loss = last["loss"] + circuit["others_increase"]
    if _above(circuit["over_others"], 0) == "holds":
        return f" (to {loss:.2f} for as many other heads)"
    return f", but not clearly more than as many other heads do (to {loss:.2f})"


def _about_task_vectors(last: StepMeasurements) -> str:
    if not last["task_vectors"]:
        return "The model has no attention heads that can be read"
    best = leading_task_vector(last["task_vectors"])
    verdict = _task_vector_verdict(best)
    if verdict == "holds":
        return (
            f"The site {best['site']} carries the task: put into another prompt, it moves the "
            f"prediction {best['toward_task']:.0%} of the way toward that task's"
        )
    if verdict == "does not hold":
        return "No site's value at the query carries the task into another prompt"
    return "We cannot tell whether a site's value at the query carries the task into another prompt"


def _use_of(last: StepMeasurements, site: str) -> str:
    """Say whether the model needs a site, by the share of its gain that a circuit must carry."""
    if _above(last["gain"], 0) != "holds":
        return ""
    ablation = _ablation_of(last, site)
    cost = f"ablating it changes the loss by {ablation['loss_increase']:+z.2f}"
    least, most = last["gain"]
    if _above(ablation["interval"], CIRCUIT_SHARE * most) == "holds":
        return f", and the model needs that site: {cost}"
    if _above(ablation["interval"], CIRCUIT_SHARE * least) == "does not hold":
        return f", but the model hardly needs that site: {cost}"
    return f", and {cost}"


def _about_decoding(last: StepMeasurements, phrases: Phrases) -> str:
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
        clause = f"{_decodability(by_target[name], phrases.target(name))} ({numbers})"
        clauses.append(clause + _use_of(last, best["site"]) if name in found else clause)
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
