"""`predictor.json`: what an audit ships, what that is good for, and how to know its model again."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Literal, NotRequired, TypedDict, cast

import numpy as np

from iclscope.auditing import drift
from iclscope.auditing.answers import Answers
from iclscope.auditing.features import Ngrams, SentenceEncoder
from iclscope.auditing.guarantee import CalibrationRecord
from iclscope.auditing.rivals import BlendRecord, Rival, RivalRecord
from iclscope.errors import UserError
from iclscope.llm.interface import Advance, LanguageModel, ModelRecord, Request
from iclscope.llm.sameness import StoredScores, model_difference
from iclscope.llm.templates import Fields, Prompter, Shot, Template
from iclscope.runs.formats import checked, damaged, read_record
from iclscope.runs.migrations import migrate_predictor

FILE = "predictor.json"

_SLOT = "\ufdd3"  # A noncharacter, around the number of a column while a prompt is exported.
_REMEDY = "Repeat the audit's command, which reuses its scores, to write it again."


class Slot(TypedDict):
    """The place in a prompt where a row's cell goes."""

    column: str


class ExportedTurn(TypedDict):
    """One message of a chat. The last is in parts, of which some are slots."""

    role: str
    content: str | list[str | Slot]


class ExportedPrompt(TypedDict):
    """A prompt as another program would send it, with the further keys of an `ExportedRequest`.

    It is in parts, since any mark for a row's place could stand in an example.
    """

    prompt: NotRequired[list[str | Slot]]
    messages: NotRequired[list[ExportedTurn]]


class StoredExample(TypedDict):
    """An example in a prompt."""

    fields: dict[str, str]
    label: str


class PromptRecipe(TypedDict):
    """All that iclscope needs to write the prompt again."""

    template: str
    instruction: str | None
    separator: str
    chat: bool
    any_case: bool
    examples: list[StoredExample]


class ModelCheck(StoredScores):
    """A few inputs and the audited model's scores for them."""

    inputs: list[dict[str, str]]


class PromptRecord(ExportedPrompt):
    """A prompt, its model, and how its scores are read.

    Attributes:
        bias: Taken from each label's score.
        least_mass: A row is refused if its labels together have less probability than this.
    """

    model: ModelRecord
    bias: list[float]
    least_mass: float
    recipe: PromptRecipe
    check: ModelCheck


class PredictorRecord(TypedDict):
    """The keys of every predictor. A prompt also has those of a `PromptRecord`.

    Attributes:
        warning: The audit's advice not to use this predictor, if it gave any.
        missed: The labels of which it got most test rows wrong.
        columns: The column for each field of the template.
        label_cells: The name of each label, by the way that it was typed.
        blended_prompt: A blend's prompt. It stands apart, so that no program takes the blend's
            thresholds for its own.
        calibration: Null if the audit's test rows were not a plain random sample.
        reference: Null if the audit kept too little of its rows to compare new ones with.
    """

    how_to_use: str
    kind: Literal["prompt", "rival", "blend"]
    labels: list[str]
    accuracy: float | None
    interval: list[float] | None
    warning: str | None
    missed: list[str]
    columns: dict[str, str]
    label_column: str
    label_cells: dict[str, str]
    blend: NotRequired[BlendRecord]
    blended_prompt: NotRequired[PromptRecord]
    rival: NotRequired[RivalRecord]
    calibration: CalibrationRecord | None
    reference: drift.ReferenceRecord | None


@dataclass(frozen=True)
class Predictor:
    """A stored predictor, every part of which has been checked.

    Attributes:
        prompt: Its prompt, unless it is a rival.
        source: Where it is from, for messages.
    """

    record: PredictorRecord
    prompt: PromptRecord | None
    source: Path

    @staticmethod
    def read(path: Path) -> "Predictor":
        """Read the file, or the one in an audit's folder."""
        if not path.exists():
            raise UserError(f"{path} does not exist. Pass the folder that iclscope audit wrote.")
        file = path / FILE if path.is_dir() else path
        try:
            stored = read_record(file, (), _REMEDY)
        except UserError as error:
            if file.suffix.lower() == ".json":
                raise
            raise UserError(
                f"{path} is not an audit's folder or its {FILE}. Pass that first, then the data."
            ) from error
        try:
            stored = migrate_predictor(stored)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise damaged(file, _REMEDY) from error
        return Predictor.of(stored, file)

    @staticmethod
    def of(stored: object, source: Path) -> "Predictor":
        """Check a record in today's form."""
        record = checked(stored, PredictorRecord, source, _REMEDY)
        prompt = record.get("blended_prompt")
        if record["kind"] == "prompt":
            prompt = checked(stored, PromptRecord, source, _REMEDY)
        try:
            is_whole = _is_whole(record) and (prompt is None or _prompt_is_whole(prompt, record))
        except (KeyError, ValueError):
            is_whole = False
        if not is_whole:
            raise damaged(source, _REMEDY)
        return Predictor(record, prompt, source)

    @property
    def labels(self) -> list[str]:
        return self.record["labels"]

    def load_rival(self, encoder: str | None, device: str, trust_remote_code: bool) -> Rival | None:
        """Return the rival, if there is one. Its sentence encoder may go by another name now."""
        if "rival" not in self.record:
            return None
        stored = self.record["rival"]
        reader: Ngrams | SentenceEncoder
        if "ngrams" in stored:
            reader = Ngrams(stored["ngrams"])
        else:
            audited = stored["encoder"]
            reader = SentenceEncoder(encoder or audited["name"], device, trust_remote_code)
            if reader.record["weights"] != audited["weights"]:
                raise UserError(
                    f"{reader.name} is not the encoder that was audited, {audited['name']}: its "
                    "weights differ. Pass the audited one as --encoder, or audit this one."
                )
        weights = np.ascontiguousarray(np.array(stored["weights"], float).T)
        return Rival(reader, weights, np.array(stored["intercepts"], float))


class ShippedPrompt:
    """A predictor's prompt on an open model, once both are seen to be the audited ones."""

    def __init__(self, predictor: Predictor, stored: PromptRecord, model: LanguageModel) -> None:
        recipe = stored["recipe"]
        self.model = model
        self._stored = stored
        self._shots = _shots(recipe, predictor.labels)
        self._prompter = Prompter(
            template=Template(recipe["template"]),
            labels=predictor.labels,
            instruction=recipe["instruction"],
            separator=recipe["separator"],
            chat=recipe["chat"],
            literal=model.literal,
            any_case=recipe["any_case"],
        )
        self._verify(predictor)

    def request(self, fields: Fields) -> Request:
        return self._prompter.request(self._shots, fields)

    def answers(self, rows: Sequence[Fields], advance: Advance) -> Answers:
        scores = self.model.score(list(map(self.request, rows)), advance)
        bias = np.array(self._stored["bias"], float)
        return Answers.from_scores(scores, bias, self._stored["least_mass"])

    def _verify(self, predictor: Predictor) -> None:
        stored = self._stored
        columns = predictor.record["columns"]
        exported, _ = export_prompt(self.model, self._prompter, self._shots, columns)
        if any(exported.get(key) != stored.get(key) for key in ("prompt", "messages")):
            raise UserError(
                f"The prompt in {predictor.source} is not the one that its recipe makes for this "
                "model. What the audit measured holds for that prompt alone, so audit the new one."
            )
        requests = list(map(self.request, stored["check"]["inputs"]))
        difference = model_difference(self.model, stored["model"], requests, stored["check"])
        if not difference:
            return
        name = stored["model"]["name"]
        server = self.model.describe()["server"]
        if server and self.model.name == name:
            raise UserError(
                f"What {server} serves as {name} is not the model that was audited: {difference}. "
                "Serve the audited one, or audit this one."
            )
        raise UserError(
            f"{self.model.name} is not the model that was audited, {name}: {difference}. "
            "Pass the audited one as --model, or audit this one."
        )


def export_prompt(
    model: LanguageModel, prompter: Prompter, shots: Sequence[Shot], columns: Mapping[str, str]
) -> tuple[ExportedPrompt, str]:
    """Return a prompt with a slot for each of a row's cells, and in words how it is scored."""
    names = list(columns.values())

    def in_parts(text: str) -> list[str | Slot]:
        parts: list[str | Slot] = []
        for place, piece in enumerate(re.split(rf"{_SLOT}(\d+){_SLOT}", text)):
            is_slot = place % 2 == 1
            if piece:
                parts.append({"column": names[int(piece)]} if is_slot else piece)
        return parts

    slots = {field: f"{_SLOT}{number}{_SLOT}" for number, field in enumerate(columns)}
    request = model.export(prompter.request(shots, slots))
    exported = cast(ExportedPrompt, {key: one for key, one in request.items() if key != "scoring"})
    if "prompt" in request:
        exported["prompt"] = in_parts(request["prompt"])
    else:
        exported["messages"][-1]["content"] = in_parts(request["messages"][-1]["content"])
    return exported, request["scoring"]


def _shots(recipe: PromptRecipe, labels: list[str]) -> list[Shot]:
    return [(example["fields"], labels.index(example["label"])) for example in recipe["examples"]]


def _is_whole(record: PredictorRecord) -> bool:
    """Whether the parts fit together. It may raise a KeyError or a ValueError if they do not."""
    labels = len(record["labels"])
    checks = [
        labels > 1,
        len(record["columns"]) > 0,
        ("rival" in record) == (record["kind"] != "prompt"),
        ("blend" in record) == ("blended_prompt" in record) == (record["kind"] == "blend"),
        record["reference"] is None or drift.is_whole(record["reference"], labels),
    ]
    if "rival" in record:
        rival = record["rival"]
        width = len(rival["weights"][0]) if rival["weights"] else 0
        checks.append(np.shape(rival["weights"]) == (len(rival["intercepts"]), width))
        checks.append(len(rival["intercepts"]) == labels)
        checks.append(("ngrams" in rival) != ("encoder" in rival))
        if "ngrams" in rival:
            ngrams = rival["ngrams"]
            columns = len(set(ngrams["terms"])) + len(set(ngrams["pieces"]))
            checks.append(columns == len(ngrams["terms"] + ngrams["pieces"]))
            checks.append(columns == len(ngrams["idf"]) == width)
    if "blend" in record:
        checks.append(len(record["blend"]["offsets"]) == labels)
    if calibration := record["calibration"]:
        for rows in (calibration["choosing"], calibration["test_rows"], calibration["test_texts"]):
            checks.append(len(rows["guesses"]) == len(rows["risks"]) == len(rows["wrong"]))
    return all(checks)


def _prompt_is_whole(prompt: PromptRecord, record: PredictorRecord) -> bool:
    """Whether the prompt's parts fit together. It may raise a ValueError if they do not."""
    check = prompt["check"]
    labels = record["labels"]
    fields = set(Template(prompt["recipe"]["template"]).fields)
    shown = [example for example, _ in _shots(prompt["recipe"], labels)]
    if "date" in prompt["model"]:
        date.fromisoformat(prompt["model"]["date"])
    return (
        all(row.keys() == fields for row in [record["columns"], *check["inputs"], *shown])
        and np.shape(check["log_probs"]) == (len(check["inputs"]), len(labels))
        and np.shape(check["exact"]) == np.shape(check["log_probs"])
        and len(prompt["bias"]) == len(labels)
    )
