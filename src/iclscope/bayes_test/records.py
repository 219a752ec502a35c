"""What `iclscope bayes` finds, in plain values that are stored and printed as JSON."""

from typing import Any, Literal, NotRequired, TypedDict

from iclscope.intervals import Verdict

# How a learner gives its prediction. All but the first are for real answers.
Form = Literal["probabilities", "moments", "density", "samples"]
# What a learner computes in. A function that returns full precision does not show what it used.
Arithmetic = Literal["full", "unknown", "half"]


class Estimate(TypedDict):
    """A mean over prompts, or a ratio of such means, with its 95% interval."""

    value: float
    low: float
    high: float


class Claim(TypedDict):
    name: str
    verdict: Verdict
    evidence: str
    rule: str
    size: float
    interval: list[float]


class LeftOut(TypedDict):
    name: str
    reason: str


class OrderGap(TypedDict):
    """How far another order moves the log-probability of a prompt, in nats.

    `prompts` could be compared, and had `examples` each on average. `rounding` and `noise` are the
    gaps that the learner's precision and its own randomness could give.
    """

    order: str
    verdict: Verdict
    gap: Estimate
    prompts: int
    examples: float
    rounding: float
    noise: float


class Distance(TypedDict):
    """The KL from one Bayesian to the learner, in nats a prediction.

    `worst` is the largest mean KL of any order, and `gain` what that Bayesian learns from examples.
    With `equal`, the two differ only by rounding and noise.
    """

    name: str
    prior: str
    kl: Estimate
    worst: float
    gain: float
    equal: bool
    near: bool


class Calibration(TypedDict):
    """Each point is a stated probability, and how often that came true."""

    claim: Claim
    stated: list[float]
    observed: list[Estimate]


class Landmark(TypedDict):
    """The largest gap of the exact predictor after a `change`, on the same prompts."""

    change: str
    gap: float


class JointTest(TypedDict):
    """All that comes from reading whole prompts, in each order.

    `gaussian` says that the learner's samples, if it gives any, are a Gaussian's. `impossible` is
    the share of prompts that it cut short.
    """

    form: Form
    arithmetic: Arithmetic
    gaussian: bool
    impossible: float
    orders: list[OrderGap]
    distances: list[Distance]
    landmarks: list[Landmark]
    calibration: Calibration


class Finding(TypedDict):
    verdict: Verdict
    evidence: str


class Nearest(TypedDict):
    """The Bayesian that a learner is nearest, and the kinds of task on which it is that near."""

    name: str
    prior: str
    distance: Estimate
    tasks: list[str]
    equal: bool
    near: bool


class Bayesian(Finding):
    """`gap` is the largest of any order and split. `remedy` says what would settle the question.

    `trivial` marks a learner whose predictions do not depend on its examples.
    """

    gap: Estimate | None
    nearest: Nearest | None
    trivial: bool
    remedy: str | None


class SplitResult(TypedDict):
    """`tasks` says what its prompts come from, such as "seen tasks"."""

    split: str
    tasks: str
    bayesian: Finding
    suited: Finding
    remedy: str | None
    uses_examples: bool
    claims: list[Claim]
    left_out: list[LeftOut]
    joint: JointTest


class Row(TypedDict):
    """The learner and the exact predictor after so many examples."""

    examples: int
    loss: float
    loss_interval: list[float]
    weight: float | None
    weight_interval: list[float] | None
    exact_loss: float | None
    exact_weight: float | None
    divergence: float | None


class Position(TypedDict):
    """The weight of one example, when it stands after `position` others."""

    position: int
    weight: Estimate
    exact_weight: float | None


class Place(TypedDict):
    weights: dict[str, float]
    remainder: float
    alone: dict[str, float]


class ImpliedPrior(TypedDict):
    """The nearest Dirichlet prior, with the colours' shares in `draws` of the learner's own."""

    mean: list[float]
    strength: float
    remainder: float
    alpha: float
    draws: NotRequired[int]
    frequencies: NotRequired[list[list[float]]]


class Naming(TypedDict):
    assignments: int
    mass: float
    spread: float
    liking: dict[str, float]
    bounded: float


class TaskUncertainty(TypedDict):
    prompts: int
    rollouts: int
    rows: list[dict[str, Any]]


class Summary(TypedDict):
    """`claims`, `suited` and all that is drawn are of the one `split`. `splits` has each tested."""

    learner: str
    headline: str
    finding: str
    bayesian: Bayesian
    suited: Finding
    split: str
    claims: list[Claim]
    left_out: list[LeftOut]
    splits: list[SplitResult]
    rows: list[Row]
    positions: list[Position]
    place: Place | None
    prior: ImpliedPrior | None
    names: Naming | None
    task_uncertainty: TaskUncertainty
    notes: list[str]
    task: str
    likelihood: str
    titles: dict[str, str]
    prompts: int
    seed: int
    version: str
