"""What `iclscope explain --json` prints, and what `summary.json` holds.

An interval is `[low, high]`. The intervals of a table hold all at once with a chance of 95%, so any
row may be picked out. `step` is null for a pretrained model.
"""

from typing import Literal, NotRequired, TypedDict

from iclscope.intervals import Claim

Interval = list[float]
Recipient = Literal["no examples", "another task"]


class HeadRow(TypedDict):
    """The share of one head's attention that lies on a pattern, beside uniform attention's."""

    step: int | None
    layer: int
    head: int
    pattern: str
    score: float
    uniform: float
    interval: Interval


class DecodingRow(TypedDict):
    """The R² of a linear probe from one site, at one kind of position, to one target.

    `untrained` is that of the same site in the untrained model, and `untrained_best` that of its
    best site. `from_output` is that of the model's own output. `over_untrained` bounds
    `r2 - untrained_best`, and `over_output` bounds `r2 - from_output`.

    These all describe a probe that was fitted on `fitted` prompts. `headroom` is how much more R²
    it might gain from unlimited ones.
    """

    step: int | None
    site: str
    position: str
    target: str
    r2: float
    interval: Interval
    untrained: float
    untrained_best: float
    from_output: float
    over_untrained: Interval
    over_output: Interval
    fitted: int
    headroom: float


class AblationRow(TypedDict):
    """The change in loss when a site, or one `head` of a `layer`, is replaced by its mean."""

    step: int | None
    site: str
    layer: int | None
    head: int | None
    loss_increase: float
    interval: Interval


class TaskVectorRow(TypedDict):
    """What moves when a site's value at one prompt's query is put `into` another prompt.

    `toward_task` is 1 if the prediction becomes the exact one for the first prompt's task and the
    second's query. `toward_answer` is 1 if it becomes the model's answer to the first prompt.
    """

    step: int | None
    site: str
    into: Recipient
    toward_task: float
    interval: Interval
    toward_answer: float


class CircuitRow(TypedDict):
    """The heads that stand out on a pattern at the last step, ablated together.

    `heads` has each one's layer and number. `share` is the increase in loss, as a share of the
    model's gain over a constant prediction, and is null unless that gain is clearly above zero.
    `others_increase` is the control: the increase for as many heads that stand out on nothing.
    `over_others` bounds the lead over that. Both are null if there are too few such heads.
    """

    pattern: str
    heads: list[list[int]]
    loss_increase: float
    interval: Interval
    share: float | None
    share_interval: Interval | None
    others_increase: float | None
    over_others: Interval | None


class StepMeasurements(TypedDict):
    """All that was measured on one set of weights. It is the unit that is cached.

    `gain` bounds how far `loss` lies below that of the best constant prediction.
    """

    loss: float
    gain: Interval
    heads: list[HeadRow]
    decoding: list[DecodingRow]
    ablations: list[AblationRow]
    task_vectors: list[TaskVectorRow]
    circuits: list[CircuitRow]


class Omission(TypedDict):
    """A measurement that does not apply to this model or task, and why."""

    name: str
    reason: str


class ExplainSummary(StepMeasurements):
    """The tables of every step, and the verdicts on the last. `loss` and `gain` are the last's.

    `formed` is the step at which the leading pattern's best head had risen halfway, if the claim
    about that pattern holds.
    """

    model: str
    task: str
    split: str
    prompts: int
    seed: int
    version: str
    steps: list[int]
    finding: str
    claims: list[Claim]
    left_out: list[Omission]
    formed: float | None
    eu_peak: int | None
    dir: NotRequired[str]
    report: NotRequired[str]
