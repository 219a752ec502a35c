"""Every study by name. A new one is a module with a `run` function, and a line here."""

from typing import NamedTuple


class Study(NamedTuple):
    """`module` is imported on use. A study that `trains` takes KEY=VALUE settings for its runs."""

    module: str
    question: str
    flags: tuple[str, ...] = ("seeds", "looks", "device")
    trains: bool = True
    function: str = "run"


STUDIES = {
    "grok-trajectory": Study("grokking.trajectory", "Does EU peak and collapse as a model groks?"),
    "grok-diversity": Study(
        "grokking.diversity", "How many tasks and inputs does it take to grok?"
    ),
    "grok-context": Study(
        "grokking.probes", "What do more examples do to uncertainty?", function="context"
    ),
    "grok-noise": Study(
        "grokking.probes", "What do wrong examples do to uncertainty?", function="noise"
    ),
    "ginc-accuracy": Study("ginc.accuracy", "Do more and longer examples raise accuracy?"),
    "ginc-random": Study("ginc.ablation", "Does pretraining on random transitions teach anything?"),
    "ginc-unseen": Study("ginc.unseen", "Are concepts that pretraining never saw learned?"),
    "ginc-depth": Study("ginc.depth", "Is a deeper transformer better at the same loss?"),
    "ginc-lstm": Study("ginc.architecture", "Does an LSTM beat a transformer?"),
    "ginc-order": Study("ginc.order", "How much does the order of the examples matter?"),
    "ginc-vocabulary": Study("ginc.vocabulary", "Is a larger vocabulary easier?"),
    "theorem-1": Study(
        "theorems.consistency", "Does the Bayesian predictor become optimal?", ("seeds",), False
    ),
    "theorems-2-3": Study(
        "theorems.length", "If concepts are alike, do longer examples help?", ("seeds",), False
    ),
    "regression-diversity": Study("regression.diversity", "Is the model dMMSE, or ridge?"),
    "regression-threshold": Study("regression.threshold", "Which way does more data pull it?"),
    "regression-stopping": Study("regression.stopping", "When in training is it nearest ridge?"),
    "regression-blur": Study("regression.blur", "Is it only a blurred memory of its tasks?"),
    "regression-dimension": Study(
        "regression.shifts", "Does the threshold rise with the dimension?", function="dimension"
    ),
    "regression-decay": Study(
        "regression.shifts", "Does weight decay lower the threshold?", function="decay"
    ),
    "regression-capacity": Study(
        "regression.shifts", "Does capacity raise the threshold?", function="capacity"
    ),
    "regression-prior": Study("regression.prior", "Does it learn a Laplace prior too?"),
    "regression-uncertainty": Study("regression.uncertainty", "Does EU mark the threshold?"),
    "bayes-through-training": Study(
        "bayes.through_training",
        "When in training does a model become Bayesian?",
        ("seeds", "device"),
    ),
    "bayes-language-models": Study(
        "bayes.language_models",
        "Are pretrained language models Bayesian?",
        ("model", "limit", "device"),
        False,
    ),
    "monitors": Study(
        "monitors.study",
        "Can a monitor stand in for a validation set?",
        ("seeds", "device", "data"),
    ),
    "lambada": Study(
        "lambada",
        "Do longer examples help a pretrained language model?",
        ("data", "model", "limit", "device"),
        False,
    ),
}
