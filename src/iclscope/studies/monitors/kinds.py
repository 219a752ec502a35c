"""The study's kinds of run. What each becomes is judged by its labels, and not by its name."""

from functools import partial
from typing import Any, NamedTuple

from iclscope.studies.monitors import trials
from iclscope.studies.monitors.trials import Trial


class Kind(NamedTuple):
    """`data` names what it trains on, which related kinds share."""

    data: str
    steps: int
    every: int
    make: partial[Trial]
    on_table: bool = False

    @property
    def takes_keys(self) -> bool:
        """Whether it is one of our recipes, which the user's KEY=VALUE settings reach."""
        return self.data in _FAMILIES

    @property
    def noisy(self) -> bool:
        """Whether some training labels are corrupted. Held-out labels never are."""
        settings = self.make.keywords
        corrupts = settings.get("noise") or settings.get("to_next_class")
        return bool(corrupts) or "task.noise=" in settings.get("keys", "")


def _table(name: str, steps: int, every: int, rows: int, **settings: Any) -> Kind:
    return Kind(
        name, steps, every, partial(trials.on_table, name=name, rows=rows, **settings), True
    )


def _encoder(encoder: str, name: str, steps: int, every: int, **settings: Any) -> Kind:
    make = partial(trials.fine_tuning, encoder=encoder, name=name, steps=steps, **settings)
    return Kind(name, steps, every, make)


def _recipe(family: str, steps: int, keys: str) -> Kind:
    recipe, shared, scored_from = _FAMILIES[family]
    keys = f"{shared} {keys} train.steps={steps}"
    make = partial(trials.in_context, recipe=recipe, keys=keys, scored_from=scored_from)
    return Kind(family, steps, steps // 16, make)


_DISTILBERT, _MINILM = (
    "distilbert/distilbert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
)
# A recipe, what its runs share, and the first answer that counts. Modular prompts count from
# halfway, where the context has fixed the task.
_FAMILIES = {
    "modular": (
        "grok-short",
        "task.p=7 task.examples=16 model.width=48 model.heads=6 train.batch_size=32",
        8,
    ),
    "hmm": (
        "ginc",
        "task.vocabulary=24 task.entities=4 task.properties=6 task.concepts=3 task.window=48 "
        "task.examples=2 model.width=48 train.batch_size=12",
        0,
    ),
    "regression": (
        "regression",
        "task.dim=4 task.examples=8 task.noise_variance=0.125 model.layers=2 model.width=32",
        0,
    ),
}

KINDS = {
    "digits, MLP": _table("digits", 1500, 25, 1000),
    "digits, MLP, 20% random": _table("digits", 2500, 25, 1000, noise=0.2),
    "digits, MLP, all random": _table("digits", 3200, 25, 1000, noise=1),
    "digits, MLP, 30 rows": _table("digits", 400, 10, 30),
    "digits, CNN": _table("digits", 800, 25, 1000, convolutional=True),
    "digits, CNN, 40% random": _table("digits", 2000, 25, 1000, noise=0.4, convolutional=True),
    "moved digits, CNN": _table("moved digits", 1200, 50, 1000, convolutional=True),
    "moved digit value, CNN": _table("moved digit value", 1500, 50, 1000, convolutional=True),
    "tumours": _table("tumours", 200, 5, 250, width=32, decay=0.1),
    "tumours, 40% random": _table("tumours", 500, 10, 250, noise=0.4),
    "tumour size": _table("tumour size", 400, 10, 250, width=32),
    "tumour size, all random": _table("tumour size", 2000, 50, 250, noise=1),
    "digit value": _table("digit value", 1500, 50, 1000),
    "diabetes, small MLP": _table("diabetes", 200, 10, 220, width=8),
    "diabetes, large MLP": _table("diabetes", 1000, 10, 220),
    "wine": _table("wine", 200, 10, 70, width=32),
    "wine, 40% random": _table("wine", 600, 10, 70, noise=0.4),
    "digits, narrow MLP, all random": _table("digits", 3000, 100, 1000, noise=1, width=16),
    "digits, MLP, smoothed labels": _table("digits", 1500, 50, 1000, smoothing=0.1),
    "digits, MLP, 30% next class": _table("digits", 1500, 50, 600, to_next_class=0.3),
    "5% positives": _table(trials.RARE, 800, 25, 1000, width=64),
    "5% positives, weighted loss": _table(trials.RARE, 800, 25, 1000, width=64, weighted=True),
    "addition": Kind("addition", 1600, 50, partial(trials.grokking, decay=1.0)),
    "addition, no decay": Kind("addition", 600, 25, partial(trials.grokking, decay=0.0)),
    "SST-2, DistilBERT, 100 rows": _encoder(_DISTILBERT, "sst2", 70, 7, rows=100, rate=5e-5),
    "TREC, MiniLM": _encoder(_MINILM, "trec", 180, 20, rows=3000, rate=1e-4),
    "TREC, MiniLM, 40% random": _encoder(_MINILM, "trec", 280, 20, rows=300, rate=1e-4, noise=0.4),
    "SST-2 text, GPT-2": Kind("sst2", 1000, 50, partial(trials.language_model, rows=20_000)),
    "SST-2 text, GPT-2, 200 windows": Kind(
        "sst2", 800, 40, partial(trials.language_model, rows=200)
    ),
    "modular, many tasks": _recipe("modular", 2000, "task.tasks=36"),
    "modular, few tasks": _recipe("modular", 480, "task.tasks=6"),
    "modular, all random": _recipe("modular", 320, "task.tasks=36 task.noise=1"),
    "modular, stuck and overconfident": _recipe(
        "modular", 64, "task.tasks=36 model.init_std=1 muon.lr=1e-5 adamw.lr=1e-5"
    ),
    "HMM, many documents": _recipe("hmm", 400, "task.documents=400 task.document_length=256"),
    "HMM, few documents": _recipe("hmm", 400, "task.documents=8 task.document_length=64"),
    "regression, many tasks": _recipe("regression", 800, "task.tasks=4096"),
    "regression, some tasks": _recipe("regression", 800, "task.tasks=16"),
    "regression, few tasks": _recipe("regression", 480, "task.tasks=4"),
}
# These set no constant of any rule.
UNSEEN = {
    "tumours, 20 rows": _table("tumours", 300, 10, 20),
    "tumours, all random": _table("tumours", 1000, 25, 250, noise=1),
    "moved digits, MLP": _table("moved digits", 1000, 25, 500),
    "moved digits, CNN, 30% random": _table(
        "moved digits", 1500, 50, 1000, noise=0.3, convolutional=True
    ),
    "digit value, 30% random": _table("digit value", 2500, 50, 1000, noise=0.3),
    "digits, narrow MLP": _table("digits", 1500, 50, 500, width=16, decay=0.1),
}
KINDS |= UNSEEN
