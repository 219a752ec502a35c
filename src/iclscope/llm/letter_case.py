"""A model that writes "Positive" for the label "positive" has given that label.

Local and served models share the rule. Where the reply is likely to open with a token that begins
a label only in another letter case, each label's probability in that case is added to its own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from iclscope.llm.interface import Request, Score

LIKELY = math.log(0.25)  # What the likeliest first token must have for the rule to apply.
IN_WORDS = (
    "If the likeliest first token has a probability over 1/4, and begins an answer only in another "
    "letter case, add each answer's probability in that case to its own."
)

_SLACK = 0.05  # Nats that a bound may add to an exact score, for the sum to count as exact.


def in_other_cases(request: Request, opening: str) -> list[Request]:
    """Return the request with its answers in each other case that the token `opening` begins."""
    answers = request.answers
    opening = opening.strip()
    distinct = len({answer.lower() for answer in answers}) == len(answers)
    if not (request.any_case and distinct and opening) or _begins(opening, answers):
        return []
    cases = (_capitalised, str.capitalize, str.title, str.lower, str.upper)
    others = (_in_case(case, answers) for case in cases)
    matching = (other for other in dict.fromkeys(others) if _begins(opening, other))
    return [replace(request, answers=other, any_case=False) for other in matching]


def add_cases(scored: Sequence[tuple[Request, Sequence[Score]]]) -> list[Score]:
    """Return each answer's score over all its cases, from the same request in each."""
    lower = []
    upper = []
    for index in range(len(scored[0][1])):
        cases = {request.answers[index]: scores[index] for request, scores in scored}.values()
        lower.append(_total([score.log_prob for score in cases if score.exact]))
        upper.append(_total([score.log_prob for score in cases]))
    totals = []
    for index, (least, most) in enumerate(zip(lower, upper, strict=True)):
        rivals = upper[:index] + upper[index + 1 :]
        settled = most - least <= _SLACK and not any(least < rival <= most for rival in rivals)
        totals.append(Score(least, True) if settled else Score(most, False))
    return totals


def _total(log_probs: Sequence[float]) -> float:
    return min(0.0, float(np.logaddexp.reduce([-math.inf, *log_probs])))


def _in_case(case: Callable[[str], str], answers: Sequence[str]) -> tuple[str, ...]:
    """A single letter stays as it is, since in another case it is more often a word, like "a"."""
    return tuple(case(answer) if len(answer) > 1 else answer for answer in answers)


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def _begins(opening: str, answers: Sequence[str]) -> bool:
    return any(answer.startswith(opening) for answer in answers)
