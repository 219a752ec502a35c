"""What an audit returns."""

from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

from iclscope.auditing.assessment import (
    ChosenSummary,
    ClassResult,
    ContenderResult,
    WorthResult,
)
from iclscope.auditing.columns import TableRow
from iclscope.auditing.measuring import ServerSummary
from iclscope.auditing.predictor import PredictorRecord
from iclscope.auditing.questions import PromptFindings


class Advice(TypedDict):
    """One of an audit's questions, its answer in a sentence, and the figures behind that."""

    question: str
    verdict: str
    evidence: str


class AuditFigures(PromptFindings):
    """All that an audit measured.

    Attributes:
        prompt: The first prompt, which has `shots` examples.
        chosen: The predictor that is shipped.
        best_prompt: How the best prompt does on the test rows, whether or not it is shipped.
        rivals: How each trained rival does there, and then the blend.
        worth: Whether the language model is worth its cost, or null with no rival.
        confusion: The test rows by true label and then by guess, with a last column for none.
        laplace_inputs: The spare examples that Laplace EU was fitted to, or null with no such EU.
    """

    model: str
    server: ServerSummary | None
    data: str
    items: int
    labels: list[str]
    shots: int
    sets: int
    orders: int
    seed: int
    quick: bool
    chat: bool
    prompt: str
    chosen: ChosenSummary
    best_prompt: ContenderResult
    rivals: list[ContenderResult]
    worth: WorthResult | None
    classes: list[ClassResult]
    confusion: list[list[int]]
    laplace_inputs: int | None
    device: str | None
    dtype: str | None
    version: str


class AuditSummary(AuditFigures):
    """The figures, the advice that follows from them, and with a folder, where the files are.

    Attributes:
        headline: What to ship, and what it is good for.
        advice: How the model uses its examples. A quick audit has none.
    """

    headline: list[Advice]
    advice: list[Advice]
    notes: list[str]
    predictor: NotRequired[str]
    dir: NotRequired[str]
    report: NotRequired[str]
    csv: NotRequired[str]


@dataclass(frozen=True)
class Audit:
    """The result of `audit`. Printing it gives the advice, and `predict` takes it.

    Attributes:
        summary: What `iclscope audit --json` prints.
        rows: The rows of `items.csv`, riskiest first.
        predictor: What `predictor.json` holds.

    Example:
        >>> result = iclscope.audit("examples/reviews.csv", "distilgpt2", shots=2, quick=True)
        >>> [rival["name"] for rival in result.summary["rivals"]]
        ['n-grams', 'blend']
        >>> [one["label"] for one in result.summary["classes"]]
        ['negative', 'positive']
    """

    summary: AuditSummary
    rows: list[TableRow] = field(repr=False)
    predictor: PredictorRecord = field(repr=False)

    @property
    def accuracy(self) -> float | None:
        """The first prompt's accuracy on the items that have a label, or None if none has.

        A quick audit does not measure that, and gives the shipped predictor's on the test rows.
        """
        return self.summary["accuracy"]

    def __str__(self) -> str:
        parts = [*self.summary["headline"], *self.summary["advice"]]
        return "\n".join(f"{part['verdict']} {part['evidence']}" for part in parts)
