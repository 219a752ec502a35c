"""Every study by name. A new one is a module with a `run` function, and a line here."""

from typing import NamedTuple


class Study(NamedTuple):
    """`module` is imported on use. A study that `trains` takes KEY=VALUE settings for its runs."""

    module: str
    question: str
    flags: tuple[str, ...] = ("seeds", "device")
    trains: bool = True


STUDIES = {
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
    "monitors": Study("monitors.study", "Which label-free signal names a run's phase best?"),
    "lambada": Study(
        "lambada",
        "Do longer examples help a pretrained language model?",
        ("data", "model", "limit", "device"),
        False,
    ),
}
