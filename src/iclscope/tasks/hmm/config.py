"""The `task.*` keys of the HMM family."""

from dataclasses import dataclass
from typing import Literal

from iclscope.errors import UserError
from iclscope.settings import bounded, file_path

MAX_STATES = 1024
MAX_TRANSITIONS = 2**25  # Concepts × states²: a quarter of a gigabyte in float64.
_MAX_TOKENS = 2**27


@dataclass(frozen=True)
class HMMConfig:
    family: Literal["hmm"] = "hmm"
    mixture: str | None = file_path()
    """A file of concepts, in place of generated ones."""
    vocabulary: int = bounded(50, at_least=2, at_most=4096)
    """Tokens, the delimiter included."""
    entities: int = bounded(10, at_least=1, at_most=256)
    """A hidden state is an entity with a property."""
    properties: int = bounded(10, at_least=2, at_most=256)
    """Property 0 emits the delimiter."""
    concepts: int = bounded(5, at_least=1, at_most=4096)
    """HMMs in the mixture."""
    permutations: int = bounded(10, at_least=1, at_most=1000)
    """Mixed into each transition matrix. GINC's release has 10, and its paper says 100."""
    temperature: float = bounded(0.1, at_least=1e-6)
    """Of the softmax that weights those permutations."""
    start_temperature: float = bounded(10.0, at_least=1e-6)
    """Of the softmax that gives the start distribution."""
    persistence: float = bounded(0.9, at_least=0, at_most=1)
    """The identity's share of the entity matrix."""
    pretraining: Literal["concepts", "random"] = "concepts"
    """`random` trains on uniformly random tokens."""
    corpus: str | None = file_path()
    """A file of documents to train on. It needs `task.mixture`."""
    documents: int = bounded(1000, at_least=1)
    """Training documents."""
    document_length: int = bounded(10_240, at_least=3, at_most=2**20)
    """Tokens in each."""
    window: int = bounded(720, at_least=2, at_most=16_384)
    """Tokens in a training window, and the longest prompt."""
    examples: int = bounded(16, at_least=0)
    """n, in the readings' prompts."""
    example_length: int = bounded(5, at_least=2)
    """k, the tokens in an example."""
    smoothing: float = bounded(0.01, at_least=0, at_most=1)
    """The exact predictors mix this share of uniform into each transition."""
    restart: bool = False
    """The exact predictors begin afresh after each delimiter."""

    def __post_init__(self) -> None:
        states = self.entities * self.properties
        if states > MAX_STATES or self.concepts * states**2 > MAX_TRANSITIONS:
            raise UserError(
                f"task.concepts={self.concepts} over {states:,} states is past the limits of "
                f"{MAX_STATES:,} states and {MAX_TRANSITIONS:,} transitions. Lower task.entities, "
                "task.properties or task.concepts."
            )
        if self.documents * self.document_length > _MAX_TOKENS:
            raise UserError(
                f"task.documents={self.documents} of task.document_length={self.document_length} "
                f"is more than the limit of {_MAX_TOKENS:,} tokens. Lower either."
            )
        if self.document_length <= self.window and self.corpus is None:
            raise UserError(
                f"task.document_length={self.document_length} leaves no token to predict after "
                f"task.window={self.window}. Raise task.document_length or lower task.window."
            )
        if (needed := prompt_length(self.examples, self.example_length)) > self.window:
            raise UserError(
                f"task.examples={self.examples} of task.example_length={self.example_length} make "
                f"a prompt of {needed:,} tokens, past task.window={self.window}. Lower either, or "
                "raise task.window."
            )
        if self.corpus is not None and (self.mixture is None or self.pretraining == "random"):
            raise UserError(
                "task.corpus needs the concepts behind its documents. Give their file as "
                "task.mixture, and leave task.pretraining out."
            )


def prompt_length(examples: int, length: int) -> int:
    """Each example has a delimiter after it, and the test input lacks its last token."""
    return examples * (length + 1) + length - 1
