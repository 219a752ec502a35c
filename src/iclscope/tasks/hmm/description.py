"""The HMM family in words, and the set-up of the paper that it comes from."""

from pathlib import Path

from iclscope.identity import file_digest
from iclscope.tasks.base import Description
from iclscope.tasks.hmm.config import HMMConfig
from iclscope.tasks.hmm.mixture import Mixture

# The 4-layer transformer of the paper, with the 10 permutations of the released data. Figures have
# room for the first few departures only.
_PAPER = {
    "task.mixture": None,
    "model.kind": "transformer",
    "model.width": 768,
    "model.layers": 4,
    "task.window": 1024,
    "train.optimizer": "adamw",
    "task.pretraining": "concepts",
    "task.vocabulary": 50,
    "task.concepts": 5,
    "task.entities": 10,
    "task.properties": 10,
    "task.permutations": 10,
    "task.temperature": 0.1,
    "task.start_temperature": 10.0,
    "task.persistence": 0.9,
    "task.documents": 1000,
    "task.document_length": 10_240,
    "model.heads": 12,
    "model.positions": "learned",
    "model.tied": True,
    "train.steps": 6250,
    "train.batch_size": 8,
    "adamw.lr": 8e-4,
    "readings.prompts": 2500,
}

# The generalising predictor's title. It only picks among its own sample of concepts, so it hardly
# learns a new one from a prompt.
_OTHERS = "the mixture of other concepts"


def describe(config: HMMConfig, mixture: Mixture, family: int) -> Description:
    """Put an HMM task into words. `family` concepts make the generalising predictor's prior."""
    source = "uniformly random tokens" if config.pretraining == "random" else "the concepts"
    splits = {"train": f"new documents of {source}", "id_val": "prompts from seen concepts"}
    references = {"memorising": "Bayesian over what pretraining drew from"}
    if mixture.memory is not None and mixture.memory.shape[1] > 1:
        splits["ood_val"] = "prompts from unseen concepts"
        splits["patternless"] = "prompts of random properties"
        references["generalising"] = f"Bayesian over up to {family} other concepts of the family"
    remedies = []
    if config.smoothing > 0:
        remedies.append(f"transitions smoothed by {config.smoothing:g}")
    if config.restart:
        remedies.append("a restart at each delimiter")
    files = [Path(name) for name in (config.mixture, config.corpus) if name]
    return Description(
        summary=(
            f"A concept is one of {mixture.concepts} hidden Markov models over {mixture.states} "
            f"states and {len(mixture.vocabulary)} tokens. Training saw windows of {config.window} "
            f"tokens from documents of {source}. A prompt has {config.examples} examples of "
            f"{config.example_length} tokens, and its label is the likeliest next token under its "
            "own concept. A prompt can have probability zero under every concept, and the exact "
            f"predictors meet that with {' and '.join(remedies) or 'no remedy'}."
        ),
        splits=splits,
        seen="train",
        held_out="id_val",
        subsets={},
        citation="Xie et al. 2022",
        paper=_PAPER,
        references=references,
        titles={"generalising": _OTHERS} if "generalising" in references else {},
        files={str(path): file_digest(path) for path in files},
    )
