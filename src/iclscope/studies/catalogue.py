"""Every study by name.

A new study is a function from a `StudySpec` to an `Outcome`, a line here and a line in `seeds.py`.
"""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from iclscope.studies.base import Outcome, StudySpec


class Study(NamedTuple):
    """A study in the catalogue.

    Attributes:
        function: Its code, as `module:function` within this package. It is imported on use, so
            that listing the studies is quick.
        question: What it asks, which is the title of its report.
        flags: Those of `StudyFlags` that it takes.
        trains: Whether it trains models, and so takes `KEY=VALUE` settings for its runs.
        has_paper_scale: Whether it takes `--scale paper`.
    """

    function: str
    question: str
    flags: tuple[str, ...] = ("seeds", "looks", "device")
    trains: bool = True
    has_paper_scale: bool = True

    def load(self) -> Callable[["StudySpec"], "Outcome"]:
        """Import the study's function."""
        module, _, name = self.function.partition(":")
        return getattr(import_module(f"iclscope.studies.{module}"), name)


STUDIES = {
    "grok-trajectory": Study(
        "grokking.trajectory:run", "Does EU peak and collapse as a model groks?"
    ),
    "grok-diversity": Study(
        "grokking.diversity:run", "How many tasks and inputs does it take to grok?"
    ),
    "grok-context": Study("grokking.probes:context", "What do more examples do to uncertainty?"),
    "grok-noise": Study("grokking.probes:noise", "What do wrong examples do to uncertainty?"),
    "grok-tasks": Study(
        "grokking.delay:run",
        "When unseen tasks are learned late, does EU mark the jump?",
        has_paper_scale=False,
    ),
    "ginc-accuracy": Study(
        "ginc.accuracy:more_and_longer_examples", "Do more and longer examples raise accuracy?"
    ),
    "ginc-random": Study(
        "ginc.accuracy:random_transitions", "Does pretraining on random transitions teach anything?"
    ),
    "ginc-unseen": Study("ginc.unseen:run", "Are concepts that pretraining never saw learned?"),
    "ginc-depth": Study("ginc.depth:run", "Is a deeper transformer better at the same loss?"),
    "ginc-lstm": Study("ginc.accuracy:lstm", "Does an LSTM beat a transformer?"),
    "ginc-order": Study("ginc.order:run", "How much does the order of the examples matter?"),
    "ginc-vocabulary": Study("ginc.accuracy:vocabulary", "Is a larger vocabulary easier?"),
    "ginc-released": Study(
        "ginc.paper_table:run",
        "Does a converged model meet the paper's table, on its own concepts?",
        flags=("seeds", "device", "data", "limit"),
    ),
    "ginc-size": Study(
        "ginc.sizes:run",
        "In a wider model, do depth and the order of the examples matter as in the paper?",
        flags=("seeds", "looks", "device", "data", "limit"),
        has_paper_scale=False,
    ),
    "theorem-1": Study(
        "theorems.consistency:run",
        "Does the Bayesian predictor become optimal?",
        flags=("seeds",),
        trains=False,
    ),
    "theorems-2-3": Study(
        "theorems.length:run",
        "If concepts are alike, do longer examples help?",
        flags=("seeds",),
        trains=False,
    ),
    "regression-diversity": Study(
        "regression.estimators:diversity", "Is the model dMMSE, or ridge?"
    ),
    "regression-threshold": Study("regression.threshold:run", "Which way does more data pull it?"),
    "regression-stopping": Study(
        "regression.stopping:run", "When in training is it nearest ridge?"
    ),
    "regression-blur": Study(
        "regression.estimators:blur", "Is it only a blurred memory of its tasks?"
    ),
    "regression-dimension": Study(
        "regression.shifts:dimension", "Does the threshold rise with the dimension?"
    ),
    "regression-decay": Study("regression.shifts:decay", "Does weight decay lower the threshold?"),
    "regression-capacity": Study(
        "regression.shifts:capacity", "Does capacity raise the threshold?"
    ),
    "regression-prior": Study(
        "regression.estimators:laplace_prior", "Does it learn a Laplace prior too?"
    ),
    "regression-size": Study(
        "regression.sizes:run",
        "Does a larger model beat a blurred memory, and follow a Laplace prior?",
        has_paper_scale=False,
    ),
    "regression-growth": Study(
        "regression.growth:run",
        "How does the threshold grow with a model's size, its training and the dimension?",
        has_paper_scale=False,
    ),
    "regression-uncertainty": Study("regression.uncertainty:run", "Does EU mark the threshold?"),
    "bayes-through-training": Study(
        "bayes.through_training:run",
        "When in training does a model become Bayesian?",
        flags=("seeds", "device"),
        has_paper_scale=False,
    ),
    "bayes-language-models": Study(
        "bayes.language_models:run",
        "Are pretrained language models Bayesian?",
        flags=("model", "limit", "device"),
        trains=False,
        has_paper_scale=False,
    ),
    "monitors": Study(
        "monitors.study:run",
        "Can a monitor stand in for a validation set?",
        flags=("seeds", "device", "data"),
        has_paper_scale=False,
    ),
    "lambada": Study(
        "lambada.conditions:run",
        "Do longer examples help a pretrained language model?",
        flags=("data", "model", "limit", "device"),
        trains=False,
    ),
    "lambada-size": Study(
        "lambada.sizes:run",
        "In a larger language model, do new examples come to beat repeated ones?",
        flags=("seeds", "looks", "data", "model", "limit", "device"),
        trains=False,
        has_paper_scale=False,
    ),
    "mechanisms": Study(
        "mechanisms.study:run",
        "Which circuit forms at the EU peak, and do the models hold the exact posterior?",
        has_paper_scale=False,
    ),
    "recall": Study(
        "recall:run", "Does attention beat recurrence on recall?", has_paper_scale=False
    ),
    "burstiness": Study(
        "burstiness:run",
        "Do burstiness and many classes favour learning in context?",
        has_paper_scale=False,
    ),
    "transience": Study(
        "transience:run", "Is generalising only transient with few tasks?", has_paper_scale=False
    ),
    "markov-plateau": Study(
        "plateau:run",
        "Does a model of Markov chains rest at the unigram predictor first?",
        has_paper_scale=False,
    ),
    "belief-states": Study(
        "beliefs:run", "Is the belief state linear in the residual stream?", has_paper_scale=False
    ),
    "sparse-rivals": Study(
        "sparse:run",
        "Does a model of sparse regression pass least squares, and near the lasso?",
        has_paper_scale=False,
    ),
}
