"""Where a run's EU is so near its ceiling that it measures the prior, and not the data.

EU is a mutual information, so it is at most the log of the number of samples, and the log of the
number of classes. A posterior that the data has narrowed is far below both on training prompts.
"""

import math

from iclscope.report.words import terms_of
from iclscope.runs.folder import Results

_NEAR = 0.5  # Of the ceiling.
_REMEDIES = {
    "laplace": "Raise laplace.prompts or laplace.prior_precision.",
    "ivon": "Raise ivon.ess.",
}


def ceiling_of(run: Results) -> float:
    """The most that EU can be, in nats. A variance has no ceiling."""
    if terms_of(run).spread != "entropy":
        return math.inf
    section = run.config.get("monitor") or run.config.get(run.setup["posterior"], {})
    classes = run.setup.get("classes") or run.setup.get("layout", {}).get("classes")
    counts = section.get("members") or section.get("samples"), classes
    return math.log(min((int(count) for count in counts if count), default=math.inf))


def at_ceiling(run: Results) -> list[bool]:
    """For each reading, whether EU on the training prompts is near its ceiling."""
    near = _NEAR * ceiling_of(run)
    return [(value or 0) > near for value in run.series(run.setup["task"]["seen"], "epistemic")]


def ceiling_caveats(run: Results) -> list[str]:
    flags = at_ceiling(run)
    steps = run.series(run.setup["task"]["seen"], "step")
    flagged = [step for step, flag in zip(steps, flags, strict=True) if flag]
    if not flagged:
        return []
    if all(flags):
        when = "At every reading"
    elif len(flagged) == 1:
        when = f"At step {flagged[0]:,}"
    else:
        when = f"At {len(flagged)} readings from step {flagged[0]:,} to {flagged[-1]:,}"
    remedy = _REMEDIES.get(run.setup["posterior"], "")
    if "monitor" in run.config:
        remedy = "If seen is a small sample of the training data, pass total."
    return [
        f"{when}, EU is over half of its ceiling of {ceiling_of(run):.2f} nats even on training "
        "prompts, so it measures the prior more than the data. The phase does not rest on it. "
        f"{remedy}".strip()
    ]
