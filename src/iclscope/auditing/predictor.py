"""`predictor.json`: a chosen prompt, what it is good for, and how to know its model again."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import torch

from iclscope.auditing.answers import Answers, least_mass
from iclscope.auditing.choice import Choice
from iclscope.auditing.data import Dataset
from iclscope.auditing.guarantee import Calibration
from iclscope.auditing.measuring import empty_inputs
from iclscope.auditing.report.headline import warning
from iclscope.auditing.split import Split
from iclscope.errors import UserError
from iclscope.identity import fingerprint
from iclscope.llm.interface import LanguageModel, drift
from iclscope.llm.served import DRIFT, ServedModel
from iclscope.llm.templates import Prompter, Shot, Template
from iclscope.runs.formats import damaged, read_record

FILE = "predictor.json"

Record = Mapping[str, Any]

_SLOT = "\ufdd3"  # A noncharacter, around the name of a column while a prompt is exported.
_WITNESSES = 8  # Items whose scores are kept, beside those of the empty inputs.
_FAINT = 5  # Nats under the likeliest label, past which a server's scores are mostly noise.
_ROUNDING = {"float32": 0.01, "float64": 0.01}  # Nats by which another machine may differ.
_HALF_ROUNDING = 0.25
_REMEDY = "Repeat the audit's command, which reuses its scores, to write it again."
_HOW_TO_USE = (
    'A list of parts is one text: join them, with your cell in place of each {{"column": NAME}}. '
    "{scoring} If the labels' probabilities sum to less than least_mass, the model has refused. "
    "Otherwise subtract bias from the scores. The highest then gives the label, their softmax the "
    "probabilities, and one less the highest probability the risk. To keep to an error rate, take "
    "the last of calibration.levels whose bound is within it, and answer only where the risk is at "
    "most its threshold."
)


def build(
    choice: Choice,
    model: LanguageModel,
    prompter: Prompter,
    data: Dataset,
    split: Split,
    summary: Record,
) -> dict[str, Any]:
    """The record of the chosen prompt. `summary` is the audit's."""
    tried, answers, tested = choice.best.scored, choice.best.answers, summary["chosen"]
    columns = data.columns
    exported = _exported(model, prompter, tried.prompt, columns)
    witnesses = _witnesses(answers, split)
    return {
        "how_to_use": _HOW_TO_USE.format(scoring=exported.pop("scoring")),
        "model": model.describe(),
        "labels": data.labels,
        **exported,
        "bias": answers.bias.tolist(),
        "least_mass": answers.least_mass,
        "accuracy": tested["accuracy"],
        "interval": tested["interval"],
        "warning": warning(summary),
        "recipe": {
            "template": prompter.template.source,
            "instruction": prompter.instruction,
            "separator": prompter.separator,
            "chat": prompter.chat,
            "any_case": prompter.any_case,
            "examples": [{"fields": dict(f), "label": data.labels[k]} for f, k in tried.prompt],
        },
        "columns": dict(columns),
        "label_column": data.label_column,
        "label_cells": data.label_cells,
        "calibration": choice.calibration,
        "check": {
            "inputs": [*empty_inputs(columns), *(split.items[index].fields for index in witnesses)],
            "log_probs": tried.empty.log_probs.tolist() + tried.items.log_probs[witnesses].tolist(),
            "exact": tried.empty.exact.tolist() + tried.items.exact[witnesses].tolist(),
            "noise": summary["server"]["noise"] if summary["server"] else 0,
        },
    }


def _witnesses(answers: Answers, split: Split) -> list[int]:
    """Items by which to know the model again, spread evenly over its answers and their risks.

    Another model may well agree on the doubtful items, or on those of one label.
    """
    answered = [index for index in split.distinct.tolist() if answers.labels[index] >= 0]
    answered.sort(key=lambda index: (answers.labels[index], answers.risks[index]))
    places = np.linspace(0, len(answered) - 1, min(_WITNESSES, len(answered)))
    spread = [answered[round(place)] for place in places]
    surest = {answers.labels[index]: index for index in reversed(answered)}
    return list(dict.fromkeys([*spread, *list(surest.values())[:_WITNESSES]]))


@dataclass(frozen=True)
class Predictor:
    """A record that `build` made, with every part that is used checked to be of its kind.

    Attributes:
        calibration: None if the audit's test rows were not a plain random sample.
        least_mass: A row is refused if its labels together have less probability than this.
        warning: The audit's advice not to use this predictor, if it gave any.
    """

    record: Record
    source: str
    labels: list[str]
    bias: np.ndarray
    template: Template
    shots: list[Shot]
    today: date | None
    calibration: Calibration | None
    least_mass: float
    warning: str | None

    @classmethod
    def read(cls, path: Path) -> "Predictor":
        """From the file, or from the audit's folder."""
        if not path.exists():
            raise UserError(f"{path} does not exist. Pass the folder that iclscope audit wrote.")
        file = path / FILE if path.is_dir() else path
        try:
            record = read_record(file, (), _REMEDY)
        except UserError as error:
            if file.suffix.lower() == ".json":
                raise
            raise UserError(
                f"{path} is not an audit's folder or its {FILE}. Pass that first, then the data."
            ) from error
        return cls.of(record, str(file))

    @classmethod
    def of(cls, record: Record, source: str) -> "Predictor":
        if _has_shape(record, _COMMON_SHAPE) and "least_mass" not in record:
            record = _migrated(record)
        if not _has_shape(record, _SHAPE):
            raise damaged(Path(source), _REMEDY)
        labels, recipe, check = record["labels"], record["recipe"], record["check"]
        calibration = record["calibration"]
        try:
            template = Template(recipe["template"])
            shots = [(e["fields"], labels.index(e["label"])) for e in recipe["examples"]]
            day = record["model"].get("date")
            today = day and date.fromisoformat(day)
            inputs = [record["columns"], *check["inputs"], *(fields for fields, _ in shots)]
            whole = (
                all(fields.keys() == set(template.fields) for fields in inputs)
                and np.shape(check["log_probs"]) == (len(check["inputs"]), len(labels))
                and np.shape(check["exact"]) == np.shape(check["log_probs"])
                and len(record["bias"]) == len(labels) > 1
                and (calibration is None or _has_shape(calibration, _CALIBRATION_SHAPE))
            )
        except (TypeError, ValueError):
            whole = False
        if not whole:
            raise damaged(Path(source), _REMEDY)
        return cls(
            record=record,
            source=source,
            labels=labels,
            bias=np.array(record["bias"], float),
            template=template,
            shots=shots,
            today=today,
            calibration=calibration,
            least_mass=record["least_mass"],
            warning=record["warning"],
        )

    def prompter(self, model: LanguageModel) -> Prompter:
        recipe = self.record["recipe"]
        settings = {key: recipe[key] for key in ("instruction", "separator", "chat", "any_case")}
        return Prompter(self.template, self.labels, literal=model.literal, **settings)

    def verify(self, model: LanguageModel) -> str:
        """Refuse a prompt or a model that is not the audited one. Returns their fingerprint.

        Weights are compared where both are known. The scores of a few stored inputs always are.
        """
        record, prompter = self.record, self.prompter(model)
        exported = _exported(model, prompter, self.shots, record["columns"])
        if any(exported.get(key) != record.get(key) for key in ("prompt", "messages")):
            raise UserError(
                f"The prompt in {self.source} is not the one that its recipe makes for this model. "
                "What the audit measured holds for that prompt alone, so audit the new one."
            )
        then, now, check = record["model"], model.describe(), record["check"]
        other = f"{model.name} is not the model that was audited, {then['name']}"
        fix = "Pass the audited one as --model, or audit this one."
        if "weights" in then and "weights" in now and then["weights"] != now["weights"]:
            raise UserError(f"{other}: its weights differ. {fix}")
        requests = [prompter.request(self.shots, fields) for fields in check["inputs"]]
        served = isinstance(model, ServedModel)
        found = model.score(requests, draw=None) if served else model.score(requests)  # type: ignore[call-arg]
        old, new = torch.tensor(check["log_probs"]), found.log_probs
        if served or then["server"]:
            faint = old.amax(-1, keepdim=True) - _FAINT
            old, new = old.maximum(faint), new.maximum(faint)
        least = torch.minimum(old, new)  # An upper bound agrees with whatever lies under it.
        gap = drift(old.where(torch.tensor(check["exact"]), least), new.where(found.exact, least))
        rounding = _ROUNDING.get(then.get("dtype", "float32"), _HALF_ROUNDING)
        if gap > rounding + (DRIFT + 3 * check["noise"]) * bool(served or then["server"]):
            raise UserError(
                f"{other}: on {len(requests)} stored inputs its scores are {gap:.2f} nats from "
                f"the audit's. {fix}"
            )
        return fingerprint(record["recipe"], self.labels, model.fingerprint)


def _migrated(record: Record) -> Record:
    """A record with no `least_mass`, in today's form.

    Its test rows were not a plain random sample, so they bound nothing. Its labels were scored in
    one letter case, and in a served chat by their first tokens, which are upper bounds.
    """
    check = record["check"]
    masses = np.array([np.exp(scores).sum() for scores in check["log_probs"]])
    if record["model"].get("route") == "chat":
        check = check | {"exact": [[False] * len(row) for row in check["exact"]]}
    return {
        **record,
        "recipe": record["recipe"] | {"any_case": False},
        "calibration": None,
        "check": check,
        "least_mass": least_mass(masses),
        "warning": None,
    }


def _exported(
    model: LanguageModel, prompter: Prompter, shots: Sequence[Shot], columns: Mapping[str, str]
) -> dict[str, Any]:
    """The prompt is in parts, since any mark for the item's place could stand in an example."""
    names = list(columns.values())

    def parts(text: str) -> list[Any]:
        pieces = enumerate(re.split(rf"{_SLOT}(\d+){_SLOT}", text))
        return [{"column": names[int(p)]} if n % 2 else p for n, p in pieces if p]

    slots = {field: f"{_SLOT}{number}{_SLOT}" for number, field in enumerate(columns)}
    exported = model.export(prompter.request(shots, slots))
    if "prompt" in exported:
        exported["prompt"] = parts(exported["prompt"])
    else:
        exported["messages"][-1]["content"] = parts(exported["messages"][-1]["content"])
    return exported


_NUMBER = (int, float)
_RECIPE_SHAPE = {
    "template": str,
    "instruction": (str, type(None)),
    "separator": str,
    "chat": bool,
    "examples": [{"fields": {...: str}, "label": str}],
}
_COMMON_SHAPE = {
    "model": {"name": str, "server": (str, type(None))},
    "labels": [str],
    "bias": [_NUMBER],
    "recipe": _RECIPE_SHAPE,
    "columns": {...: str},
    "label_column": str,
    "label_cells": {...: str},
    "check": {
        "inputs": [{...: str}],
        "log_probs": [[_NUMBER]],
        "exact": [[bool]],
        "noise": _NUMBER,
    },
}
_SHAPE = _COMMON_SHAPE | {
    "calibration": (dict, type(None)),
    "recipe": _RECIPE_SHAPE | {"any_case": bool},
    "least_mass": _NUMBER,
    "warning": (str, type(None)),
}
_CALIBRATION_SHAPE = {
    "confidence": _NUMBER,
    "rows": int,
    "levels": [{"threshold": _NUMBER, "bound": _NUMBER}],
    "conformity": [_NUMBER],
    "conformity_of_texts": [_NUMBER],
}


def _has_shape(value: Any, shape: Any) -> bool:
    """A list stands for any number of its one shape, and so does a dict with the key `...`."""
    if isinstance(shape, list):
        return isinstance(value, list) and all(_has_shape(item, shape[0]) for item in value)
    if not isinstance(shape, dict):
        return isinstance(value, shape)
    if not isinstance(value, Mapping):
        return False
    if ... in shape:
        return _has_shape(list(value.values()), [shape[...]])
    return all(key in value and _has_shape(value[key], inner) for key, inner in shape.items())
