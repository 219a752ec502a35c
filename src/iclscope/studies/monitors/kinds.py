"""The study's kinds of run. What each becomes is judged by its labels, and not by its name."""

from iclscope.studies.monitors.data import RARE_POSITIVES
from iclscope.studies.monitors.scenarios import (
    CharacterModel,
    FineTuning,
    InContext,
    ModularAddition,
    OnTable,
    Scenario,
)

_DISTILBERT = "distilbert/distilbert-base-uncased"
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def _modular(steps: int, settings: str) -> InContext:
    shared = "task.p=7 task.examples=16 model.width=48 model.heads=6 train.batch_size=32"
    # Answers count from halfway, where the context has fixed the task.
    return _in_context("modular", "grok-short", steps, f"{shared} {settings}", scored_from=8)


def _hmm(steps: int, settings: str) -> InContext:
    shared = (
        "task.vocabulary=24 task.entities=4 task.properties=6 task.concepts=3 task.window=48 "
        "task.examples=2 model.width=48 train.batch_size=12"
    )
    return _in_context("hmm", "ginc", steps, f"{shared} {settings}")


def _regression(steps: int, settings: str) -> InContext:
    shared = "task.dim=4 task.examples=8 task.noise_variance=0.125 model.layers=2 model.width=32"
    return _in_context("regression", "regression", steps, f"{shared} {settings}")


def _in_context(
    family: str, recipe: str, steps: int, settings: str, scored_from: int = 0
) -> InContext:
    settings = f"{settings} train.steps={steps}"
    return InContext(family, steps, steps // 16, recipe, settings, scored_from)


# Each has its data, its steps, and the steps between its evaluations.
KINDS: dict[str, Scenario] = {
    "digits, MLP": OnTable("digits", 1500, 25, rows=1000),
    "digits, MLP, 20% random": OnTable("digits", 2500, 25, rows=1000, noise=0.2),
    "digits, MLP, all random": OnTable("digits", 3200, 25, rows=1000, noise=1),
    "digits, MLP, 30 rows": OnTable("digits", 400, 10, rows=30),
    "digits, CNN": OnTable("digits", 800, 25, rows=1000, convolutional=True),
    "digits, CNN, 40% random": OnTable(
        "digits", 2000, 25, rows=1000, noise=0.4, convolutional=True
    ),
    "moved digits, CNN": OnTable("moved digits", 1200, 50, rows=1000, convolutional=True),
    "moved digit value, CNN": OnTable("moved digit value", 1500, 50, rows=1000, convolutional=True),
    "tumours": OnTable("tumours", 200, 5, rows=250, width=32, decay=0.1),
    "tumours, 40% random": OnTable("tumours", 500, 10, rows=250, noise=0.4),
    "tumour size": OnTable("tumour size", 400, 10, rows=250, width=32),
    "tumour size, all random": OnTable("tumour size", 2000, 50, rows=250, noise=1),
    "digit value": OnTable("digit value", 1500, 50, rows=1000),
    "diabetes, small MLP": OnTable("diabetes", 200, 10, rows=220, width=8),
    "diabetes, large MLP": OnTable("diabetes", 1000, 10, rows=220),
    "wine": OnTable("wine", 200, 10, rows=70, width=32),
    "wine, 40% random": OnTable("wine", 600, 10, rows=70, noise=0.4),
    "digits, narrow MLP, all random": OnTable("digits", 3000, 100, rows=1000, noise=1, width=16),
    "digits, MLP, smoothed labels": OnTable("digits", 1500, 50, rows=1000, smoothing=0.1),
    "digits, MLP, 30% next class": OnTable("digits", 1500, 50, rows=600, to_next_class=0.3),
    "5% positives": OnTable(RARE_POSITIVES, 800, 25, rows=1000, width=64),
    "5% positives, weighted loss": OnTable(
        RARE_POSITIVES, 800, 25, rows=1000, width=64, weighted=True
    ),
    "addition": ModularAddition("addition", 1600, 50, decay=1.0),
    "addition, no decay": ModularAddition("addition", 600, 25, decay=0.0),
    "SST-2, DistilBERT, 100 rows": FineTuning("sst2", 70, 7, _DISTILBERT, rows=100, rate=5e-5),
    "TREC, MiniLM": FineTuning("trec", 180, 20, _MINILM, rows=3000, rate=1e-4),
    "TREC, MiniLM, 40% random": FineTuning(
        "trec", 280, 20, _MINILM, rows=300, rate=1e-4, noise=0.4
    ),
    "SST-2 text, GPT-2": CharacterModel("sst2", 1000, 50, rows=20_000),
    "SST-2 text, GPT-2, 200 windows": CharacterModel("sst2", 800, 40, rows=200),
    "modular, many tasks": _modular(2000, "task.tasks=36"),
    "modular, few tasks": _modular(480, "task.tasks=6"),
    "modular, all random": _modular(320, "task.tasks=36 task.noise=1"),
    "modular, stuck and overconfident": _modular(
        64, "task.tasks=36 model.init_std=1 muon.lr=1e-5 adamw.lr=1e-5"
    ),
    "HMM, many documents": _hmm(400, "task.documents=400 task.document_length=256"),
    "HMM, few documents": _hmm(400, "task.documents=8 task.document_length=64"),
    "regression, many tasks": _regression(800, "task.tasks=4096"),
    "regression, some tasks": _regression(800, "task.tasks=16"),
    "regression, few tasks": _regression(480, "task.tasks=4"),
    # The last six had no part in setting any constant of the monitor's rule.
    "tumours, 20 rows": OnTable("tumours", 300, 10, rows=20),
    "tumours, all random": OnTable("tumours", 1000, 25, rows=250, noise=1),
    "moved digits, MLP": OnTable("moved digits", 1000, 25, rows=500),
    "moved digits, CNN, 30% random": OnTable(
        "moved digits", 1500, 50, rows=1000, noise=0.3, convolutional=True
    ),
    "digit value, 30% random": OnTable("digit value", 2500, 50, rows=1000, noise=0.3),
    "digits, narrow MLP": OnTable("digits", 1500, 50, rows=500, width=16, decay=0.1),
}
