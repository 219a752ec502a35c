"""Numbers and names as the page and the terminal both write them."""

from dataclasses import dataclass, field, replace
from typing import Any


def metric(value: float | None) -> str:
    """Three decimals, or two figures where those would show nothing. A dash for no value."""
    if value is None:
        return "–"
    return f"{value:.1e}" if 1e-12 < abs(value) < 1e-3 else f"{value:.3f}"


@dataclass(frozen=True)
class Terms:
    """What a likelihood's quantities are called. `unit` follows the name of each."""

    answers: str
    spread: str
    loss: str
    unit: str
    prefix: str  # Of the metrics of distance from an exact predictor.
    symbol: str
    distance: str
    definition: str
    training: str = ""
    titles: dict[str, str] = field(default_factory=dict)

    @property
    def labels(self) -> dict[str, str]:
        """By metric."""
        measured = {
            "loss": self.loss,
            "total": "Total uncertainty",
            "aleatoric": "AU",
            "epistemic": "EU",
            "plain": f"Plain {self.spread}, at the model's own weights",
            "divergence": f"{self.symbol} from the exact",
        }
        plain = {"accuracy": "Accuracy", "doubt": "Doubt", "skill": "Skill"}
        plain["task_epistemic"] = "Task EU"
        return plain | {name: label + self.unit for name, label in measured.items()}

    def divergence(self, predictor: str) -> str:
        """The metric that says how far the model is from an exact predictor."""
        return f"{self.prefix}_{predictor}"

    def title(self, predictor: str) -> str:
        return self.titles.get(predictor, f"the {predictor.replace('_', ' ')} predictor")


_CLASSES = Terms(
    answers="classes",
    spread="entropy",
    loss="Loss",
    unit=" (nats)",
    prefix="kl",
    symbol="KL",
    distance="KL in nats",
    definition="the divergence KL(exact ‖ model) at the query",
)
_NUMBERS = Terms(
    answers="numbers",
    spread="variance",
    loss="Squared error",
    unit="",
    prefix="distance",
    symbol="Δ",
    distance="distance Δ",
    definition="the mean squared difference Δ between the model's predictions and each one's",
    training="The mean is trained by squared error. A second read-out learns the variance, and "
    "shapes the rest of the model only if train.variance_gradient is above 0.",
)
TERMS = {"categorical": _CLASSES, "bernoulli": _CLASSES, "gaussian": _NUMBERS}


def terms_of(run: Any) -> Terms:
    """For a run's results, with its task's own names and unit."""
    terms, task = TERMS[run.setup["likelihood"]], run.setup["task"]
    return replace(
        terms, titles=task["titles"], unit=f" / {task['unit']}" if task["unit"] else terms.unit
    )
